"""Whether a long document is still cached after many short chats, and after a restart with `prompt_cache`."""

import argparse
import itertools
import tempfile
from pathlib import Path

from report import print_table

from foredraft import Generator, Result
from foredraft.runtime.diagnostics.workload import built_in_questions

_SENTENCE = "On day {0} the ferry left at {1} o'clock, and carried {2} passengers to the island. "


def chat(content: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--chats", type=int, default=30)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        with Generator(args.bundle, threads=args.threads, prompt_cache=folder) as generator:
            log, days = "", itertools.count(1)
            while len(generator.tokenize(document := chat(f"{log}Sum this up."))) < args.tokens:
                day = next(days)
                log += _SENTENCE.format(day, day % 12 + 1, day * 7 % 90)
            results["Cold"] = generator.generate(document, max_tokens=24)
            for number, question in zip(range(args.chats), itertools.cycle(built_in_questions())):
                generator.generate(chat(f"{number}. {question.content[:200]}"), max_tokens=24)
            results[f"After {args.chats} chats"] = generator.generate(document, max_tokens=24)
        with Generator(args.bundle, threads=args.threads, prompt_cache=folder) as generator:
            results["After a restart"] = generator.generate(document, max_tokens=24)

    rows = [
        [name, f"{each.stats.reused_tokens} of {each.stats.prompt_tokens}", f"{each.stats.prefill_seconds:.2f}"]
        for name, each in results.items()
    ]
    print_table(["", "Tokens reused", "Seconds to the first token"], rows)
    if len({tuple(each.token_ids) for each in results.values()}) > 1:
        raise SystemExit("The answers differ.")


if __name__ == "__main__":
    main()
