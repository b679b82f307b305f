"""Recurrent layers on onnxruntime, whose `LinearAttention` takes one token after another on every provider.

It runs twice. The settled rows advance the state in place, and the others go on from there into a scratch tensor.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import MOST_UNSETTLED, Geometry
from ..graph.writer import GraphWriter, Value
from ..layers.delta_net import DeltaNet
from .recurrent import TO_THE_END, OnDevice, RecurrentWriter, unit_scale


class _Factors(NamedTuple):
    """The inputs of `LinearAttention`, each [B, rows, width]."""

    queries: Value
    keys: Value
    values: Value
    decays: Value  # logarithms
    rates: Value


def gated_norm(graph: GraphWriter, x: Value, gate: Value, block: DeltaNet) -> Value:
    """Applies a DeltaNet's gated RMSNorm to `x`, in one node. `x` and `gate` are float32."""
    weight = graph.floats(block.norm.weight, "float32")
    return graph.op("com.microsoft.GatedRMSNorm", x, weight, gate, epsilon=block.norm.epsilon)


class CpuRecurrent(RecurrentWriter):
    """Writes recurrent layers for the CPU. A pass has one sequence, so rows are sliced, and none is computed twice."""

    def __init__(self, graph: GraphWriter, geometry: Geometry) -> None:
        super().__init__(graph, geometry)
        op, history = graph.op, self._recurrence.history
        # Each is [1]: the rows that are folded; the recent inputs that are read; the end of those that are kept.
        self._folded = op(
            "Cast", op("ReduceSum", graph_io.FOLDS, graph.constant([1]), keepdims=0), to=TensorProto.INT64
        )
        self._read = op("Add", graph_io.REPLAYED, graph.constant(history))
        self._kept_to = op("Add", self._folded, graph.constant(history + MOST_UNSETTLED))

    def _with_recent(self, x: Value, layer: int) -> Value:
        graph = self._graph
        past, present = graph_io.recent_names(layer)
        x = graph.op("Concat", self._slice(past, 0, self._read), x, axis=1)
        graph.node("TensorScatter", [past, self._slice(x, self._folded, self._kept_to)], [present])
        return x

    def _own_rows(self, x: Value, width: int) -> Value:
        return self._slice(x, graph_io.REPLAYED, TO_THE_END)

    def _recur(self, heads: Value, decays: Value, rates: Value, block: DeltaNet, layer: int) -> Value:
        graph = self._graph
        past, present = graph_io.recurrent_names(layer)
        factors = _factors(graph, heads, decays, rates, block)
        settled = _Factors(*(self._slice(each, 0, self._folded) for each in factors))
        unsettled = _Factors(*(self._slice(each, self._folded, TO_THE_END) for each in factors))
        results = _attend(graph, settled, block, past, present), _attend(graph, unsettled, block, present, None)
        return graph.op("Concat", *results, axis=1)


class GpuRecurrent(OnDevice):
    """Writes recurrent layers for onnxruntime on a GPU, where both runs of `LinearAttention` take every row.

    A row that doesn't belong to a run neither decays nor corrects the state there, and so leaves it as it is.
    """

    def _recur(self, heads: Value, decays: Value, rates: Value, block: DeltaNet, layer: int) -> Value:
        graph = self._graph
        past, present = graph_io.recurrent_names(layer)
        factors = _factors(graph, heads, decays, rates, block)

        def only(rows: Value) -> _Factors:
            decays, rates = (graph.op("Mul", each, rows) for each in (factors.decays, factors.rates))
            return factors._replace(decays=decays, rates=rates)

        settled, unsettled, is_settled = self._masks
        first = _attend(graph, only(settled), block, past, present)
        return graph.op("Where", is_settled, first, _attend(graph, only(unsettled), block, present, None))

    @cached_property
    def _masks(self) -> tuple[Value, Value, Value]:
        """Three masks [B, Q, 1]: 1 for the settled rows, 1 for the others, and the first again as booleans."""
        op = self._graph.op
        constant = self._graph.constant
        settled = op("Unsqueeze", graph_io.FOLDS, constant([2]))
        return settled, op("Sub", constant(1, "float32"), settled), op("Greater", settled, constant(0, "float32"))


def _factors(graph: GraphWriter, heads: Value, decays: Value, rates: Value, block: DeltaNet) -> _Factors:
    op = graph.op
    key_width, value_width = block.widths
    heads = op("com.microsoft.QuickGelu", heads, alpha=1.0)
    paired, values = graph.node("Split", [heads, graph.constant([2 * key_width, value_width])], [None] * 2, axis=2)
    scale, epsilon = unit_scale(block)
    paired = op("Reshape", paired, graph.constant([0, -1, block.key_size]))
    paired = op("RMSNormalization", paired, graph.constant(np.full(block.key_size, scale), "float32"), epsilon=epsilon)
    paired = op("Reshape", paired, graph.constant([0, -1, 2 * key_width]))
    queries, keys = graph.node("Split", [paired, graph.constant([key_width] * 2)], [None] * 2, axis=2)
    constants = (graph.floats(each, "float32") for each in (block.decay_bias, block.decay_scale))
    decays, rates = graph.node("com.microsoft.LinearAttentionGate", [decays, *constants, rates], [None] * 2)
    return _Factors(queries, keys, values, decays, rates)


def _attend(graph: GraphWriter, factors: _Factors, block: DeltaNet, past: Value, present: Value | None) -> Value:
    return graph.node(
        "com.microsoft.LinearAttention",
        [factors.queries, factors.keys, factors.values, past, factors.decays, factors.rates],
        [None, present],
        q_num_heads=block.key_heads,
        kv_num_heads=block.value_heads,
        scale=block.key_size**-0.5,
        update_rule="gated_delta",
    )[0]
