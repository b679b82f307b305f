"""A loaded bundle, from prompt to result. `Generator`, the server and the diagnostics each hold one."""

import ctypes
import numbers
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from ..engines.backend import Backend, Floats
from ..engines.bundle.memory_plan import SHARE_FOR_CACHES, bytes_to_keep, default_context, spare_tokens
from ..engines.bundle.paging import SPARE_SEQUENCES
from ..engines.registry import cache_identity, check_batch_fits, check_runs, find_backend, to_load
from ..engines.vision.encoder import Encoder
from ..errors import ContextError, ForedraftError
from .assembly import WrapHead, assemble
from .decoding.passes import Clock
from .decoding.request import Request
from .images.reader import ImageReader
from .model_cache.hub_ids import open_path_or_id
from .request_builder import Call, Checked, Compiled, RequestBuilder
from .results import Result
from .scheduling.dispatcher import Dispatcher
from .scheduling.log_records import log_load
from .scheduling.prefix_cache import CacheBudget
from .scheduling.preparation import Preparers
from .scheduling.prompt_folder import PromptFolder
from .scheduling.sequence_slot import SequenceSlot
from .scheduling.stored_prompt import PromptStore
from .speculation.verify_cost import VerifyCost
from .text.prompt_limits import Check
from .text.prompts import Prompt, checked_ids, count_ids
from .text.tokenizer import Tokenizer

DEFAULT_QUEUE = 1024

_MOST_THREADS = 1024
_MOST_SEQUENCES = 256
_NO_PROMPT_CACHE = (
    "`prompt_cache` works on `cpu`, and on the CUDA kernels for a model without recurrent layers. Leave it out for "
    "this bundle and backend."
)
_FORKED = (
    "This generator came through `fork` from a process that was in the middle of a pass, or that ran it on a GPU. "
    "Create the generator after the fork, or start processes with `spawn`."
)


class Pipeline:
    """Loads a bundle, and owns its models, tokenizer, request builder and dispatcher.

    It takes the arguments of `Generator`, and checks them.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        backend: str | None = None,
        threads: int | None = None,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        max_queue: int = DEFAULT_QUEUE,
        context: int | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_bytes: int | None = None,
        spare_sequences: int = SPARE_SEQUENCES,
        shares_weights: bool = True,
    ) -> None:
        started = time.perf_counter()
        if not isinstance(bundle, str | os.PathLike):
            raise ForedraftError(f"The bundle is {bundle!r}: expected the path of a bundle folder.")
        if threads is not None:
            _check_count("threads", threads, 1, _MOST_THREADS)
        if max_batch is not None:
            _check_count("max_batch", max_batch, 1, _MOST_SEQUENCES)
        _check_count("max_queue", max_queue, 0)
        self._max_queue = max_queue
        if not isinstance(prompt_cache, str | os.PathLike | None) or prompt_cache == "":
            raise ForedraftError(f"prompt_cache={prompt_cache!r} is not valid: expected the path of a folder.")
        if prompt_cache_bytes is not None:
            _check_count("prompt_cache_bytes", prompt_cache_bytes, 1)

        found = open_path_or_id(bundle, backend, context)
        self.backend = found.manifest.backend if backend is None else backend
        self.bundle = replace(to_load(self.backend, found), shares_weights=shares_weights)
        manifest = self.bundle.manifest
        self.name = manifest.target.source
        used = _checked_context(context, manifest.target.geometry.context)
        self.free_memory_before = check_runs(self.backend, self.bundle, used)
        if used is None:
            used = default_context(manifest, self.free_memory_before)
            # The default context shrinks to fit `cache_tokens`.
            if manifest.target.geometry.paging and type(cache_tokens) is int:
                used = min(used, max(cache_tokens, 2))
        kind = find_backend(self.backend)
        sequences = max_batch or kind.batch_for(manifest, self.free_memory_before, used)
        self._budget = self._cache_budget(used, sequences, cache_tokens)._replace(spare_sequences=spare_sequences)
        self._store = None
        if prompt_cache is not None:
            self._store = PromptStore(
                PromptFolder(prompt_cache, prompt_cache_bytes), cache_identity(self.backend, manifest)
            )

        text = manifest.text
        with ExitStack() as opened:
            with self.bundle.loading():
                self.tokenizer = Tokenizer(
                    self.bundle.read_text(text.tokenizer), str(self.bundle.folder), text.splits_special_tokens
                )
                self.models = opened.enter_context(kind.open(self.bundle, threads, sequences))  # by role
                self.limits = self.models["target"].limits
                if self._store and not self.models["target"].storage:
                    raise ForedraftError(_NO_PROMPT_CACHE)
                if used != manifest.target.geometry.context:
                    self.limits = replace(self.limits, context=used)
                self.decode_with(self.models)
                neural = self.first_sequence.proposer.neural
                self.encoder = self._images = None
                if manifest.vision and (geometry := manifest.target.geometry.images):
                    self.encoder = Encoder(self.bundle, kind.hold_encoder(self.bundle, threads, self.models["target"]))
                    self._images = ImageReader(manifest.vision, geometry.has_axes, self.tokenizer, self.encoder)
                    opened.callback(self.encoder.close)
                    opened.callback(self._images.forget)
                self.builder = RequestBuilder(
                    self.bundle, self.tokenizer, self.limits, neural.name if neural else None, self._images
                )
            self._opened = opened.pop_all()
        self.preparers = Preparers(self.dispatcher.require_open)
        _LOADED.add(self)
        log_load(self.name, self.backend, manifest.target.precision, self.limits.context, time.perf_counter() - started)

    @property
    def first_sequence(self) -> SequenceSlot:
        """The first sequence slot. It is the only one if `max_batch` is 1 and there are no `spare_sequences`."""
        return self.dispatcher.scheduler.sequences[0]

    def decode_with(
        self, models: Mapping[str, Backend], clock: Clock | None = None, wrap_head: WrapHead | None = None
    ) -> None:
        """Start a new `dispatcher`, which has learned nothing, on these models or on wrappers around them."""
        scheduler = assemble(self.bundle, self.tokenizer, models, self._budget, self._store, wrap_head)
        verify_cost = VerifyCost(self.limits.widest_pass, clock or time.perf_counter)
        self.dispatcher = Dispatcher(scheduler, verify_cost, self._max_queue)

    def tokenize(self, prompt: Prompt, given: Mapping[str, object]) -> list[int]:
        return self.builder.tokenize(Call([prompt], given))

    def request(self, prompt: Prompt, given: Mapping[str, object]) -> Request:
        """Check and encode a call, and return its request for the `dispatcher`. All bad input is refused here."""
        called_at = time.perf_counter()
        builder = self.builder
        with self.dispatcher.taking_call():
            request = builder.request(builder.compile(builder.check(Call([prompt], given), called_at)))
            self.dispatcher.expect(request)
        return request

    async def arequest(self, read_call: Callable[[], Call], is_long: bool) -> tuple[Request, Compiled]:
        """Check, encode and compile the call that `read_call` returns, on other threads.

        Returns the call's first request, and the compiled call from which the `builder` makes any others. Cancelling it
        ends the threads' work.
        """
        called_at = time.perf_counter()

        def finish(checked: Checked, check: Check) -> tuple[Request, Compiled]:
            compiled = self.builder.compile(checked, check)
            return self.builder.request(compiled), compiled

        def prepare(check: Check) -> tuple[Request, Compiled] | Checked:
            checked = self.builder.check(read_call(), called_at, check)
            return finish(checked, check) if checked.is_quick_to_compile else checked

        prepared = await self.preparers.run("long" if is_long else "quick", prepare)
        if isinstance(prepared, Checked):
            return await self.preparers.run("schema", partial(finish, prepared))
        return prepared

    def finish(self, request: Request) -> Result:
        """Run the request to its end."""
        (whole,) = self.dispatcher.chunks(request, streamed=False)
        return request.result(whole)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        if (count := count_ids(token_ids)) > self.limits.context:
            raise ContextError(
                f"{count} tokens don't fit the context of {self.limits.context}. Give fewer, or export again with "
                "a larger `--context`.",
                count,
                self.limits.context,
            )
        ids = checked_ids(token_ids, self.limits.vocabulary)
        with self.dispatcher.taking_call(), self.dispatcher.between_passes():
            return self.dispatcher.scheduler.borrow(len(ids)).all_logits(ids)

    def forget(self) -> None:
        """Drop cached prompts, answers and images from memory, so that the next calls prefill their whole prompts."""
        with self.dispatcher.between_passes():
            if self._images:
                self._images.forget()
            for seq in self.dispatcher.scheduler.sequences:
                seq.target.forget()
                seq.proposer.forget()

    def close(self, drain: float = 0) -> None:
        """Take no new call, give those under way `drain` seconds to finish, and free the models."""
        check_drain(drain)
        try:
            self.dispatcher.drain(drain)
        finally:
            self.dispatcher.close(self._opened.close)
            self.preparers.close()

    def after_fork(self) -> None:
        """Reset the pipeline in a forked child. It closes if it was in a pass at the fork, or runs on a GPU.

        The child lacks the threads that freeing the models would wait for, so it never frees them, even at exit.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._opened, self.models)))
        self._opened = ExitStack()
        if self._images:
            self._images.forget()
        self.dispatcher.after_fork(find_backend(self.backend).on_host, _FORKED)
        self.preparers = Preparers(self.dispatcher.require_open)

    def _cache_budget(self, used: int, sequences: int, cache_tokens: int | None) -> CacheBudget:
        """Return what all KV caches may hold together, given that one request may have `used` tokens.

        Raises `ForedraftError` if there is not enough memory for that.
        """
        kind = find_backend(self.backend)
        manifest = kind.as_run(self.bundle.manifest)
        context = used if kind.caches_grow(manifest) else manifest.target.geometry.context
        if cache_tokens is not None:
            _check_count("cache_tokens", cache_tokens, used)
        budget = sequences * context
        free = self.free_memory_before
        if kind.caches_grow(manifest):
            spare = spare_tokens(manifest, free, context, sequences) or 0
            wanted = cache_tokens or context + int(SHARE_FOR_CACHES * spare)
            budget = wanted if manifest.target.geometry.paging and cache_tokens else min(wanted, budget)
        if not kind.compiled:  # engines take as many sequences as fit
            check_batch_fits(self.backend, self.bundle, free, budget, sequences, context)
        return CacheBudget(budget, bytes_to_keep(manifest, free, sequences, cache_tokens))


_LOADED: WeakSet[Pipeline] = WeakSet()


def _after_fork() -> None:
    for pipeline in _LOADED:
        pipeline.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def check_drain(seconds: object) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) >= 0:
        raise ForedraftError(f"drain={seconds!r} is not valid: expected a number of seconds, 0 or more.")


def _checked_context(asked: int | None, exported: int) -> int | None:
    if asked is None:
        return None
    _check_count("context", asked, 2)
    if asked > exported:
        raise ForedraftError(
            f"context={asked} is more than the bundle's {exported}. Ask for less, or export again with "
            f"`--context {asked}`."
        )
    return asked


def _check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        expected = f"from {least} to {most}" if most else f"of {least} or more"
        raise ForedraftError(f"{name}={value!r} is not valid: expected a whole number {expected}.")
