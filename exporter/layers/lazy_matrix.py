"""A matrix that is computed a few rows at a time as it is read: dequantized, or with an adapter merged in.

A whole layer of those in float32 would take twice the memory of a plain checkpoint's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Indices = NDArray[np.intp]

_ELEMENTS_AT_ONCE = 1 << 20


class LazyMatrix:
    """Has those of an array's methods that export uses on weights."""

    def __init__(self, outputs: int, inputs: int, rows_at: Callable[[Indices], NDArray[Any]]) -> None:
        """`rows_at` returns float32 rows."""
        self.shape = (outputs, inputs)
        self.size = outputs * inputs
        self._rows_at = rows_at

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: slice | NDArray[Any]) -> "LazyMatrix":
        chosen = np.arange(len(self))[index]
        return LazyMatrix(len(chosen), self.shape[1], lambda rows: self._rows_at(chosen[rows]))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.astype(dtype or np.float32)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> NDArray[Any]:
        return self._fill(np.empty(self.shape, dtype))

    @property
    def T(self) -> NDArray[Any]:
        return self._fill(np.empty(self.shape[::-1], np.float32).T).T

    def _fill(self, result: NDArray[Any]) -> NDArray[Any]:
        step = max(_ELEMENTS_AT_ONCE // self.shape[1], 1)
        for first in range(0, len(self), step):
            result[first : first + step] = self._rows_at(np.arange(first, min(first + step, len(self))))
        return result


Matrix = NDArray[Any] | LazyMatrix


def stack(parts: Sequence[Matrix]) -> LazyMatrix:
    """The rows of all, one part after another."""
    inputs = parts[0].shape[1]

    def rows_at(rows: Indices) -> NDArray[Any]:
        result = np.empty((len(rows), inputs), np.float32)
        for part in parts:
            inside = (rows >= 0) & (rows < len(part))
            result[inside] = part[rows[inside]].astype(np.float32)
            rows = rows - len(part)
        return result

    return LazyMatrix(sum(map(len, parts)), inputs, rows_at)
