"""A loaded bundle, from prompt to result. `Generator`, the server and the diagnostics each hold one."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..engines.backend import Backend, Floats
from ..engines.bundle.memory_plan import check_caches_fit
from ..engines.bundle.reader import open_bundle
from ..engines.registry import check_runs, find_backend
from ..errors import ForedraftError
from .assembly import WrapHead, assemble
from .decoding.request import Request
from .options import Options, parse_options
from .results import Result
from .scheduling.dispatcher import Dispatcher
from .scheduling.sequence_slot import SequenceSlot
from .speculation.sources import checked_speculation
from .speculation.verify_cost import Clock, VerifyCost
from .text.chat_template import ChatTemplate
from .text.grammar import Grammars
from .text.prompts import EncodedPrompt, Prompt, checked_ids, encode_prompt
from .text.tokenizer import Tokenizer

DEFAULT_QUEUE = 1024

_MOST_THREADS = 1024
_MOST_SEQUENCES = 256


class Pipeline:
    """Takes the arguments of `Generator`, and checks them."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        backend: str | None = None,
        threads: int | None = None,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        max_queue: int = DEFAULT_QUEUE,
    ) -> None:
        if not isinstance(bundle, str | os.PathLike):
            raise ForedraftError(f"The bundle is {bundle!r}: expected the path of a bundle folder.")
        if threads is not None:
            _check_count("threads", threads, 1, _MOST_THREADS)
        if max_batch is not None:
            _check_count("max_batch", max_batch, 1, _MOST_SEQUENCES)
        _check_count("max_queue", max_queue, 0)
        self._max_queue = max_queue

        self.bundle = open_bundle(Path(os.path.expanduser(bundle)))  # noqa: PTH111  (Path's may raise)
        manifest = self.bundle.manifest
        self.backend = manifest.backend if backend is None else backend
        self.free_memory_before = check_runs(self.backend, self.bundle)
        kind = find_backend(self.backend)
        sequences = max_batch or kind.default_batch
        self._cache_tokens = self._cache_budget(sequences, cache_tokens)

        text = manifest.text
        self.tokenizer = Tokenizer(self.bundle.read_text(text.tokenizer), str(self.bundle.folder))
        self.grammars = Grammars(self.tokenizer, manifest.target.geometry.vocabulary, text.end_tokens)
        templates = {name: self.bundle.read_text(file) for name, file in text.chat_templates.items()}
        self.template = ChatTemplate(templates, text.special_tokens)

        self._opened = ExitStack()
        self.models = self._opened.enter_context(kind.open(self.bundle, threads, sequences))  # by role
        self.limits = self.models["target"].limits
        self.decode_with(self.models)

    @property
    def first_sequence(self) -> SequenceSlot:
        """The only one, where `max_batch` is 1."""
        return self.dispatcher.scheduler.sequences[0]

    def decode_with(
        self, models: Mapping[str, Backend], clock: Clock | None = None, wrap_head: WrapHead | None = None
    ) -> None:
        """Start a new `dispatcher`, which has learned nothing, on these models or on wrappers around them."""
        scheduler = assemble(self.bundle, self.tokenizer, models, self._cache_tokens, wrap_head)
        verify_cost = VerifyCost(self.limits.widest_pass, clock or time.perf_counter)
        self.dispatcher = Dispatcher(scheduler, verify_cost, self._max_queue)

    def options(self, given: Mapping[str, object]) -> Options:
        """The options as they will be carried out. Raises ForedraftError for bad ones."""
        options = parse_options(given, self.bundle.manifest.text.sampling)
        neural = self.first_sequence.proposer.neural
        return checked_speculation(options, neural.name if neural else None, self.limits.widest_pass)

    def encode(self, prompt: Prompt, options: Options) -> EncodedPrompt:
        return encode_prompt(prompt, options, self.tokenizer, self.template, self.limits.vocabulary)

    def request(self, prompt: Prompt, given: Mapping[str, object]) -> Request:
        """A request for the `dispatcher`. All bad input is refused here."""
        called_at = time.perf_counter()
        self.dispatcher.require_open()
        options = self.options(given)
        encoded = self.encode(prompt, options)
        grammar = None if options.json_schema is None else self.grammars.compile(options.json_schema)
        end_tokens = self.bundle.manifest.text.end_tokens
        return Request(encoded, options, self.limits, end_tokens, self.tokenizer.decode, called_at, grammar)

    def finish(self, request: Request) -> Result:
        """Run the request to its end."""
        (whole,) = self.dispatcher.chunks(request, streamed=False)
        return request.result(whole)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        ids = checked_ids(token_ids, self.limits.vocabulary)
        if len(ids) > self.limits.context:
            raise ForedraftError(
                f"{len(ids)} tokens don't fit the context of {self.limits.context}. Give fewer, or export again with "
                "a larger `--context`."
            )
        with self.dispatcher.between_passes():
            return self.dispatcher.scheduler.borrow(len(ids)).all_logits(ids)

    def forget(self) -> None:
        """Make the next calls prefill their whole prompts, and know no earlier answer."""
        with self.dispatcher.between_passes():
            for seq in self.dispatcher.scheduler.sequences:
                seq.target.forget()
                seq.proposer.forget()

    def close(self) -> None:
        self.dispatcher.close(self._opened.close)

    def _cache_budget(self, sequences: int, cache_tokens: int | None) -> int:
        """The tokens that all KV caches may hold together. Raises ForedraftError if the memory isn't there."""
        kind = find_backend(self.backend)
        context = self.bundle.manifest.target.geometry.context
        if cache_tokens is not None:
            _check_count("cache_tokens", cache_tokens, context)
        budget = sequences * context
        if kind.on_host:  # there they take memory as they fill, and on a device from the start
            budget = min(cache_tokens or context, budget)
        if not kind.compiled:  # engines take as many sequences as fit
            check_caches_fit(self.bundle.manifest, self.free_memory_before, budget)
        return budget


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        expected = f"from {least} to {most}" if most else f"of {least} or more"
        raise ForedraftError(f"{name}={value!r} is not valid: expected a whole number {expected}.")
