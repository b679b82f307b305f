"""The `cpu` backend on Foredraft's kernels. One graph serves any batch, at any length of its sequences."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Execution, ForwardInput, Limits, PassScores, has_images, run_with_states
from ..bundle import graph_io
from ..bundle.held_file import open_table
from ..bundle.manifest import Graph
from ..bundle.paging import SPARE_SEQUENCES
from ..ort.host_buffers import HostBuffers, scores_of
from ..ort.providers import calling
from ..states.saved import Resumed
from .host_pages import HostPages, HostRecurrentStates
from .inputs import PagedInputs
from .pages import PagedCache, table_shape


class HostPagedBackend:
    backlog = None

    def __init__(
        self, folder: Path, graph: Graph, session: Any, sequences: int = 1, target: "HostPagedBackend | None" = None
    ) -> None:
        """For a head, `target` is the backend whose hidden states it reads."""
        geometry = graph.geometry
        self.limits = Limits.of(geometry, sequences, copies=True, spare_sequences=SPARE_SEQUENCES)
        self.per_pass = 1 if graph.mixes_rows else sequences
        shape = table_shape(geometry, sequences + SPARE_SEQUENCES)
        self._recurrent = HostRecurrentStates(shape[0], geometry.state_bytes) if geometry.recurrence else None
        self.cache: PagedCache = PagedCache(geometry, partial(HostPages, shape), self._recurrent)
        self.states = self.cache.states
        self.storage = self.cache.whole
        self._read_caches: list[PagedCache] = [self.cache, *([target.cache] if target else [])]
        self._source = graph.source
        self._table = open_table(folder, graph)
        self._sent = HostBuffers(graph_io.step_inputs(geometry))
        self._received = HostBuffers(graph_io.outputs(geometry))
        self._axes: dict[str, int] = {}
        self._session = session
        with calling("load", graph.source):
            self._binding = session.io_binding()
            groups = [group for cache in self._read_caches for group in (cache.whole, cache.sliding)]
            for tensor, group in zip(graph_io.page_tables(geometry), groups, strict=True):
                self._binding.bind_input(tensor.name, "cpu", 0, np.int64, group.shape, group.address)
            if self._recurrent:
                table = self._recurrent.table
                self._binding.bind_input(graph_io.RESUMED, "cpu", 0, np.int64, table.shape, table.ctypes.data)

    @property
    def cache_bytes(self) -> int:
        return self.cache.page_bytes_in_use + (self._recurrent.bytes_in_use if self._recurrent else 0)

    def open(self, seq_id: int) -> None:
        """Does nothing, since every sequence is open from the start."""

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        return run_with_states(self.states, passes, self._forward)

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        self.cache.commit(seq_id, start, rows)

    def copy(self, source: int, destination: int, slots: int) -> None:
        self.cache.copy(source, destination, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        self.cache.trim(seq_id, slots)
        if self._recurrent and not slots:
            self._recurrent.drop(seq_id)

    def last_pass(self) -> Execution:
        return Execution()

    def close(self) -> None:
        self._session = self._binding = self._table = None
        self._sent.close()
        self._received.close()
        for seq_id in range(self.cache.whole.shape[0]):
            self.trim(seq_id, 0)

    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        self.cache.make_writable(passes)
        for cache in self._read_caches:
            cache.update_tables()
        placed = []
        rows = scored = 0
        for seq_id, part in passes.items():
            placed.append((rows, seq_id, part))
            rows += len(part.tokens)
            scored += part.num_logits
            if self._recurrent:
                self._recurrent.resume(seq_id, resumed[seq_id])
        axes = graph_io.axes(rows, 0, scored)
        with calling("run", self._source):
            self._reshape(graph_io.with_images(axes) if has_images(passes.values()) else axes)
            self._inputs.write(placed)
            self._session.run_with_iobinding(self._binding)
        found = {}
        first = 0
        for seq_id, part in passes.items():
            found[seq_id] = scores_of(self._received.arrays, slice(first, first + part.num_logits))
            first += part.num_logits
        return found

    def _reshape(self, axes: dict[str, int]) -> None:
        if axes != self._axes:
            self._axes = {}  # an interrupt below must not leave a stale match
            for buffers, bind in ((self._sent, self._binding.bind_input), (self._received, self._binding.bind_output)):
                buffers.reshape(axes)
                buffers.bind(bind)
            self._inputs = PagedInputs(self._sent.arrays, self._table)
            self._axes = axes
