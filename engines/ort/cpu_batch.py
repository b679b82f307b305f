"""A `cpu` target's batch graph: the rows of several requests end to end, each with attention of its own."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..backend import IDLE, ForwardInput, PassScores
from ..bundle import batch_io, graph_io
from ..bundle.geometry import Geometry, span_for
from ..bundle.held_file import TokenTable
from ..bundle.manifest import Graph
from ..inputs import PassInputs
from ..states.saved import Resumed
from .host_buffers import HostBuffers, finish_on_host
from .host_kv_cache import HostKvCache
from .providers import calling


class _Place:
    """The inputs of one of the graph's lanes, which any cache may be bound to."""

    def __init__(self, index: int, sizes: Geometry, binding: Any) -> None:
        self.named = partial(batch_io.in_lane, index)
        self.cache: HostKvCache | None = None
        self._buffers = HostBuffers(
            [*graph_io.step_inputs(sizes), batch_io.lane_inputs(sizes)[0]], graph_io.largest_axes(sizes)
        )
        self._bound = {tensor.name: self.named(tensor.name) for tensor in batch_io.lane_inputs(sizes)}
        self._bind = binding.bind_input
        self._pairs_rows = not sizes.kernel_attention
        self._axes: dict[str, int] = {}

    def write(self, part: ForwardInput, first_row: int, resumed: Resumed | None = None) -> list[int]:
        """Returns the position of each row, with any that pads them to an even number as in a lone pass."""
        count = len(part.tokens)
        padding = count % 2 if self._pairs_rows else 0
        axes = graph_io.axes(count + padding, span_for(part.start + count), 1)
        if resumed:
            axes[graph_io.RECURRING] = resumed.replayed + axes[graph_io.ROWS]
        if axes != self._axes:
            self._axes = {}  # an interrupt below must not leave a stale match
            self._buffers.reshape(axes)
            self._inputs = PassInputs(self._buffers.arrays)
            self._buffers.bind(self._bind, self._bound)
            self._axes = axes
        self._inputs.write(part.start, part.tokens, part.parents, 1)
        if resumed:
            self._inputs.write_resumed(resumed)
        self._buffers.arrays[batch_io.LANE_ROWS][:] = [*range(first_row, first_row + count), *[first_row] * padding]
        positions: list[int] = self._buffers.arrays[graph_io.POSITIONS][0].tolist()
        return positions


class BatchGraph:
    def __init__(self, session: Any, graph: Graph, any_cache: HostKvCache, table: TokenTable | None) -> None:
        self._table = table
        self._graph = graph
        self._session = session
        sizes = graph.geometry
        with calling("load", graph.source):
            self._binding = self._session.io_binding()
        most = batch_io.BATCH_LANES * sizes.widest_pass
        self._sent = HostBuffers(batch_io.shared_inputs(sizes), graph_io.axes(most, 0, most))
        self._received = HostBuffers(graph_io.step_outputs(sizes), graph_io.axes(most, 0, most))
        self._axes: dict[str, int] = {}
        self._places = [_Place(index, sizes, self._binding) for index in range(batch_io.BATCH_LANES)]
        for place in self._places:  # one that is not in use touches neither its KV cache nor its inputs' values
            place.write(IDLE, 0)
            self._seat(place, any_cache)
        self._cold = True

    def forward(
        self, passes: Mapping[int, ForwardInput], resumed: Mapping[int, Resumed], caches: Sequence[HostKvCache]
    ) -> Mapping[int, PassScores]:
        tokens: list[int] = []
        positions: list[int] = []
        own_rows: list[int] = []
        logit_rows: list[int] = []
        ordered = sorted(passes.items())  # so a KV cache seldom has to be bound again
        attended = 0
        with calling("run", self._graph.source):
            for place, (index, part) in zip(self._places, ordered, strict=False):
                self._seat(place, caches[index])
                padded = place.write(part, len(tokens), resumed.get(index))
                positions += padded[: len(part.tokens)]
                own_rows += range(attended, attended + len(part.tokens))
                attended += len(padded)
                tokens += part.tokens
                logit_rows += range(len(tokens) - part.num_logits, len(tokens))
            self._reshape(graph_io.axes(len(tokens), 0, len(logit_rows)))
            values: list[Any] = [tokens, positions, logit_rows, own_rows, len(passes)]
            if self._table is not None:
                values.append(self._table.rows(tokens))
            if self._graph.geometry.short_rope_length:
                values.append([part.long_rope for _, part in ordered for _ in part.tokens])
            for array, value in zip(self._sent.arrays.values(), values, strict=True):
                array[...] = value
            self._session.run_with_iobinding(self._binding)

        parts = [(part, resumed.get(index), caches[index]) for index, part in ordered]
        scores = finish_on_host(self._received.arrays, parts, self._cold)
        self._cold = False
        return dict(zip(sorted(passes), scores, strict=True))

    def _seat(self, place: _Place, cache: HostKvCache) -> None:
        if place.cache is not cache:
            place.cache = None  # true wherever an interrupt lands
            cache.bind(self._binding, place.named)
            place.cache = cache

    def _reshape(self, axes: dict[str, int]) -> None:
        if axes != self._axes:
            self._axes = {}
            for buffers, bind in ((self._sent, self._binding.bind_input), (self._received, self._binding.bind_output)):
                buffers.reshape(axes)
                buffers.bind(bind)
            self._axes = axes
