"""A `cpu` target's second graph, whose passes serve several requests.

Their rows lie end to end, and share every matrix product. A node that has a KV cache takes one request at a time, so
each lane gets a copy of it. That lets a batch carry drafts and prompts, and gives a request the very kernels, and so
the bits, that it has alone.
"""

from dataclasses import dataclass
from functools import partial

import onnx
from onnx import helper

from ...engines.bundle import graph_io
from ..graph.sliding_window import within_window
from ..graph.writer import GraphWriter, Value
from .cpu import PerSequence, cache_bounds


@dataclass(frozen=True)
class _Lane:
    """What all layers need of one lane."""

    index: int
    in_use: Value
    own: dict[Value, Value]  # its tensor for each of a lone request's: positions, masks, bounds and KV cache


def batch_graph(alone: GraphWriter, sizes: graph_io.Geometry, per_sequence: PerSequence) -> GraphWriter:
    """Derives it from the graph for one request, whose weights it shares."""
    graph = alone.fork()
    lanes = [_lane(graph, index, sizes, per_sequence) for index in range(graph_io.BATCH_LANES)]
    prefixes = [graph_io.in_lane(lane.index, "") for lane in lanes]
    places = {name: place for place, name in enumerate(per_sequence.nodes)}
    for node in alone.nodes:
        if node.name not in places:
            graph.include([node], [])
            continue
        graph.scope = f"batch.{places[node.name]}"
        joined = _for_each_lane(graph, node, per_sequence.nodes[node.name], lanes, sizes, prefixes)
        graph.node("Gather", [joined, graph_io.OWN_ROWS], node.output[:1], axis=1)
    graph.prune(tensor.name for tensor in graph_io.batch_outputs(sizes))
    return graph


def _lane(graph: GraphWriter, index: int, sizes: graph_io.Geometry, alone: PerSequence) -> _Lane:
    graph.scope = f"lane.{index}"
    in_lane = partial(graph_io.in_lane, index)
    start = in_lane(graph_io.WRITE_INDEX)
    positions = in_lane(graph_io.POSITIONS)
    mask = in_lane(graph_io.MASK)
    own = {past.name: in_lane(past.name) for past in graph_io.pasts(sizes)}
    own[alone.positions] = positions
    for window, name in alone.masks.items():
        own[name] = within_window(graph, mask, positions, window, start) if window else mask
    in_use = graph.op("Greater", graph_io.LANES_USED, graph.constant(index))
    own.update(zip(alone.bounds, cache_bounds(graph, start, positions, mask), strict=True))
    return _Lane(index, in_use, own)


def _for_each_lane(
    graph: GraphWriter,
    node: onnx.NodeProto,
    row_inputs: list[Value],
    lanes: list[_Lane],
    sizes: graph_io.Geometry,
    prefixes: list[str],
) -> Value:
    """The node's first output for these lanes, end to end. Its others are presents, which get each lane's prefix.

    The lanes after the first are in nested branches, so that a lone request passes one `If` a layer.
    """
    lane, *others = lanes
    lane_rows = graph_io.in_lane(lane.index, graph_io.LANE_ROWS)
    own = lane.own | {name: graph.op("Gather", name, lane_rows, axis=1) for name in row_inputs}
    result, *_ = graph.node(
        f"{node.domain}.{node.op_type}",
        [own.get(name, name) for name in node.input],
        [None, *(prefixes[0] + name for name in node.output[1:])],
        **{attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
    )
    if not others:
        return result

    def used() -> list[Value]:
        inner = [f"after.{lane.index}/{other.index}." for other in others]
        joined = graph.op("Concat", result, _for_each_lane(graph, node, row_inputs, others, sizes, inner), axis=1)
        return [joined, *(prefix + name for prefix in inner for name in node.output[1:])]

    def idle() -> list[Value]:
        # Past and present are one buffer, so this copies nothing.
        pasts = [past.name for past in graph_io.pasts(sizes) if past.name in node.input]
        unchanged = [other.own[name] for other in others for name in pasts]
        return [graph.op("Identity", name) for name in (result, *unchanged)]

    presents = [prefix + name for prefix in prefixes[1:] for name in node.output[1:]]
    shapes = [None, *[graph_io.lane_cache_shape(sizes)] * len(presents)]
    then = graph.branch(used, shapes)
    otherwise = graph.branch(idle, shapes)
    return graph.node("If", [others[0].in_use], [None, *presents], then_branch=then, else_branch=otherwise)[0]
