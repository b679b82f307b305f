"""What the runtime asks of a model that serves several requests. Each has a lane: a cache of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from .backend import Backend, Limits, Scores, moves


class Pass(NamedTuple):
    """One request's part of a pass: the arguments of `Backend.forward`."""

    start: int
    tokens: Sequence[int]
    parents: Sequence[int]
    scored: int

    @classmethod
    def chain(cls, start: int, tokens: Sequence[int], scored: int = 1) -> "Pass":
        return cls(start, tokens, range(-1, len(tokens) - 1), scored)


IDLE = Pass.chain(0, [0])  # what a graph is given for a lane that has no part


class Lanes(Protocol):
    """Lanes are numbered from 0, and first asked for in order."""

    @property
    def count(self) -> int: ...

    @property
    def per_pass(self) -> int:
        """How many lanes one pass can serve. At 1 they take turns."""

    @property
    def copies(self) -> bool:
        """Whether `copy` may be called."""

    def lane(self, index: int) -> Backend:
        """Raises ForedraftError if its cache can't be allocated."""

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, Scores]:
        """By lane. The scores are valid until the next pass of any lane."""

    def copy(self, source: int, place: int, slots: int) -> None:
        """Copy the first `slots` of one cache to another."""

    def trim(self, index: int, slots: int) -> None:
        """Nothing after these is needed, so its memory may go back to the system."""


class OneLane:
    def __init__(self, backend: Backend) -> None:
        self.count, self.per_pass, self.copies = 1, 1, False
        self._backend = backend

    def lane(self, index: int) -> Backend:
        return self._backend

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, Scores]:
        return {0: self._backend.forward(*passes[0])}

    def copy(self, source: int, place: int, slots: int) -> None:
        raise ValueError("there is only one cache")

    def trim(self, index: int, slots: int) -> None:
        """One cache is within any budget."""


class Batch(Protocol):
    @property
    def limits(self) -> Limits: ...

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, Scores]: ...

    def move(self, index: int, pairs: Sequence[tuple[int, int]]) -> None: ...


class BatchLane:
    """One lane of a batch, as a backend."""

    def __init__(self, batch: Batch, index: int) -> None:
        self.limits = batch.limits
        self._batch, self._index = batch, index

    def forward(self, start: int, tokens: Sequence[int], parents: Sequence[int], scored: int) -> Scores:
        return self._batch.forward({self._index: Pass(start, tokens, parents, scored)})[self._index]

    def keep(self, start: int, rows: Sequence[int]) -> None:
        if pairs := moves(start, rows):
            self._batch.move(self._index, pairs)

    def close(self) -> None:
        """The batch owns the cache."""
