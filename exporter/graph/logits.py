"""The end of every graph: the logits and their top few, from an output layer that may cover only the likely tokens."""

import string
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from ...runtime.text.tokenizer import Tokenizer
from ..layers.basic import Array, Linear
from . import kernel_nodes
from .writer import GraphWriter, Value

_MOST_RUNS = 64  # the most runs of consecutive ids that are copied by a node each
_WEBGPU_SORTS = 2048  # the widest `TopK` that is one kernel on WebGPU. A width of 32,768 takes 122


def likely_tokens(tokenizer: Tokenizer, end_tokens: tuple[int, ...], vocabulary: int, count: int) -> Array | None:
    """Returns the ids of the `count` likeliest tokens in ascending order, or None if that is the whole vocabulary.

    Tokenizers number their pieces from the commonest down. Some put single characters and end tokens last, so those are
    chosen first.
    """
    if count >= vocabulary:
        return None
    spelled = (tokenizer.encode(text, add_special_tokens=False) for c in string.printable for text in (c, f"\n{c}"))
    first = [*end_tokens, *(token for ids in spelled for token in ids), *range(count)]
    return np.sort(list(dict.fromkeys(token for token in first if token < vocabulary))[:count])


def trim(head: Linear, ids: Array | None) -> Linear:
    """Returns the output layer with only the rows `ids`, if given. A drafter's layer may have only those already."""
    return head if ids is None or len(ids) == len(head.weight) else head.rows(ids)


def add_common(graph: GraphWriter, logits: Value, x: Value, common: Array) -> Value:
    """Adds `x` times `common` to each row of `logits`, in float32."""
    products = graph.op("Mul", x, graph.floats(common, "float32"))
    return graph.op("Add", logits, graph.op("ReduceSum", products, graph.constant([-1])))


def capped(graph: GraphWriter, logits: Value, cap: float | None) -> Value:
    if cap is None:
        return logits
    limit = graph.constant(cap, "float32")
    # The difference is 0, or NaN where a logit is not finite. An overflow must not pass for the cap.
    overflow = graph.op("Sub", logits, logits)
    return graph.op("Add", graph.op("Mul", graph.op("Tanh", graph.op("Div", logits, limit)), limit), overflow)


def write_scores(
    graph: GraphWriter, logits: Value, ids: Array | None, geometry: Geometry, features: Value = ""
) -> None:
    """Writes the graph's outputs: the logits, their top few, and the summaries that `geometry` asks for.

    `logits` is float32 [R, ids], or [R, vocabulary] without `ids`. `features`, if given, becomes `graph_io.FEATURES`.
    """
    if ids is None:
        if geometry.capturable:  # WebGPU makes an output of `Identity` by a copy, which a replay leaves out
            logits = graph.rename(logits, graph_io.LOGITS)
        else:
            graph.node("Identity", [logits], [graph_io.LOGITS])
        largest(graph, logits, geometry.vocabulary, geometry.top_k, geometry, (graph_io.TOP_LOGITS, graph_io.TOP_IDS))
    else:
        _, places = largest(graph, logits, len(ids), geometry.top_k, geometry, (graph_io.TOP_LOGITS, None))
        graph.node("Gather", [graph.weight(ids.astype(np.int64)), places], [graph_io.TOP_IDS])
        runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)
        if len(runs) <= _MOST_RUNS:
            graph.node("Concat", _spread(graph, logits, runs, geometry.vocabulary), [graph_io.LOGITS], axis=1)
        elif geometry.capturable:
            _gather(graph, logits, ids, geometry.vocabulary)
        else:
            _scatter(graph, logits, ids, geometry.vocabulary)
            if geometry.in_cpu_dialect:
                kernel_nodes.spread(graph, graph_io.LOGITS, logits, ids, geometry.vocabulary)
    if features:
        graph.node("Identity", [features], [graph_io.FEATURES])
    if geometry.capturable:
        _write_packed_summaries(graph, logits, features)
        return
    if geometry.sums_logits:
        graph.node("ReduceSum", [logits, graph.constant([1])], [graph_io.LOGIT_SUMS], keepdims=0)
    if geometry.returns_logsumexp:
        graph.node("Squeeze", [_logsumexp(graph, logits), graph.constant([1])], [graph_io.LOGSUMEXP])


def largest(
    graph: GraphWriter,
    logits: Value,
    width: int,
    count: int,
    geometry: Geometry,
    names: Sequence[Value | None] = (None, None),
) -> tuple[Value, Value]:
    """Returns the `count` largest of each row of `width` logits, best first, and their columns."""
    usual = graph.node("TopK", [logits, graph.constant([count])], names)
    if geometry.capturable and width > _WEBGPU_SORTS:
        top, columns = _top_by_chunks(graph, logits, width, count)
        graph.add_variant("webgpu", usual, [top, graph.op("Cast", columns, to=TensorProto.INT64)])
    return usual[0], usual[1]


def _top_by_chunks(graph: GraphWriter, x: Value, width: int, count: int) -> tuple[Value, Value]:
    """The `count` largest of each row, and their columns in float32, from the largest of each chunk."""
    op = graph.op
    constant = graph.constant
    if width <= _WEBGPU_SORTS:
        top, columns = graph.node("TopK", [x, constant([count])], [None, None])
        return top, op("Cast", columns, to=TensorProto.FLOAT)
    chunks = -(-width // _WEBGPU_SORTS)
    if spare := chunks * _WEBGPU_SORTS - width:
        x = op("Pad", x, constant([0, 0, 0, spare]), constant(np.finfo(np.float32).min, "float32"))
    x, columns = _top_by_chunks(graph, op("Reshape", x, constant([0, chunks, -1])), _WEBGPU_SORTS, count)
    columns = op("Add", columns, constant(np.arange(chunks)[:, None] * _WEBGPU_SORTS, "float32"))
    top, places = _top_by_chunks(graph, op("Reshape", x, constant([0, -1])), chunks * count, count)
    columns = op("Reshape", columns, constant([0, -1]))
    return top, op("GatherElements", columns, op("Cast", places, to=TensorProto.INT32), axis=1)


def _write_packed_summaries(graph: GraphWriter, logits: Value, features: Value) -> None:
    """Writes each row's top ids, top logits, sum, log-sum-exp and features as one output, `PACKED_SUMMARIES`.

    The sums are packed before they are squeezed, since `Squeeze` is a copy, which WebGPU's replay leaves out.
    """
    along_rows = graph.constant([1])
    totals = {
        graph_io.LOGIT_SUMS: graph.op("ReduceSum", logits, along_rows),
        graph_io.LOGSUMEXP: _logsumexp(graph, logits),
    }
    ids = graph.op("Cast", graph_io.TOP_IDS, to=TensorProto.FLOAT)
    parts = [ids, graph_io.TOP_LOGITS, *totals.values(), *filter(None, [features])]
    graph.node("Concat", parts, [graph_io.PACKED_SUMMARIES], axis=1)
    for name, total in totals.items():
        graph.node("Squeeze", [total, along_rows], [name])


def _logsumexp(graph: GraphWriter, logits: Value) -> Value:
    """Returns each row's log-sum-exp, [R, 1].

    It is spelled out, since not every `ReduceLogSumExp` kernel subtracts the largest logit first.
    """
    op = graph.op
    along_rows = graph.constant([1])
    peak = op("Slice", graph_io.TOP_LOGITS, graph.constant([0]), graph.constant([1]), along_rows)
    total = op("ReduceSum", op("Exp", op("Sub", logits, peak)), along_rows)
    return op("Add", op("Log", total), peak)


def _spread(graph: GraphWriter, logits: Value, runs: list[Array], vocabulary: int) -> list[Value]:
    """Splits `logits` by runs of consecutive ids, and pads the parts so that they join to the whole vocabulary.

    Copying runs is much faster than gathering by token.
    """
    parts = graph.node("Split", [logits, graph.constant([len(run) for run in runs])], [None] * len(runs), axis=1)
    filler = graph.constant(graph_io.LEFT_OUT, "float32")
    padded = []
    end = 0
    for run, part in zip(runs, parts, strict=True):
        after = vocabulary - 1 - run[-1] if run is runs[-1] else 0
        padded.append(graph.op("Pad", part, graph.constant([0, run[0] - end, 0, after]), filler))
        end = run[-1] + 1
    return padded


def _scatter(graph: GraphWriter, logits: Value, ids: Array, vocabulary: int) -> None:
    rows = graph.op("Concat", graph.op("Shape", logits, end=1), graph.constant([1]), axis=0)  # R, 1
    filled = graph.op("Expand", graph.weight(np.full((1, vocabulary), graph_io.LEFT_OUT, np.float32)), rows)
    places = graph.op("Expand", graph.weight(ids.astype(np.int32)[None]), rows)
    graph.node("ScatterElements", [filled, places, logits], [graph_io.LOGITS], axis=1)


def _gather(graph: GraphWriter, logits: Value, ids: Array, vocabulary: int) -> None:
    """Writes `graph_io.LOGITS` from the logits of `ids` by a `Gather`, which needs no arithmetic on shapes.

    A token that is not in `ids` reads a column of padding.
    """
    columns = np.full(vocabulary, len(ids), np.int32)
    columns[ids] = np.arange(len(ids))
    padded = graph.op("Pad", logits, graph.constant([0, 0, 0, 1]), graph.constant(graph_io.LEFT_OUT, "float32"))
    graph.node("Gather", [padded, graph.weight(columns)], [graph_io.LOGITS], axis=1)
