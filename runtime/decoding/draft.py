"""A draft, what became of it, and the protocols that drafters implement."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from ...engines.backend import Scores
from ..sampling.candidates import Candidates, DraftProbs
from ..sampling.sampler import Branch
from .passes import Passes


class Draft(msgspec.Struct, frozen=True):
    """A tree of guessed tokens. A chain is a tree, and plain decoding verifies the empty one."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # the earlier node that each node continues; -1 is the last committed token
    # For the rejection rule, what each node was drawn from. One that wasn't drawn is a point mass.
    drawn_from: Mapping[int, DraftProbs] = {}

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Draft":
        return cls(tokens, range(-1, len(tokens) - 1))

    def paths(self) -> list[Branch]:
        """For each node, the tokens from the root to it."""
        paths: list[Branch] = []
        for token, parent in zip(self.tokens, self.parents, strict=True):
            before = paths[parent] if parent >= 0 else ()
            paths.append((*before, token))
        return paths


class Step(msgspec.Struct, frozen=True):
    """The record of one pass of the target: the draft that it verified, and the tokens that it yielded."""

    draft: Draft
    sources: Sequence[str]  # of each node
    accepted: Sequence[int]  # the nodes that are in the output, root first
    tokens: Sequence[int]  # the accepted nodes' tokens, then the target's own unless the output ended before it


class Drafter(Protocol):
    """A model-free source of guesses. It takes microseconds, and so is asked at every node of a tree."""

    @property
    def kinds(self) -> Sequence[str]:
        """The names of the drafter's kinds of evidence. How far to trust each kind is learned separately."""

    def candidates(self, tokens: list[int], path: Branch) -> Sequence[Candidates]:
        """Return the candidates for the token after `tokens` and then `path`, with an entry for each of `kinds`.

        Within a step, a path is always asked about after its prefixes.
        """

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        """Learn from the `scores` of the target's pass over the last of `tokens` and the nodes of `draft`."""

    def forget(self) -> None:
        """Drop what earlier calls left behind."""


class TreeScorer(Protocol):
    """The part of a neural drafter that scores several nodes of a tree in one pass."""

    @property
    def needs_parents(self) -> bool:
        """Whether a node reads what an earlier pass left for its parent, so that the two can't share a pass."""

    def clear(self) -> None:
        """Forget the last step's tree. Call it at the start of each step."""

    def scores(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[Scores | None]:
        """Score the token that follows `tokens` and each of `paths`, with a row for each path.

        This step must not have scored the paths yet, and parents go before their children. Returns None if the drafter
        can't run them.
        """


class NeuralDrafter(Protocol):
    """A source of guesses that runs a model, and so is asked only where that is worth its time."""

    @property
    def name(self) -> str:
        """The drafter's name, which is one of `NEURAL_SOURCES`."""

    @property
    def guesses_at_once(self) -> bool:
        """Whether the pass for a step's first guess makes all the later guesses too, so that they cost nothing."""

    @property
    def tree(self) -> TreeScorer | None:
        """The scorer for several nodes in one pass. None if the drafter takes a pass for each node, or needs none."""

    @property
    def cold_passes(self) -> int:
        """A count that rises whenever a pass does one-time work, such as compiling. Such passes must not be timed."""

    def as_read(self, tokens: list[int]) -> list[int]:
        """Return the ids that the drafter's own KV cache would hold for the target's `tokens`."""

    def num_to_run(self, tokens: list[int]) -> int | None:
        """Count the tokens that the next guess must run, including the last of `tokens`.

        Returns None if `tokens` are more than the drafter can hold.
        """

    def prefill(self, tokens: list[int]) -> Passes[None]:
        """Cache all but the last of `tokens`. The target must have cached them before this or `scores` is called."""

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        """Score the token after `tokens` and then `path`, in one pass that also runs a few uncached tokens.

        Returns None if the drafter has no guess there.
        """

    def forget(self) -> None:
        """Drop what earlier calls left behind."""
