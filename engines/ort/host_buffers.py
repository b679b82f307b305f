"""Host buffers that are bound to an onnxruntime session, and the scores that are read from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Floats, PassScores
from ..bundle import graph_io


class HostBuffers:
    """A buffer for each tensor, as large as the largest pass so far."""

    def __init__(self, tensors: Sequence[graph_io.Tensor]) -> None:
        self._buffers = {tensor: np.zeros(0, tensor.dtype) for tensor in tensors}
        self.arrays: dict[str, NDArray[Any]] = {}

    def reshape(self, axes: dict[str, int]) -> None:
        """Sizes `arrays` for a pass with these axes. A buffer may move, so `bind` them again afterwards."""
        for tensor, buffer in self._buffers.items():
            shape = tensor.sized(axes)
            if len(buffer) < math.prod(shape):
                # Twice the size that is needed. The spare half takes no memory until it is touched.
                buffer = self._buffers[tensor] = np.zeros(2 * math.prod(shape), tensor.dtype)
            self.arrays[tensor.name] = buffer[: math.prod(shape)].reshape(shape)

    def bind(self, method: Any) -> None:
        """Binds every array through `method`, which is an IO binding's `bind_input` or `bind_output`."""
        for name, array in self.arrays.items():
            method(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def close(self) -> None:
        self._buffers = {}
        self.arrays = {}


def scores_of(outputs: Mapping[str, NDArray[Any]], rows: slice) -> PassScores:
    logits: Floats = outputs[graph_io.LOGITS][rows]
    return PassScores.of(outputs, rows, bool(np.isfinite(logits).all()), False, logits.__getitem__)
