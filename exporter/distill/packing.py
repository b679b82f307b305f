"""Laying texts end to end, in the batches of training."""

import random
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .run_state import Text
from .student import Batch

ROW = 256  # slots


def packed(
    texts: Sequence[Text], states_of: Callable[[Text], Tensor], rows: tuple[int, ...], skipped: int = 0
) -> Iterator[Batch]:
    """Yields training batches without end, with the texts in another order in each epoch.

    It leaves out the first `skipped` slots, to resume a run. A text that doesn't fit the rest of a row goes on in the
    next, where it can't look back.
    """
    epoch, skipped = divmod(skipped, sum(text.slots for text in texts))
    pieces: list[tuple[Tensor, Tensor, Tensor]] = []
    room = size = rows[0] * ROW
    while True:
        for text in random.Random(epoch).sample(texts, len(texts)):
            start = min(skipped, text.slots)
            skipped -= start
            while start < text.slots:
                end = min(start + room, text.slots)
                tokens = text.tokens[text.first + 1 :][start:end]
                pieces.append((states_of(text)[start:end], tokens, torch.full_like(tokens, len(pieces))))
                room -= end - start
                start = end
                if not room:
                    states, tokens, owners = (
                        torch.cat(parts).unflatten(0, (-1, ROW)) for parts in zip(*pieces, strict=True)
                    )
                    yield _batch(states, tokens, owners, rows)
                    pieces = []
                    room = size
        epoch += 1


def alone(text: Text, states: Tensor, depth: int) -> Batch:
    """Returns a batch of one row that holds the whole text, to be guessed `depth` deep."""
    tokens = text.tokens[None, text.first + 1 :]
    return _batch(states[None], tokens, torch.zeros_like(tokens), (1,) * depth)


def _batch(states: Tensor, tokens: Tensor, texts: Tensor, rows: tuple[int, ...]) -> Batch:
    place = states.device
    return Batch(states, tokens.to(place, non_blocking=True), texts.to(place, non_blocking=True), rows)
