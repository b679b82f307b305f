"""Milliseconds for one pass of each model of a bundle, by width and cache length. Medians of interleaved passes.

A bundle whose draft is its own target, in the same precision, shows what the target's exact rows cost.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from report import print_table

from foredraft.engines.backend import Backend
from foredraft.engines.bundle import open_bundle
from foredraft.engines.registry import check_runs, find_backend

WIDTHS = (1, 2, 3, 4, 6, 8, 16)
CACHED = (100, 700)


def time_chain(backend: Backend, start: int, width: int) -> float:
    started = time.perf_counter()
    backend.forward(start, range(start, start + width), range(-1, width - 1), width)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    bundle = open_bundle(args.bundle)
    check_runs(bundle.manifest.backend, bundle)
    with find_backend(bundle.manifest.backend).open(bundle, args.threads) as backends:
        measure(backends, args.repeats)


def measure(backends: Mapping[str, Backend], repeats: int) -> None:
    for backend in backends.values():
        for start in range(0, max(CACHED), backend.limits.widest_pass):
            time_chain(backend, start, backend.limits.widest_pass)

    seconds = defaultdict(list)
    for _, cached, width, role in itertools.product(range(repeats), CACHED, WIDTHS, backends):
        seconds[role, cached, width].append(time_chain(backends[role], cached, width))
    rows = [
        [role, str(cached), *(f"{median(seconds[role, cached, width]) * 1e3:.3g}" for width in WIDTHS)]
        for role, cached in itertools.product(backends, CACHED)
    ]
    print_table(["Model", "Cached tokens", *map(str, WIDTHS)], rows)


if __name__ == "__main__":
    main()
