"""The graphs for onnxruntime's CUDA and WebGPU providers, which use only what both run on the device."""

from typing import ClassVar

from onnx import TensorProto

from ..engines import contract
from .gpu_dialect import GpuDialect
from .gpu_linear import ORT_PRODUCTS
from .graph import GraphWriter, Value


class OrtGpuDialect(GpuDialect):
    """`ScatterElements` writes the cache, and leaves the rest of it alone when past and present share a buffer."""

    opsets: ClassVar = {"": 21, "com.microsoft": 1}
    _products = ORT_PRODUCTS

    def _begin(self) -> None:
        self._slots = slots_of_pass(self._graph, self.geometry)

    def _extend_cache(self, past: str, present: str, new: Value) -> Value:
        self._graph.node("ScatterElements", [past, self._slots, new], [present], axis=2)
        return self._live(present)


def slots_of_pass(graph: GraphWriter, geometry: contract.Geometry) -> Value:
    """Where `ScatterElements` puts each element of a pass's keys or values."""
    op, constant = graph.op, graph.constant
    rows = graph.size(contract.TOKENS, 1)
    slots = op("Add", op("Unsqueeze", contract.WRITE_INDEX, constant([1])), op("Range", constant(0), rows, constant(1)))
    return _for_every_element(graph, slots, geometry)


def build_mover(graph: GraphWriter, geometry: contract.Geometry) -> None:
    """A graph that copies cache slots to others. Chains never need it, so it is not part of every pass."""
    sources, places = (_for_every_element(graph, name, geometry) for name in (contract.FROM_SLOTS, contract.TO_SLOTS))
    for past, present in zip(contract.pasts(geometry), contract.presents(geometry), strict=True):
        rows = graph.op("GatherElements", past.name, sources, axis=2)
        graph.node("ScatterElements", [past.name, places, rows], [present.name], axis=2)


def _for_every_element(graph: GraphWriter, slots: Value, geometry: contract.Geometry) -> Value:
    """[B, rows] to [B, kv heads, rows, head size], in the int32 that WebGPU computes in."""
    slots = graph.op("Cast", graph.op("Unsqueeze", slots, graph.constant([1, 3])), to=TensorProto.INT32)
    return graph.op("Expand", slots, graph.constant([1, geometry.kv_heads, 1, geometry.head_size]))
