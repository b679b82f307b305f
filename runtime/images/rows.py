"""An image's rows among a request's tokens.

Each such row has a token id below zero, made from a hash of its view's pixels. So whatever compares tokens to reuse a
prefix, in memory or on disk, tells images apart.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...engines.backend import Floats, ForwardInput, Ids, ImageInput

_FIELD = 24  # bits for the row's number, and as many for the token that a graph is given
_HASH_BYTES = 16


class View(NamedTuple):
    """An image or a tile of one, with the slots that its rows take in a prompt."""

    slots: range
    across: int  # tokens in a row of its grid
    digest: bytes
    features: Callable[[], Floats]  # calling this may run the encoder


def graph_token(token: int) -> int:
    """Return the id that a graph is given for `token`: the token itself, or the real id packed into an image's row."""
    return ~token % (1 << _FIELD) if token < 0 else token


def without_images(tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def first_image_row(tokens: Sequence[int], start: int, end: int) -> int:
    """Return the first slot from `start` up to `end` that holds an image's row, or `end` if there is none."""
    return next((slot for slot in range(start, end) if tokens[slot] < 0), end)


class PromptImages:
    def __init__(self, ids: Sequence[int], views: Sequence[View], looked_up: int, has_axes: bool) -> None:
        """`ids` must have a placeholder in each slot of the `views`. See `Framing` for `looked_up`."""
        self.tokens = list(ids)
        for view in views:
            hashed = int.from_bytes(view.digest[:_HASH_BYTES], "big")
            for row, slot in enumerate(view.slots):
                self.tokens[slot] = ~((hashed << _FIELD | row) << _FIELD | looked_up)
        self._views = views
        self._end = views[-1].slots.stop
        self._axis_offsets = _axis_offsets(views, self._end + 1) if has_axes else None
        self._afterwards = None if self._axis_offsets is None else ImageInput((), self._axis_offsets[-1:])
        # Held here, so that no cache can drop the features between two chunks.
        self._latest: tuple[View, Floats] | None = None

    def for_graph(self, part: ForwardInput) -> ForwardInput:
        """Return the input for a pass of the target, with the features and position offsets that the images need."""
        start, end = part.start, part.start + len(part.tokens)
        if start >= self._end:
            self._latest = None
            return part._replace(images=self._afterwards)
        runs = []
        for view in self._views:
            first, last = max(view.slots.start, start), min(view.slots.stop, end)
            if first < last:
                runs.append((first - start, self._features(view)[first - view.slots.start : last - view.slots.start]))
        offsets = self._axis_offsets
        offsets = None if offsets is None else offsets.take(range(start, end), axis=0, mode="clip")
        return part._replace(tokens=[*map(graph_token, part.tokens)], images=ImageInput(runs, offsets))

    def _features(self, view: View) -> Floats:
        if self._latest is None or self._latest[0] is not view:
            self._latest = view, view.features()
        return self._latest[1]


def _axis_offsets(views: Sequence[View], slots: int) -> Ids:
    """Return [slots, 3]: each slot's time, height and width under multimodal RoPE, minus the slot's own number.

    All the rows of an image have the same time. The text after it resumes beyond the image's largest position.
    """
    offsets = np.zeros((slots, 3), np.int64)
    for view in views:
        count = len(view.slots)
        rows = np.arange(count)
        grid = np.stack([np.zeros_like(rows), *np.divmod(rows, view.across)], axis=1)
        offsets[view.slots.start : view.slots.stop] += grid - rows[:, None]
        offsets[view.slots.stop :] += grid.max() + 1 - count
    return offsets
