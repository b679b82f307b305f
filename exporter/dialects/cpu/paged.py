"""The nodes of a `cpu` graph's paged variant that read or keep earlier tokens, and so take the batch's tables."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from ....engines.bundle import graph_io
from ....engines.bundle.geometry import Geometry
from ....engines.bundle.manifest import KERNELS
from ....engines.bundle.paging import Paging, state_lines
from ...graph.dialect import Plan
from ...graph.kernel_nodes import DOMAIN
from ...graph.paged_variant import PageLines, pages_of
from ...graph.projections import of_own_axes
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Shape
from ...layers.convolution import Convolution
from ...layers.delta_net import DeltaNet
from ...layers.rope import Rope

HEAD_MULTIPLE = 16  # what the standard operator's rotary embedding takes. Narrower heads are widened with zeros


def widened(head_size: int) -> int:
    return head_size + -head_size % HEAD_MULTIPLE


class HostPaged:
    """The `PagedVariant` of a `cpu` graph. Call each method after writing the standard nodes that make its `result`."""

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan, geometry: Geometry) -> None:
        """Plans the variant's pages. `geometry` is that of the standard graph."""
        self.context = plan.paged_context or plan.context
        self._graph = graph
        self._plan = plan
        self._geometry = geometry
        self._short_rope_length = shape.short_rope_length if shape.short_rope_length < self.context else 0
        self._state_width = plan.state_width - sum(plan.copied_widths)
        sliding = None if plan.target_states else shape.sliding
        if sliding and (geometry.sliding or sliding.should_drop(geometry.widest_prefill, self.context)):
            sliding = sliding._replace(head_size=widened(sliding.head_size))
        else:
            sliding = None
        self._lines = PageLines(state_lines(self._state_width), sliding)
        self._first_seen = 0
        self._factors: dict[tuple[Rope, int, Value], list[Value]] = {}
        self._recurrent_layers = 0

    @property
    def paging(self) -> Paging | None:
        paging = self._lines.paging(self.context, self._short_rope_length)
        return paging and replace(paging, on_host=True, state_width=self._state_width)

    @property
    def last_layers(self) -> Mapping[bool, int]:
        return self._lines.last_layers

    def hide_first_slot(self) -> None:
        self._first_seen = 1

    def attend(self, x: Value, block: Attention, shape: Shape, head_size: int, result: Value) -> None:
        """Writes the `PagedAttention` node that computes `result`, unless `head_size` is odd.

        `x` has the normalized queries, and any keys and values, in heads of the graph's `head_size`.
        """
        if head_size % 2 == 0:
            line = self._lines.enter(block, shape.kv_heads, head_size)
            rotation = self._factors_of(block.rope, head_size) if block.rope else ["", ""]
            inputs = [x, graph_io.ROW_TABLE, pages_of(block), graph_io.POSITIONS, *rotation]
            inputs += [graph_io.IMAGE_INDEX] * block.whole_images
            self._replace(result, self._attention(inputs, block, shape, head_size, line))

    def attend_to_target(
        self, block: Attention, shape: Shape, first_line: int | None, anchors: Value, queries: Value, result: Value
    ) -> None:
        if first_line is None:
            return
        assert block.rope
        op, constant = self._graph.op, self._graph.constant
        half, size = shape.head_size // 2, widened(shape.head_size)

        def padded(x: Value, width: int, extra: int) -> Value:
            halves = op("Pad", op("Reshape", x, constant([0, 0, -1, width])), constant([0] * 7 + [extra]))
            return op("Reshape", halves, constant([0, 0, -1]))

        anchors = op("Cast", anchors, to=TensorProto.INT64)
        placing = [graph_io.ROW_TABLE, pages_of(block, of_target=True), op("Sub", anchors, constant(1))]
        inputs = [padded(queries, half, size // 2 - half), *placing, *self._factors_of(block.rope, size, anchors)]
        self._replace(
            result, padded(self._attention(inputs, block, shape, size, first_line), size // 2, half - size // 2)
        )

    def replace_factors(self, rope: Rope, head_size: int, results: Sequence[Value]) -> None:
        """Has the variant compute its own RoPE factors for `results`, in a layer that is rotated outside attention.

        The standard graph looks them up in tables, which end with its context.
        """
        for result, own in zip(results, self._factors_of(rope, head_size), strict=True):
            self._replace(result, self._graph.op("Identity", own))

    def keep_states(self, states: Sequence[Value]) -> None:
        graph = self._graph
        states = states[len(self._plan.copied_widths) :]
        x = graph.op("Concat", *states, axis=2) if len(states) > 1 else states[0]
        self._replace(graph_io.KEPT, graph.op(f"{DOMAIN}.Keep", x, graph_io.ROW_TABLE, graph_io.PAGES))

    def recall_states(self, result: Value, width: int, target_slots: Value = "") -> None:
        op = self._graph.op
        slots = target_slots and op("Cast", target_slots, to=TensorProto.INT64)
        pages = graph_io.TARGET_PAGES if target_slots else graph_io.PAGES
        self._replace(result, op(f"{DOMAIN}.Recall", graph_io.ROW_TABLE, pages, slots, width=width))

    def convolve(
        self, x: Value, convolution: Convolution, result: Value, key_heads: int = 0, key_size: int = 0
    ) -> None:
        graph = self._graph
        layers = self._geometry.recurrence
        assert layers
        taps = np.pad(convolution.taps, ((layers.history + 1 - len(convolution.taps), 0), (0, 0)))
        weights = [graph.floats(each, "float32") for each in (taps, convolution.bias) if each is not None]
        offset = self._recurrent_layers * self._geometry.state_bytes // (4 * layers.layers)
        self._recurrent_layers += 1
        sizes = {"offset": offset, "recent_width": layers.width, "key_heads": key_heads, "key_size": key_size}
        self._replace(
            result, graph.op(f"{DOMAIN}.Recurrence", x, graph_io.ROW_TABLE, graph_io.RESUMED, *weights, **sizes)
        )

    def delta_rule(self, heads: Value, rates: Value, block: DeltaNet, result: Value) -> None:
        graph = self._graph
        decays, rates = graph.node("Split", [rates], [None] * 2, axis=2, num_outputs=2)
        constants = (graph.floats(each, "float32") for each in (block.decay_bias, block.decay_scale))
        gates = graph.node("com.microsoft.LinearAttentionGate", [decays, *constants, rates], [None] * 2)
        x = graph.op("Concat", heads, *gates, axis=2)
        self.convolve(x, block.convolution, result, block.key_heads, block.key_size)

    def _attention(self, inputs: list[Value], block: Attention, shape: Shape, head_size: int, first_line: int) -> Value:
        heads = {"heads": shape.heads, "kv_heads": shape.kv_heads, "head_size": head_size, "first_line": first_line}
        seen = {"window": block.window or 0, "is_causal": int(block.causal), "first_seen": self._first_seen}
        return self._graph.op(f"{DOMAIN}.PagedAttention", *inputs, **heads, **seen, scale=float(block.scale))

    def _factors_of(self, rope: Rope, head_size: int, positions: Value = graph_io.POSITIONS) -> list[Value]:
        """The `rotation_factors` of the pass's rows, each [1, T, 1, head size]."""
        graph = self._graph

        def compute(own: Rope) -> list[Value]:
            pairs = np.zeros((2, head_size // 2), np.float32)  # frequencies and magnitudes
            pairs[1] = 1
            pairs[:, : len(own.frequencies)] = own.frequencies, [own.magnitude] * len(own.frequencies)
            given = [graph_io.AXIS_POSITIONS if own.axes else positions, *map(graph.weight, pairs)]
            factors = graph.node(f"{DOMAIN}.Rotation", given, [None] * 2)
            if not own.axes:
                return factors
            by_axis = [graph.op("Reshape", each, graph.constant([1, -1, 3, head_size])) for each in factors]
            return of_own_axes(graph, by_axis, own, head_size)

        if (key := (rope, head_size, positions)) not in self._factors:
            factors = compute(rope)
            if rope.long and self._short_rope_length:
                flags = graph.op("Unsqueeze", graph_io.LONG_ROPE, graph.constant([2, 3]))
                is_long = graph.op("Greater", flags, graph.constant(0, "float32"))
                factors = [graph.op("Where", is_long, *pair) for pair in zip(compute(rope.long), factors, strict=True)]
            self._factors[key] = factors
        return self._factors[key]

    def _replace(self, result: Value, own: Value) -> None:
        self._graph.add_variant(KERNELS, [result], [own])
