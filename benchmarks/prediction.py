"""Rewriting files with a few lines changed: decoding with the old file as `prediction`, with another file, and without.

Settings take turns on each file, and no drafter remembers an earlier answer. A speed is the median of the rounds.
"""

import argparse
import difflib
import json
import statistics
from pathlib import Path

from report import print_table

from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

FILES = Path(__file__).with_name("rewrites.jsonl")
RATIOS = (("auto", "off"), ("prediction", "off"), ("prediction", "auto"), ("unrelated", "auto"))


def settings_for(text: str, other: str) -> dict[str, dict[str, str]]:
    return {
        "off": {"speculate": "off"},
        "auto": {},
        "prediction": {"prediction": text},
        "unrelated": {"prediction": other},
    }


def lines_changed(old: str, new: str) -> int:
    matcher = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines())
    return sum(max(end - start, to - at) for kind, start, end, at, to in matcher.get_opcodes() if kind != "equal")


def measure(
    bench: InstrumentedGenerator, file: dict[str, str], other: str, repeats: int
) -> tuple[list[str], list[float]]:
    """The file's cells of the table, and its ratios."""
    question = (
        f"```\n{file['text']}```\n\n{file['edit']} Reply with the whole of {file['name']}, and change nothing else."
    )
    messages = [{"role": "user", "content": question}]
    settings = list(settings_for(file["text"], other).items())
    speeds: dict[str, list[float]] = {name: [] for name, _ in settings}
    answers = set()
    for turn in range(repeats):
        first = turn % len(settings)
        for name, options in settings[first:] + settings[:first]:
            bench.pipeline.first_sequence.proposer.forget()
            result = bench.generate(messages, max_tokens=len(bench.encode(file["text"])) + 32, temperature=0, **options)
            speeds[name].append((result.stats.new_tokens - 1) / result.stats.decode_seconds)
            answers.add(tuple(result.token_ids))
    if len(answers) > 1:
        raise SystemExit(f"The settings gave different answers for {file['name']}.")
    cells = [file["name"], str(result.stats.new_tokens), str(lines_changed(file["text"], result.text))]
    ratios = [statistics.median(a / b for a, b in zip(speeds[one], speeds[base], strict=True)) for one, base in RATIOS]
    return [*cells, f"{statistics.median(speeds['off']):.1f}"], ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    files = [json.loads(line) for line in FILES.read_bytes().splitlines()]
    with InstrumentedGenerator(args.bundle, threads=args.threads) as bench:
        bench.generate("Once upon a time", max_tokens=48)  # the first passes allocate, and touch the weights
        found = [measure(bench, file, files[index - 1]["text"], args.repeats) for index, file in enumerate(files)]
    means = map(statistics.geometric_mean, zip(*(ratios for _, ratios in found), strict=True))
    found.append((["Geometric mean", "", "", ""], list(means)))
    header = ["File", "Tokens", "Lines changed", "`off`, tokens/s", *(f"{one} / {base}" for one, base in RATIOS)]
    print_table(header, [[*cells, *(f"{ratio:.2f}x" for ratio in ratios)] for cells, ratios in found])


if __name__ == "__main__":
    main()
