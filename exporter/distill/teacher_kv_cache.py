"""What makes transformers decode hundreds of sequences at a time without copying their cache at every step."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer
from transformers.masking_utils import sdpa_mask

ATTENTION = "foredraft"

_RECURRENT = ("linear_attention", "conv")


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    def __init__(self, rows: int, slots: int) -> None:
        super().__init__()
        self._size = rows, slots
        self.room: list[Tensor] = []  # keys and values

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """One row stands for all."""
        start = self.get_seq_length()
        (rows, slots) = self._size
        end = start + keys.shape[2]
        self.room = self.room or [new.new_empty(rows, new.shape[1], slots, new.shape[3]) for new in (keys, values)]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.is_initialized = True
        self.keys, self.values = (room[: len(keys), :, :end] for room in self.room)
        return self.keys, self.values


class RoomyCache(Cache):  # type: ignore[misc]
    """Allocated once, and attended to only as far as it is filled."""

    def __init__(self, types: Sequence[str], rows: int, slots: int) -> None:
        """`types` are its layers', by transformers' names."""
        super().__init__(
            layers=[LinearAttentionLayer() if kind in _RECURRENT else _RoomyLayer(rows, slots) for kind in types]
        )

    def keep_rows(self, kept: Tensor) -> None:
        count = int(kept.sum())
        filled = self.get_seq_length()
        for layer in self.layers:
            if not isinstance(layer, _RoomyLayer):
                layer.reorder_cache(kept.nonzero()[:, 0])
                continue
            for room in layer.room:
                room[:count, :, :filled] = room[kept, :, :filled]
            layer.room = [room[:count] for room in layer.room]


def _attend(
    module: object, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The heads that share keys become rows of one head, so that the cache is read once."""
    (count, heads, rows, size) = queries.shape
    group = queries.shape[1] // keys.shape[1]
    if mask is None and rows > 1:
        mask = torch.ones(1, 1, rows, keys.shape[2], dtype=torch.bool, device=keys.device).tril()
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries.reshape(count, -1, group * rows, size),
        keys,
        values,
        None if mask is None else mask.repeat(1, 1, group, 1),
        scale=scaling,
    )
    return attended.reshape(count, heads, rows, size).transpose(1, 2), None


transformers.AttentionInterface.register(ATTENTION, _attend)
transformers.AttentionMaskInterface.register(ATTENTION, sdpa_mask)
