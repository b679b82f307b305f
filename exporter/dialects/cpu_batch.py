"""A `cpu` target's second graph, whose passes serve several requests.

Their rows lie end to end, and share every matrix product. `GroupQueryAttention` takes one request at a time unless
each has a single row, so each lane gets a node of its own. That lets a batch carry drafts and prompts, and gives a
request the very kernels, and so the bits, that it has alone.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import onnx
from onnx import helper

from ...engines.bundle import graph_io
from ..graph.sliding_window import within_window
from ..graph.writer import GraphWriter, Value
from .cpu import cache_bounds


@dataclass(frozen=True)
class _Lane:
    """What all layers need of one lane."""

    index: int
    in_use: Value
    bounds: list[Value]
    masks: dict[Value, Value]  # by the mask of a lone request


def batch_graph(alone: GraphWriter, sizes: graph_io.Geometry, windows: Mapping[Value, int | None]) -> GraphWriter:
    """From the graph for one request, whose weights it shares. `windows` has each of that graph's masks."""
    graph, layer = alone.fork(), 0
    lanes = [_lane(graph, index, windows) for index in range(graph_io.BATCH_LANES)]
    for node in alone.nodes:
        if node.op_type != "GroupQueryAttention":
            graph.include([node], [])
            continue
        graph.scope = f"batch.{layer}"
        attended = _attend(graph, node, lanes, sizes, [graph_io.in_lane(lane.index, "") for lane in lanes])
        graph.node("Gather", [attended, graph_io.OWN_ROWS], node.output[:1], axis=1)
        layer += 1
    graph.prune(tensor.name for tensor in graph_io.batch_outputs(sizes))
    return graph


def _lane(graph: GraphWriter, index: int, windows: Mapping[Value, int | None]) -> _Lane:
    graph.scope = f"lane.{index}"
    start, positions, mask = (
        graph_io.in_lane(index, name) for name in (graph_io.WRITE_INDEX, graph_io.POSITIONS, graph_io.MASK)
    )
    masks = {
        name: within_window(graph, mask, positions, window, start) if window else mask
        for name, window in windows.items()
    }
    in_use = graph.op("Greater", graph_io.LANES_USED, graph.constant(index))
    return _Lane(index, in_use, cache_bounds(graph, start, positions, mask), masks)


def _attend(
    graph: GraphWriter, node: onnx.NodeProto, lanes: list[_Lane], sizes: graph_io.Geometry, prefixes: list[str]
) -> Value:
    """The attention of these lanes, end to end. Each one's presents get its prefix before their usual names.

    The lanes after the first are in nested branches, so that a lone request passes one `If` a layer.
    """
    lane, *others = lanes
    own = partial(graph_io.in_lane, lane.index)
    *heads, key, value, _, _, cosines, sines, positions, mask = node.input
    heads = [part and graph.op("Gather", part, own(graph_io.LANE_ROWS), axis=1) for part in heads]
    attended, *_ = graph.node(
        f"{node.domain}.{node.op_type}",
        [
            *heads,
            *(own(key), own(value), *lane.bounds),
            *(cosines, sines, positions and own(graph_io.POSITIONS), lane.masks[mask]),
        ],
        [None, *(prefixes[0] + name for name in node.output[1:])],
        **{attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
    )
    if not others:
        return attended

    def used() -> list[Value]:
        inner = [f"after.{lane.index}/{other.index}." for other in others]
        joined = graph.op("Concat", attended, _attend(graph, node, others, sizes, inner), axis=1)
        return [joined, *(prefix + name for prefix in inner for name in node.output[1:])]

    def idle() -> list[Value]:
        # Past and present are one buffer, so this copies nothing.
        pasts = (graph_io.in_lane(other.index, name) for other in others for name in (key, value))
        return [graph.op("Identity", name) for name in (attended, *pasts)]

    presents = [prefix + name for prefix in prefixes[1:] for name in node.output[1:]]
    shapes = [None, *[graph_io.lane_cache_shape(sizes)] * len(presents)]
    then, otherwise = graph.branch(used, shapes), graph.branch(idle, shapes)
    return graph.node("If", [others[0].in_use], [None, *presents], then_branch=then, else_branch=otherwise)[0]
