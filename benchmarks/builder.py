"""What TensorRT-RTX's builder makes of a bundle's target: copies of the KV cache in a pass, and memory.

It builds each bundle's engines anew, and needs no GPU.
"""

import argparse
import logging
import math
from logging.handlers import BufferingHandler
from pathlib import Path

from builder_log import cache_copies, kernels_by_profile
from report import print_table

from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle


def build_and_read(bundle: Path, sm: int) -> list[str]:
    """The builder's messages."""
    logger, handler = logging.getLogger("foredraft.tensorrt"), BufferingHandler(math.inf)
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    build_engines(bundle, [sm], force=True)
    logger.removeHandler(handler)
    return [record.getMessage() for record in handler.buffer]


def measure(bundle: Path, sm: int, tokens: int) -> list[str]:
    manifest = open_bundle(bundle).manifest
    if manifest.draft:
        raise SystemExit(f"The builder's log doesn't tell target from draft. Export {bundle} without `--draft`.")
    sizes = manifest.target.geometry
    copies = max(len(cache_copies(kernels)) for kernels in kernels_by_profile(build_and_read(bundle, sm)))
    (memory,) = (engine.memory for engine in inspect_bundle(bundle).engines if sm in engine.target.sm)
    layer_bytes = sizes.capacity * sizes.slot_bytes / sizes.layers
    copied_bytes = copies * tokens * sizes.slot_bytes / sizes.sheets
    return [
        str(copies),
        f"{copied_bytes / 1e6:.0f}",
        f"{memory.activations / 1e6:.1f}",
        f"{memory.activations / layer_bytes:.2f}",
        f"{memory.weights / manifest.files[manifest.target.weights].size:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path, help="for a TensorRT backend, with no draft")
    parser.add_argument("--sm", type=int, default=89)
    parser.add_argument("--tokens", type=int, default=2048, help="in the cache, for the bytes that are copied")
    args = parser.parse_args()
    rows = [[bundle.name, *measure(bundle, args.sm, args.tokens)] for bundle in args.bundles]
    heads = ["Bundle", "Tensors copied", "MB copied", "Activations, MB", "In layers of the cache", "Weights / file"]
    print_table(heads, rows)


if __name__ == "__main__":
    main()
