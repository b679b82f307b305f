"""What the backends for TensorRT and for `cuda` have in common: running a bound pass, and reading its results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

import numpy as np

from ..backend import Backlog, Execution, Floats, ForwardInput, PassScores, Storage, run_with_states, work_off
from ..cuda import Device
from ..states.saved import Resumed, SavedStates
from .contexts import Bound, Contexts


class GpuBackend(ABC):
    """The base class of the backends for TensorRT and for our CUDA kernels.

    A subclass decides where the KV caches are, and how a pass is laid out. `device` owns all that they allocate.
    """

    states: SavedStates | None
    storage: Storage | None = None
    _contexts: Contexts

    def __init__(self, device: Device, vocabulary: int) -> None:
        self.backlog = Backlog()
        self._device = device
        self._row = device.allocate_pinned(4 * vocabulary).view(np.float32)
        self._in_flight = False
        self._last = Execution()

    @property
    def device(self) -> Device:
        return self._device

    @property
    def cache_bytes(self) -> int | None:
        return None

    def open(self, seq_id: int) -> None:  # noqa: B027
        """Does nothing, since every sequence is open from the start."""

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        with self._device:
            if self._in_flight:  # an interrupted pass may still be reading what is written next
                self._device.synchronize()
            self._settle()
            return run_with_states(self.states, passes, self._forward)

    def last_pass(self) -> Execution:
        return self._last

    def close(self) -> None:
        self.backlog.clear()
        self._contexts.close()

    def _settle(self) -> None:  # noqa: B027
        """Finishes what an interrupt may have left half done."""

    @abstractmethod
    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        """Runs one pass. It must write a bound context's inputs, and call `_start` and then `_finish`."""

    def _start(self, bound: Bound) -> None:
        self._in_flight = True
        if bound.graph is not None:
            self._device.launch(bound.graph)
        else:
            self._contexts.enqueue(bound)

    def _finish(self, bound: Bound) -> None:
        """Works off the backlog, and then waits for the summaries and for whatever was queued since `_start`."""
        work_off(self.backlog)
        self._device.synchronize()
        self._in_flight = False
        bound.warm = True
        self._last = bound.execution

    def _scores(self, bound: Bound, rows: slice, cold: bool) -> PassScores:
        """Returns the scores of these `rows` of a finished pass, as views of its buffers."""
        fetch = partial(self._logits, bound.logits + rows.start * self._row.nbytes)
        return PassScores.of(bound.received.arrays, rows, math.isfinite(sum(bound.logit_sums[rows])), cold, fetch)

    def _logits(self, first: int, row: int) -> Floats:
        with self._device as device:
            device.download(self._row, first + row * self._row.nbytes)
            device.synchronize()
        return self._row.copy()
