"""What training asks of a drafter, and the batches that it is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..layers.basic import Shape
from .teacher import Answered


@dataclass(frozen=True)
class Batch:
    """Texts that are padded at the end. An anchor is a slot whose state a step of decoding could start from."""

    tokens: Tensor  # [B, S + 1]
    states: Tensor  # [B, S, taps + 1, width]
    anchors: Tensor  # [B, A], consecutive
    lengths: Tensor  # [B, 1], in states

    @classmethod
    def of(cls, texts: Sequence[Answered], place: torch.device) -> "Batch":
        tokens = pad_sequence([text.tokens for text in texts], batch_first=True)
        states = pad_sequence([text.states.to(place) for text in texts], batch_first=True)
        first, lengths = torch.tensor([(text.prompt - 1, len(text.tokens) - 1) for text in texts]).T[..., None]
        anchors = first + torch.arange(int((lengths - first).max()) - 1)
        return cls(*(part.to(place) for part in (tokens, states, anchors, lengths)))

    def at(self, values: Tensor, offset: int) -> Tensor:
        """[B, A, ...] of `values`, so many slots after each anchor. Anything where that is beyond the text."""
        rows = torch.arange(len(values), device=values.device)[:, None]
        return values[rows, (self.anchors + offset).clamp(max=values.shape[1] - 1)]

    def reaches(self, depth: int) -> Tensor:
        """[B, A]: whether the text has the token that a guess at this depth is for."""
        return self.anchors + depth + 1 < self.lengths


@dataclass(frozen=True)
class TargetInfo:
    """What a drafter starts from."""

    target: str
    shape: Shape  # the target's
    embedding: Tensor  # the target's
    head: Tensor  # the target's rows for `vocabulary`
    vocabulary: Tensor  # the ids that it can guess, ascending
    scale: Tensor  # [width]: the size of each channel of the final state
    spread: float  # the variance of a channel, on average
    window: int  # slots that most texts have


class Student(Protocol):
    def guess(self, batch: Batch) -> Iterator[Tensor]:
        """For each depth, [B, A, width]: its estimate of the target's final state, depth + 1 slots after each anchor.

        The target's own head turns that into a guess.
        """

    def files(self) -> tuple[dict[str, Any], str, dict[str, Tensor]]:
        """Its config, and the name and the content of its weights' file."""

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> object: ...
