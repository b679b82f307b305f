"""How much sooner a conversation's second turn starts than a cold one, on a server with no option set."""

import argparse
import time
from statistics import median

import openai
from report import print_table
from served import serving

_SENTENCE = "On day {0} the ferry left at {1} o'clock, and carried {2} passengers to the island. "


def first_token(
    client: openai.OpenAI, messages: list[dict[str, str]]
) -> tuple[float, str, openai.types.CompletionUsage]:
    """The seconds until it came, the answer, and its usage."""
    started, seconds, text = time.perf_counter(), 0.0, ""
    usage = {"include_usage": True}
    for event in client.chat.completions.create(
        model="any", messages=messages, max_tokens=32, stream=True, stream_options=usage
    ):
        seconds = seconds or time.perf_counter() - started
        text += "".join(choice.delta.content or "" for choice in event.choices)
    return seconds, text, event.usage


def measure(client: openai.OpenAI, sentences: int, repeat: int) -> tuple[float, float, int, int]:
    """The cold turn differs from the warm one by a word of the answer that it repeats, so nothing of it is reused."""
    log = "".join(_SENTENCE.format(day + repeat, day % 12 + 1, day * 7 % 90) for day in range(sentences))
    opening = {"role": "user", "content": f"{log}Sum this up."}
    _, answer, _ = first_token(client, [opening])
    (warm, _, usage), (cold, _, _) = (
        first_token(
            client, [opening, {"role": "assistant", "content": said}, {"role": "user", "content": "And day 3?"}]
        )
        for said in (answer, f"Well. {answer}")
    )
    return cold, warm, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--sentences", type=int, nargs="+", default=[10, 40, 120], help="in the first turn")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = []
    with serving(args.bundle) as url:
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
        for sentences in args.sentences:
            runs = [measure(client, sentences, repeat) for repeat in range(args.repeats)]
            cold, warm, tokens, cached = map(median, zip(*runs, strict=True))
            sooner = median(run[0] / run[1] for run in runs)
            rows.append([f"{tokens:,.0f}", f"{cached:,.0f}", f"{cold:.2f}", f"{warm:.2f}", f"{sooner:.0f}x"])
    print_table(["Prompt tokens", "Cached", "Cold, s", "Second turn, s", "Sooner"], rows)


if __name__ == "__main__":
    main()
