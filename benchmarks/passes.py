"""Milliseconds for one pass of each model of a bundle, by width and cache length. Medians of interleaved passes.

The floor is the time to read the model's matrices and its KV cache once, at the memory's best measured speed.
"""

import argparse
from pathlib import Path

from contender import multiplied_bytes
from report import print_table, read_bandwidth

from foredraft.runtime.diagnostics.bench.forward_latency import time_passes
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

CACHED = (100, 700)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    bandwidth = read_bandwidth(args.threads)
    with InstrumentedGenerator(args.bundle, threads=args.threads) as bench:
        costs = time_passes(bench.lend_backends(), CACHED, args.repeats)
        graphs = bench.bundle.manifest.graphs
    bandwidth = max(bandwidth, read_bandwidth(args.threads))
    rows = []
    for role, graph in graphs.items():
        for cached, curves in zip(CACHED, costs, strict=True):
            floor = (multiplied_bytes(args.bundle / graph.graph) + cached * graph.geometry.slot_bytes) / bandwidth
            rows.append([role, str(cached), *(f"{seconds * 1e3:.3g}" for seconds in [floor, *curves[role].values()])])
    print_table(["Model", "Cached tokens", "Floor", *map(str, costs[0]["target"])], rows)
    print(f"\nThe floor is at {bandwidth / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
