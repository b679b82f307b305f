"""The graphs for TensorRT: standard ONNX, with no plugins."""

from typing import ClassVar

from ..engines import contract
from .gpu_dialect import GpuDialect
from .gpu_linear import STANDARD_PRODUCTS
from .graph import Array, Value
from .layers import Linear


class TensorRtDialect(GpuDialect):
    """For TensorRT 10.15 and later and for TensorRT-RTX, which update a cache in place."""

    opsets: ClassVar = {"": 24}
    _products = STANDARD_PRODUCTS

    def _extend_cache(self, past: str, present: str, new: Value) -> Value:
        # TensorRT takes this only if its result is an output of the graph.
        self._graph.node("TensorScatter", [past, new, contract.WRITE_INDEX], [present])
        return self._live(present)

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        return self._graph.op("RMSNormalization", x, weight, epsilon=epsilon)

    def _look_up_angles(self, cosines: Array, sines: Array) -> list[Value]:
        return [self._graph.floats(table, self._type) for table in (cosines, sines)]

    def _rotate(self, x: Value, cosines: Value, sines: Value) -> Value:
        return self._graph.op("RotaryEmbedding", x, cosines, sines, contract.POSITIONS)

    def _attend(self, queries: Value, keys: Value, values: Value, mask: Value, scale: float) -> Value:
        # The mask says everything: TensorRT ignores `nonpad_kv_seqlen`, and refuses `is_causal` beside a mask.
        return self._graph.op("Attention", queries, keys, values, mask, scale=scale)


class LegacyTensorRtDialect(GpuDialect):
    """For TensorRT 10.3 to 10.14, where no output may share an input's buffer.

    A pass attends to the cache and to its own rows side by side, and returns those rows for the caller to store.
    """

    _products = STANDARD_PRODUCTS
    _read_only_cache = True

    def head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        super().head(x, linear, common)
        graph = self._graph
        stacked = [graph.op("Unsqueeze", rows, graph.constant([0])) for rows in self._new_rows]
        if stacked:
            graph.node("Concat", stacked, [contract.NEW_ROWS], axis=0)

    def _begin(self) -> None:
        self._new_rows: list[Value] = []

    def _fold_mask(self, mask: Value) -> Value:
        """The caller's mask has the pass's own T columns at the write index. Here they follow all S slots."""
        op, constant = self._graph.op, self._graph.constant

        def count(axis: int) -> Value:
            return op("Range", constant(0), self._graph.size(contract.MASK, axis), constant(1))

        start = op("Reshape", contract.WRITE_INDEX, constant([-1, 1, 1, 1]))
        cached = op("Where", op("Less", count(3), start), mask, constant(contract.HIDDEN, "float32"))
        columns = op("Add", op("Mul", op("Unsqueeze", count(2), constant([1])), constant(0)), count(2))  # [T, T]
        own = op("GatherElements", mask, op("Add", start, columns), axis=3)
        return super()._fold_mask(op("Concat", cached, own, axis=3))

    def _extend_cache(self, past: str, present: str, new: Value) -> Value:
        self._new_rows.append(new)
        return self._graph.op("Concat", self._live(past), new, axis=2)
