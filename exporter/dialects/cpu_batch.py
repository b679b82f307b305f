"""A `cpu` target's second graph, whose passes serve several requests.

Their rows lie end to end, and share every matrix product. The nodes that have a KV cache or a recurrent state take one
request at a time, so each lane gets a copy of them. That lets a batch carry drafts and prompts, and gives a request the
very kernels, and so the bits, that it has alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx
from onnx import helper

from ...engines.bundle import batch_io, graph_io
from ...engines.bundle.geometry import Geometry
from ..graph.sliding_window import within_window
from ..graph.writer import GraphWriter, Value
from .ort_recurrent import replay_bounds


@dataclass(frozen=True)
class _Segment:
    """Consecutive nodes, of which a variant of the graph may have only some."""

    names: set[str]
    row_inputs: list[Value]  # those that have a row for each token
    result: Value


@dataclass(frozen=True)
class PerSequence:
    """The parts of a graph that belong to one sequence, which a batch graph needs once for each lane."""

    positions: Value
    masks: dict[int | None, Value]  # by window
    bounds: list[Value]  # see `cache_bounds`
    replay: Sequence[Value]  # see `replay_bounds`
    segments: list[_Segment] = field(default_factory=list)

    def add(self, nodes: Sequence[onnx.NodeProto], row_inputs: list[Value], result: Value) -> None:
        self.segments.append(_Segment({node.name for node in nodes}, row_inputs, result))


@dataclass(frozen=True)
class _Lane:
    """What all layers need of one lane."""

    index: int
    in_use: Value
    own: dict[Value, Value]  # its tensor for each of a lone request's: positions, masks, bounds and KV cache


def cache_bounds(graph: GraphWriter, write_index: Value, positions: Value, mask: Value) -> list[Value]:
    """The last slot that `GroupQueryAttention` is to write, and S."""
    end = graph.op("Add", write_index, graph.size(positions, 1))
    last_slot = graph.op("Cast", graph.op("Sub", end, graph.constant(1)), to=onnx.TensorProto.INT32)
    # S always exceeds T, which keeps the kernel off its first-prompt path, where positions are ignored.
    return [last_slot, graph.op("Cast", graph.size(mask, 3), to=onnx.TensorProto.INT32)]


def batch_graph(alone: GraphWriter, sizes: Geometry, per_sequence: PerSequence) -> GraphWriter:
    """Derives it from the graph for one request, whose weights it shares."""
    graph = alone.fork()
    lanes = [_lane(graph, index, sizes, per_sequence) for index in range(batch_io.BATCH_LANES)]
    prefixes = [batch_io.in_lane(lane.index, "") for lane in lanes]
    places = {name: place for place, segment in enumerate(per_sequence.segments) for name in segment.names}
    pasts = {present.name: past for past, present in _in_place(sizes)}
    for node in alone.nodes:
        if node.name not in places:
            graph.include([node], [])
            continue
        segment = per_sequence.segments[places[node.name]]
        if segment.result in node.output:
            graph.scope = f"batch.{places[node.name]}"
            nodes = [each for each in alone.nodes if each.name in segment.names]
            updated = {name: pasts[name] for each in nodes for name in each.output if name in pasts}
            joined = _for_each_lane(graph, segment, nodes, updated, lanes, prefixes)
            graph.node("Gather", [joined, batch_io.OWN_ROWS], [segment.result], axis=1)
    graph.prune(tensor.name for tensor in batch_io.batch_outputs(sizes))
    return graph


def _in_place(sizes: Geometry) -> list[tuple[graph_io.Tensor, graph_io.Tensor]]:
    """Each past that a pass updates, and its present."""
    caches = zip(graph_io.pasts(sizes), graph_io.presents(sizes), strict=False)
    return [*caches, *zip(graph_io.state_pasts(sizes), graph_io.state_presents(sizes), strict=True)]


def _lane(graph: GraphWriter, index: int, sizes: Geometry, alone: PerSequence) -> _Lane:
    graph.scope = f"lane.{index}"
    in_lane = partial(batch_io.in_lane, index)
    start = in_lane(graph_io.WRITE_INDEX)
    positions = in_lane(graph_io.POSITIONS)
    mask = in_lane(graph_io.MASK)
    own = {tensor.name: in_lane(tensor.name) for pair in _in_place(sizes) for tensor in pair}
    own[alone.positions] = positions
    for window, name in alone.masks.items():
        own[name] = within_window(graph, mask, positions, window, start) if window else mask
    in_use = graph.op("Greater", batch_io.LANES_USED, graph.constant(index))
    own.update(zip(alone.bounds, cache_bounds(graph, start, positions, mask), strict=True))
    if sizes.recurrence:
        replay = replay_bounds(graph, sizes.recurrence.history, in_lane(graph_io.REPLAYED), in_lane(graph_io.FOLDS))
        own.update(zip(alone.replay, replay, strict=True))
    return _Lane(index, in_use, own)


def _for_each_lane(
    graph: GraphWriter,
    segment: _Segment,
    nodes: Sequence[onnx.NodeProto],
    updated: dict[Value, graph_io.Tensor],
    lanes: list[_Lane],
    prefixes: list[str],
) -> Value:
    """The segment's result for these lanes, end to end. `updated` has the past of each of its presents.

    Those get each lane's prefix. The lanes after the first are in nested branches, so that a lone request passes one
    `If` a layer.
    """
    lane, *others = lanes
    lane_rows = batch_io.in_lane(lane.index, batch_io.LANE_ROWS)
    own = lane.own | {name: graph.op("Gather", name, lane_rows, axis=1) for name in segment.row_inputs}
    for node in nodes:
        outputs = graph.node(
            f"{node.domain}.{node.op_type}",
            [own.get(name, name) for name in node.input],
            [prefixes[0] + name if name in updated else None for name in node.output],
            **{attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute},
        )
        own.update(zip(node.output, outputs, strict=True))
    result = own[segment.result]
    if not others:
        return result

    def used() -> list[Value]:
        inner = [f"after.{lane.index}/{other.index}." for other in others]
        joined = graph.op("Concat", result, _for_each_lane(graph, segment, nodes, updated, others, inner), axis=1)
        return [joined, *(prefix + name for prefix in inner for name in updated)]

    def idle() -> list[Value]:
        # Past and present are one buffer, so this copies nothing.
        unchanged = [other.own[past.name] for other in others for past in updated.values()]
        return [graph.op("Identity", name) for name in (result, *unchanged)]

    presents = [prefix + name for prefix in prefixes[1:] for name in updated]
    caches = [graph_io.Tensor("", past.dtype, past.sized({graph_io.BATCH: 1})) for past in updated.values()]
    then = graph.branch(used, [None, *caches * len(others)])
    otherwise = graph.branch(idle, [None, *caches * len(others)])
    return graph.node("If", [others[0].in_use], [None, *presents], then_branch=then, else_branch=otherwise)[0]
