"""Giving Optimum's graph the inputs and outputs of our own, so that the same backend runs it."""

import msgspec
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import plan_geometry
from ...engines.bundle.manifest import Activations
from ..graph.kv_cache_ops import slots_of_pass
from ..graph.logits import write_scores
from ..graph.writer import GraphWriter
from ..model_files import Written
from . import reader


def wrap(graph: GraphWriter, inner: reader.ForeignGraph, vocabulary: int, context: int) -> Written:
    """Writes Optimum's graph `inner` into `graph`, between nodes that give it Foredraft's inputs and outputs.

    The inner graph reads the slots before the write index, and the last T rows that it returns are written after them.
    It makes its own causal mask, so ours goes unused. B must be 1.
    """
    geometry = plan_geometry(
        vocabulary=vocabulary,
        layers=len(inner.pasts) // 2,
        kv_heads=inner.kv_heads,
        head_size=inner.head_size,
        context=context,
    )
    geometry = msgspec.structs.replace(geometry, cache_type=inner.float_type, in_cpu_dialect=False, sums_logits=True)
    op = graph.op
    constant = graph.constant
    rows = op("Unsqueeze", graph.size(graph_io.TOKENS, 1), constant([0]))
    slot_axis = constant([2])

    given = {reader.TOKENS: graph_io.TOKENS, reader.POSITIONS: graph_io.POSITIONS}
    everything = op("Concat", constant([1]), op("Add", graph_io.WRITE_INDEX, rows), axis=0)
    given[reader.MASK] = op("Expand", constant(1), everything)
    for name, past in zip(inner.pasts, graph_io.pasts(geometry), strict=True):
        given[name] = op("Slice", past.name, constant([0]), graph_io.WRITE_INDEX, slot_axis)
    made = inner.copy_into(graph, given)

    graph.scope = "output"
    slots = slots_of_pass(graph, geometry)
    first_new = op("Neg", rows)
    for name, past, present in zip(inner.presents, graph_io.pasts(geometry), graph_io.presents(geometry), strict=True):
        new = op("Slice", made[name], first_new, constant([geometry.capacity]), slot_axis)
        graph.node("ScatterElements", [past.name, slots, new], [present.name], axis=2)
    logits = op("Gather", op("Flatten", made[reader.LOGITS], axis=2), graph_io.LOGIT_ROWS)
    write_scores(graph, op("Cast", logits, to=TensorProto.FLOAT), None, geometry)

    # It scores every row, and holds the live cache twice more: sliced, and joined to the new rows.
    activations = Activations(fixed=4 * geometry.widest_pass * vocabulary, per_slot=2 * geometry.slot_bytes)
    return Written(geometry, inner.opsets, activations, inner.parameters)
