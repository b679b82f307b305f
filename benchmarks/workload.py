"""The prompts and models that the benchmarks share."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from foredraft.engines.bundle.reader import open_bundle
from foredraft.runtime.text.chat_template import Chat, ChatTemplate
from foredraft.runtime.text.tokenizer import Tokenizer

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Spec-Bench's other categories together are its sixth task, MT-Bench. Editing is ours, in editing.jsonl.
_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag", "editing")


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--prompts", type=Path, nargs="+", required=True, help="questions in Spec-Bench's JSON Lines")
    parser.add_argument("--tasks", help="a list such as summarization,editing (default: all)")
    parser.add_argument("--per-task", type=int, default=2, help="prompts to take from each task")
    parser.add_argument("--skip", type=int, default=1, help="prompts to pass over first: the one used for tuning")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    return parser


def load_prompts(args: argparse.Namespace) -> list[tuple[str, list[int]]]:
    """(task, token ids) of each chosen question's first turn, so that every engine gets the same ids."""
    bundle = open_bundle(args.bundle)
    text = bundle.manifest.text
    tokenizer = Tokenizer(bundle.read_text(text.tokenizer), str(args.bundle))
    file = text.chat_templates.get("default")  # without one, the question is continued as raw text
    source = bundle.read_text(file) if file else "{{ messages[0].content }}"
    template = ChatTemplate({"default": source}, text.special_tokens)
    by_task: dict[str, list[list[int]]] = defaultdict(list)
    for line in filter(bytes.strip, b"\n".join(path.read_bytes() for path in args.prompts).splitlines()):
        question = json.loads(line)
        rendered = template.render(Chat([{"role": "user", "content": question["turns"][0]}]))
        task = question["category"] if question["category"] in _TASKS else "mt_bench"
        by_task[task].append(tokenizer.encode(rendered, add_special_tokens=False))
    tasks = args.tasks.split(",") if args.tasks else by_task
    return [(task, ids) for task in tasks for ids in by_task[task][args.skip :][: args.per_task]]
