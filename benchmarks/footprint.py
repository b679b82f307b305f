"""Peak memory of exporting and of running a pair, and the size of a runtime-only environment. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workload import DRAFT, TARGET

CHECKOUT = Path(__file__).resolve().parent.parent
LENGTHS = (256, 4096)

# Run with a bundle and a length, of which the prompt leaves 64 tokens to generate.
FILL_CONTEXT = """
import sys
from foredraft import Generator
with Generator(sys.argv[1], threads=2) as generator:
    prompt = [100 + index % 500 for index in range(int(sys.argv[2]) - 64)]
    stats = generator.generate(prompt, speculate="model", max_tokens=64).stats
    print(f"  {stats.prompt_tokens} + {stats.new_tokens} tokens, {stats.drafted} drafted")
"""


def peak_megabytes(*command: str | Path) -> float:
    """The peak resident set of a command, mapped files included."""
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    if status:
        sys.exit(f"Failed: {command}")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--draft", default=DRAFT)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    with tempfile.TemporaryDirectory() as scratch:
        environment, bundle = Path(scratch, "environment"), Path(scratch, "bundle")
        python = environment / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", f"{CHECKOUT}[cpu]"], check=True)
        files = [path.lstat() for path in environment.rglob("*")]
        size, on_disk = sum(file.st_size for file in files), sum(file.st_blocks * 512 for file in files)
        print(f"Environment with the cpu extra: {size / 1e6:.0f} MB of files, {on_disk / 1e6:.0f} MB on disk")

        started = time.perf_counter()
        peak = peak_megabytes(
            sys.executable, "-m", "foredraft", "export", args.target, "--draft", args.draft, "-o", bundle
        )
        print(f"Export: peak {peak:.0f} MB, {time.perf_counter() - started:.0f} s")

        inspected = subprocess.check_output([python, "-m", "foredraft", "inspect", bundle, "--json"], cwd=scratch)
        report = json.loads(inspected)
        models = report["models"]
        weights = sum(model["memory"]["weights"] for model in models.values()) / 1e6
        token = sum(model["memory"]["cache"] for model in models.values()) / report["memory_context"] / 1e6
        print(f"Weights {weights:.0f} MB, KV caches {token:.2f} MB a token")
        for tokens in LENGTHS:
            peak = peak_megabytes(python, "-c", FILL_CONTEXT, bundle, str(tokens))
            needed = weights + token * tokens
            print(f"Running to {tokens} tokens: peak {peak:.0f} MB, {peak / needed:.2f}x weights and caches")


if __name__ == "__main__":
    main()
