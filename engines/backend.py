"""What the decoding loop asks of whatever runs a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .contract import WIDEST_PASS, Geometry

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    context: int
    widest_pass: int
    takes_trees: bool  # False where rows off the first branch could change the output
    widest_prefill: int = WIDEST_PASS  # for a pass that scores one row
    is_head: bool = False  # it reads the target's states

    @classmethod
    def of(cls, sizes: Geometry, takes_trees: bool = True) -> "Limits":
        is_head = sizes.target_states is not None
        return cls(sizes.vocabulary, sizes.context, sizes.widest_pass, takes_trees, sizes.widest_prefill, is_head)


class Scores(Protocol):
    """The result of one pass, a row for each scored token. Valid until that backend's next pass."""

    @property
    def top_ids(self) -> Ids:
        """[rows, k], best first."""

    @property
    def top_logits(self) -> Floats:
        """[rows, k]"""

    @property
    def finite(self) -> bool:
        """False if the pass overflowed. The backend has then emptied its cache, where a NaN would spread."""

    @property
    def cold(self) -> bool:
        """The pass included work that is done once, such as compiling, so its time says nothing of the next."""

    def logits(self, row: int) -> Floats:
        """[vocabulary]. On a GPU this is a copy from the device, which greedy decoding never asks for."""


@dataclass(slots=True)
class PassScores:
    top_ids: Ids
    top_logits: Floats
    finite: bool
    cold: bool
    fetch: Callable[[int], Floats]

    def logits(self, row: int) -> Floats:
        return self.fetch(row)


class Backend(Protocol):
    """One model and its cache, where token i of the sequence is in slot i.

    The caller says where each pass starts, so a rollback is only a smaller `start`, and an interrupted
    call leaves nothing here to repair.
    """

    @property
    def limits(self) -> Limits: ...

    def forward(self, start: int, tokens: Sequence[int], parents: Sequence[int], scored: int) -> Scores:
        """Run `tokens` after the first `start` cached ones, and score the last `scored` of them.

        `parents[i]` is the earlier row that row i continues, or -1 if it continues the cached tokens.
        """

    def keep(self, start: int, rows: Sequence[int]) -> None:
        """Cache a path through the tree that the last pass put at slot `start`. `rows` count from there."""

    def close(self) -> None: ...


def moves(start: int, rows: Sequence[int]) -> list[tuple[int, int]]:
    """The slots that `keep` must copy from and to, in a safe order since a path ascends. A chain needs none."""
    return [(start + row, start + place) for place, row in enumerate(rows) if row != place]
