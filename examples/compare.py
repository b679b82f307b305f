"""Answer one question without speculation and then with it. Usage: python compare.py BUNDLE QUESTION"""

import sys

from foredraft import ForedraftError, Generator


def answer(generator: Generator, question: str, speculate: str) -> tuple[list[int], float]:
    """Prints the answer as it comes. Returns its tokens, and the seconds from the first to the last."""
    print(f"--- speculate={speculate!r} ---")
    tokens = []
    messages = [{"role": "user", "content": question}]
    for chunk in generator.stream(messages, max_tokens=200, seed=0, speculate=speculate):
        print(chunk.text, end="", flush=True)
        tokens += chunk.token_ids
    stats = chunk.stats
    passes = 1 + stats.target_steps  # the first reads the prompt
    print(f"\n\n{len(tokens)} tokens from {passes} passes of the target, in {stats.decode_seconds:.1f} s\n")
    return tokens, stats.decode_seconds


def main(bundle: str, question: str) -> None:
    with Generator(bundle) as generator:
        plain, plain_seconds = answer(generator, question, "off")
        drafted, drafted_seconds = answer(generator, question, "auto")
    print("Same tokens:", "yes" if drafted == plain else "no")
    if drafted_seconds:  # an answer of one token has no decoding to time
        print(f"Speed with speculation: {plain_seconds / drafted_seconds:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except ForedraftError as error:
        sys.exit(str(error))
