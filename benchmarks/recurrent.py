"""What it costs a recurrent model to verify 4 rows and keep some, and how much sooner its second turn starts.

Without a bundle, it exports a Qwen3.5 of 1.9B random weights.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from clients import second_turn
from random_checkpoint import write_random
from report import print_table

from foredraft import Generator
from foredraft.engines.backend import Backend, ForwardInput
from foredraft.exporter.export import export
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "initializer_range": 0.002,  # larger random weights magnify rounding, and export then falls back to fp32
}
PLAIN = (1, 1)
STEPS = [PLAIN, *((4, kept) for kept in range(1, 5))]  # rows verified, and rows kept
_RUN = 4  # steps of one kind. The first is not timed, since it replays what another kind left


def time_steps(backend: Backend, repeats: int) -> dict[tuple[int, int], list[float]]:
    """Seconds for each kind of step, which take turns along one growing sequence."""
    seconds = defaultdict(list)
    start = 0
    for rows, kept in STEPS * repeats:
        run = []
        for _ in range(_RUN):
            tokens = [100 + slot % 200 for slot in range(start, start + rows)]
            started = time.perf_counter()
            backend.forward({0: ForwardInput.chain(start, tokens, rows)._replace(num_guesses=rows - 1)})
            backend.commit(0, start, range(kept))
            run.append(time.perf_counter() - started)
            start += kept
        seconds[rows, kept].append(median(run[1:]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bundle = args.bundle or Path(scratch, "bundle")
        if not args.bundle:
            export(ExportSettings(str(write_random(Path(scratch, "checkpoint"), QWEN3_5)), warm=False), bundle)
        with InstrumentedGenerator(bundle, threads=args.threads) as generator:
            seconds = time_steps(generator.lend_backends()["target"], args.repeats)
            print(f"The target is in {generator.bundle.manifest.target.precision}.")
        with Generator(bundle, threads=args.threads) as generator:
            tokens, reused, cold, warm = map(median, zip(*(second_turn(generator) for _ in range(3)), strict=True))

    rows = []
    for step in STEPS:
        ratios = [ours / plain for ours, plain in zip(seconds[step], seconds[PLAIN], strict=True)]
        rows.append([*map(str, step), f"{median(seconds[step]) * 1e3:.1f}", f"{median(ratios):.2f}x"])
    print_table(["Rows verified", "Kept", "Milliseconds", "Against a plain step"], rows)
    print(f"\nA second turn reuses {reused} of {tokens} tokens: {warm:.2f} s against {cold:.2f} s, {cold / warm:.1f}x")


if __name__ == "__main__":
    main()
