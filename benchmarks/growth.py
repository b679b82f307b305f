"""How time and memory grow with the prompt. Attention needs both to be linear in its length, for each token.

Each prompt extends the last and finds it cached, so reading a token is timed once, at its own place.
"""

import argparse
import time
from pathlib import Path

from contender import peak_bytes

from foredraft import Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.kernels.library import as_run
from foredraft.runtime.generator import pipeline_of

LENGTHS = (400, 2200, 4000)
NEW_TOKENS = 48


def time_passes(generator: Generator) -> list[float]:
    """Returns a running total of the seconds inside the models' passes."""
    total = [0.0]
    for backend in pipeline_of(generator).models.values():

        def timed(*arguments, forward=backend.forward):
            started = time.perf_counter()
            scores = forward(*arguments)
            total[0] += time.perf_counter() - started
            return scores

        backend.forward = timed
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    slot_bytes = sum(as_run(graph).geometry.slot_bytes for graph in open_bundle(args.bundle).manifest.graphs.values())
    pages = [Path(__file__).parent.parent / name for name in ("LICENSE", "docs/architecture.md", "docs/api.md")]
    print("| Prompt | Reading, ms a token | Plain step, ms | `auto` outside passes, ms | Peak MB | Less the caches |")
    print("|---" * 6 + "|")
    with Generator(args.bundle, threads=args.threads, max_batch=1) as generator:
        words = " ".join(word for page in pages for word in page.read_text(encoding="utf-8").split())
        text = pipeline_of(generator).tokenizer.encode(words, add_special_tokens=False)
        in_passes = time_passes(generator)
        for length in LENGTHS:
            chunks = generator.stream(text[:length], max_tokens=NEW_TOKENS)
            next(chunks)
            in_passes[0] = 0
            *_, last = chunks
            auto, outside = last.stats, last.stats.decode_seconds - in_passes[0]
            plain = generator.generate(text[:length], max_tokens=NEW_TOKENS, speculate="off").stats
            cells = (
                f"{1e3 * auto.prefill_seconds / (length - auto.reused_tokens):.1f}",
                f"{1e3 * plain.decode_seconds / plain.target_steps:.0f}",
                f"{1e3 * outside / auto.target_steps:.2f}",
                f"{peak_bytes() / 1e6:.0f}",
                f"{(peak_bytes() - slot_bytes * (length + NEW_TOKENS)) / 1e6:.0f}",
            )
            print(f"| {length} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
