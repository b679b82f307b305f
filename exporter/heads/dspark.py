"""DSpark: DFlash, plus a bias of low rank that each guess gets from the token before it.

The bias can promote any token, so it must be added to whole rows of logits, and those stay on the device. The graph
therefore walks the block itself, depth by depth, along a few branches: the greedy path and the likeliest others.
The host only looks up what follows each branch: see `graph_io.split_branches`.
"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ..checkpoint.config import drafter_settings
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..graph.writer import Value
from ..layers.basic import Array, Linear, Shape
from .base import HeadBuilder, HeadSpec, head_rows
from .dflash import DFlash
from .markov import MARKOV_HEADS, row_of

_BRANCHES = 8  # the CUDA kernels multiply so many rows in the time of one
_CANDIDATES = 16  # how many tokens the host is given for each branch


class _Config(msgspec.Struct):
    markov_rank: Annotated[int, msgspec.Meta(ge=0)]  # 0 for a plain DFlash drafter in DSpark's layout
    markov_head_type: str = "vanilla"
    dspark_bonus_anchor: bool = False  # vLLM's name for the opposite of `sample_from_anchor`


class DSpark(DFlash):
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        self._own = own = msgspec.convert(drafter_settings(config), _Config)
        if own.markov_head_type not in MARKOV_HEADS:
            kinds = ", ".join(MARKOV_HEADS)
            raise UnsupportedError(f"markov_head_type={own.markov_head_type!r} is not implemented, only {kinds}")
        super().__init__(source, {"sample_from_anchor": not own.dspark_bonus_anchor} | config, target)
        if self._second:
            raise UnsupportedError("DSpark with DFlash 2's convolutions and selector is not implemented")
        if own.markov_rank:
            branches, candidates = min(_BRANCHES, target.vocabulary), min(_CANDIDATES, target.vocabulary)
            self._head = msgspec.structs.replace(self._head, kind="dspark", branches=branches, candidates=candidates)

    def spec(self, tensors: Tensors) -> HeadSpec:
        return replace(
            super().spec(tensors), features=graph_io.branches_width(self._head.branches, self._head.candidates)
        )

    def _features(self, builder: HeadBuilder, model: Weights, rows: Array | slice, x: Value, logits: Value) -> Value:
        model.pass_over("confidence_head")  # the proposer learns each candidate's chance itself
        if not (rank := self._own.markov_rank):
            return ""
        graph = builder.graph
        net = builder.net
        op = graph.op
        head = self._head
        graph.scope = "markov"
        weights = model.under("markov_head")
        embedding = graph.floats(self._by_token(weights, "markov_w1.weight", rank), net.geometry.cache_type)
        projection = self._projection(weights, rows)
        # A prompt's pass scores one row, and one at the end of the context has a short block.
        x, logits = (op("Pad", each, graph.constant([0, 0, head.guesses - 1, 0])) for each in (x, logits))
        markov = MARKOV_HEADS[self._own.markov_head_type](graph, weights, rank, x, self._decoder.shape.width)
        ids = None if builder.tokens is None else graph.weight(builder.tokens.astype(np.int32))
        parents = graph.constant(np.arange(head.branches).repeat(head.candidates), "int32")  # of each candidate

        previous = self._anchor(builder)
        chances = graph.constant(np.eye(head.branches, 1), "float32")  # at first the branches are all the same one
        walked = []
        for depth in range(head.guesses):
            code = markov.code(net.widen(op("Gather", embedding, previous)), depth)
            bias = net.linear(op("Reshape", code, graph.constant([1, -1, rank])), projection)  # which takes three axes
            biased = op("Add", op("Reshape", bias, graph.constant([head.branches, -1])), row_of(graph, logits, depth))
            top, columns = net.largest(biased, len(projection.weight), head.candidates)
            tokens = op("Gather", ids, columns) if ids else op("Cast", columns, to=TensorProto.INT32)
            walked.append((previous, tokens, top))
            kept, chances = self._likeliest(builder, op("Mul", op("Softmax", top), chances))
            previous = op("Gather", op("Reshape", tokens, graph.constant([-1])), kept)
            markov.follow(op("Gather", parents, kept))
        return self._by_row(builder, walked)

    def _projection(self, weights: Weights, rows: Array | slice) -> Linear:
        """Reads the linear layer that turns a Markov code into a bias for each token that the graph scores."""
        rank = self._own.markov_rank
        if count := head_rows(weights.tensors, 0):
            return weights.linear("markov_w2", count, rank).rows(rows)
        return Linear(self._by_token(weights, "markov_w2.weight", rank)).rows(rows)

    def _anchor(self, builder: HeadBuilder) -> Value:
        """Returns the block's first token, repeated for each branch: int32 [branches]."""
        graph = builder.graph
        op = graph.op
        row = op("Gather", _scored_rows(builder), graph.constant([0] * self._head.branches))
        if not self._head.guesses_from_anchor:
            row = op("Max", op("Sub", row, graph.constant(1, "int32")), graph.constant(0, "int32"))
        tokens = op("Cast", graph_io.TOKENS, to=TensorProto.INT32)
        return op("Gather", op("Reshape", tokens, graph.constant([-1])), row)

    def _likeliest(self, builder: HeadBuilder, chances: Value) -> tuple[Value, Value]:
        """Chooses the next depth's branches, and returns their indices among the candidates and their chances.

        The first is always the greedy path, since a chain of guesses follows it however unlikely it is.
        """
        graph = builder.graph
        op = graph.op
        count = self._head.branches
        chances = op("Reshape", chances, graph.constant([-1]))
        favoured = op("Add", chances, graph.constant(2 * np.eye(1, count * self._head.candidates)[0], "float32"))
        _, kept = graph.node("TopK", [favoured, graph.constant([count])], [None, None])
        return kept, op("Reshape", op("Gather", chances, kept), graph.constant([count, 1]))

    def _by_row(self, builder: HeadBuilder, walked: list[tuple[Value, Value, Value]]) -> Value:
        """Packs each depth's branches, candidates and logits into one row of `graph_io.FEATURES`.

        The rows that pad a pass repeat the last depth.
        """
        graph = builder.graph
        op = graph.op
        by_depth = graph.constant([len(walked), -1])
        previous, tokens, top = (
            op("Reshape", op("Concat", *part, axis=0), by_depth) for part in zip(*walked, strict=True)
        )
        as_floats = (op("Cast", each, to=TensorProto.FLOAT) for each in (previous, tokens))
        rows = _scored_rows(builder)
        first = op("Gather", rows, graph.constant([0]))  # WebGPU slices no integers
        depths = op("Min", op("Sub", rows, first), graph.constant(len(walked) - 1, "int32"))
        return op("Gather", op("Concat", *as_floats, top, axis=1), depths)


def _scored_rows(builder: HeadBuilder) -> Value:
    """Returns `graph_io.LOGIT_ROWS` in int32, on which every device has arithmetic."""
    return builder.graph.op("Cast", graph_io.LOGIT_ROWS, to=TensorProto.INT32)
