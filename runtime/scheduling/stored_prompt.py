"""Keeping a prompt's pages of the target's KV cache on disk, and taking them up again after a restart.

A page's file is named by a hash of the model, the scope and all tokens up to its end. So prompts with a common prefix
share its files, and no other bundle or scope can name them. A recurrent state or a sliding window has a file too.
"""

import hashlib
from itertools import takewhile
from typing import NamedTuple

from ...engines.backend import Backend
from ...engines.bundle.paging import PAGE
from ..decoding.model_runner import ModelRunner
from ..decoding.request import Request
from ..decoding.save_points import REWRITTEN
from .prompt_folder import PromptFolder

_STATE = ".state"


class PromptStore(NamedTuple):
    folder: PromptFolder
    identity: bytes  # identifies everything but the tokens that decides a page's bytes


class StoredPrompt:
    """Loads one request's prompt from the prompt cache on disk into its sequence slot, and saves new pages there."""

    def __init__(self, store: PromptStore, request: Request, model: Backend, runner: ModelRunner) -> None:
        assert model.storage
        self._folder = store.folder
        self._storage = model.storage
        self._model = model
        self._runner = runner
        self._tokens = request.up_to_next_logits[: request.prompt_tokens]
        self._names = []
        digest = hashlib.sha256(store.identity + repr((request.scope, request.long_rope)).encode())
        for first in range(0, len(self._tokens) - PAGE, PAGE):
            digest.update(repr(self._tokens[first : first + PAGE]).encode())
            self._names.append(digest.hexdigest()[:40])
        self._kept = len(list(takewhile(self._folder.has, self._names)))  # pages that are on disk
        # A later prompt may part from this one where an earlier one did, or near its end.
        stops = {self._kept * PAGE, (len(self._tokens) - 1 - REWRITTEN) // PAGE * PAGE}
        self.stops = sorted(stop for stop in stops if stop > 0 and model.states)

    def load(self) -> None:
        """Load as much of the prompt as is on disk into the KV cache, if that is more than the runner can reuse."""
        runner, states = self._runner, self._model.states
        pages = self._kept
        while states and pages and not self._folder.has(self._names[pages - 1] + _STATE):
            pages -= 1
        self._touch()
        if pages * PAGE <= runner.reusable(self._tokens):
            return
        state = self._folder.read(self._names[pages - 1] + _STATE) if states else None
        if states and state is None:
            return
        held = min(runner.shared_prefix(self._tokens) // PAGE, pages)
        runner.assume(self._tokens[: held * PAGE])
        self._model.trim(runner.seq_id, held * PAGE)
        for index in range(held, pages):
            if (content := self._folder.read(self._names[index])) is None:
                self._kept = pages = index
                state = None
                break
            self._storage.write(runner.seq_id, _slots_of(index), content)
        if states and state is not None:
            states.load(runner.seq_id, pages * PAGE, state)
        runner.assume(self._tokens[: pages * PAGE])

    def save(self) -> None:
        """Write the pages that were filled since the last call, and any state that is due. Call it after each pass."""
        seq_id, cached, states = self._runner.seq_id, self._runner.num_cached, self._model.states
        before = self._kept
        while self._kept < min(cached // PAGE, len(self._names)):
            parts = self._storage.read(seq_id, _slots_of(self._kept))
            if (self._kept + 1) * sum(part.nbytes for part in parts) > 0.9 * self._folder.most_bytes:
                del self._names[self._kept :]  # or its end would push its start out
                break
            self._folder.write(self._names[self._kept], parts)
            self._kept += 1
        if states and cached in self.stops and cached <= self._kept * PAGE:
            name = self._names[cached // PAGE - 1] + _STATE
            if not self._folder.has(name):
                self._folder.write(name, states.dump(seq_id, cached))
        if before < self._kept == len(self._names):
            self._touch()

    def _touch(self) -> None:
        kinds = ("", _STATE) if self._model.states else ("",)
        self._folder.touch([name + kind for name in self._names[: self._kept] for kind in kinds])


def _slots_of(page: int) -> range:
    return range(page * PAGE, (page + 1) * PAGE)
