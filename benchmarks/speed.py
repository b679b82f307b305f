"""Decoding speed with and without speculation, and beside onnxruntime-genai. Run it on an idle machine.

Every setting answers a prompt before the next prompt starts, in an order that rotates. A ratio is the
geometric mean over tasks. Exits 1 if speculation changed any token.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from workload import arguments, load_prompts

from foredraft import Generator


@dataclass(frozen=True)
class Run:
    tokens: int
    prefill: float
    decode: float
    steps: int = 0
    ids: list[int] | None = None


def run_ours(generator: Generator, options: dict[str, object], ids: list[int], max_tokens: int) -> Run:
    # Evict the last prompt from both caches, so that each run pays for its whole prefill.
    evict = {"speculate": options["speculate"], "max_tokens": 2}
    next(generator.stream([0, 0, 0, 0], **evict))
    result = generator.generate(ids, max_tokens=max_tokens, **options)
    stats = result.stats
    if stats.reused_tokens:
        sys.exit("A prompt was still cached, so its prefill time would be wrong.")
    return Run(stats.new_tokens, stats.prefill_seconds, stats.decode_seconds, stats.target_steps, result.token_ids)


def run_genai(worker: "subprocess.Popen[str]", ids: list[int], max_tokens: int) -> Run:
    print(json.dumps({"ids": ids, "max_tokens": max_tokens}), file=worker.stdin, flush=True)
    return Run(**json.loads(worker.stdout.readline()))


def decode_rate(runs: list[Run]) -> float:
    return sum(run.tokens - 1 for run in runs) / sum(run.decode for run in runs)


def whole_rate(runs: list[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.prefill + run.decode for run in runs)


def report(results: dict[str, dict[str, list[Run]]]) -> None:
    """`results` is by setting, then by task."""
    plain = results["off"]
    print("| Decode tokens/s |", " | ".join(results), "|\n|---" + "|---" * len(results) + "|")
    for task in plain:
        rates = [decode_rate(tasks[task]) for tasks in results.values()]
        print(f"| {task} |", " | ".join(f"{rate:.1f} ({rate / rates[0]:.2f}x)" for rate in rates), "|")
    for label, rate in (("decode", decode_rate), ("end to end", whole_rate)):
        ratios = [geometric_mean(rate(tasks[t]) / rate(plain[t]) for t in plain) for tasks in results.values()]
        print(f"| against off, {label} |", " | ".join(f"{ratio:.2f}x" for ratio in ratios), "|")
    pooled = [[run for runs in tasks.values() for run in runs] for tasks in results.values()]
    yields = [sum(r.tokens - 1 for r in runs) / sum(r.steps or r.tokens - 1 for r in runs) for runs in pooled]
    print("| tokens a target step |", " | ".join(f"{value:.2f}" for value in yields), "|")


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--settings", default="model", help="beside off: a list such as model,auto,model:3")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--genai", nargs=2, metavar=("PYTHON", "MODEL"), help="the peer's interpreter and export")
    args = parser.parse_args()
    prompts = load_prompts(args)

    with ExitStack() as stack:
        generator = stack.enter_context(Generator(args.bundle, threads=args.threads))
        runners: dict[str, Callable[[list[int], int], Run]] = {}
        for setting in ["off", *args.settings.split(",")]:
            source, _, length = setting.partition(":")
            options = {"speculate": source, "draft_tokens": int(length) if length else None}
            runners[setting] = partial(run_ours, generator, options | {"temperature": args.temperature, "seed": 0})
        if args.genai:
            command = [args.genai[0], Path(__file__).with_name("genai_worker.py"), args.genai[1], str(args.threads)]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            runners["genai"] = partial(run_genai, stack.enter_context(worker))
        for runner in runners.values():
            runner(prompts[0][1][:16], 4)  # the first passes allocate

        results: dict[str, dict[str, list[Run]]] = {name: defaultdict(list) for name in runners}
        names, changed = list(runners), 0
        for index, (task, ids) in enumerate(prompts):
            for name in names[index % len(names) :] + names[: index % len(names)]:
                time.sleep(0.5)  # lets the last engine's threads stop spinning
                results[name][task].append(runners[name](ids, args.max_tokens))
            latest = {name: results[name][task][-1] for name in names}
            changed += any(run.ids not in (None, latest["off"].ids) for run in latest.values())
            rates = ", ".join(f"{name} {decode_rate([run]):.1f}" for name, run in latest.items() if run.decode)
            print(f"{task}, {len(ids)} + {latest['off'].tokens} tokens: {rates}", file=sys.stderr)

    report(results)
    print(f"\nSpeculation changed the tokens of {changed} of {len(prompts)} answers.")
    sys.exit(1 if changed else 0)


if __name__ == "__main__":
    main()
