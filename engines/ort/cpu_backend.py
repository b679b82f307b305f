"""The `cpu` backend for graphs with a mask and a KV cache in one piece: standard operators, and earlier bundles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Execution, ForwardInput, Limits, PassScores, has_images, moves, run_with_states
from ..bundle import graph_io
from ..bundle.geometry import Geometry, span_for
from ..bundle.held_file import TokenTable, open_table
from ..bundle.manifest import Graph
from ..inputs import PassInputs
from ..states.kinds import sliding_offset, states_of
from ..states.saved import Resumed
from .host_buffers import HostBuffers, scores_of
from .host_kv_cache import HostKvCache, HostStateBuffers, HostStorage
from .providers import calling


class _Binding:
    """One sequence's KV cache, inputs and outputs, bound to the session, and the running of its passes."""

    def __init__(self, session: Any, geometry: Geometry, cache: HostKvCache, table: TokenTable | None) -> None:
        self._table = table
        self._session = session
        self._geometry = geometry
        self._cache = cache
        self._binding = session.io_binding()
        cache.bind(self._binding)
        self._sent = HostBuffers(graph_io.step_inputs(geometry))
        self._received = HostBuffers(graph_io.step_outputs(geometry))
        self._axes: dict[str, int] = {}

    def read_states(self, target: HostKvCache) -> None:
        target.lend_states(graph_io.target_states(self._geometry), self._binding)
        self._target_lane = np.zeros(1, np.int64)  # bound by its address
        self._binding.bind_cpu_input(graph_io.TARGET_LANE, self._target_lane)

    def run(self, part: ForwardInput, resumed: Resumed | None) -> PassScores:
        rows = len(part.tokens)
        axes = graph_io.axes(rows, span_for(part.start + rows), part.num_logits)
        if resumed:
            axes[graph_io.RECURRING] = resumed.replayed + rows
        if has_images([part]):
            axes = graph_io.with_images(axes)
        if axes != self._axes:
            self._reshape(axes)
        self._inputs.write(*part)
        if resumed:
            self._inputs.write_resumed(resumed)
        self._session.run_with_iobinding(self._binding)
        self._cache.store(self._received.arrays, part.start, resumed.sliding_index if resumed else 0)
        scores = scores_of(self._received.arrays, slice(None))
        if not scores.finite:
            self._cache.clear(span_for(part.start + rows))
        return scores

    def _reshape(self, axes: dict[str, int]) -> None:
        self._axes = {}  # an interrupt below must not leave a stale match
        self._sent.reshape(axes)
        self._sent.bind(self._binding.bind_input)
        self._received.reshape(axes)
        self._received.bind(self._binding.bind_output)
        self._inputs = PassInputs(self._sent.arrays, self._table)
        self._axes = axes


class CpuBackend:
    """Runs a graph that has no pages on the CPU. A pass serves one sequence, so sequences take turns."""

    per_pass = 1
    cache_bytes = backlog = None

    def __init__(
        self, folder: Path, graph: Graph, session: Any, sequences: int = 1, target: "CpuBackend | None" = None
    ) -> None:
        """For a head, `target` is the backend whose hidden states it reads."""
        # The standard attention sums slot i in vector lane i mod 8, so a tree's rows are rounded differently.
        takes_trees = graph.geometry.transposes_keys or not (graph.quantizes_activations or graph.traced)
        self.limits = Limits.of(graph.geometry, sequences, takes_trees, copies=True)
        self.caches: list[HostKvCache] = []
        self.states = states_of(graph.geometry, HostStateBuffers(self.caches))
        self.storage = HostStorage(self.caches)
        self._table = open_table(folder, graph)
        self._graph = graph
        self._target = target
        self._bindings: dict[int, _Binding] = {}
        self._session = session
        self.open(0)

    def open(self, seq_id: int) -> None:
        if seq_id == len(self.caches):
            self.caches.append(HostKvCache(self._graph))
        if seq_id not in self._bindings:
            with calling("load", self._graph.source):
                binding = _Binding(self._session, self._graph.geometry, self.caches[seq_id], self._table)
                if self._target:
                    self._target.open(seq_id)
                    binding.read_states(self._target.caches[seq_id])
            self._bindings[seq_id] = binding

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, PassScores]:
        return run_with_states(self.states, passes, self._forward)

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        if pairs := moves(start, rows):
            self.caches[seq_id].move(pairs, sliding_offset(self.states, seq_id))

    def copy(self, source: int, destination: int, slots: int) -> None:
        self.caches[destination].copy_from(self.caches[source], slots)
        if self.states:
            self.states.share(source, destination, slots)

    def trim(self, seq_id: int, slots: int) -> None:
        self.caches[seq_id].trim(slots)
        if self.states:
            self.states.trim(seq_id, slots)

    def last_pass(self) -> Execution:
        return Execution()

    def close(self) -> None:
        self._session = self._table = None
        self._bindings = {}
        self.caches.clear()
        if self.states:
            self.states.close()

    def _forward(self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed]) -> Mapping[int, PassScores]:
        ((seq_id, part),) = passes.items()
        with calling("run", self._graph.source):
            return {seq_id: self._bindings[seq_id].run(part, resumed.get(seq_id))}
