"""Total tokens a second for several clients, with and without speculation, and the first token of a second turn.

Each setting has a generator of its own, and they take turns step by step. A round starts from empty caches, and a
client sends its next prompt when its last is answered. Times include reading the prompts.
"""

import argparse
import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from lockstep import Lockstep
from report import print_table

from foredraft import Generator, Result
from foredraft.runtime.diagnostics.workload import built_in_questions, questions_from, tasks_in_turn
from foredraft.runtime.generator import pipeline_of

_LONGEST_PROMPT = 130
_HISTORY = 1000
_CACHE_TOKENS = 6000  # for each of the many generators


def serve(generator: Generator, prompts: list, clients: int, **options: object) -> tuple[float, list[Result]]:
    """Each client takes the next prompt when its last is answered."""
    results, left = [None] * len(prompts), iter(enumerate(prompts))

    async def client() -> None:
        for index, prompt in left:
            results[index] = await generator.agenerate(prompt, **options)

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    pipeline_of(generator).forget()
    started = time.perf_counter()
    asyncio.run(all_clients())
    return sum(result.stats.new_tokens for result in results) / (time.perf_counter() - started), results


def second_turn(generator: Generator) -> tuple[int, int, float, float]:
    """The tokens of its prompt, those reused, and the seconds to its first token, cold and after the first turn."""
    texts, messages = (
        itertools.cycle(question.content for question in built_in_questions()),
        [{"role": "user", "content": ""}],
    )
    while generator.generate(messages, max_tokens=0).stats.prompt_tokens < _HISTORY - 40:
        messages[0]["content"] += next(texts) + "\n"
    pipeline_of(generator).forget()
    answer = generator.generate(messages, max_tokens=40).text
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Say that more briefly."}]
    warm = generator.generate(messages, max_tokens=24)
    pipeline_of(generator).forget()
    cold = generator.generate(messages, max_tokens=24)
    if warm.token_ids != cold.token_ids:
        raise SystemExit("The second turn differs from a cold call.")
    return warm.stats.prompt_tokens, warm.stats.reused_tokens, cold.stats.prefill_seconds, warm.stats.prefill_seconds


def ratio(ours: list[float], theirs: list[float]) -> str:
    each = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{median(each):.2f}x ({min(each):.2f} to {max(each):.2f})"


def compare(new_generator: Callable[[], Generator], chats: list, args: argparse.Namespace) -> None:
    """In a round, every setting answers the same chats. Then new generators get a first burst, a chat a client."""
    rates, firsts, answers = defaultdict(list), defaultdict(list), defaultdict(set)

    def play(generators: dict[tuple[int, str], Generator], chosen: list[int], found: dict) -> None:
        def work(setting: tuple[int, str], generator: Generator) -> list[Result]:
            options = {"speculate": setting[1], "max_tokens": args.max_tokens}
            return serve(generator, [chats[index] for index in chosen], setting[0], **options)[1]

        lockstep = Lockstep(generators)
        for setting, results in lockstep.run(work).items():
            found[setting].append(sum(result.stats.new_tokens for result in results) / lockstep.seconds[setting])
            for index, result in zip(chosen, results, strict=True):
                answers[index].add(tuple(result.token_ids))

    def opened(stack: ExitStack, counts: list[int]) -> dict[tuple[int, str], Generator]:
        return {each: stack.enter_context(new_generator()) for each in itertools.product(counts, ("off", "auto"))}

    most = max(args.clients)
    with ExitStack() as lasting:
        generators = opened(lasting, args.clients)
        for repeat in range(args.repeats):
            chosen = [(repeat * most + index) % len(chats) for index in range(most)]
            play(generators, chosen, rates)
            for count in args.clients:
                with ExitStack() as fresh:
                    play(opened(fresh, [count]), chosen[:count], firsts)

    fewest = min(args.clients)
    rows = [
        [
            str(count),
            *(f"{median(rates[count, source]):.1f}" for source in ("off", "auto")),
            ratio(rates[count, "auto"], rates[fewest, "auto"]),
            ratio(rates[count, "auto"], rates[count, "off"]),
            ratio(firsts[count, "auto"], firsts[count, "off"]),
        ]
        for count in args.clients
    ]
    print_table(["Clients", "off, tokens/s", "auto", f"auto against {fewest}", "auto against off", "First burst"], rows)
    changed = sum(len(found) > 1 for found in answers.values())
    print(f"Prompts with more than one answer: {changed} of {len(answers)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--prompts", type=Path, help="as for `foredraft bench`. Only the short ones are used")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    questions = questions_from(args.prompts)
    new_generator = partial(
        Generator, args.bundle, threads=args.threads, max_batch=max(args.clients), cache_tokens=_CACHE_TOKENS
    )
    with new_generator() as generator:
        chats = [[{"role": "user", "content": question.content}] for question in tasks_in_turn(questions)]
        compare(new_generator, [chat for chat in chats if len(generator.tokenize(chat)) < _LONGEST_PROMPT], args)
        tokens, reused, cold, warm = map(median, zip(*(second_turn(generator) for _ in range(3)), strict=True))
    print(f"A second turn reuses {reused} of {tokens} tokens: {warm:.2f} s against {cold:.2f} s, {cold / warm:.1f}x")


if __name__ == "__main__":
    main()
