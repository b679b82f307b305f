"""Milliseconds for one pass of each model of a bundle, by width and cache length. Medians of interleaved passes.

A bundle whose draft is its own target, in the same precision, shows what the target's exact rows cost.
"""

import argparse
from pathlib import Path

from report import print_table

from foredraft.runtime.diagnostics.bench.forward_latency import time_passes
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

CACHED = (100, 700)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    with InstrumentedGenerator(args.bundle, threads=args.threads) as bench:
        costs = time_passes(bench.lend_backends(), CACHED, args.repeats)
    rows = [
        [role, str(cached), *(f"{seconds * 1e3:.3g}" for seconds in curves[role].values())]
        for role in costs[0]
        for cached, curves in zip(CACHED, costs, strict=True)
    ]
    print_table(["Model", "Cached tokens", *map(str, costs[0]["target"])], rows)


if __name__ == "__main__":
    main()
