"""The time of a pass and export's peak memory, for Qwen3-MoEs of random weights with more experts or more chosen."""

import argparse
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from footprint import peak_megabytes
from random_checkpoint import write_random
from report import print_table

from foredraft.runtime.diagnostics.bench.forward_latency import time_passes
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

# The layers of Qwen3-30B-A3B, but 4 of its 48, and the draft's vocabulary.
LAYERS, WIDTH, INNER, VOCABULARY = 4, 2048, 768, 49152
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "moe_intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
MIXTURES = [(8, 8), (32, 8), (128, 8), (32, 32)]  # experts, and those chosen for a token
EXPERT = 3 * WIDTH * INNER  # parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as opened:
        bundles = {mixture: str(Path(scratch, str(mixture))) for mixture in MIXTURES}
        peaks = {}
        for (count, chosen), bundle in bundles.items():
            config = QWEN3_MOE | {"num_experts": count, "num_experts_per_tok": chosen}
            checkpoint = write_random(Path(scratch, "checkpoint"), config)
            peaks[bundle] = peak_megabytes(
                sys.executable, "-m", "foredraft", "export", checkpoint, "--no-warm", "-o", bundle
            )
            shutil.rmtree(checkpoint)
        generators = {b: opened.enter_context(InstrumentedGenerator(b, threads=args.threads)) for b in peaks}
        backends = {bundle: generator.lend_backends()["target"] for bundle, generator in generators.items()}
        [seconds] = time_passes(backends, [100], args.repeats)
        totals = {bundle: generator.bundle.manifest.target.parameters for bundle, generator in generators.items()}

    rows = []
    for (count, chosen), bundle in bundles.items():
        active = totals[bundle] - LAYERS * (count - chosen) * EXPERT
        times = [f"{seconds[bundle][width] * 1e3:.1f}" for width in (1, 4)]
        rows.append([f"{chosen} of {count}", *(f"{size / 1e9:.2f}" for size in (totals[bundle], active)), *times])
        rows[-1].append(f"{peaks[bundle]:.0f}")
    print_table(["Experts", "Parameters, B", "Active", "1 row, ms", "4 rows", "Export's peak, MB"], rows)
    embedding = VOCABULARY * WIDTH
    print(f"\nIn the checkpoint, the embedding takes {2 * embedding / 1e6:.0f} MB, an expert {2 * EXPERT / 1e6:.0f}.")


if __name__ == "__main__":
    main()
