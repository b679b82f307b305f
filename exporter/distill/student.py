"""What training asks of a drafter, and the batches that it is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..layers.basic import Shape

DEPTH = 3  # guesses in a row that a drafter is trained on
WINDOW = 256  # slots that it looks back


@dataclass(frozen=True)
class Batch:
    """A training batch: rows of S slots, in which texts lie end to end.

    A step of decoding could start from any slot. So there is no padding, and every step of training has the same
    shapes.
    """

    states: Tensor  # [B, S, taps + 1, width], the final state last
    tokens: Tensor  # [B, S]: the one that follows each state
    texts: Tensor  # [B, S]: which text each slot is of
    rows: tuple[int, ...]  # for each depth: how many of the first rows are to be guessed that deep

    def ahead(self, values: Tensor, slots: int, depth: int) -> Tensor:
        """Returns for each slot the entry of `values` that is `slots` later, in the rows that are guessed at `depth`.

        Where that lies beyond the slot's text, the result is arbitrary.
        """
        return values[: self.rows[depth]].roll(-slots, 1)

    def reaches(self, depth: int) -> Tensor:
        """[rows, S]: whether the text has the token that a guess at this depth is for."""
        texts = self.texts[: self.rows[depth]]
        is_in_row = torch.arange(texts.shape[1], device=texts.device) + depth + 1 < texts.shape[1]
        return is_in_row & (texts == self.ahead(texts, depth + 1, depth))


@dataclass(frozen=True)
class TargetInfo:
    """What a new drafter needs to know of its target: borrowed weights, and statistics of the target's texts."""

    target: str
    shape: Shape  # the target's
    embedding: Tensor  # the target's
    head: Tensor  # the target's rows for `vocabulary`
    vocabulary: Tensor  # the ids that it can guess, ascending
    counts: Tensor  # how often the texts have each of those
    scale: Tensor  # [width]: the size of each channel of the final state
    spread: float  # the variance of a channel, on average


class Student(Protocol):
    def guess(self, batch: Batch) -> Iterator[Tensor]:
        """Yields for each depth an estimate [rows, S, width] of the target's final state, depth + 1 slots later.

        The target's own output layer turns that into a guess.
        """

    def files(self) -> tuple[dict[str, Any], str, dict[str, Tensor]]:
        """Returns the drafter's config, the name of its weights' file, and the tensors for that file."""

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> object: ...
