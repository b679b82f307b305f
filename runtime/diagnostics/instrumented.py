"""A generator with its insides in reach, for tracing, verifying and measuring. For one thread."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ...engines.backend import Backend
from ...engines.bundle.reader import Bundle
from ...engines.registry import find_backend
from ..decoding.draft import NeuralDrafter, Step
from ..decoding.model_runner import ModelRunner
from ..generator import Generator
from ..options import Options, parse_options
from ..results import Chunk, Result
from ..text.prompts import Prompt
from .trace import Piece, Speller

_Wrapped = TypeVar("_Wrapped", bound=Backend)


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    result: Result
    steps: list[Step]  # the first is the prefill


class InstrumentedGenerator(Generator):
    def __init__(self, bundle: str | os.PathLike[str], backend: str | None = None, threads: int | None = None) -> None:
        super().__init__(bundle, backend, threads, max_batch=1)

    @property
    def bundle(self) -> Bundle:
        return self._bundle

    @property
    def backend(self) -> str:
        return self._backend_name

    @property
    def target(self) -> ModelRunner:
        return self._target

    @property
    def sources(self) -> list[str]:
        """The drafters that this bundle has."""
        return self._proposer.source_names

    def device_bytes(self) -> int | None:
        """By how much a GPU's free memory has fallen since before loading. None where there is no telling."""
        kind = find_backend(self.backend)
        free = None if kind.on_host else kind.free_memory()
        return None if free is None or self._free_before is None else self._free_before - free

    def options(self, given: Mapping[str, object]) -> Options:
        """As they would be carried out. Raises ForedraftError as `generate` would."""
        return self._proposer.check(parse_options(given, self._text.sampling))

    def encode(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would start from, however many they are."""
        return self._encode(prompt, self.options(options)).ids

    def text_of(self, *tokens: int) -> str:
        return self._tokenizer.spell(tokens)

    def record(self, prompt: Prompt, **options: object) -> Answer:
        """As `generate`."""
        request = self._request(prompt, options)
        ids, request.steps = list(request.tokens), []
        return Answer(ids, self._finish(request), request.steps)

    def spell(self, answer: Answer) -> list[list[Piece]]:
        return list(map(Speller(self._tokenizer.spell, answer.prompt).spell, answer.steps))

    def trace(self, prompt: Prompt, **options: object) -> Iterator[tuple[Chunk, list[Piece]]]:
        """As `stream`."""
        request = self._request(prompt, options)
        speller, request.steps = Speller(self._tokenizer.spell, request.tokens), []
        steps = request.steps
        chunks = self._dispatcher.chunks(request, streamed=True)
        return ((chunk, speller.spell(steps.pop(0)) if steps else []) for chunk in chunks)

    def forget(self) -> None:
        """Make the next call read its whole prompt, and know no earlier answer."""
        self._target.forget()
        self._proposer.forget()

    def lend_backends(self) -> Mapping[str, Backend]:
        """By role. Their caches may be overwritten until the next call."""
        self.forget()
        return self._models

    @contextmanager
    def through(
        self, wrap: Callable[[Backend, str], _Wrapped], wrap_head: Callable[[NeuralDrafter, _Wrapped], NeuralDrafter]
    ) -> Iterator[None]:
        """Within this, every pass of a model goes through what `wrap` makes of its backend and its role.

        A head is wrapped as a whole instead, given the wrapped target.
        """
        own = self._dispatcher, self._target, self._proposer
        backends = {**self.lend_backends()}
        backends["target"] = target = wrap(backends["target"], "target")
        if "model" in self.sources:
            backends["draft"] = wrap(backends["draft"], "draft")
        self._decode_with(backends, target.limits.context, max_queue=0)
        if "head" in self.sources:
            self._proposer.wrap_neural(lambda head: wrap_head(head, target))
        try:
            yield
        finally:
            self._dispatcher, self._target, self._proposer = own
