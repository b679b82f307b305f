"""How time and memory grow with the prompt, against what the arithmetic needs. Linux only.

Reading a prompt takes two operations for each weight and token, and four for each channel of a query and earlier token.
"""

import argparse
import itertools
from pathlib import Path

from contender import peak_bytes
from report import print_table

from foredraft import Generator
from foredraft.runtime.generator import pipeline_of

NEW_TOKENS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, help="of a model whose layers all attend to every token")
    parser.add_argument("--width", type=int, required=True, help="of the target's queries: heads times their size")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1638, 16384])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "speculate": "off"}
    rows = []
    with Generator(args.bundle, threads=args.threads) as generator:
        pipeline = pipeline_of(generator)
        target = pipeline.bundle.manifest.target
        weights = target.parameters - target.geometry.vocabulary * args.width  # one row alone gets logits
        text = generator.tokenize((Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8"))
        generator.generate(text[:8], **options)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts over, or loading's would hide the prompt's
        loaded = peak_bytes()
        for length in sorted(args.lengths):
            pipeline.forget()
            stats = generator.generate(list(itertools.islice(itertools.cycle(text), length)), **options).stats
            operations = 2 * length * (weights + target.geometry.layers * args.width * length)
            figures = (
                stats.prefill_seconds,
                operations / 1e12,
                1e3 * stats.decode_seconds / stats.target_steps,
                (peak_bytes() - loaded) / 1e6,
                target.geometry.slot_bytes * (length + NEW_TOKENS) / 1e6,
            )
            rows.append([str(length), *(f"{figure:.1f}" for figure in figures)])
    print_table(["Prompt", "Reading, s", "10^12 operations", "A step, ms", "Peak MB since loading", "KV cache"], rows)


if __name__ == "__main__":
    main()
