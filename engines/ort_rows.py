"""A GPU's graph along its batch axis: each request has a row of the cache, and every pass runs all rows.

A WebGPU buffer has no address, so a part of one can't be bound.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from . import contract
from .backend import Backend, Floats, PassScores
from .lanes import IDLE, BatchLane, Pass
from .manifest import Graph
from .masks import PassInputs
from .ort import calling, limits_of, turn_on
from .ort_memory import DeviceMemory, HostBuffers, States
from .ort_providers import open_session


class DeviceBatch:
    def __init__(self, folder: Path, graph: Graph, backend: str, count: int) -> None:
        self.count, self.per_pass, self.copies = count, count, False
        self.limits = limits_of(graph)
        self._sizes = sizes = graph.geometry
        self._name, self._calling = backend, partial(calling, source=graph.source, backend=backend)
        with self._calling("load"):
            self._session = open_session(folder / graph.graph, backend, None, optimize=False)
            self._binding = self._session.io_binding()
            self._memory = DeviceMemory(folder, graph, backend, self._session, self._binding, count)
        largest = sizes.largest_axes | {contract.BATCH: count, contract.SCORED: count * sizes.widest_pass}
        self._sent = HostBuffers(contract.step_inputs(), largest)
        self._summaries = HostBuffers(contract.summaries(sizes), largest)
        self._widths_run: set[int] = set()

    def lane(self, index: int) -> Backend:
        return BatchLane(self, index)

    def states(self, index: int) -> States:
        return States(self._memory, index)

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, PassScores]:
        rows = max(len(part.tokens) for part in passes.values())
        span = contract.span_for(max(part.start for part in passes.values()) + rows)
        logit_rows = [
            index * rows + row
            for index, part in passes.items()
            for row in range(len(part.tokens) - part.scored, len(part.tokens))
        ]
        axes = contract.axes(rows, span, len(logit_rows)) | {contract.BATCH: self.count}
        self._sent.reshape(axes)
        self._write(passes)
        self._sent.arrays[contract.LOGIT_ROWS][:] = logit_rows
        with self._calling("run"):
            self._sent.bind(self._binding.bind_input)
            self._summaries.reshape(axes)
            self._summaries.bind(self._binding.bind_output)
            self._memory.reshape(axes)
            self._session.run_with_iobinding(self._binding)
            self._memory.finish_pass(0)
        cold = rows not in self._widths_run  # kernels are compiled on first use
        self._widths_run.add(rows)

        scores, first, received = {}, 0, self._summaries.arrays
        for index, part in passes.items():
            own = slice(first, first + part.scored)
            finite = bool(np.isfinite(received[contract.LOGIT_SUMS][own]).all())
            if not finite:  # no pass writes to the last slot, so it is still zero
                last = self._sizes.capacity - 1
                self.move(index, [(last, slot) for slot in range(span)])
            top = received[contract.TOP_IDS][own], received[contract.TOP_LOGITS][own]
            scores[index] = PassScores(*top, finite, cold, partial(self._logits, first))
            first = own.stop
        return scores

    def move(self, index: int, pairs: Sequence[tuple[int, int]]) -> None:
        with self._calling("move rows in the cache of"):
            self._memory.move(pairs, index)

    def copy(self, source: int, place: int, slots: int) -> None:
        raise ValueError("the mover copies within a lane only")

    def trim(self, index: int, slots: int) -> None:
        """A device's caches are allocated whole."""

    def close(self) -> None:
        with turn_on(self._name):
            self._binding = self._session = None
            self._memory.close()

    def _write(self, passes: Mapping[int, Pass]) -> None:
        """A lane with no part in the pass writes to the spare slots after its context."""
        arrays = self._sent.arrays
        for index in range(self.count):
            row = {name: array[index : index + 1] for name, array in arrays.items()}
            part = passes.get(index, IDLE)
            PassInputs(row | {contract.LOGIT_ROWS: np.zeros(1, np.int64)}).write(*part[:3], 1)
            if index not in passes:
                arrays[contract.WRITE_INDEX][index] = self._sizes.context

    def _logits(self, first: int, row: int) -> Floats:
        with self._calling("read the logits of"):
            logits: Floats = self._memory.logits()[first + row]
        return logits
