"""What sampling costs on the host.

`steps` times a step of a tiny random model with 152,000 tokens on `cpu`, sampled against greedy. It uses only public
names, so it also runs on an earlier release. `fetches` counts the draws that need a whole row, on a real model's text.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from report import print_table
from workload import DRAFT

from foredraft import Generator

VOCABULARY = 152_000
SETTINGS = {
    "temperature 0.7, top-k 20, top-p 0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "the same, repetition penalty 1.05": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
    "temperature 1, top-k 64, top-p 0.95": {"temperature": 1.0, "top_k": 64, "top_p": 0.95},
    "temperature 0.6, top-p 0.9": {"temperature": 0.6, "top_p": 0.9},
    "temperature 1, min-p 0.05": {"temperature": 1.0, "min_p": 0.05},
    "temperature 0.8": {"temperature": 0.8},
    "temperature 1": {"temperature": 1.0},
}
UNFILTERED = {"temperature": 0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
DRAFTING = {"off": {"speculate": "off"}, "4 drafted": {"speculate": "model", "draft_tokens": 4}}
GRAPHS = {"GPU": (64, True), "`cpu`": (64, False), "8 top logits": (8, False)}  # top logits, and log-sum-exp
QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "Write a Python function that merges two sorted lists.",
    "Plan a weekend in Lisbon.",
)


def export(folder: Path, *arguments: object) -> Path:
    command = [sys.executable, "-m", "foredraft", "export", *map(str, arguments), "-o", str(folder / "bundle")]
    subprocess.run(command, check=True, capture_output=True, cwd=folder)
    return folder / "bundle"


def save_tiny_model(folder: Path) -> Path:
    import tokenizers
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.15, eos_token_id=None, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


def time_steps(folder: Path, repeats: int) -> None:
    model = save_tiny_model(folder / "tiny")
    settings = {"greedy": {}} | SETTINGS
    micros = defaultdict(list)
    with Generator(export(folder, model, "--draft", model, "--precision", "int8"), threads=1) as generator:
        for repeat in range(1 + repeats):
            for drafting, chosen in DRAFTING.items():
                for name, options in settings.items():
                    options = UNFILTERED | options | chosen
                    stats = generator.generate([1, 2, 3 + repeat], max_tokens=21, seed=repeat, **options).stats
                    micros[name, drafting].append(stats.decode_seconds * 1e6 / stats.target_steps)

    def cell(name: str, drafting: str) -> str:
        ours, greedy = (np.array(micros[each, drafting][1:]) for each in (name, "greedy"))
        return f"{statistics.median(ours):.0f} ({statistics.median(ours / greedy):.2f}x)"

    rows = ([name, *(cell(name, drafting) for drafting in DRAFTING)] for name in settings)
    print_table(["Microseconds a step", *DRAFTING], rows)


def needs_row(sampler, logits: np.ndarray, top_logits: int, with_total: bool) -> bool:
    from foredraft.engines.backend import PassScores
    from foredraft.runtime.sampling.sampler import largest

    ids, fetched = largest(logits, top_logits), []
    scores = PassScores(ids[None], logits[ids][None], True, False, lambda row: fetched.append(row) or logits)
    if with_total:
        scores.logsumexp = np.log(np.exp(logits - logits.max()).sum(keepdims=True)) + logits.max()
    sampler.choose(scores, 0, ())
    return bool(fetched)


def count_fetches(folder: Path, model: str, tokens: int) -> None:
    from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
    from foredraft.runtime.sampling.sampler import Sampler

    rows = []
    with InstrumentedGenerator(export(folder, model, "--precision", "int8"), threads=1) as bench:
        for name, options in SETTINGS.items():
            fetches, draws = Counter(), 0
            for seed, question in enumerate(QUESTIONS):
                options = UNFILTERED | options | {"seed": seed, "max_tokens": tokens}
                answer = bench.record([{"role": "user", "content": question}], **options)
                prompt, output = answer.prompt, answer.result.token_ids
                sampler = Sampler(bench.options(options), prompt, bench.target.limits.vocabulary)
                for token, logits in zip(output, bench.logits(prompt + output)[len(prompt) - 1 :], strict=False):
                    fetches.update(graph for graph in GRAPHS if needs_row(sampler, logits, *GRAPHS[graph]))
                    sampler.commit(token)
                draws += len(output)
            rows.append([name, str(draws), *(f"{fetches[graph] / draws:.1%}" for graph in GRAPHS)])
    print_table(["Draws that need the row", "Draws", *GRAPHS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["steps", "fetches"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--model", default=DRAFT, help="for `fetches`")
    parser.add_argument("--max-tokens", type=int, default=128, help="of each answer, for `fetches`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "steps":
            time_steps(Path(folder), args.repeats)
        else:
            count_fetches(Path(folder), args.model, args.max_tokens)


if __name__ == "__main__":
    main()
