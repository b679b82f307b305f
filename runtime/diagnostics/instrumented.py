"""Generating with the insides in reach, for tracing, verifying and measuring. For one thread."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from ...engines.backend import Backend, Floats
from ...engines.bundle.manifest import GenerationDefaults
from ...engines.registry import find_backend
from ..decoding.draft import NeuralDrafter, Step
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from ..options import Options
from ..pipeline import Pipeline
from ..results import Chunk, Result
from ..text.prompts import Prompt
from .trace import Piece, Speller

_Wrapped = TypeVar("_Wrapped", bound=Backend)


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    result: Result
    steps: list[Step]  # the first is the prefill


class InstrumentedGenerator:
    """A generator for one thread that exposes its models and steps, for tracing, verifying and measuring.

    The methods that it shares with `Generator` mean the same here.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        backend: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        raises_draft_faults: bool = True,
        prompt_cache: Path | None = None,
        prompt_cache_bytes: int | None = None,
    ) -> None:
        """With `raises_draft_faults`, `generate` and `record` raise a drafter's error instead of ignoring it.

        A check or a measurement must not take a drafter that failed for one that had nothing to guess.
        """
        self._raises_draft_faults = raises_draft_faults
        self.pipeline = Pipeline(
            bundle,
            backend,
            threads,
            max_batch=1,
            context=context,
            prompt_cache=prompt_cache,
            prompt_cache_bytes=prompt_cache_bytes,
            spare_sequences=0,
        )
        self.bundle = self.pipeline.bundle
        self.backend = self.pipeline.backend

    @property
    def target(self) -> ModelRunner:
        return self.pipeline.first_sequence.target

    @property
    def sources(self) -> list[str]:
        """The names of this bundle's drafters."""
        proposer = self.pipeline.first_sequence.proposer
        neural = [proposer.neural.name] if proposer.neural else []
        return [*neural, *proposer.drafters]

    def device_bytes(self) -> int | None:
        """By how much a GPU's free memory has fallen since before loading. None where there is no telling."""
        kind = find_backend(self.backend)
        before = self.pipeline.free_memory_before
        now = None if kind.on_host else kind.free_memory()
        if before is None or now is None:
            return None
        return before - now

    def options(self, given: Mapping[str, object]) -> Options:
        """Return the `given` options with their defaults. Raises `ForedraftError` for any that `generate` refuses."""
        return self.pipeline.builder.options(given)

    def encode(self, prompt: Prompt, **options: object) -> list[int]:
        """The ids that `generate` would start from, even if the context is too small for them."""
        return self.pipeline.tokenize(prompt, options)

    def text_of(self, *tokens: int) -> str:
        return self.pipeline.tokenizer.spell(tokens)

    def generate(self, prompt: Prompt, **options: object) -> Result:
        return self._finish(self.pipeline.request(prompt, options))

    def stream(self, prompt: Prompt, **options: object) -> Iterator[Chunk]:
        return self.pipeline.dispatcher.chunks(self.pipeline.request(prompt, options), streamed=True)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        return self.pipeline.logits(token_ids)

    def record(self, prompt: Prompt, **options: object) -> Answer:
        """Generate an answer, and return its result with the prompt's ids and a record of every step."""
        request = self.pipeline.request(prompt, options)
        request.steps = []
        ids = list(request.prompt)
        return Answer(ids, self._finish(request), request.steps)

    def spell(self, answer: Answer) -> list[list[Piece]]:
        return list(map(Speller(self.pipeline.tokenizer.spell, answer.prompt).spell, answer.steps))

    def trace(self, prompt: Prompt, **options: object) -> Iterator[tuple[Chunk, list[Piece]]]:
        """Stream an answer, and yield each chunk with the text pieces of the step that made it."""
        request = self.pipeline.request(prompt, options)
        steps = request.steps = []
        speller = Speller(self.pipeline.tokenizer.spell, request.prompt)
        chunks = self.pipeline.dispatcher.chunks(request, streamed=True)
        return ((chunk, speller.spell(steps.pop(0)) if steps else []) for chunk in chunks)

    def drop_generation_defaults(self) -> None:
        """From now on, calls get no penalty, stop string, limit or ban from the bundle."""
        builder = self.pipeline.builder
        builder.text = msgspec.structs.replace(builder.text, generation=GenerationDefaults())

    def forget(self) -> None:
        """Make the next call prefill its whole prompt, and know no earlier answer."""
        self.pipeline.forget()

    def lend_backends(self) -> Mapping[str, Backend]:
        """Return the models' backends by role. The caller may overwrite their KV caches until the next call."""
        self.forget()
        return self.pipeline.models

    @contextmanager
    def through(
        self, wrap: Callable[[Backend, str], _Wrapped], wrap_head: Callable[[NeuralDrafter, _Wrapped], NeuralDrafter]
    ) -> Iterator[None]:
        """Within the block, run each model's passes through the wrapper that `wrap` makes of its backend and role.

        A head is instead wrapped as a whole, by `wrap_head`, which is also given the wrapped target.
        """
        own = self.pipeline.dispatcher
        backends = dict(self.lend_backends())
        target = backends["target"] = wrap(backends["target"], "target")
        if "model" in self.sources:
            backends["draft"] = wrap(backends["draft"], "draft")
        self.pipeline.decode_with(backends, wrap_head=lambda head: wrap_head(head, target))
        try:
            yield
        finally:
            self.pipeline.dispatcher = own

    def _finish(self, request: Request) -> Result:
        result = self.pipeline.finish(request)
        if request.draft_fault and self._raises_draft_faults:
            raise request.draft_fault
        return result

    def close(self) -> None:
        self.pipeline.close()

    def __enter__(self) -> "InstrumentedGenerator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
