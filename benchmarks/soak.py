"""Mixed requests against the server on loopback, from 16 clients: what became of them, and the process's memory."""

import argparse
import asyncio
import gc
import random
import socket
import sys
from collections import Counter
from pathlib import Path

import openai
import psutil
import uvicorn

from foredraft import Generator, create_app

SEEDS = range(7000, 7040)  # one for each kind of request
_CLIENTS = 16
_BAD = [{"top_p": 2}, {"n": 0}, {"prompt": "x " * 9000}, {"extra_body": {"unknown": 1}}]
_SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4}


def soak(generator: Generator, count: int) -> tuple[Counter[str], list[str]]:
    """The outcomes, and the memory after each fifth. An answer that differs from its solo run is "wrong"."""
    chance, kinds = random.Random(0), []
    for seed in SEEDS:
        prompt = "The same opening. " * chance.randrange(4) + f"Request {seed}"
        options = {"max_tokens": chance.randrange(1, 40), "temperature": chance.choice([0, 0.9]), "seed": seed}
        schema = _SCHEMA if seed % 5 == 0 else None
        extra = {"speculate": chance.choice(["auto", "off", "lookup", "recycle"])}
        extra |= {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}} if schema else {}
        expected = generator.generate(prompt, json_schema=schema, speculate="off", **options).text
        kinds.append((options | {"model": "any", "prompt": prompt, "extra_body": extra}, expected))

    async def send_until_read(client: openai.AsyncOpenAI, fields: dict) -> openai.types.Completion:
        """A full queue refuses a request before reading it, so a bad one learns its fault only once there is room."""
        while True:
            try:
                return await client.completions.create(**fields)
            except openai.RateLimitError:
                await asyncio.sleep(0.05)

    async def ask(client: openai.AsyncOpenAI) -> str:
        (asked, expected), way = chance.choice(kinds), chance.choice(["answered", "streamed"] * 3 + ["left", "bad"])
        try:
            if way == "left":
                async with await client.completions.create(**asked | {"max_tokens": 200}, stream=True) as events:
                    await anext(events)
                return way
            if way == "streamed":
                text = "".join([e.choices[0].text async for e in await client.completions.create(**asked, stream=True)])
            elif way == "bad":
                await send_until_read(client, asked | chance.choice(_BAD))
                return "wrong"
            else:
                text = (await client.completions.create(**asked)).choices[0].text
            return way if text == expected else "wrong"
        except openai.APIStatusError as error:
            await asyncio.sleep(0.05 * (error.status_code == 429))
            return str(error.status_code) if (error.status_code == 400) == (way == "bad") else "wrong"

    async def run(listener: socket.socket) -> tuple[Counter[str], list[str]]:
        server = uvicorn.Server(uvicorn.Config(create_app(generator), log_level="error"))
        serving, outcomes, memory = asyncio.create_task(server.serve([listener])), Counter(), []
        url, direct = (
            f"http://127.0.0.1:{listener.getsockname()[1]}/v1",
            openai.DefaultAsyncHttpxClient(trust_env=False),
        )
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:

            async def keep_asking(left) -> None:
                for _ in left:
                    outcomes.update([await ask(client)])

            for _ in range(5):
                left = iter(range(count // 5))
                await asyncio.gather(*(keep_asking(left) for _ in range(_CLIENTS)))
                gc.collect()
                memory.append(f"{psutil.Process().memory_info().rss / 1e6:.1f} MB, {sys.getallocatedblocks()} blocks")
        server.should_exit = True
        await serving
        return outcomes, memory

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return asyncio.run(run(listener))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with Generator(args.bundle, threads=1, max_queue=6) as generator:
        outcomes, memory = soak(generator, args.requests)
    print(f"{outcomes.total()} requests: {dict(outcomes)}", *memory, sep="\n")


if __name__ == "__main__":
    main()
