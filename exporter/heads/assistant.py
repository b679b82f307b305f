"""Gemma 4's assistant: a few narrow layers that attend to the target's keys and values, and keep none of their own.

Every guess of a step has the position of the last token, its anchor, and sees the tokens before that. It reads the
state that the guess before it left, with a last channel that counts the guesses since the anchor.
"""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.manifest import Head
from ...errors import ForedraftError
from ..checkpoint.weights import Tensors
from ..families.gemma4_text import Gemma4
from ..families.gemma4_unified_text import Gemma4Unified
from ..families.loading import Size, Weights
from ..graph.capture_states import KeysAndValues, Tap, tap_width
from ..graph.kv_cache_ops import count_along_mask
from ..graph.projections import rotate
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Shape
from ..layers.layer import Layer
from ..quantization.exact_matmul import exact_product
from .base import HeadBuilder, HeadSpec, TargetSpec

_TABLE = "embed_tokens.weight"
_LINE = 64  # how many channels of its state each head of its KV cache stores


class _Config(msgspec.Struct):
    text_config: dict[str, Any]
    backbone_hidden_size: Size = 1536
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Size = 32
    tie_word_embeddings: bool = True


class _Layers(Gemma4):
    is_drafter = True


class _UnifiedConfig(_Config):
    backbone_hidden_size: Size = 3840


class _UnifiedLayers(Gemma4Unified):
    is_drafter = True


# By `model_type`. They differ only in their defaults.
_KINDS: dict[str, tuple[type[_Config], type[Gemma4]]] = {
    "gemma4_assistant": (_Config, _Layers),
    "gemma4_unified_assistant": (_UnifiedConfig, _UnifiedLayers),
}


class Assistant:
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        self._source = source
        self._target = target
        config_type, family = _KINDS.get(str(config.get("model_type")), (_Config, _Layers))
        self._config = read = msgspec.convert(config, config_type)
        layers = read.text_config.get("num_hidden_layers", 30)
        self._family = family(read.text_config | {"num_kv_shared_layers": layers, "hidden_size_per_layer_input": 0})
        shape = self._family.shape
        if read.use_ordered_embeddings and (
            shape.vocabulary % read.num_centroids or read.centroid_intermediate_top_k > read.num_centroids
        ):
            raise msgspec.ValidationError(f"its {read.num_centroids} centroids don't divide its tokens, or are too few")
        self.taps: list[Tap] = [KeysAndValues(sliding=False), KeysAndValues(sliding=True), target.layers + 1]
        self.target_spec = TargetSpec(read.backbone_hidden_size, shape.vocabulary)
        if (read.backbone_hidden_size, shape.vocabulary) == (target.width, target.vocabulary):
            self._check_heads()

    def spec(self, tensors: Tensors) -> HeadSpec:
        target = self._target
        lines = target.width // _LINE + 1
        shape = Shape(target.vocabulary, 0, lines, lines, _LINE, target.max_positions, target.width)
        shape = replace(shape, lookup_width=target.width)
        return HeadSpec(Head("assistant"), shape, self.target_spec, None, target.width + 1, flags_guesses=True)

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        graph = builder.graph
        net = builder.net
        family = self._family
        shape = family.shape
        wide = self._target.width
        outer = Weights(tensors, "")
        model = Weights.of_model(tensors, _TABLE, "model.", self._config.tie_word_embeddings)

        final = graph.op("Pad", self._read(builder, 2, builder.slots(back=1)), graph.constant([0, 0, 0, 0, 0, 1]))
        both = builder.state_before(final, wide + 1)
        state, depth = graph.node("Split", [both, graph.constant([wide, 1])], [None] * 2, axis=2)
        seen = _Seen(builder, depth)
        embedded = graph.op("Mul", builder.embedded(), graph.constant(wide**0.5, "float32"))
        x = net.linear(
            graph.op("Concat", embedded, state, axis=2), outer.linear("pre_projection", shape.width, 2 * wide)
        )
        for index in range(shape.layers):
            graph.scope = f"layer.{index}"
            weights = model.under(f"layers.{index}")
            normed = net.norm(x, family.norm(weights, "input_layernorm", shape.width))
            x = self._layer(builder, seen, x, normed, family.layer(weights, index, net.context, None))
        x = net.norm(x, family.norm(model, "norm", shape.width))

        state = net.linear(x, outer.linear("post_projection", wide, shape.width))
        net.keep_states([state, graph.op("Add", depth, graph.constant(1, "float32"))])
        x, logits = net.score(net.narrow(x), model.lm_head(shape.vocabulary, shape.width).rows(rows))
        if self._config.use_ordered_embeddings:
            logits = self._within_clusters(builder, outer.under("masked_embedding"), x, logits, rows)
        net.end(logits)
        tensors.refuse_unread("", (_TABLE,))

    def _check_heads(self) -> None:
        ours = self._family.shape
        for is_sliding in (False, True):
            own, theirs = ours.of_layer(is_sliding), self._target.of_layer(is_sliding)
            if not self._target.sliding or own.head_size != theirs.head_size or own.heads % theirs.kv_heads:
                raise ForedraftError(
                    "its layers attend to the keys and values of a Gemma 4 whose heads are like their own. Name the "
                    "target that it was trained for."
                )

    def _read(self, builder: HeadBuilder, tap: int, slots: Value) -> Value:
        widths = [tap_width(each, self._target) for each in self.taps]
        return builder.target_states(slots, widths[tap], first=sum(widths[:tap]))

    def _layer(self, builder: HeadBuilder, seen: "_Seen", x: Value, normed: Value, layer: Layer) -> Value:
        op = builder.graph.op
        net = builder.net
        block = layer.mixer
        assert isinstance(block, Attention) and layer.middle_norm
        assert layer.mixer_output_norm and layer.feed_forward_output_norm
        attended = net.linear(self._attend(builder, seen, normed, block), block.output)
        x = op("Add", x, net.norm(attended, layer.mixer_output_norm))
        fed = net.feed_forward(net.norm(x, layer.middle_norm), layer.feed_forward)
        x = op("Add", x, net.norm(fed, layer.feed_forward_output_norm))
        return op("Mul", x, builder.graph.constant(layer.scale, "float32"))

    def _attend(self, builder: HeadBuilder, seen: "_Seen", x: Value, block: Attention) -> Value:
        graph = builder.graph
        op = graph.op
        net = builder.net
        shape = self._target.of_layer(block.sliding)
        heads, size = self._family.shape.heads, shape.head_size
        window = self._family.config.sliding_window + 1 if block.sliding else None
        if block.sliding not in seen.layers:
            slots, bias = seen.slots(window)
            both = op(
                "Reshape", self._read(builder, block.sliding, slots), graph.constant([-1, 2 * shape.kv_heads, size])
            )
            halves = [op("Transpose", both, perm=[1, 0, 2]), graph.constant([shape.kv_heads] * 2)]
            keys, values = graph.node("Split", halves, [None] * 2, axis=0)
            seen.layers[block.sliding] = op("Transpose", keys, perm=[0, 2, 1]), values, bias
        keys, values, bias = seen.layers[block.sliding]

        assert block.rope
        normed = net.norm(
            op("Reshape", net.linear(x, block.query), graph.constant([0, 0, heads, size])), block.norms[0]
        )
        queries = rotate(graph, normed, block.rope, seen.anchors, net.geometry.capacity)
        queries = op("Reshape", op("Transpose", queries, perm=[0, 2, 1, 3]), graph.constant([shape.kv_heads, -1, size]))
        weights = op("Softmax", op("Add", op("MatMul", queries, keys), bias), axis=-1)
        attended = op("Reshape", op("MatMul", weights, values), graph.constant([1, heads, -1, size]))
        result = op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), graph.constant([0, 0, heads * size]))
        if net.paged:
            block = replace(block, window=window)
            line = builder.target.last_layers().get(block.sliding)
            net.paged.attend_to_target(block, replace(shape, heads=heads), line, seen.anchors, normed, result)
        return result

    def _within_clusters(
        self, builder: HeadBuilder, weights: Weights, x: Value, logits: Value, rows: Array | slice
    ) -> Value:
        """Hides the logits of tokens outside each row's likeliest clusters, which were not trained to have a logit."""
        graph = builder.graph
        op = graph.op
        config = self._config
        shape = self._family.shape
        ordering = weights.tensors.read(f"{weights.prefix}token_ordering", shape.vocabulary, types=("I64", "I32"))
        if not np.array_equal(np.sort(ordering), np.arange(shape.vocabulary)):
            raise ForedraftError(
                f"The token_ordering of {self._source} doesn't list each token once. Download or save it again."
            )
        clusters = (np.argsort(ordering) // (shape.vocabulary // config.num_centroids))[rows].astype(np.int32)
        scores = exact_product(graph, x, weights.linear("centroids", config.num_centroids, shape.width))
        best, _ = graph.node("TopK", [scores, graph.constant([config.centroid_intermediate_top_k])], [None] * 2)
        least = op("ReduceMin", best, graph.constant([1]))
        is_left_out = op("Less", op("Gather", scores, graph.weight(clusters), axis=1), least)
        return op("Where", is_left_out, graph.constant(graph_io.LEFT_OUT, "float32"), logits)


class _Seen:
    """The target's tokens that a pass attends to. All its rows have one anchor."""

    def __init__(self, builder: HeadBuilder, depth: Value) -> None:
        self._builder = builder
        graph = builder.graph
        op = graph.op
        anchors = op(
            "Sub", op("Cast", graph_io.POSITIONS, to=TensorProto.FLOAT), op("Squeeze", depth, graph.constant([2]))
        )
        anchors = op("Max", anchors, graph.constant(0, "float32"))
        self.anchors = op("Cast", anchors, to=TensorProto.INT32)  # [1, T]
        self._anchor = op("ReduceMax", anchors, graph.constant([1]), keepdims=0)
        self.layers: dict[bool, tuple[Value, Value, Value]] = {}  # keys, values and bias, by whether they slide

    def slots(self, window: int | None) -> tuple[Value, Value]:
        """Returns the target's slots to read, and an attention bias that hides those that the anchor must not see."""
        graph = self._builder.graph
        op = graph.op
        capacity = self._builder.net.geometry.capacity
        zero = graph.constant(0, "float32")
        if window:
            slots = op("Add", self._anchor, graph.weight(np.arange(-min(window, capacity), 0, dtype=np.float32)))
            is_hidden = op("Less", slots, zero)
        else:
            slots = count_along_mask(graph, 3, capacity)
            is_hidden = op("Greater", op("Add", slots, graph.constant(1, "float32")), self._anchor)
        bias = op("Where", is_hidden, graph.constant(graph_io.HIDDEN, "float32"), zero)
        return op("Cast", op("Max", slots, zero), to=TensorProto.INT32), bias
