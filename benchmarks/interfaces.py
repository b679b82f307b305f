"""One caller's tokens a second through `generate`, `stream`, `astream` and the server, from the call to its end.

The interfaces take turns on each prompt. Each call has a scope of its own, so none gains from an earlier one.
"""

import asyncio
import json
import time
import urllib.request
import uuid
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean

from report import print_table
from served import serving
from workload import arguments, load_prompts

from foredraft import Generator

SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "seed": 1}}
_LONG_PROMPT = 300


def interfaces(generator: Generator, url: str) -> dict[str, Callable[..., str]]:
    """Each takes a prompt's ids and options, and returns the text."""

    async def astream(ids: list[int], **options: object) -> str:
        return "".join([chunk.text async for chunk in generator.astream(ids, **options)])

    def server(ids: list[int], **options: object) -> str:
        body = json.dumps({"prompt": ids, "stream": True, **options}).encode()
        request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as lines:
            events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        return "".join(choice["text"] for event in events for choice in event["choices"])

    return {
        "`off`": lambda ids, **options: generator.generate(ids, speculate="off", **options).text,
        "`generate`": lambda ids, **options: generator.generate(ids, **options).text,
        "`stream`": lambda ids, **options: "".join(chunk.text for chunk in generator.stream(ids, **options)),
        "`astream`": lambda ids, **options: asyncio.run(astream(ids, **options)),
        "Server": server,
    }


def main() -> None:
    args = arguments(__doc__).parse_args()
    prompts = [ids for _, ids in load_prompts(args)]
    ratios = defaultdict(lambda: defaultdict(list))
    with (
        Generator(args.bundle, threads=args.threads) as generator,
        serving(str(args.bundle), "--threads", str(args.threads)) as url,
    ):
        callers = interfaces(generator, url)
        names = list(callers)
        for call in callers.values():
            call(prompts[0][-40:], max_tokens=32)
        for turn, ids in enumerate(prompts):
            for mode, options in SAMPLING.items():
                seconds, texts = {}, set()
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    started = time.perf_counter()
                    texts.add(callers[name](ids, max_tokens=args.max_tokens, cache_salt=uuid.uuid4().hex, **options))
                    seconds[name] = time.perf_counter() - started
                assert len(texts) == 1, "the interfaces gave different answers"
                case = f"{'Long' if len(ids) > _LONG_PROMPT else 'Short'}, {mode}"
                for name in names[1:]:
                    ratios[case][name].append(seconds[names[0]] / seconds[name])
    rows = [[case, *(f"{geometric_mean(each):.2f}x" for each in found.values())] for case, found in ratios.items()]
    print_table(["Against `off`", *names[1:]], rows)


if __name__ == "__main__":
    main()
