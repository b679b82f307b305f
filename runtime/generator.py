"""The public entry point of the runtime."""

import asyncio
import os
import time
from collections import abc
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import TypeVar

from ..engines.backend import Backend, Floats
from ..engines.bundle.memory_plan import check_caches_fit
from ..engines.bundle.reader import open_bundle
from ..engines.registry import check_runs, find_backend
from ..errors import ForedraftError
from .assembly import assemble
from .decoding.request import Request
from .options import Options, parse_options
from .results import Chunk, Result
from .text.chat_template import ChatTemplate
from .text.grammar import Grammars
from .text.prompts import EncodedPrompt, Prompt, checked_ids, encode_prompt
from .text.tokenizer import Tokenizer

_MOST_THREADS = 1024
_MOST_SEQUENCES = 256
_Self = TypeVar("_Self", bound="Generator")


class Generator:
    """Generates text from a bundle, for any number of threads and tasks. docs/api.md lists the options.

    `backend` defaults to the one that the bundle was exported for, and `threads` to the physical cores. Up to
    `max_batch` requests run together, within caches of `cache_tokens` in all, and `max_queue` more may wait.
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
        max_queue: int = 1024,
    ) -> None:
        if not isinstance(bundle, str | os.PathLike):
            raise ForedraftError(f"The bundle is {bundle!r}: expected the path of a bundle folder.")
        for argument, value, most in (("threads", threads, _MOST_THREADS), ("max_batch", max_batch, _MOST_SEQUENCES)):
            if value is not None:
                _check_count(argument, value, 1, most)
        _check_count("max_queue", max_queue, 0)
        self._bundle = opened = open_bundle(Path(os.path.expanduser(bundle)))  # noqa: PTH111  (Path's may raise)
        self._backend_name = name = opened.manifest.backend if backend is None else backend
        self._free_before = check_runs(name, opened)

        kind, sizes = find_backend(name), opened.manifest.target.geometry
        sequences = max_batch or kind.default_batch
        if cache_tokens is not None:
            _check_count("cache_tokens", cache_tokens, sizes.context)
        # The host's caches take memory as they fill, and a device's from the start.
        whole = sequences * sizes.context
        budget = min(cache_tokens or sizes.context, whole) if kind.on_host else whole
        if not kind.compiled:  # engines take as many lanes as fit
            check_caches_fit(opened.manifest, self._free_before, budget)

        self._text = text = opened.manifest.text
        self._tokenizer = Tokenizer(opened.read_text(text.tokenizer), str(opened.folder))
        self._grammars = Grammars(self._tokenizer, sizes.vocabulary, text.end_tokens)
        templates = {name: opened.read_text(file) for name, file in text.chat_templates.items()}
        self._template = ChatTemplate(templates, text.special_tokens)

        self._opened = ExitStack()
        self._models = self._opened.enter_context(kind.open(opened, threads, sequences))
        self._decode_with(self._models, budget, max_queue)

    def generate(self, prompt: Prompt, **options: object) -> Result:
        """Continue `prompt`: raw text, a list of chat messages, or a list of token ids."""
        return self._finish(self._request(prompt, options))

    def stream(self, prompt: Prompt, **options: object) -> abc.Generator[Chunk, None, None]:
        """As `generate`, a chunk a step. Bad input is refused here, before the first chunk is asked for."""
        return self._dispatcher.chunks(self._request(prompt, options), streamed=True)

    async def agenerate(self, prompt: Prompt, **options: object) -> Result:
        """As `generate`, without blocking the event loop. Cancelling it ends the request."""
        request = await asyncio.to_thread(self._request, prompt, options)
        async with aclosing(self._dispatcher.achunks(request, streamed=False)) as chunks:
            return _result(request, await anext(chunks))

    def astream(self, prompt: Prompt, **options: object) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for `async for`."""
        return self._dispatcher.achunks(self._request(prompt, options), streamed=True)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The target's raw logits after each token: float32 [tokens, vocabulary]."""
        limits = self._target.limits
        ids = checked_ids(token_ids, limits.vocabulary)
        if len(ids) > limits.context:
            raise ForedraftError(
                f"{len(ids)} tokens don't fit the context of {limits.context}. Give fewer, or export again with a "
                "larger `--context`."
            )
        with self._dispatcher.between_passes():
            return self._dispatcher.scheduler.borrow(len(ids)).all_logits(ids)

    def close(self) -> None:
        """Free the models and their caches. Calls that are under way end in an error. Closing twice is harmless."""
        self._dispatcher.close(self._opened.close)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode_with(self, models: Mapping[str, Backend], cache_tokens: int, max_queue: int) -> None:
        self._dispatcher = assemble(self._bundle, self._tokenizer, models, cache_tokens, max_queue)
        first = self._dispatcher.scheduler.sequences[0]
        self._target, self._proposer = first.target, first.proposer

    def _request(self, prompt: Prompt, given: Mapping[str, object]) -> Request:
        called_at = time.perf_counter()
        self._dispatcher.require_open()
        options = self._proposer.check(parse_options(given, self._text.sampling))
        encoded, limits = self._encode(prompt, options), self._target.limits
        grammar = None if options.json_schema is None else self._grammars.compile(options.json_schema)
        return Request(encoded, options, limits, self._text.end_tokens, self._tokenizer.decode, called_at, grammar)

    def _encode(self, prompt: Prompt, options: Options) -> EncodedPrompt:
        return encode_prompt(prompt, options, self._tokenizer, self._template, self._target.limits.vocabulary)

    def _finish(self, request: Request) -> Result:
        (whole,) = self._dispatcher.chunks(request, streamed=False)
        return _result(request, whole)


def _result(request: Request, whole: Chunk) -> Result:
    return Result(whole.text, whole.token_ids, whole.finish_reason or "length", whole.logprobs, request.stats())


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        expected = f"from {least} to {most}" if most else f"of {least} or more"
        raise ForedraftError(f"{name}={value!r} is not valid: expected a whole number {expected}.")
