"""Host buffers that are bound to an onnxruntime session, and the scores that are read from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend import Floats, ForwardInput, PassScores
from ..bundle import graph_io
from ..bundle.geometry import span_for
from ..states.saved import Resumed
from .host_kv_cache import HostKvCache


class HostBuffers:
    """A buffer for each tensor, which never moves: only its shape follows the pass."""

    def __init__(self, tensors: Sequence[graph_io.Tensor], largest: Mapping[str, int]) -> None:
        self._buffers = {t: np.zeros(math.prod(t.sized(largest)), t.dtype) for t in tensors}
        self.arrays: dict[str, NDArray[Any]] = {}

    def reshape(self, axes: dict[str, int]) -> None:
        for tensor, buffer in self._buffers.items():
            shape = tensor.sized(axes)
            self.arrays[tensor.name] = buffer[: math.prod(shape)].reshape(shape)

    def bind(self, method: Any, names: Mapping[str, str] | None = None) -> None:
        """`method` is an IO binding's `bind_input` or `bind_output`. With `names`, only those, and so renamed."""
        for name, array in self.arrays.items():
            if names is None or name in names:
                method(names[name] if names else name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def close(self) -> None:
        self._buffers = {}
        self.arrays = {}


def finish_on_host(
    outputs: Mapping[str, NDArray[Any]], parts: Sequence[tuple[ForwardInput, Resumed | None, HostKvCache]], cold: bool
) -> list[PassScores]:
    """The scores of each part of a pass, whose rows lie end to end. Stores what the graph returned for the caches."""
    found = []
    first = 0
    stored = 0
    for part, resumed, cache in parts:
        count = len(part.tokens)
        cache.store(outputs, slice(stored, stored + count), part.start, resumed.sliding_index if resumed else 0)
        stored += count
        rows = slice(first, first + part.num_logits)
        logits: Floats = outputs[graph_io.LOGITS][rows]
        finite = bool(np.isfinite(logits).all())
        if not finite:
            cache.clear(span_for(part.start + count))
        found.append(PassScores.of(outputs, rows, finite, cold, logits.__getitem__))
        first = rows.stop
    return found
