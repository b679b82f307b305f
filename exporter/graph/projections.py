"""What is done to queries and keys outside attention's own operators, in float32."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry
from ..layers.attention import Attention
from ..layers.basic import Array, Linear, Norm, join
from ..layers.rope import Rope
from .writer import GraphWriter, Value


class Projections:
    """Writes the norms, scales and rotations of queries and keys that attention's own operators can't apply.

    Most layers need none. A layer whose keys are centred, or whose RoPE has axes or changes its factors, also has its
    heads normalized and rotated here.
    """

    def __init__(
        self,
        graph: GraphWriter,
        geometry: Geometry,
        positions: Value,
        long_rope: Value,
        normalize: Callable[[Value, Norm], Value],
        widen: Callable[[Array], Array] = lambda array: array,
        add_variant: Callable[[Rope, list[Value]], None] | None = None,
        axis_positions: Value = graph_io.AXIS_POSITIONS,
    ) -> None:
        """Prepares for the layers of one graph, whose `positions` and `long_rope` are [B, T].

        `widen` pads the heads on an array's first axis to the graph's head size. `add_variant` is called with each RoPE
        and its factors, so that a variant can compute its own.
        """
        self._add_variant = add_variant
        self._graph = graph
        self._geometry = geometry
        self._positions = positions
        self._axis_positions = axis_positions
        self._long_rope = long_rope
        self._normalize = normalize
        self._widen = widen
        self._factors: dict[Rope, list[Value]] = {}

    def joined(self, block: Attention) -> Linear:
        """Returns one linear layer that computes the block's queries, keys and values side by side.

        Where keys are centred, the large bias is left for `adjust` to add, or float16 would round the sum.
        """
        linear = join(*block.projections)
        return linear if block.key_centre is None else replace(linear, bias=None)

    def adjusts(self, block: Attention) -> bool:
        return block.whole_norms is not None or block.query_scales is not None or self._rotates(block)

    def adjust(self, x: Value, block: Attention, heads: Sequence[int], head_size: int) -> tuple[Value, Attention]:
        """Applies the adjustments that the block needs to `x`, the float32 output of the `joined` layer.

        Returns the adjusted `x`, and the block without its RoPE and head norms if those were applied here. `heads` are
        the numbers of query, key and value heads. `head_size` is the graph's.
        """
        graph = self._graph
        if block.key_centre is not None and (bias := join(*block.projections).bias) is not None:
            x = graph.op("Add", x, self._floats(bias))
        widths = [count * head_size for count in heads[: len(block.projections)]]
        parts = graph.node("Split", [x, graph.constant(widths)], [None] * len(widths), axis=2)
        for place, norm in enumerate(block.whole_norms or ()):
            parts[place] = self._normalize(parts[place], norm)
        if block.query_scales is not None:
            scales = graph.op("Gather", graph.floats(block.query_scales[:, None], "float32"), self._positions)
            parts[0] = graph.op("Mul", parts[0], scales)
        if self._rotates(block):
            parts = [self._finished(part, place, block, head_size) for place, part in enumerate(parts)]
            if block.key_centre is not None:
                parts[1] = graph.op("Sub", parts[1], self._floats(block.key_centre.reshape(-1)))
            block = replace(block, rope=None, norms=())
        return graph.op("Concat", *parts, axis=2), block

    def _rotates(self, block: Attention) -> bool:
        rope = block.rope
        is_special = rope and (rope.axes or (rope.long and self._geometry.short_rope_length))
        return block.key_centre is not None or bool(is_special)

    def _finished(self, x: Value, place: int, block: Attention, head_size: int) -> Value:
        """Normalizes and rotates the heads of `x`: the queries, keys or values for a `place` of 0, 1 or 2."""
        graph = self._graph
        rope = block.rope if place < 2 else None
        if rope is None and place >= len(block.norms):
            return x
        x = graph.op("Reshape", x, graph.constant([0, 0, -1, head_size]))
        if place < len(block.norms):
            x = self._normalize(x, block.norms[place])
        if rope:
            x = turn(graph, x, self._factors_of(rope), head_size)
        return graph.op("Reshape", x, graph.constant([0, 0, -1]))

    def _factors_of(self, rope: Rope) -> list[Value]:
        """The `rotation_factors` of the pass's rows, each [B, T, 1, head size]."""
        graph = self._graph
        op = graph.op

        def look_up(own: Rope) -> list[Value]:
            tables = [self._widen(table.T).T for table in rotation_factors(*own.tables(self._geometry.capacity))]
            if not own.axes:
                return _rows_at(graph, tables, self._positions)
            by_axis = [op("Gather", graph.floats(table, "float32"), self._axis_positions) for table in tables]
            return of_own_axes(graph, by_axis, own, tables[0].shape[1])

        if rope not in self._factors:
            factors = look_up(rope)
            if rope.long and self._geometry.short_rope_length:  # each row takes one of the two, to the last bit
                is_long = op("Unsqueeze", self._long_rope, graph.constant([2, 3]))
                is_short = op("Sub", graph.constant(1, "float32"), is_long)
                pairs = zip(factors, look_up(rope.long), strict=True)
                factors = [op("Add", op("Mul", short, is_short), op("Mul", long, is_long)) for short, long in pairs]
            self._factors[rope] = factors
            if self._add_variant:
                self._add_variant(rope, factors)
        return self._factors[rope]

    def _floats(self, by_channel: Array) -> Value:
        return self._graph.floats(self._widen(by_channel), "float32")


def rotation_factors(cosines: Array, sines: Array) -> tuple[Array, Array]:
    """Returns RoPE's two factors: one for a head as it is, and one for the head with its halves swapped.

    The sum of the two products is the rotated head.
    """
    return np.hstack([cosines, cosines]), np.hstack([-sines, sines])


def rotate(graph: GraphWriter, x: Value, rope: Rope, positions: Value, most: int) -> Value:
    """Applies RoPE to `x` [B, T, heads, head size], at `positions` [B, T], which are all below `most`."""
    tables = rotation_factors(*rope.tables(most))
    return turn(graph, x, _rows_at(graph, tables, positions), tables[0].shape[1])


def of_own_axes(graph: GraphWriter, factors: Sequence[Value], rope: Rope, head_size: int) -> list[Value]:
    """Picks each channel's rotation factor from the position axis that turns it, under multimodal RoPE.

    Each of `factors` is [B, T, 3, head size], for a row's three positions. Each result is [B, T, 1, head size].
    """
    axes = np.tile(np.pad(rope.axes, (0, head_size // 2 - len(rope.axes))), 2)
    is_own = graph.constant(np.arange(3)[:, None] == axes, "float32")
    return [graph.op("ReduceSum", graph.op("Mul", each, is_own), graph.constant([2])) for each in factors]


def _rows_at(graph: GraphWriter, tables: Sequence[Array], positions: Value) -> list[Value]:
    """Looks up the rows at `positions` in each table, as [B, T, 1, head size]."""
    return [graph.op("Gather", graph.floats(table[:, None], "float32"), positions) for table in tables]


def turn(graph: GraphWriter, x: Value, factors: Sequence[Value], head_size: int) -> Value:
    """Rotates `x` [B, T, heads, head size] by its rows' `rotation_factors`."""
    same, other = factors
    op = graph.op
    halves = graph.node("Split", [x, graph.constant([head_size // 2] * 2)], [None] * 2, axis=3)
    return op("Add", op("Mul", x, same), op("Mul", op("Concat", *reversed(halves), axis=3), other))
