"""Several tensors in one block of pinned memory, so that one copy carries them to or from the GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.geometry import ITEM_BYTES
from ..bundle.graph_io import Tensor
from ..cuda import aligned


def size_of(tensors: Sequence[Tensor], axes: Mapping[str, int]) -> int:
    sizes = (math.prod(tensor.sized(axes)) * ITEM_BYTES[tensor.dtype] for tensor in tensors)
    return sum(aligned(size) for size in sizes)


class PinnedBlock:
    """Tensors at the same offsets in `pinned` host memory and at `address` on the GPU, so that one copy moves all."""

    def __init__(
        self, tensors: Sequence[Tensor], axes: Mapping[str, int], pinned: NDArray[np.uint8], address: int
    ) -> None:
        self.block = pinned[: size_of(tensors, axes)]
        self.address = address
        self.arrays: dict[str, NDArray[Any]] = {}
        self.addresses: dict[str, int] = {}
        for index, tensor in enumerate(tensors):
            offset = size_of(tensors[:index], axes)
            shape = tensor.sized(axes)
            self.arrays[tensor.name] = self.block[offset:].view(tensor.dtype)[: math.prod(shape)].reshape(shape)
            self.addresses[tensor.name] = address + offset
