"""Speed with and without speculation, and with `--peers` beside llama.cpp and onnxruntime-genai.

Run it on an idle Linux machine. Every setting answers a prompt before the next prompt starts, in an order that
rotates. A ratio is the geometric mean over tasks, with their range. Exits 1 if speculation changed any of our tokens.
"""

import argparse
import hashlib
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from contender import Contender, Run, decode_rate, multiplied_bytes, peak_bytes
from peers.field import start_peers
from report import print_report, read_bandwidth
from rounds import Record, play_round, warm_up
from workload import DRAFT, TARGET, arguments, load_prompts

from foredraft import Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.runtime.generator import pipeline_of


def our_contender(generator: Generator, bundle: Path, name: str, setting: str, args: argparse.Namespace) -> Contender:
    source, _, length = setting.partition(":")
    options = {"speculate": source, "draft_tokens": int(length) if length else None}
    sequence = pipeline_of(generator).first_sequence
    last_prompt = []

    def answer(ids: list[int], max_tokens: int) -> Run:
        if ids != last_prompt:  # a repeat counts for its decoding alone
            last_prompt[:] = ids
            sequence.target.forget()
        sequence.proposer.forget()  # or `recycle` would know the answer from another run
        result = generator.generate(ids, max_tokens=max_tokens, temperature=args.temperature, seed=0, **options)
        stats = result.stats
        seconds = stats.prefill_seconds, stats.decode_seconds
        return Run(len(ids), result.token_ids, *seconds, peak_bytes(), stats.target_steps)

    return Contender(name, answer, multiplied_bytes(bundle / open_bundle(bundle).manifest.target.graph))


def parse_arguments() -> argparse.Namespace:
    parser = arguments(__doc__)
    parser.add_argument("--settings", default="auto", help="beside off: a list such as auto,lookup,model:3")
    parser.add_argument("--beside", type=Path, nargs="+", default=[], metavar="BUNDLE", help="in other precisions")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--repeats", type=int, default=1, help="a task's decoding ratio is the median over these")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="where to install and tune the peers, once")
    parser.add_argument("--target", default=TARGET, help="the bundle's checkpoint, for the peers")
    parser.add_argument("--draft", default=DRAFT, help="and its draft's")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keeps finished rounds, and goes on after them")
    args = parser.parse_args()
    if args.peers and args.temperature:
        parser.error("the peers are run greedily: leave out --temperature")
    return args


def main() -> None:
    args = parse_arguments()
    prompts, record = load_prompts(args), Record(args.record)
    bandwidth = read_bandwidth(args.threads)
    manifests = {bundle: open_bundle(bundle).manifest for bundle in [args.bundle, *args.beside]}
    results = defaultdict(lambda: [[] for _ in range(args.repeats)])
    changed = 0
    with ExitStack() as stack:
        peers = []
        if args.peers:
            tuning = [ids for _, ids in load_prompts(argparse.Namespace(**vars(args) | {"skip": 0, "per_task": 1}))]
            peers = start_peers(stack, args.peers, {"target": args.target, "draft": args.draft}, tuning, args.threads)
        ours, plain_of = [], {}
        for bundle, manifest in manifests.items():
            generator = stack.enter_context(Generator(bundle, max_batch=1, threads=args.threads))
            prefix = "" if bundle == args.bundle else f"{manifest.target.precision} "
            for setting in ["off", *args.settings.split(",")]:
                ours.append(our_contender(generator, bundle, prefix + setting, setting, args))
                plain_of[prefix + setting] = prefix + "off"
        contenders = ours + peers
        warm_up(contenders, prompts[0][1])
        what = [contender.name for contender in contenders], manifests, args.max_tokens, args.temperature, args.threads
        for index, (task, ids) in enumerate(prompts):
            for repeat in range(args.repeats):
                key = hashlib.sha256(repr([what, repeat, ids]).encode()).hexdigest()
                if key not in record.rounds:
                    record.add(key, play_round(contenders, ids, args.max_tokens, repeat + index))
                runs = record.rounds[key]
                results[task][repeat].append(runs)
                changed += any(runs[name].ids != runs[plain].ids for name, plain in plain_of.items())
                rates = ", ".join(f"{name} {decode_rate([run]):.1f}" for name, run in runs.items() if run.decode)
                print(f"{task}, {len(ids)} + {len(runs['off'].ids)} tokens: {rates}", file=sys.stderr, flush=True)

    print_report(results, contenders, bandwidth)
    print(f"\nSpeculation changed the tokens of {changed} of our {args.repeats * len(prompts)} answers.")
    sys.exit(1 if changed else 0)


if __name__ == "__main__":
    main()
