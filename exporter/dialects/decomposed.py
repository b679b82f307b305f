"""A model in the elementary operators that every runtime has. The dialects for GPUs refine it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import ITEM_BYTES, FloatType, Geometry, plan_geometry
from ...engines.bundle.manifest import Activations
from ..graph.cache_groups import CacheGroup, CacheGroups, sliding_columns
from ..graph.dialect import FeedForwardWriters, MixerWriters, Plan, Stream, writer_for
from ..graph.hidden_states import into_lines
from ..graph.kv_cache_ops import count_along_mask
from ..graph.logits import add_common, capped, largest, trim, write_scores
from ..graph.paged_variant import PagedVariant
from ..graph.per_layer import end_layer, per_layer_inputs
from ..graph.projections import Projections, rotation_factors
from ..graph.sliding_window import within_window
from ..graph.writer import GraphWriter, Value, onnx_type
from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, Shape, join
from ..layers.convolution import GatedConvolution
from ..layers.delta_net import DeltaNet
from ..layers.experts import BesideExperts, Experts, WithSharedExpert
from ..layers.grid import Grid
from ..layers.layer import Activation, FeedForward, Layer, Mixer
from ..layers.mlp import Mlp
from ..layers.rope import Rope
from ..quantization.exact_matmul import exact_product
from ..quantization.gpu_matmul import Product
from ..quantization.kept_matmul import grid_to_keep
from .chunked_delta_rule import ChunkedRecurrent
from .gpu_experts import OrtExperts, TensorRtExperts
from .images import seeing_whole_images, with_features
from .recurrent import RecurrentWriter


class MaskKind(NamedTuple):
    """What decides an attention layer's mask."""

    group: CacheGroup
    window: int | None
    causal: bool
    whole_images: bool

    @classmethod
    def of(cls, block: Attention, group: CacheGroup) -> "MaskKind":
        return cls(group, block.window, block.causal, block.whole_images)


class DecomposedDialect(ABC):
    """The base of the dialects that write a model in elementary operators. A subclass supplies the KV cache's update.

    Matrix products and the KV cache are in the working type. Norms and the residual stream default to float32. Heads
    are [B, heads, T or S, head size] throughout.
    """

    opsets: ClassVar[dict[str, int]] = {"": 21}
    _products: ClassVar[dict[str, Product]]  # by precision
    _int4_ending: ClassVar[str] = "int8"  # the key in `_products` for the end of an int4 model
    _types: ClassVar[dict[str, FloatType]] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    _read_only_cache: ClassVar[bool] = False
    _tree_mask: ClassVar[bool] = False  # then `_prepare` must compute `graph_io.MASK`
    _recurrent_writer: ClassVar[type[RecurrentWriter]] = ChunkedRecurrent
    _experts_writer: ClassVar[type[OrtExperts | TensorRtExperts]] = TensorRtExperts

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None:
        self.geometry = self.plan_geometry(shape, plan)
        self.context = plan.context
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
        self._type = self.geometry.cache_type  # the working type
        self._given_mask = graph_io.MASK
        self._product = self._products[plan.precision]
        self._angles: dict[Rope, list[Value]] = {}
        self._masks: dict[MaskKind, Value] = {}
        self._projections = Projections(graph, self.geometry, graph_io.POSITIONS, graph_io.LONG_ROPE, self.norm)
        self._widest_layer = 0
        self._groups = CacheGroups(shape, self.geometry)
        self._shared: dict[bool, tuple[Value, Value]] = {}  # the latest keys and values, by whether their layer slides
        if shape.recurrence:
            self._recurrent = self._recurrent_writer(graph, self.geometry)
        self._prepare()

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        return plan_geometry(
            vocabulary=shape.vocabulary,
            layers=shape.cached_layers,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            context=plan.context,
            gpu_type=cls._types.get(plan.precision, "float16"),  # which int8 and int4 weights are multiplied in
            read_only_cache=cls._read_only_cache,
            tree_mask=cls._tree_mask,
            state_width=plan.state_width,
            target_states=plan.target_states,
            flags_guesses=plan.flags_guesses,
            recurrence=shape.recurrence,
            sliding=shape.sliding,
            lookup_width=shape.lookup_width,
            features=plan.features,
            short_rope_length=shape.short_rope_length,
            images=plan.images,
        )

    @property
    def activations(self) -> Activations:
        shape = self._shape
        item = ITEM_BYTES[self._type]
        rows = self.geometry.widest_prefill
        # For each slot: two tensors of scores, the mask for every head, and copies of one layer's keys and values.
        per_slot = item * shape.heads * (3 * rows + 4 * shape.head_size)
        return Activations(fixed=4 * 3 * rows * self._widest_layer, per_slot=per_slot)

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        x = self.embed(embedding)
        if images := self.geometry.images:
            x, self._own_inputs = with_features(self._graph, x, graph_io.IMAGE_INDEX, images, self._shape.width)
        if embedding.per_layer:
            self._own_inputs = per_layer_inputs(self._graph, self, x, graph_io.LOOKED_UP, embedding.per_layer)
        return Stream(x, self.narrow(self.norm(x, norm) if norm else x))

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        self._graph.scope = f"layer.{layer.index}"
        x, output = writer_for(self._mixers, layer.mixer)(stream.normed, layer.mixer)
        if layer.index == self._shape.layers - 1 and self._plan.precision == "int4":
            self._product = self._products[self._int4_ending]  # from here on, an error goes straight into the logits
        x = self._linear(x, output)
        stream = self._add_norm(stream.residual, x, layer.mixer_output_norm, layer.middle_norm)
        x = writer_for(self._feed_forwards, layer.feed_forward)(stream.normed, layer.feed_forward)
        if not layer.has_ending:
            return self._add_norm(stream.residual, x, layer.feed_forward_output_norm, layer.next_norm)
        x = self._add_norm(stream.residual, x, layer.feed_forward_output_norm, None).residual
        x = end_layer(self._graph, self, x, layer, lambda: self._own_inputs[layer.index])
        return Stream(x, self.narrow(self.norm(x, layer.next_norm) if layer.next_norm else x))

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self.end(self.score(x, linear, common)[1])

    def score(self, x: Value, linear: Linear, common: Array | None = None) -> tuple[Value, Value]:
        graph = self._graph
        graph.scope = "head"
        x = self._scored_rows(x, linear.weight.shape[1])
        logits = self._logits(x, trim(linear, self._plan.draft_vocabulary))
        x = self.widen(x)
        if common is not None:
            logits = self._add_common(logits, x, common)
        return x, capped(graph, logits, self._shape.logit_cap)

    def end(self, logits: Value, features: Value = "") -> None:
        write_scores(self._graph, logits, self._plan.draft_vocabulary, self.geometry, features)

    def largest(self, logits: Value, width: int, count: int) -> tuple[Value, Value]:
        return largest(self._graph, logits, width, count, self.geometry)

    def embed(self, embedding: Embedding) -> Value:
        graph = self._graph
        op = self._graph.op
        x = self.widen(op("Gather", graph.floats(embedding.table, self._type), graph_io.TOKENS))
        if embedding.scale != 1:
            x = op("Mul", x, graph.constant(embedding.scale, "float32"))
        if embedding.positions is not None:
            x = op("Add", x, op("Gather", graph.floats(embedding.positions, "float32"), graph_io.POSITIONS))
        return x

    def linear(self, x: Value, linear: Linear) -> Value:
        return self.widen(self._linear(self.narrow(x), linear))

    def norm(self, x: Value, norm: Norm) -> Value:
        graph = self._graph
        weight = graph.floats(norm.weight, "float32")
        if norm.bias is None:
            return self._normalize(x, weight, norm.epsilon)
        return graph.op("LayerNormalization", x, weight, graph.floats(norm.bias, "float32"), epsilon=norm.epsilon)

    def activate(self, x: Value, activation: Activation) -> Value:
        op = self._graph.op
        return op("Mul", x, op("Sigmoid", x)) if activation == "silu" else op("Gelu", x, approximate="tanh")

    def mix(self, x: Value, block: Mixer) -> Value:
        return self.widen(self._linear(*writer_for(self._mixers, block)(self.narrow(x), block)))

    def feed_forward(self, x: Value, block: FeedForward) -> Value:
        return self.widen(writer_for(self._feed_forwards, block)(self.narrow(x), block))

    @property
    def paged(self) -> PagedVariant | None:
        return None

    @property
    def positions(self) -> Value:
        return graph_io.POSITIONS

    def widen(self, x: Value) -> Value:
        return x if self._type == "float32" else self._graph.op("Cast", x, to=TensorProto.FLOAT)

    def narrow(self, x: Value) -> Value:
        return x if self._type == "float32" else self._graph.op("Cast", x, to=onnx_type(self._type))

    def keep_states(self, states: Sequence[Value]) -> None:
        graph = self._graph
        geometry = self.geometry
        lines = self.narrow(into_lines(graph, states, geometry, self._plan.state_width))
        lines = graph.op("Transpose", lines, perm=[0, 2, 1, 3])
        for index, tensor in enumerate(self._split(lines, *[geometry.kv_heads] * geometry.state_tensors)):
            self._extend_cache(*graph_io.state_names(index), tensor, self._groups.whole)

    def use_mask(self, mask: Value) -> None:
        self._given_mask = mask

    def _add_norm(self, residual: Value, x: Value, output_norm: Norm | None, norm: Norm | None) -> Stream:
        x = self.widen(x)
        if output_norm:  # its result is never narrowed: Gemma's is beyond float16
            x = self.norm(x, output_norm)
        total = self._graph.op("Add", residual, x)
        return Stream(total, self.narrow(self.norm(total, norm) if norm else total))

    def _attention(self, x: Value, block: Attention) -> tuple[Value, Linear]:
        attended = self._attend_to(x, block, self._groups.enter(block))
        if block.gate:
            attended = self._graph.op("Mul", attended, self._graph.op("Sigmoid", self._linear(x, block.gate)))
        return attended, block.output

    def _attend_to(self, x: Value, block: Attention, group: CacheGroup) -> Value:
        """Projects the block's input `x` and attends.

        Returns [B, T, heads * head size], before the output projection.
        """
        graph = self._graph
        shape = group.shape
        counts = [shape.heads, shape.kv_heads, shape.kv_heads][: len(block.projections)]
        x, block = self._projected(x, block, shape, self._linear)
        x = graph.op("Reshape", x, graph.constant([0, 0, sum(counts), shape.head_size]))
        x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
        if block.shares_cache:
            queries = self._turned(x, block, counts, shape)
        else:
            x, values = self._split(x, shape.heads + shape.kv_heads, shape.kv_heads)
            queries, keys = self._split(self._turned(x, block, counts[:2], shape), *counts[:2])
            for norm in block.norms[2:]:
                values = self.narrow(self.norm(self.widen(values), norm))
            self._shared[block.sliding] = keys, values

        x = self._attend(queries, *self._shared[block.sliding], block, group)
        x = graph.op("Transpose", x, perm=[0, 2, 1, 3])
        return graph.op("Reshape", x, graph.constant([0, 0, shape.heads * shape.head_size]))

    def _turned(self, x: Value, block: Attention, counts: list[int], shape: Shape) -> Value:
        """Normalizes and rotates the queries and any keys in `x`, whose numbers of heads are `counts`."""
        if block.norms:
            parts = zip(self._split(self.widen(x), *counts), block.norms, strict=False)
            x = self._graph.op("Concat", *(self.narrow(self.norm(part, norm)) for part, norm in parts), axis=1)
        if rope := block.rope:
            if rope not in self._angles:
                # onnxruntime refuses a pass that is wider than the table, as a padded one can be.
                positions = max(self.geometry.context, self.geometry.widest_prefill)
                self._angles[rope] = self._look_up_angles(*rope.tables(positions))
            cosines, sines = self._angles[rope]
            x = self._rotate(x, cosines, sines, shape.head_size)
        return x

    def _projected(
        self, x: Value, block: Attention, shape: Shape, project: Callable[[Value, Linear], Value]
    ) -> tuple[Value, Attention]:
        """Returns the queries, keys and values side by side, and the block less what `Projections` has applied."""
        joined = self._projections.joined(block)
        if block.score_spread >= self._plan.floats_from_spread:
            x = self._biased(self._products["fp32"](self._graph, x, joined, self._type), joined)
        else:
            x = project(x, joined)
        if not self._projections.adjusts(block):
            return x, block
        counts = shape.heads, shape.kv_heads, shape.kv_heads
        x, block = self._projections.adjust(self.widen(x), block, counts, shape.head_size)
        return self.narrow(x), block

    def _delta_net(self, x: Value, block: DeltaNet) -> tuple[Value, Linear]:
        heads = self.widen(self._linear(x, block.heads))
        results = self._recurrent.delta_rule(heads, exact_product(self._graph, self.widen(x), block.rates), block)
        return self.narrow(self._gated_norm(results, self.widen(self._linear(x, block.gate)), block)), block.output

    def _gated_norm(self, x: Value, gate: Value, block: DeltaNet) -> Value:
        """Normalizes each value head of a DeltaNet's result `x`, and multiplies by SiLU of `gate`, all in float32."""
        graph = self._graph
        x = self.norm(graph.op("Reshape", x, graph.constant([0, 0, block.value_heads, -1])), block.norm)
        x = graph.op("Reshape", x, graph.constant([0, 0, block.widths[1]]))
        return graph.op("Mul", x, self.activate(gate, "silu"))

    def _gated_convolution(self, x: Value, block: GatedConvolution) -> tuple[Value, Linear]:
        op = self._graph.op
        before, after, x = self._parts(self.widen(self._linear(x, block.input)), 3, len(block.output.weight))
        x = self._recurrent.convolution(op("Mul", before, x), block.convolution)
        return self.narrow(op("Mul", after, x)), block.output

    def _mlp(self, x: Value, block: Mlp) -> Value:
        if block.gate:
            x = self._gated(self._linear(x, join(block.gate, block.up)), block)
        else:
            x = self.activate(self._linear(x, block.up), block.activation)
        return self._linear(x, block.down)

    def _gated(self, both: Value, block: Mlp) -> Value:
        """Returns activation(gate) * up, from `both`: the outputs of the gate and up projections side by side."""
        gate, up = self._parts(both, 2, len(block.up.weight))
        return self._graph.op("Mul", self.activate(gate, block.activation), up)

    def _experts(self, x: Value, block: Experts) -> Value:
        graph = self._graph
        self._widest_layer = max(self._widest_layer, block.chosen * max(2 * block.inner, block.width))
        writer = self._experts_writer(graph, block, self._plan.precision, self._type)
        rows = graph.op("Reshape", x, graph.constant([-1, block.width]))
        rows = writer.write(rows, lambda gate: self.activate(gate, block.activation))
        return graph.op("Reshape", rows, graph.op("Shape", x))

    def _beside_experts(self, x: Value, block: BesideExperts) -> Value:
        op = self._graph.op
        dense = self._mlp(op("Mul", x, self._graph.floats(block.dense_scales, self._type)), block.dense)
        parts = (dense, block.dense_norm), (self._experts(x, block.routed), block.routed_norm)
        return self.narrow(op("Add", *(self.norm(self.widen(part), norm) for part, norm in parts)))

    def _with_shared_expert(self, x: Value, block: WithSharedExpert) -> Value:
        op = self._graph.op
        gate = self.narrow(op("Sigmoid", exact_product(self._graph, self.widen(x), block.gate)))
        return op("Add", self._experts(x, block.routed), op("Mul", self._mlp(x, block.shared), gate))

    @abstractmethod
    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        """Record this pass's keys or values, and return those that the columns of the mask stand for."""

    def _scored_rows(self, x: Value, width: int) -> Value:
        graph = self._graph
        return graph.op("Gather", graph.op("Reshape", x, graph.constant([-1, width])), graph_io.LOGIT_ROWS)

    def _logits(self, x: Value, linear: Linear) -> Value:
        """Applies the output layer to `x` [R, width], and returns float32 logits."""
        return self.widen(self._score(x, linear))

    def _score(self, x: Value, linear: Linear) -> Value:
        """Applies the output layer to `x`, and returns logits in the working type."""
        return self._biased(self._multiply(x, linear), linear)

    def _add_common(self, logits: Value, x: Value, common: Array) -> Value:
        return add_common(self._graph, logits, x, common)

    def _prepare(self) -> None:  # noqa: B027  (optional)
        """Compute what all layers share."""

    def _mask(self, block: Attention, group: CacheGroup) -> Value:
        kind = MaskKind.of(block, group)
        if kind not in self._masks:
            self._masks[kind] = self._fold_mask(self._visible(*kind), group)
        return self._masks[kind]

    def _visible(self, group: CacheGroup, window: int | None, causal: bool, whole_images: bool) -> Value:
        """The float32 mask [B, 1, T, the group's slots] of one kind of layer."""
        graph = self._graph
        mask = self._given_mask
        if not causal:
            mask = graph.op("Max", mask, graph.op("ReduceMax", mask, graph.constant([2])))
        if whole_images:
            mask = seeing_whole_images(graph, mask, graph_io.IMAGE_INDEX)
        if window:
            mask = self._within_window(mask, window)
        if group.is_sliding:
            mask = sliding_columns(graph, mask, group, count_along_mask(graph, 3, self.geometry.capacity))
        return mask

    def _within_window(self, mask: Value, window: int) -> Value:
        return within_window(self._graph, mask, graph_io.POSITIONS, window)

    def _fold_mask(self, mask: Value, group: CacheGroup) -> Value:
        """Returns the mask in the working type, repeated for each query head that `_in_heads` folds into one head."""
        mask = self._narrow_mask(mask)
        sharing = group.shape.heads // group.shape.kv_heads
        return self._graph.op("Concat", *[mask] * sharing, axis=2) if sharing > 1 else mask

    def _narrow_mask(self, mask: Value) -> Value:
        if self._type == "float16":
            mask = self._graph.op("Clip", mask, self._graph.constant(graph_io.HIDDEN_IN_FLOAT16, "float32"))
        return self.narrow(mask)

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        op = self._graph.op
        constant = self._graph.constant
        mean = op("ReduceMean", op("Mul", x, x), constant([-1]))
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, constant(epsilon, "float32")))), weight)

    def _look_up_angles(self, cosines: Array, sines: Array) -> list[Value]:
        """Returns what `_rotate` needs for this pass's positions: here, two factors [B, 1, T, head size]."""
        graph = self._graph
        tables = rotation_factors(cosines, sines)
        rows = (graph.op("Gather", graph.floats(table, self._type), graph_io.POSITIONS) for table in tables)
        return [graph.op("Unsqueeze", row, graph.constant([1])) for row in rows]

    def _rotate(self, x: Value, cosines: Value, sines: Value, head_size: int) -> Value:
        op = self._graph.op
        half = head_size // 2
        swapped = op("Concat", *reversed(self._split(x, half, half, axis=3)), axis=3)
        return op("Add", op("Mul", x, cosines), op("Mul", swapped, sines))

    def _attend(self, queries: Value, keys: Value, values: Value, block: Attention, group: CacheGroup) -> Value:
        """Attention over the KV cache and this pass's `keys` and `values`, which it adds to the KV cache."""
        op = self._graph.op
        keys, values = self._extend_layer(keys, values, group)
        queries = self._in_heads(self._scaled(queries, block), group.shape.kv_heads, group)
        scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
        weights = op("Softmax", op("Add", scores, self._mask(block, group)), axis=-1)
        return self._in_heads(op("MatMul", weights, values), group.shape.heads, group)

    def _extend_layer(self, keys: Value, values: Value, group: CacheGroup) -> list[Value]:
        names = zip(group.pasts, group.presents, (keys, values), strict=True)
        return [self._extend_cache(past, present, new, group) for past, present, new in names]

    def _scaled(self, queries: Value, block: Attention) -> Value:
        """Multiplies the queries by the scores' scale.

        Scaling after their product with the keys could overflow float16.
        """
        return self._graph.op("Mul", queries, self._graph.constant(block.scale, self._type))

    def _in_heads(self, x: Value, heads: int, group: CacheGroup) -> Value:
        """Reshapes `x` to [B, `heads`, rows, head size].

        With the number of KV heads, this folds the query heads that share keys into rows of one head, so that the KV
        cache isn't repeated for each. With the number of query heads, it unfolds them.
        """
        return self._graph.op("Reshape", x, self._graph.constant([0, heads, -1, group.shape.head_size]))

    def _linear(self, x: Value, linear: Linear) -> Value:
        self._widest_layer = max(self._widest_layer, len(linear.weight))
        return self._biased(self._multiply(x, linear), linear)

    def _multiply(self, x: Value, linear: Linear) -> Value:
        grid = grid_to_keep(linear, self._plan.precision)
        kept = self._kept_product(x, grid) if grid else None
        return kept or self._product(self._graph, x, linear, self._type)

    def _kept_product(self, x: Value, grid: Grid) -> Value | None:
        """Multiplies `x` by a pre-quantized layer's own integers. None if the backend's format can't hold them."""
        return None

    def _biased(self, x: Value, linear: Linear) -> Value:
        return x if linear.bias is None else self._graph.op("Add", x, self._graph.floats(linear.bias, self._type))

    def _parts(self, x: Value, number: int, width: int) -> list[Value]:
        """Splits `x` [B, T, number * width] into `number` tensors [B, T, width]."""
        return self._split(x, *[width] * number, axis=2)

    def _split(self, x: Value, *sizes: int, axis: int = 1) -> list[Value]:
        return self._graph.node("Split", [x, self._graph.constant(sizes)], [None] * len(sizes), axis=axis)
