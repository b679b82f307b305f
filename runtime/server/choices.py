"""Running all that one HTTP request asks for: `n` choices for each of its prompts."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from ..decoding.request import Request
from ..pipeline import Pipeline
from ..request_builder import Compiled
from ..results import Chunk
from ..scheduling.dispatcher import Reservation

Numbered = tuple[int, Chunk]  # with its choice's index


class Choices:
    """Runs all the choices of one HTTP request.

    Together they hold one place in the queue, and no more of them run at once than fit in a batch.
    """

    def __init__(
        self, pipeline: Pipeline, first: Request, compiled: Compiled, n: int, reservation: Reservation
    ) -> None:
        self._pipeline = pipeline
        self._first = first
        self._compiled = compiled
        self._n = n
        self._reservation = reservation
        self._count = n * len(compiled.calls)

    async def stream(self) -> AsyncGenerator[Numbered, None]:
        if self._count == 1:
            async with aclosing(self._pipeline.dispatcher.achunks(self._first, True, self._reservation)) as chunks:
                async for chunk in chunks:
                    yield 0, chunk
            return

        news: asyncio.Queue[Numbered | Exception] = asyncio.Queue(1)
        indices = iter(range(self._count))
        prefilled = [asyncio.Event() for _ in self._compiled.calls]

        async def work() -> None:
            try:
                for index in indices:
                    await self._run(index, prefilled[index // self._n], news)
            except Exception as error:
                await news.put(error)

        workers = [asyncio.create_task(work()) for _ in range(min(self._count, self._pipeline.limits.sequences))]
        try:
            unfinished = self._count
            while unfinished:
                found = await news.get()
                if isinstance(found, Exception):
                    raise found
                unfinished -= bool(found[1].finish_reason)
                yield found
        finally:
            for worker in workers:
                worker.cancel()

    async def whole(self) -> list[Chunk]:
        """Run every choice to its end, and return one chunk for each, with its whole output."""
        if self._count == 1:
            async with aclosing(self._pipeline.dispatcher.achunks(self._first, False, self._reservation)) as chunks:
                return [await anext(chunks)]
        parts: list[list[Chunk]] = [[] for _ in range(self._count)]
        async with aclosing(self.stream()) as numbered:
            async for index, chunk in numbered:
                parts[index].append(chunk)
        return [_joined(chunks) for chunks in parts]

    async def _run(self, index: int, prefilled: asyncio.Event, news: "asyncio.Queue[Numbered | Exception]") -> None:
        """Run choice `index`, and put its chunks on `news`.

        A prompt's further choices start once its first has a token, so that they find the prompt in a KV cache.
        """
        pipeline = self._pipeline
        prompt, choice = divmod(index, self._n)
        if choice:
            await prefilled.wait()
        request = self._first
        if index:
            request = await pipeline.preparers.run(
                "quick", lambda check: pipeline.builder.request(self._compiled, prompt, choice)
            )
        async with aclosing(pipeline.dispatcher.achunks(request, True, self._reservation)) as chunks:
            async for chunk in chunks:
                prefilled.set()
                await news.put((index, chunk))


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    last = chunks[-1]
    return replace(
        last,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=None if last.logprobs is None else [entry for chunk in chunks for entry in chunk.logprobs or ()],
        prompt_logprobs=chunks[0].prompt_logprobs,
    )
