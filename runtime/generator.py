"""The public entry point of the runtime."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ..engines.backend import Backend, Floats
from ..engines.bundle import open_bundle
from ..engines.registry import check_runs, find_backend
from ..errors import ForedraftError
from .cached_model import CachedModel
from .chat_template import ChatTemplate
from .drafts import CostlyDrafter, Drafter
from .lookup_drafter import LookupDrafter
from .loop import step
from .model_drafter import ModelDrafter
from .options import Options, parse_options
from .prompts import EncodedPrompt, Prompt, checked_ids, encode_prompt
from .recycle_drafter import RecycleDrafter
from .request import Request
from .results import Chunk, Result
from .scheduler import Scheduler
from .tokenizer import Tokenizer
from .translated_drafter import TranslatedDrafter

_MOST_THREADS = 1024
_Self = TypeVar("_Self", bound="Generator")


class Generator:
    """Generates text from a bundle. docs/api.md lists the options of `generate` and `stream`.

    `backend` defaults to the one that the bundle was exported for, and `threads` to the physical cores.
    Every error that a caller can cause is a `ForedraftError`, after which the generator still works.
    """

    def __init__(self, bundle: str | os.PathLike[str], backend: str | None = None, threads: int | None = None) -> None:
        if not isinstance(bundle, str | os.PathLike):
            raise ForedraftError(f"The bundle is {bundle!r}: expected the path of a bundle folder.")
        if threads is not None and (type(threads) is not int or not 1 <= threads <= _MOST_THREADS):
            raise ForedraftError(
                f"threads={threads!r} is not valid: expected a whole number from 1 to {_MOST_THREADS}."
            )
        self._bundle = opened = open_bundle(Path(os.path.expanduser(bundle)))  # noqa: PTH111  (Path's may raise)
        self._backend_name = name = opened.manifest.backend if backend is None else backend
        self._free_before = check_runs(name, opened)

        self._text = text = opened.manifest.text
        self._tokenizer = Tokenizer(opened.read_text(text.tokenizer), str(opened.folder))
        templates = {name: opened.read_text(file) for name, file in text.chat_templates.items()}
        self._template = ChatTemplate(templates, text.special_tokens)

        self._opened = ExitStack()
        self._backends = self._opened.enter_context(find_backend(name).open(opened, threads))
        self._decode_with(self._backends)
        self._lock = threading.RLock()
        self._closed = False

    def generate(self, prompt: Prompt, **options: object) -> Result:
        """Continue `prompt`: raw text, a list of chat messages, or a list of token ids."""
        return self._finish(self._request(prompt, options))

    def stream(self, prompt: Prompt, **options: object) -> Iterator[Chunk]:
        """As `generate`, a chunk a step. Bad input is refused here, before the first chunk is asked for."""
        return self._chunks(self._request(prompt, options))

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The target's raw logits after each token: float32 [tokens, vocabulary]."""
        limits = self._target.limits
        ids = checked_ids(token_ids, limits.vocabulary)
        if len(ids) > limits.context:
            raise ForedraftError(
                f"{len(ids)} tokens don't fit the context of {limits.context}. Give fewer, or export again with a "
                "larger `--context`."
            )
        with self._lock:
            self._require_open()
            return self._target.all_logits(ids)

    def close(self) -> None:
        """Free the models and their caches. Closing twice is harmless."""
        with self._lock:
            self._closed = True
            self._opened.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decode_with(self, backends: Mapping[str, Backend]) -> None:
        models = {role: CachedModel(model, role) for role, model in backends.items()}
        self._target = models["target"]
        drafters: dict[str, Drafter] = {"lookup": LookupDrafter(), "recycle": RecycleDrafter()}
        bundle, draft = self._bundle, self._bundle.manifest.draft
        model: CostlyDrafter | None = None
        if draft and draft.tokenizer:
            theirs = Tokenizer(bundle.read_text(draft.tokenizer), f"the draft in {bundle.folder}")
            model = TranslatedDrafter(models["draft"], theirs, self._tokenizer, self._target.limits.vocabulary)
        elif "draft" in models:
            model = ModelDrafter(models["draft"])
        self._scheduler = Scheduler(drafters, model, self._target.limits)

    def _request(self, prompt: Prompt, given: Mapping[str, object]) -> Request:
        called_at = time.perf_counter()
        self._require_open()
        options = self._scheduler.check(parse_options(given, self._text.sampling))
        encoded, limits = self._encode(prompt, options), self._target.limits
        return Request(encoded, options, limits, self._text.end_tokens, self._tokenizer.decode, called_at)

    def _encode(self, prompt: Prompt, options: Options) -> EncodedPrompt:
        return encode_prompt(prompt, options, self._tokenizer, self._template, self._target.limits.vocabulary)

    def _finish(self, request: Request) -> Result:
        with self._lock:  # held throughout, so that threads take turns by call and don't evict each other
            while request.finish_reason is None:
                self._step(request)
        whole = request.take_chunk()
        return Result(whole.text, whole.token_ids, request.finish_reason, whole.logprobs, request.stats())

    def _chunks(self, request: Request) -> Iterator[Chunk]:
        # No lock is held between chunks, so a stream that is dropped or paused blocks nobody.
        while True:
            if request.finish_reason is None:
                self._step(request)
            yield request.take_chunk()
            if request.finish_reason is not None:
                return

    def _step(self, request: Request) -> None:
        with self._lock:
            self._require_open()
            step(request, self._target, self._scheduler)

    def _require_open(self) -> None:
        if self._closed:
            raise ForedraftError("This generator is closed. Create a new one, or move the call inside its `with`.")
