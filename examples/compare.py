"""Answer one question with and without speculation. Usage: python compare.py BUNDLE QUESTION"""

import sys

from foredraft import ForedraftError, Generator


def main(bundle: str, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    with Generator(bundle) as generator:
        plain = generator.generate(messages, max_tokens=128, seed=0, speculate="off")
        drafted = generator.generate(messages, max_tokens=128, seed=0, speculate="model")
    print(drafted.text, end="\n\n")
    for label, stats in (("plain", plain.stats), ("drafted", drafted.stats)):
        print(f"{label}: {stats.new_tokens} tokens, {stats.target_steps} target steps, {stats.decode_seconds:.1f} s")
    print("same tokens:", drafted.token_ids == plain.token_ids)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except ForedraftError as error:
        sys.exit(str(error))
