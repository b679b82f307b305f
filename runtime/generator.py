"""The public entry point of the runtime."""

import asyncio
import os
from collections import abc
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

from ..engines.backend import Floats
from .pipeline import DEFAULT_QUEUE, Pipeline, check_drain
from .request_builder import Call
from .results import Chunk, Result
from .text.prompts import Prompt, is_long

_Self = TypeVar("_Self", bound="Generator")


class Generator:
    """Generates text from a bundle, for any number of threads and tasks. docs/api.md lists the options.

    `bundle` is a folder, or the Hugging Face id of a model that `foredraft run` has cached.
    `backend` defaults to the one that the bundle was exported for, and `threads` to the physical cores. Up to
    `max_batch` requests run together, within KV caches of `cache_tokens` in all, and `max_queue` more may wait.
    `context` may be less than the bundle's, to save memory. `prompt_cache` is a folder that keeps prompts across
    restarts, in at most `prompt_cache_bytes`.
    Every error that a caller can cause is a `ForedraftError`, after which the generator still works.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        backend: str | None = None,
        threads: int | None = None,
        *,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        max_queue: int = DEFAULT_QUEUE,
        context: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_bytes: int | None = None,
    ) -> None:
        self._pipeline = Pipeline(
            bundle, backend, threads, max_batch, cache_tokens, max_queue, context, prompt_cache, prompt_cache_bytes
        )

    @property
    def name(self) -> str:
        """The target model's name."""
        return self._pipeline.name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        return self._pipeline.limits.context

    @property
    def takes_images(self) -> bool:
        """Whether a chat's messages may hold images."""
        return self._pipeline.encoder is not None

    def tokenize(self, prompt: Prompt, **options: object) -> list[int]:
        """Return the token ids that `generate` would start from, even if the context is too small for them."""
        return self._pipeline.tokenize(prompt, options)

    def generate(self, prompt: Prompt, **options: object) -> Result:
        """Continue `prompt`: raw text, a list of chat messages, or a list of token ids."""
        return self._pipeline.finish(self._pipeline.request(prompt, options))

    def stream(self, prompt: Prompt, **options: object) -> abc.Generator[Chunk, None, None]:
        """Continue `prompt`, and yield the output as it is made, in one `Chunk` for each decoding step.

        It takes the same arguments as `generate`. Bad input is refused by this call, before the first chunk is asked
        for.
        """
        request = self._pipeline.request(prompt, options)
        return self._pipeline.dispatcher.chunks(request, streamed=True)

    async def agenerate(self, prompt: Prompt, **options: object) -> Result:
        """Continue `prompt` and return the whole result, without blocking the event loop.

        It takes the same arguments as `generate`. Cancelling it ends the request.
        """
        dispatcher = self._pipeline.dispatcher
        with dispatcher.reserve() as reservation:
            request, _ = await self._pipeline.arequest(lambda: Call([prompt], options), is_long(prompt, options))
            async with aclosing(dispatcher.achunks(request, streamed=False, reservation=reservation)) as chunks:
                return request.result(await anext(chunks))

    def astream(self, prompt: Prompt, **options: object) -> AsyncGenerator[Chunk, None]:
        """Continue `prompt`, and yield the output's chunks to `async for`. It takes the same arguments as `stream`."""
        request = self._pipeline.request(prompt, options)
        return self._pipeline.dispatcher.achunks(request, streamed=True)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The target's raw logits after each token: float32 [tokens, vocabulary]."""
        return self._pipeline.logits(token_ids)

    def close(self, drain: float = 0) -> None:
        """Take no new call, give those under way `drain` seconds to finish, and free the models and their KV caches.

        A call that has not finished by then ends in a `ClosedError`. Closing twice is harmless.
        """
        self._pipeline.close(drain)

    async def aclose(self, drain: float = 0) -> None:
        """Close the generator without blocking the event loop, giving calls under way `drain` seconds to finish.

        If this is cancelled, the generator still closes.
        """
        check_drain(drain)
        self._pipeline.dispatcher.stop_taking_calls()
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.close, drain))

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def pipeline_of(generator: Generator) -> Pipeline:
    """Return the pipeline inside `generator`. The server uses this to share a generator that the application owns."""
    return generator._pipeline
