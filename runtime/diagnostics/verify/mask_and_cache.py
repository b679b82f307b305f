"""A token must get the same logits alone, among guesses, and after guesses that were rejected.

Each probe adds one thing to those before it, so that the first to fail names the fault.
"""

from collections.abc import Iterable, Iterator
from itertools import cycle

import numpy as np

from ....engines.backend import Floats
from ...decoding.draft import Draft
from ...decoding.model_runner import ModelRunner
from ...decoding.passes import run
from ...sampling.sampler import largest
from .check import Check

LENGTH = 80  # tokens: more than one pass, and one bucket of the mask
_COMPARED = 8  # of a row's likeliest tokens
_CHAINS = (1, 2, 3, 7, 15, 40)  # guesses, for each of a GPU's buckets
_RIGHT_AND_WRONG = ((0, 3), (2, 2), (1, 5), (3, 1), (5, 9))

_WRONG_MASK = (
    "The attention mask or the positions are wrong: a token's logits depend on the guesses beside it. Export and "
    "build the bundle again. If that changes nothing, this device's kernels can't verify drafts: use `speculate='off'`."
)
_NOT_ROLLED_BACK = (
    "The cache is not rolled back: rejected guesses stay in it, or accepted ones are lost. Reinstall Foredraft and the "
    "backend's library, and until this check passes, use `speculate='off'`."
)
_STATE_NOT_ROLLED_BACK = (
    "The recurrent state or sliding window is not rolled back: rejected guesses stay in it, or a saved one is not "
    "restored. Export and build the bundle again, and until this check passes, use `speculate='off'`."
)

Shift = tuple[float, int]  # in logits, and the position of the token


class PassChecks:
    def __init__(self, target: ModelRunner, tokens: list[int], margin: float) -> None:
        self._target = target
        self._tokens = tokens
        self._margin = margin
        self._alone: list[tuple[np.ndarray, Floats]] = []  # each row's likeliest ids, and their logits

    def run(self) -> list[Check]:
        cache = judge("cache", self._repeated(), "after a token is taken back", _NOT_ROLLED_BACK, self._margin)
        if cache.status == "failed":
            return [cache, Check("mask", "skipped", "it needs a cache that rolls back")]
        self._target.forget()
        self._alone = [likeliest(self._row(self._tokens[: end + 1])) for end in range(len(self._tokens))]
        state = []
        if self._target.keeps_states:
            where = "after a rejection, or from a saved state"
            state = [judge("state", self._from_states(), where, _STATE_NOT_ROLLED_BACK, self._margin)]
            if state[0].status == "failed":
                return [cache, *state, Check("mask", "skipped", "it needs a state that rolls back")]
        shapes = "chains and trees" if self._target.limits.takes_trees else "chains"
        mask = judge("mask", self._among_guesses(), f"in {shapes}", _WRONG_MASK, self._margin)
        if mask.status == "passed":
            cache = judge("cache", self._after_rejections(), "after rejected guesses", _NOT_ROLLED_BACK, self._margin)
        return [cache, *state, mask]

    def _repeated(self) -> Iterator[Shift]:
        """Yield the shifts in logits after a token is taken back. Each pass has one row, so no mask is involved."""
        for end in range(min(6, len(self._tokens))):
            first = likeliest(self._row(self._tokens[: end + 1]))
            self._row([*self._tokens[:end], self._wrong(end)])
            yield shift(first, self._row(self._tokens[: end + 1])), end

    def _from_states(self) -> Iterator[Shift]:
        """Yield the shifts in logits after a rejected guess, and after resuming from a saved state.

        Each token is scored alone, so that no mask is involved.
        """
        target = self._target
        tokens = self._tokens
        middle = len(tokens) // 2
        target.forget()
        target.admit(tokens[: middle + 1])
        self._row(tokens[: middle + 1])
        for end in range(middle + 2, len(tokens), 4):
            rejected = Draft.chain([tokens[end - 1], self._wrong(end)])
            run(target.score(tokens[: end - 1], rejected))
            target.keep(rejected, [0])
            yield shift(self._alone[end], self._row(tokens[: end + 1])), end
        yield shift(self._alone[middle], self._row(tokens[: middle + 1])), middle

    def _among_guesses(self) -> Iterator[Shift]:
        """Yield the shifts in logits of tokens in a prefill, chains and trees.

        Nothing is taken back but the whole cache, so no rollback is involved.
        """
        target = self._target
        tokens = self._tokens
        target.forget()
        yield shift(self._alone[-1], self._row(tokens)), len(tokens) - 1
        target.forget()
        yield from self._walk((min(right, target.limits.widest_pass - 1), 0, False) for right in _CHAINS)
        for start in {1, len(tokens) // 2, max(len(tokens) - 4, 1)} if target.limits.takes_trees else ():
            target.forget()
            run(target.prefill(tokens[:start]))
            yield from self._verify(tokens[:start], 3, 2, branches=True)

    def _after_rejections(self) -> Iterator[Shift]:
        self._target.forget()
        shapes = [False, self._target.limits.takes_trees]
        return self._walk((right, wrong, branches) for branches in shapes for right, wrong in _RIGHT_AND_WRONG)

    def _walk(self, drafts: Iterable[tuple[int, int, bool]]) -> Iterator[Shift]:
        committed = self._tokens[:1]
        for right, wrong, branches in cycle(drafts):
            yield from self._verify(committed, right, wrong, branches)
            if len(committed) + right >= len(self._tokens):
                return
            committed += self._tokens[len(committed) : len(committed) + right + 1]

    def _verify(self, committed: list[int], right: int, wrong: int, branches: bool) -> Iterator[Shift]:
        """Score a draft of `right` correct tokens and then `wrong` ones, and yield the shifts along the correct path.

        With `branches`, each correct token also has a wrong sibling.
        """
        start = len(committed)
        tokens: list[int] = []
        parents: list[int] = []
        path = [-1]
        for position in range(start, min(start + right + wrong, len(self._tokens))):
            if position >= start + right:
                guesses = [self._wrong(position)]
                parent = len(tokens) - 1
            else:
                guesses = [self._wrong(position)] * branches + [self._tokens[position]]
                parent = path[-1]
                path.append(len(tokens) + branches)
            tokens += guesses
            parents += [parent] * len(guesses)
        draft = Draft(tokens, parents)
        scores = run(self._target.score(committed, draft))
        for position, node in enumerate(path, start - 1):
            yield shift(self._alone[position], scores.logits(node + 1)), position
        self._target.keep(draft, path[1:])

    def _row(self, tokens: list[int]) -> Floats:
        return run(self._target.score(tokens)).logits(0)

    def _wrong(self, position: int) -> int:
        return (self._tokens[position] + 1) % self._target.limits.vocabulary


def judge(name: str, shifts: Iterable[Shift], where: str, cause: str, margin: float) -> Check:
    found = list(shifts)
    worst, position = max(found)
    detail = f"{len(found)} tokens {where} have the same logits as alone"
    if worst:
        detail = f"logits {where} move by up to {worst:.2g}, at position {position} (limit {margin:g})"
    return Check.judged(name, worst <= margin, detail, cause, largest_shift=worst, position=position)


def likeliest(logits: Floats) -> tuple[np.ndarray, Floats]:
    ids = largest(logits, _COMPARED)
    return ids, logits[ids]


def shift(before: tuple[np.ndarray, Floats], logits: Floats) -> float:
    """Return the most that any of the likeliest tokens in `before` has gained on another of them in `logits`."""
    return float(np.ptp(logits[before[0]] - before[1]))
