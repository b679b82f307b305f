"""The integers of a pre-quantized linear layer, for the backends that can keep them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Grid:
    """weight = (values - zeros) * scales, where each `group` inputs in a row share a zero point and a scale."""

    bits: int
    group: int
    values: NDArray[np.uint8]  # [outputs, inputs]
    zeros: NDArray[np.uint8]  # [outputs, groups]
    scales: NDArray[np.float32]  # [outputs, groups]
    order: NDArray[np.intp] | None = None  # with activation order: the input that each column of `values` meets

    @property
    def middle(self) -> int:
        """The zero point that makes the values signed integers."""
        return 1 << self.bits - 1

    @property
    def is_symmetric(self) -> bool:
        return bool((self.zeros == self.middle).all())

    def rows(self, index: slice | NDArray[Any]) -> "Grid":
        return replace(self, values=self.values[index], zeros=self.zeros[index], scales=self.scales[index])

    def fits_blocks(self, sizes: Sequence[int]) -> int | None:
        """Returns the first of these block sizes whose blocks each lie within one group, or None if there is none."""
        return next((size for size in sizes if self.group % size == 0 or self.group >= self.values.shape[1]), None)

    def in_blocks(self, sizes: Sequence[int], multiple: int = 1) -> "Grid | None":
        """Returns the same weights in blocks of the first of `sizes` that fits, or None if none does.

        The inputs are padded with zero weights to whole blocks, and to a multiple of `multiple`.
        """
        inputs = self.values.shape[1]
        size = self.fits_blocks(sizes)
        if size is None:
            return None
        extra = -inputs % math.lcm(size, multiple)
        group_of = np.minimum(np.arange(0, inputs + extra, size), inputs - 1) // self.group
        zeros = self.zeros[:, group_of]
        padding = np.repeat(zeros[:, -1:], extra, axis=1)
        values = np.hstack([self.values, padding]) if padding.size else self.values
        return replace(self, group=size, values=values, zeros=zeros, scales=self.scales[:, group_of])


def join_grids(parts: Sequence[Grid | None]) -> Grid | None:
    """One grid with the rows of all, if each part has one and they are laid out alike."""
    grids = [part for part in parts if part]
    if len(grids) < len(parts):
        return None
    layouts = {(grid.bits, grid.group, None if grid.order is None else grid.order.tobytes()) for grid in grids}
    if len(layouts) > 1:
        return None
    return replace(
        grids[0],
        values=np.concatenate([grid.values for grid in grids]),
        zeros=np.concatenate([grid.zeros for grid in grids]),
        scales=np.concatenate([grid.scales for grid in grids]),
    )
