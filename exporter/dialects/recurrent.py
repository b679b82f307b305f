"""What the recurrent mixers of all dialects share. They compute in float32.

A layer runs the `graph_io.RECURRING` rows: the unsettled inputs that it kept from earlier passes, and then the pass's
own. It folds the settled ones into its state, and keeps the inputs of the rest. See `engines/states/recurrent.py`.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from itertools import count

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import MOST_UNSETTLED, Geometry
from ..graph.writer import GraphWriter, Value
from ..layers.convolution import Convolution
from ..layers.delta_net import UNIT_EPSILON, DeltaNet

TO_THE_END = np.iinfo(np.int32).max


class RecurrentWriter(ABC):
    """Writes a graph's recurrent layers, in order."""

    def __init__(self, graph: GraphWriter, geometry: Geometry) -> None:
        assert geometry.recurrence
        self._graph = graph
        self._geometry = geometry
        self._recurrence = geometry.recurrence
        self._layers = count()

    def convolution(self, x: Value, convolution: Convolution) -> Value:
        """Writes the next recurrent layer as a causal convolution of `x` [B, T, channels], giving the same shape."""
        channels = convolution.taps.shape[1]
        x = self._own_rows(self._convolve(x, channels, convolution, next(self._layers)), self._recurrence.width)
        return x if channels == self._recurrence.width else self._slice(x, 0, channels, axis=2)

    def delta_rule(self, heads: Value, rates: Value, block: DeltaNet) -> Value:
        """Writes the next recurrent layer as a DeltaNet, from the block's projections `heads` and `rates`.

        Returns each value head's result: [B, T, value heads * value size].
        """
        graph = self._graph
        layer = next(self._layers)
        keys, values = block.widths
        widths = [2 * keys + values, block.value_heads, block.value_heads]
        x = self._convolve(graph.op("Concat", heads, rates, axis=2), sum(widths), block.convolution, layer)
        if spare := self._recurrence.width - sum(widths):
            widths.append(spare)
        heads, decays, rates, *_ = graph.node("Split", [x, graph.constant(widths)], [None] * len(widths), axis=2)
        return self._own_rows(self._recur(heads, decays, rates, block, layer), values)

    @abstractmethod
    def _with_recent(self, x: Value, layer: int) -> Value:
        """Returns `x` after the layer's recent inputs, as the convolution reads them: [B, history + Q, width].

        It also writes the inputs that the layer keeps for the next pass.
        """

    @abstractmethod
    def _own_rows(self, x: Value, width: int) -> Value:
        """Drops the replayed rows from `x` [B, Q, width], which leaves the pass's own: [B, T, width]."""

    @abstractmethod
    def _recur(self, heads: Value, decays: Value, rates: Value, block: DeltaNet, layer: int) -> Value:
        """Applies the delta rule to Q rows, and writes the present state.

        The inputs are from before their activations.
        """

    def _convolve(self, x: Value, channels: int, convolution: Convolution, layer: int) -> Value:
        """Convolves the layer's recent inputs and `x`, tap by tap, so that a row has the same bits wherever it lies."""
        graph = self._graph
        history = self._recurrence.history
        if spare := self._recurrence.width - channels:
            x = graph.op("Pad", x, graph.constant([0, 0, 0, 0, 0, spare]))
        x = self._with_recent(x, layer)
        convolution = convolution.widened(self._recurrence.width)
        total = None if convolution.bias is None else graph.weight(convolution.bias)
        for first, tap in enumerate(convolution.taps):
            term = graph.op("Mul", self._slice(x, first, first - history or TO_THE_END), graph.weight(tap))
            total = graph.op("Add", total, term) if total else term
        assert total
        return total

    def _slice(self, x: Value, start: int | Value, end: int | Value, axis: int = 1) -> Value:
        bounds = (self._graph.constant([each]) if isinstance(each, int) else each for each in (start, end, axis))
        return self._graph.op("Slice", x, *bounds)


class OnDevice(RecurrentWriter):
    """The base of the recurrent writers for GPUs, where each lane may replay a different number of rows.

    So rows are gathered by indices, which all layers share. Those are computed in float32, for which WebGPU has every
    kernel, and with no arithmetic on the host.
    """

    def _with_recent(self, x: Value, layer: int) -> Value:
        graph = self._graph
        past, present = graph_io.recent_names(layer)
        rows = graph.op("Reshape", graph.op("Concat", past, x, axis=1), graph.constant([-1, self._recurrence.width]))
        graph.node("Gather", [rows, self._kept_rows], [present])
        return graph.op("Gather", rows, self._read_rows)

    def _own_rows(self, x: Value, width: int) -> Value:
        return self._graph.op("Gather", self._graph.op("Reshape", x, self._graph.constant([-1, width])), self._own)

    @cached_property
    def _read_rows(self) -> Value:
        graph = self._graph
        history = self._recurrence.history
        recurring = graph.op("Add", self._count(graph_io.FOLDS, 1), graph.constant(history, "float32"))
        return self._sources(graph.op("Concat", graph.constant(np.arange(history), "float32"), recurring, axis=0))

    @cached_property
    def _kept_rows(self) -> Value:
        graph = self._graph
        places = graph.constant(np.arange(self._recurrence.history + MOST_UNSETTLED), "float32")
        return self._sources(graph.op("Add", graph.op("ReduceSum", graph_io.FOLDS, graph.constant([1])), places))

    @cached_property
    def _own(self) -> Value:
        op = self._graph.op
        return self._in_lanes(op("Add", self._replayed, self._count(graph_io.MASK, 2)), self._last(graph_io.FOLDS, 1))

    @cached_property
    def _replayed(self) -> Value:
        """The number of rows that each lane replays, in float32 [B, 1]."""
        op = self._graph.op
        return op("Unsqueeze", op("Cast", graph_io.REPLAYED, to=TensorProto.FLOAT), self._graph.constant([1]))

    def _sources(self, places: Value) -> Value:
        """Converts `places`, which count history, replayed and own rows, to indices of rows to gather.

        The indices are into the layer's past inputs followed by the pass's own, over all lanes.
        """
        op = self._graph.op

        def number(value: int) -> Value:
            return self._graph.constant(value, "float32")

        history = self._recurrence.history
        is_past = op("Less", places, op("Add", self._replayed, number(history)))
        own = op("Add", places, op("Sub", number(MOST_UNSETTLED), self._replayed))
        last = op("Add", self._last(graph_io.MASK, 2), number(history + MOST_UNSETTLED))
        return self._in_lanes(op("Min", op("Where", is_past, places, own), last), last)

    def _in_lanes(self, rows: Value, last: Value) -> Value:
        """Converts indices `rows` within each lane, whose last row is `last`, to indices into all lanes' rows."""
        graph = self._graph
        lanes = graph.op("Unsqueeze", self._count(graph_io.FOLDS, 0), graph.constant([1]))
        firsts = graph.op("Mul", lanes, graph.op("Add", last, graph.constant(1, "float32")))
        return graph.op("Cast", graph.op("Add", firsts, rows), to=TensorProto.INT32)

    def _count(self, tensor: Value, axis: int) -> Value:
        """Returns 0, 1, 2, ... along an axis of `tensor`, which must be float32: WebGPU has no `Shape` for integers."""
        return self._slice(self._numbers, 0, self._graph.op("Shape", tensor, start=axis, end=axis + 1), axis=0)

    def _last(self, tensor: Value, axis: int) -> Value:
        """Returns the last index along an axis of `tensor`, in float32 [1]."""
        return self._graph.op("ReduceMax", self._count(tensor, axis), self._graph.constant([0]))

    @cached_property
    def _numbers(self) -> Value:
        return self._graph.weight(np.arange(self._geometry.widest_prefill + MOST_UNSETTLED, dtype=np.float32))


def unit_scale(block: DeltaNet) -> tuple[float, float]:
    """The weight and the epsilon with which a norm by the root mean square gives a key the length 1."""
    return block.key_size**-0.5, UNIT_EPSILON / block.key_size
