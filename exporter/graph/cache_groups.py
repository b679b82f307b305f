"""A graph's attention layers, grouped by KV cache: the sliding layers may have a cache apart from the others'."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from ..layers.attention import Attention
from ..layers.basic import Shape
from .writer import GraphWriter, Value


@dataclass(eq=False)
class CacheGroup:
    """The attention layers that share one KV cache's geometry and write index."""

    shape: Shape  # with its own layers' heads
    geometry: Geometry
    write_index: Value
    latest: int = -1  # the index, within the group, of the layer that was written last

    @property
    def is_sliding(self) -> bool:
        return bool(self.geometry.prefix)

    @property
    def pasts(self) -> tuple[str, str]:
        """The names of the graph's inputs for the keys and values of the group's `latest` layer."""
        return graph_io.past_names(self.latest, self.geometry.prefix)

    @property
    def presents(self) -> tuple[str, str]:
        return graph_io.present_names(self.latest, self.geometry.prefix)


class CacheGroups:
    def __init__(self, shape: Shape, geometry: Geometry) -> None:
        self.whole = CacheGroup(shape, geometry, graph_io.WRITE_INDEX)
        self.sliding = self.whole
        if geometry.sliding:
            index = graph_io.WRITE_INDEX if geometry.in_cpu_dialect else graph_io.SLIDING_INDEX
            self.sliding = CacheGroup(shape.of_layer(sliding=True), geometry.sliding_geometry, index)
        self._written = dict.fromkeys((self.whole, self.sliding), 0)
        self._latest: dict[bool, int] = {}  # by whether a layer slides

    @property
    def distinct(self) -> list[CacheGroup]:
        return list(self._written)

    def enter(self, block: Attention) -> CacheGroup:
        """Registers the next attention block, and returns its group.

        The group's `latest` is then the block's own layer, or the layer whose keys and values the block shares.
        """
        group = self.sliding if block.sliding else self.whole
        if not block.shares_cache:
            self._latest[block.sliding] = self._written[group]
            self._written[group] += 1
        group.latest = self._latest[block.sliding]
        return group


def sliding_columns(graph: GraphWriter, mask: Value, group: CacheGroup, count_columns: Value) -> Value:
    """Converts the float32 `mask` [B, 1, T, S] to one with a column for each slot of the sliding layers' short cache.

    `count_columns` is 0, 1, ..., S - 1. The nodes compute in float32, for which WebGPU has every kernel.
    """
    op = graph.op
    constant = graph.constant
    starts, own_starts = (op("Cast", name, to=TensorProto.FLOAT) for name in (graph_io.WRITE_INDEX, group.write_index))
    offsets = op("Unsqueeze", op("Sub", starts, own_starts), constant([1, 2, 3]))
    columns = op("Add", offsets, graph.weight(np.arange(group.geometry.capacity, dtype=np.float32)))
    last = op("ReduceMax", count_columns, constant([0]))
    zeros = op("Mul", op("Slice", mask, constant([0]), constant([1]), constant([3])), constant(0, "float32"))
    of_every_row = op("Add", op("Min", columns, last), zeros)
    gathered = op("GatherElements", mask, op("Cast", of_every_row, to=TensorProto.INT32), axis=3)
    return op("Where", op("Greater", columns, last), constant(graph_io.HIDDEN, "float32"), gathered)
