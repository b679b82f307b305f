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
    """One pass of the target."""

    draft: Draft
    sources: Sequence[str]  # of each node
    accepted: Sequence[int]  # the nodes that are in the output, root first
    tokens: Sequence[int]  # theirs, and then the target's own unless the output ended before it


class Drafter(Protocol):
    """A model-free source. It takes microseconds, and so is asked at every node of a tree."""

    @property
    def kinds(self) -> Sequence[str]:
        """Its kinds of evidence. How far each can be trusted is learned apart."""

    def candidates(self, tokens: list[int], path: Branch) -> Sequence[Candidates]:
        """By kind, what may follow `tokens` and then `path`. In each step, a path is asked about after its prefixes."""

    def learn(self, tokens: list[int], draft: Draft, scores: Scores) -> None:
        """See the target's pass over the last of `tokens` and `draft`."""

    def forget(self) -> None:
        """Drop what earlier calls left behind."""


class TreeScorer(Protocol):
    """The part of a neural drafter that scores several nodes of a tree in one pass."""

    @property
    def needs_parents(self) -> bool:
        """A row reads what an earlier pass left for its parent, so the two can't share a pass."""

    def clear(self) -> None:
        """Call it at the start of each step."""

    def scores(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[Scores | None]:
        """A row for what follows `tokens` and each of `paths`, which this step has not scored yet. Parents go first."""


class NeuralDrafter(Protocol):
    """A source that runs a model, and so is asked only where that is worth its time."""

    @property
    def name(self) -> str:
        """One of `NEURAL_SOURCES`."""

    @property
    def guesses_at_once(self) -> bool:
        """A step's first guess makes all the others, which are then free."""

    @property
    def tree(self) -> TreeScorer | None:
        """None where it takes a pass for each node, or needs none."""

    @property
    def cold_passes(self) -> int:
        """A count that rises with work that is done once, such as compiling, which must not be timed."""

    def as_read(self, tokens: list[int]) -> list[int]:
        """The ids that its own KV cache would hold for `tokens`."""

    def num_to_run(self, tokens: list[int]) -> int | None:
        """How many of `tokens` its next guess must run, the last included. None if they are more than it can hold."""

    def prefill(self, tokens: list[int]) -> Passes[None]:
        """Cache all but the last of `tokens`. Here and in `scores`, the target has cached those already."""

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        """For the token after `tokens` and `path`, from one pass that also runs a few uncached tokens."""

    def forget(self) -> None:
        """Drop what earlier calls left behind."""
