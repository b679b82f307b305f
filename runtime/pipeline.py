"""A loaded bundle, from prompt to result. `Generator`, the server and the diagnostics each hold one."""

import ctypes
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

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
from .scheduling.preparation import Preparers
from .scheduling.sequence_slot import SequenceSlot
from .speculation.sources import checked_speculation
from .speculation.verify_cost import Clock, VerifyCost
from .text.chat_template import ChatTemplate
from .text.grammar import Grammars
from .text.prompt_limits import Check, PromptLimits, always_wanted
from .text.prompts import EncodedPrompt, Prompt, PromptEncoder, checked_ids, count_ids
from .text.schema_limits import as_json, is_plain
from .text.tokenizer import Tokenizer

DEFAULT_QUEUE = 1024

_MOST_THREADS = 1024
_MOST_SEQUENCES = 256
_FORKED = (
    "This generator came through `fork` from a process that was in the middle of a pass, or that ran it on a GPU. "
    "Create the generator after the fork, or start processes with `spawn`."
)

Call = tuple[Prompt, Mapping[str, object]]  # a prompt and its options, as they were given


class _Checked(NamedTuple):
    """A call with all done but compiling its schema."""

    prompt: EncodedPrompt
    options: Options
    schema: str | None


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

        self.text = text = manifest.text
        self.tokenizer = Tokenizer(
            self.bundle.read_text(text.tokenizer), str(self.bundle.folder), text.splits_special_tokens
        )
        self.grammars = Grammars(self.tokenizer, manifest.target.geometry.vocabulary, text.end_tokens)
        templates = {name: self.bundle.read_text(file) for name, file in text.chat_templates.items()}
        self.template = ChatTemplate(templates, text.special_tokens)
        self.encoder = PromptEncoder(self.tokenizer, self.template, text, manifest.target.geometry.vocabulary)

        self._opened = ExitStack()
        self.models = self._opened.enter_context(kind.open(self.bundle, threads, sequences))  # by role
        self.limits = self.models["target"].limits
        self.decode_with(self.models)
        self.preparers = Preparers(self.dispatcher.require_open)
        _LOADED.add(self)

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
        options = parse_options(given, self.text.sampling, self.text.generation)
        neural = self.first_sequence.proposer.neural
        return checked_speculation(options, neural.name if neural else None, self.limits.widest_pass)

    def request(self, prompt: Prompt, given: Mapping[str, object]) -> Request:
        """A request for the `dispatcher`. All bad input is refused here."""
        called_at = time.perf_counter()
        self.dispatcher.require_open()
        return self._compile(self._check((prompt, given), always_wanted), called_at, always_wanted)

    async def arequest(self, read_call: Callable[[], Call], is_long: bool) -> Request:
        """As `request`, on other threads. Cancelling it ends their work."""
        called_at = time.perf_counter()

        def prepare(check: Check) -> Request | _Checked:
            call = self._check(read_call(), check)
            if call.schema is None or is_plain(call.schema):
                return self._compile(call, called_at, check)
            return call

        prepared = await self.preparers.run("long" if is_long else "quick", prepare)
        if isinstance(prepared, Request):
            return prepared
        return await self.preparers.run("schema", partial(self._compile, prepared, called_at))

    def finish(self, request: Request) -> Result:
        """Run the request to its end."""
        (whole,) = self.dispatcher.chunks(request, streamed=False)
        return request.result(whole)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        if (count := count_ids(token_ids)) > self.limits.context:
            raise ForedraftError(
                f"{count} tokens don't fit the context of {self.limits.context}. Give fewer, or export again with "
                "a larger `--context`."
            )
        ids = checked_ids(token_ids, self.limits.vocabulary)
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
        self.preparers.close()

    def after_fork(self) -> None:
        """The child lacks the threads that freeing the models would wait for, so it never frees them, even at exit."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._opened, self.models)))
        self._opened = ExitStack()
        self.dispatcher.after_fork(find_backend(self.backend).on_host, _FORKED)
        self.preparers = Preparers(self.dispatcher.require_open)

    def _check(self, call: Call, check: Check) -> _Checked:
        prompt, given = call
        options = self.options(given)
        schema = None if options.json_schema is None else as_json(options.json_schema)
        limits = PromptLimits(self.limits.context)
        encoded = self.encoder.encode(prompt, options, limits, check)
        if len(encoded.ids) >= limits.context:
            raise limits.too_long(len(encoded.ids))
        return _Checked(encoded, options, schema)

    def _compile(self, call: _Checked, called_at: float, check: Check) -> Request:
        grammar = None if call.schema is None else self.grammars.compile(call.schema, check)
        return Request(call.prompt, call.options, self.limits, self.text, self.tokenizer, called_at, grammar)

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
            check_caches_fit(self.bundle.manifest, self.free_memory_before, budget, sequences)
        return budget


_LOADED: WeakSet[Pipeline] = WeakSet()


def _after_fork() -> None:
    for pipeline in _LOADED:
        pipeline.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        expected = f"from {least} to {most}" if most else f"of {least} or more"
        raise ForedraftError(f"{name}={value!r} is not valid: expected a whole number {expected}.")
