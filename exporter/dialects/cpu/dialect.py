"""The graph for onnxruntime's CPU provider."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from ....engines.bundle import graph_io
from ....engines.bundle.geometry import Geometry, plan_geometry
from ....engines.bundle.manifest import Activations
from ...graph.cache_groups import CacheGroups
from ...graph.dialect import FeedForwardWriters, MixerWriters, Plan, Stream, writer_for
from ...graph.hidden_states import into_lines
from ...graph.kernel_nodes import bypass
from ...graph.logits import add_common, capped, largest, trim, write_scores
from ...graph.per_layer import end_layer, per_layer_inputs
from ...graph.writer import GraphWriter, Value
from ...layers.attention import Attention
from ...layers.basic import Array, Embedding, Linear, Norm, Shape, join
from ...layers.convolution import GatedConvolution
from ...layers.delta_net import DeltaNet
from ...layers.experts import BesideExperts, Experts, WithSharedExpert
from ...layers.layer import Activation, FeedForward, Layer, Mixer
from ...layers.mlp import Mlp
from ...quantization import kept_matmul
from ...quantization.cpu_matmul import PRODUCTS, Product
from ...quantization.exact_matmul import exact_product
from ..images import with_features
from ..ort_recurrent import CpuRecurrent, gated_norm
from .attention import CpuAttention, PassTensors
from .experts import CpuExperts
from .paged import HostPaged, widened

_ACTIVATIONS: dict[Activation, Callable[[GraphWriter, Value], Value]] = {
    "silu": lambda graph, x: graph.op("com.microsoft.QuickGelu", x, alpha=1.0),
    "gelu": lambda graph, x: graph.op("Gelu", x, approximate="tanh"),
}


@dataclass(frozen=True)
class _Padding:
    """Indices that gather a pass's T rows, and then its last row again as often as is needed."""

    layers: Value
    attention: Value


class CpuDialect:
    """Writes a model's graph for onnxruntime's CPU provider, and its variant on our kernels.

    A target gives a token's logits the same bits in a pass of any width, which is what makes its speculative output
    equal its plain output. A draft only guesses, and is faster without that guarantee.
    """

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None:
        self.opsets = {"": 23, "com.microsoft": 1}
        self.geometry = self.plan_geometry(shape, plan)
        self.paged = HostPaged(graph, shape, plan, self.geometry)
        self.context = self.paged.context
        self._mixers: MixerWriters = {
            Attention: self._attention,
            DeltaNet: self._delta_net,
            GatedConvolution: self._gated_convolution,
        }
        self._feed_forwards: FeedForwardWriters = {
            Mlp: self._mlp,
            Experts: self._experts,
            BesideExperts: self._beside_experts,
            WithSharedExpert: self._with_shared_expert,
        }
        self._graph = graph
        self._shape = shape
        self._plan = plan
        self._products = PRODUCTS[plan.precision]
        self._product = self._products.layers
        self._rows_are_paired = self._products.layers.needs_pairs
        self._widest_layer = 0
        self._groups = CacheGroups(shape, self.geometry)

        self._padding = None if plan.is_draft else self._plan_padding()
        self._tokens = self._layer_rows(graph_io.TOKENS)
        if shape.recurrence:
            self._recurrent = CpuRecurrent(graph, self.geometry)
        self._pass = PassTensors(graph, self.geometry, self._attention_rows)
        self._attention_writers = {
            group: CpuAttention(graph, group, self._pass, self.paged, self.norm) for group in self._groups.distinct
        }

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        return plan_geometry(
            vocabulary=shape.vocabulary,
            layers=shape.cached_layers,
            kv_heads=shape.kv_heads,
            head_size=widened(shape.head_size),
            context=plan.context,
            state_width=plan.state_width,
            target_states=plan.target_states,
            flags_guesses=plan.flags_guesses,
            recurrence=shape.recurrence,
            sliding=shape.sliding and shape.sliding._replace(head_size=widened(shape.sliding.head_size)),
            lookup_width=shape.lookup_width,
            features=plan.features,
            short_rope_length=shape.short_rope_length,
            images=plan.images,
        )

    @property
    def activations(self) -> Activations:
        rows = self.geometry.widest_pass
        return Activations(fixed=4 * 3 * rows * self._widest_layer, per_slot=4 * rows * (self._shape.heads + 1))

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        x = self.embed(embedding)
        if images := self.geometry.images:
            index = self._layer_rows(graph_io.IMAGE_INDEX)
            x, self._own_inputs = with_features(self._graph, x, index, images, self._shape.width)
        if embedding.per_layer:
            looked_up = self._layer_rows(graph_io.LOOKED_UP)
            self._own_inputs = per_layer_inputs(self._graph, self, x, looked_up, embedding.per_layer)
        return Stream(x, self.norm(x, norm) if norm else x)

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        self._graph.scope = f"layer.{layer.index}"
        x, output = writer_for(self._mixers, layer.mixer)(stream.normed, layer.mixer)
        is_last = layer.index == self._shape.layers - 1
        if is_last:  # from here on, an error goes straight into the logits
            self._product = self._products.sensitive
        residual = stream.residual
        scores_only = is_last and not self._plan.keeps_last_state
        if scores_only:  # the other rows have left their keys and values, and are done
            self._rows_are_paired = False
            x = self._linear(self._scored_rows(x), output)
            residual = self._scored_rows(residual)
        else:
            x = self._linear(self._layer_rows(x), output)
        stream = self._add_norm(residual, x, layer.mixer_output_norm, layer.middle_norm)
        x = self.feed_forward(stream.normed, layer.feed_forward)
        if not layer.has_ending:
            return self._add_norm(stream.residual, x, layer.feed_forward_output_norm, layer.next_norm)

        def own_input() -> Value:
            own = self._own_inputs[layer.index]
            return self._scored_rows(own) if scores_only else own

        x = self._add_norm(stream.residual, x, layer.feed_forward_output_norm, None).residual
        x = end_layer(self._graph, self, x, layer, own_input)
        return Stream(x, self.norm(x, layer.next_norm) if layer.next_norm else x)

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self.end(self.score(x, linear, common)[1])

    def score(self, x: Value, linear: Linear, common: Array | None = None) -> tuple[Value, Value]:
        graph = self._graph
        graph.scope = "head"
        self._rows_are_paired = False
        if self._plan.keeps_last_state:
            x = self._scored_rows(x)
        logits = self._linear(x, trim(linear, self._plan.draft_vocabulary))
        if common is not None:
            logits = add_common(graph, logits, x, common)
        first = graph.constant([0])
        return graph.op("Squeeze", x, first), capped(graph, graph.op("Squeeze", logits, first), self._shape.logit_cap)

    def end(self, logits: Value, features: Value = "") -> None:
        write_scores(self._graph, logits, self._plan.draft_vocabulary, self.geometry, features)

    def largest(self, logits: Value, width: int, count: int) -> tuple[Value, Value]:
        return largest(self._graph, logits, width, count, self.geometry)

    def embed(self, embedding: Embedding) -> Value:
        graph = self._graph
        op = self._graph.op
        x = op("Cast", op("Gather", graph.weight(embedding.table), self._tokens), to=onnx.TensorProto.FLOAT)
        if embedding.scale != 1:
            x = op("Mul", x, graph.constant(embedding.scale, "float32"))
        if embedding.positions is not None:
            learned = op("Gather", self._floats(embedding.positions), self._pass.positions)
            x = op("Add", x, self._layer_rows(learned))
        return x

    def linear(self, x: Value, linear: Linear) -> Value:
        return self._linear(x, linear, self._products.sensitive)

    def norm(self, x: Value, norm: Norm) -> Value:
        kind = "RMSNormalization" if norm.bias is None else "LayerNormalization"
        return self._graph.op(kind, x, *self._weights_of(norm), epsilon=norm.epsilon)

    def activate(self, x: Value, activation: Activation) -> Value:
        return _ACTIVATIONS[activation](self._graph, x)

    def mix(self, x: Value, block: Mixer) -> Value:
        x, output = writer_for(self._mixers, block)(x, block)
        return self._linear(self._layer_rows(x), output)

    def feed_forward(self, x: Value, block: FeedForward) -> Value:
        return writer_for(self._feed_forwards, block)(x, block)

    @property
    def positions(self) -> Value:
        return self._layer_rows(self._pass.positions)

    def narrow(self, x: Value) -> Value:
        return x

    def widen(self, x: Value) -> Value:
        return x

    def keep_states(self, states: Sequence[Value]) -> None:
        graph = self._graph
        geometry = self.geometry
        lines = into_lines(graph, states, geometry, self._plan.state_width)
        if self._padding:
            rows = graph.op("Shape", graph_io.TOKENS, start=1)
            lines = graph.op("Slice", lines, graph.constant([0]), rows, graph.constant([1]))
        tensors = graph.op("Reshape", lines, graph.constant([0, 0, -1, geometry.kv_heads, geometry.head_size]))
        graph.node("Transpose", [tensors], [graph_io.NEW_ROWS], perm=[2, 0, 3, 1, 4])
        self.paged.keep_states(states)

    def use_mask(self, mask: Value) -> None:
        self._pass.mask = mask

    def _add_norm(self, residual: Value, x: Value, output_norm: Norm | None, norm: Norm | None) -> Stream:
        if output_norm:
            x = self.norm(x, output_norm)
        if norm is None:
            total = self._graph.op("Add", residual, x)
            return Stream(total, total)
        kind = "SkipSimplifiedLayerNormalization" if norm.bias is None else "SkipLayerNormalization"
        inputs = [residual, x, *self._weights_of(norm)]
        outputs = [None, "", "", None]
        normed, _, _, total = self._graph.node(f"com.microsoft.{kind}", inputs, outputs, epsilon=norm.epsilon)
        return Stream(total, normed)

    def _attention(self, x: Value, block: Attention) -> tuple[Value, Linear]:
        graph = self._graph
        writer = self._attention_writers[self._groups.enter(block)]
        joined = writer.with_wide_outputs(writer.projections.joined(block))
        if block.score_spread >= self._plan.floats_from_spread:
            projected = self._linear(x, replace(joined, grid=None), PRODUCTS["fp32"].sensitive)
        else:
            projected = self._linear(x, joined, self._products.sensitive)
        attended = writer.attend(self._attention_rows(projected), block)
        if block.gate:
            gate = graph.op("Sigmoid", self._linear(x, writer.with_wide_outputs(block.gate)))
            attended = graph.op("Mul", self._layer_rows(attended), gate)
        return attended, writer.with_wide_inputs(block.output)

    def _delta_net(self, x: Value, block: DeltaNet) -> tuple[Value, Linear]:
        graph = self._graph
        self._widest_layer = max(self._widest_layer, 2 * len(block.heads.weight))
        projected = [self._linear(x, block.heads, self._products.sensitive), exact_product(graph, x, block.rates)]
        results = self._recurrent.delta_rule(projected[0], projected[1], block)
        self.paged.delta_rule(projected[0], projected[1], block, results)
        return gated_norm(graph, self._layer_rows(results), self._linear(x, block.gate), block), block.output

    def _gated_convolution(self, x: Value, block: GatedConvolution) -> tuple[Value, Linear]:
        graph = self._graph
        before, after, x = graph.node("Split", [self._linear(x, block.input)], [None] * 3, axis=2, num_outputs=3)
        x = graph.op("Mul", before, x)
        results = self._recurrent.convolution(x, block.convolution)
        self.paged.convolve(x, block.convolution, results)
        return graph.op("Mul", after, self._layer_rows(results)), block.output

    def _mlp(self, x: Value, block: Mlp) -> Value:
        graph = self._graph
        activate = _ACTIVATIONS[block.activation]
        first = join(block.gate, block.up) if block.gate else block.up
        self._widest_layer = max(self._widest_layer, len(first.weight))
        x = self._linear(x, first)
        if block.gate:
            gated, x = graph.node("Split", [x], [None, None], axis=-1, num_outputs=2)
            x = graph.op("Mul", activate(graph, gated), x)
        else:
            x = activate(graph, x)
        return self._linear(x, block.down)

    def _experts(self, x: Value, block: Experts) -> Value:
        self._widest_layer = max(self._widest_layer, block.chosen * max(2 * block.inner, block.width))
        writer = CpuExperts(self._graph, block, self._product, self._plan)
        return writer.write(x, partial(_ACTIVATIONS[block.activation], self._graph))

    def _beside_experts(self, x: Value, block: BesideExperts) -> Value:
        dense = self._mlp(self._graph.op("Mul", x, self._floats(block.dense_scales)), block.dense)
        routed = self.norm(self._experts(x, block.routed), block.routed_norm)
        return self._graph.op("Add", self.norm(dense, block.dense_norm), routed)

    def _with_shared_expert(self, x: Value, block: WithSharedExpert) -> Value:
        op = self._graph.op
        shared = op("Mul", self._mlp(x, block.shared), op("Sigmoid", exact_product(self._graph, x, block.gate)))
        return op("Add", self._experts(x, block.routed), shared)

    def _scored_rows(self, x: Value) -> Value:
        """Gathers the rows of `x` whose logits were requested: [1, R, width]."""
        op = self._graph.op
        rows = op("Gather", op("Flatten", x, axis=2), graph_io.LOGIT_ROWS)
        return op("Unsqueeze", rows, self._graph.constant([0]))

    def _layer_rows(self, x: Value) -> Value:
        """Converts `x` from the rows that attention has to those that the other layers have.

        Their padding may differ.
        """
        return self._padded(x, self._padding.layers) if self._padding else x

    def _attention_rows(self, x: Value, axis: int = 1) -> Value:
        return self._padded(x, self._padding.attention, axis) if self._padding else x

    def _padded(self, x: Value, indices: Value, axis: int = 1) -> Value:
        """Gathers the rows `indices` of `x`, to pad it for the standard operators. The kernels' variant skips this."""
        return bypass(self._graph, self._graph.op("Gather", x, indices, axis=axis), x)

    def _plan_padding(self) -> _Padding:
        """Returns the padding that keeps every standard operator away from a lone row, which it rounds differently.

        It applies only when B is 1. Attention gets an even number of rows, since it works in blocks of rows and the
        last block could hold one. The extra row is written to the spare slot after the pass, which no other row sees.
        """
        op = self._graph.op
        constant = self._graph.constant
        rows = self._graph.size(graph_io.TOKENS, 1)
        alone = op("Equal", self._graph.size(graph_io.TOKENS, 0), constant(1))

        def indices(count: Value) -> Value:
            return self._row_indices(op("Where", alone, count, rows), rows)

        even = indices(op("Add", rows, op("Mod", rows, constant(2))))
        return _Padding(layers=even if self._rows_are_paired else indices(rows), attention=even)

    def _floats(self, array: Array) -> Value:
        return self._graph.floats(array, "float32")

    def _weights_of(self, norm: Norm) -> list[Value]:
        return [self._floats(array) for array in (norm.weight, norm.bias) if array is not None]

    def _linear(self, x: Value, linear: Linear, product: Product | None = None) -> Value:
        graph = self._graph
        product = product or self._product
        grid = kept_matmul.grid_for_cpu(linear, self._plan.precision)

        def multiply(rows: Value) -> Value:
            return kept_matmul.on_cpu(graph, rows, grid) if grid else product(graph, rows, linear)

        always_standard = grid is not None and not kept_matmul.has_kernel(grid)
        needs_pairs = always_standard or ((grid or product.needs_pairs) and not self._rows_are_paired)
        if needs_pairs and not self._plan.is_draft:
            x = self._on_paired_rows(multiply, x, always_standard)
        else:
            x = multiply(x)
        return x if linear.bias is None else graph.op("Add", x, self._floats(linear.bias))

    def _on_paired_rows(self, multiply: Callable[[Value], Value], x: Value, always_standard: bool) -> Value:
        graph = self._graph
        rows = graph.size(x, 1)
        even = self._row_indices(graph.op("Add", rows, graph.op("Mod", rows, graph.constant(2))), rows)
        paired = multiply(graph.op("Gather", x, even, axis=1) if always_standard else self._padded(x, even))
        own_rows = graph.op("Shape", x, start=1, end=2)
        result = graph.op("Slice", paired, graph.constant([0]), own_rows, graph.constant([1]))
        return result if always_standard else bypass(graph, result, paired)

    def _row_indices(self, count: Value, rows: Value) -> Value:
        """Returns the `count` indices 0, 1, 2, ..., with those beyond `rows` rows repeating the last row's."""
        op = self._graph.op
        constant = self._graph.constant
        return op("Min", op("Range", constant(0), count, constant(1)), op("Sub", rows, constant(1)))
