"""Writing slots of a KV cache with `ScatterElements`, and the small graphs that work on a GPU's buffers between passes.

`ScatterElements` leaves the rest of a KV cache alone when past and present share a buffer.
"""

import numpy as np
from onnx import TensorProto

from ...engines.bundle import auxiliary_io, graph_io
from ...engines.bundle.geometry import Geometry
from .writer import GraphWriter, Value


def slots_of_pass(graph: GraphWriter, geometry: Geometry, start: Value = graph_io.WRITE_INDEX) -> Value:
    """Returns the slot at which `ScatterElements` is to put each element of a pass's keys or values."""
    op = graph.op
    constant = graph.constant
    if geometry.capturable:
        rows = op("Cast", count_along_mask(graph, 2, geometry.widest_prefill), to=TensorProto.INT64)
    else:
        rows = op("Range", constant(0), graph.size(graph_io.TOKENS, 1), constant(1))
    slots = op("Add", op("Unsqueeze", start, constant([1])), rows)
    return _for_every_element(graph, slots, geometry)


def count_along_mask(graph: GraphWriter, axis: int, most: int) -> Value:
    """Returns 0, 1, 2, ... in float32, with one number for each of the mask's rows (axis 2) or columns (axis 3).

    It slices a table of `most` numbers. `Range` would take a scalar, which WebGPU makes from a shape by copying it to
    the device and back.
    """
    length = graph.op("Shape", graph_io.MASK, start=axis, end=axis + 1)
    return graph.op("Slice", graph.weight(np.arange(most, dtype=np.float32)), graph.constant([0]), length)


def build_mover(graph: GraphWriter, geometry: Geometry) -> None:
    """Writes a graph that copies slots of the KV cache to others.

    Chains never need it, so it is not part of every pass.
    """
    sources, places = (
        _for_every_element(graph, name, geometry) for name in (auxiliary_io.FROM_SLOTS, auxiliary_io.TO_SLOTS)
    )
    for past, present in zip(graph_io.pasts(geometry), graph_io.presents(geometry), strict=True):
        rows = graph.op("GatherElements", past.name, sources, axis=2)
        graph.node("ScatterElements", [past.name, places, rows], [present.name], axis=2)


def build_gatherer(graph: GraphWriter, gatherer: auxiliary_io.Gatherer) -> None:
    graph.node("Gather", [gatherer.source.name, gatherer.indices.name], [gatherer.result.name], axis=gatherer.axis)


def build_state_copier(graph: GraphWriter, name: str, geometry: Geometry) -> None:
    lane = graph_io.TARGET_LANE
    tensors = graph_io.state_pasts(geometry), graph_io.state_presents(geometry), auxiliary_io.saved_states(geometry)
    places: dict[tuple[int, ...], Value] = {}  # by shape
    for past, present, saved in zip(*tensors, strict=True):
        shape = saved.sized({})
        if name == auxiliary_io.SAVER:
            graph.node("Gather", [past.name, lane], [saved.name])
            continue
        if shape not in places:
            places[shape] = graph.op("Expand", lane, graph.constant(shape))
        graph.node("ScatterElements", [past.name, places[shape], saved.name], [present.name])


def _for_every_element(graph: GraphWriter, slots: Value, geometry: Geometry) -> Value:
    """Expands `slots` [B, rows] to [B, kv heads, rows, head size], in the int32 that WebGPU computes in."""
    slots = graph.op("Cast", graph.op("Unsqueeze", slots, graph.constant([1, 3])), to=TensorProto.INT32)
    return graph.op("Expand", slots, graph.constant([1, geometry.kv_heads, 1, geometry.head_size]))
