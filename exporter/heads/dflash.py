"""DFlash: block diffusion in one step. A block of masks attends to the target's states, and becomes guesses.

A row is a token that the target has read, which leaves keys and values from its states, or one of the block.
The first kind goes through whole layers, though only its keys and values are used, so that one graph serves both.

JetSpec is the same with a causal block. DFlash 2 adds convolutions along the block, and a selector, which the runtime
applies to each row's likeliest tokens once it knows the token before.
"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from ...engines.bundle.geometry import TOP_K, WIDEST_PASS
from ...engines.bundle.manifest import Head
from ..checkpoint.config import drafter_settings
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Size, Weights, refuse_settings
from ..graph.dialect import Stream
from ..graph.writer import Value
from ..layers.basic import Array, Embedding, Shape
from ..layers.layer import Layer
from ..quantization.exact_matmul import exact_product
from .base import HeadBuilder, HeadSpec, checked_tokens, head_rows
from .decoder_layers import DecoderLayers, Index, Taps
from .dynamic_convolution import DynamicConvolution

_CODEBOOKS = ("predecessor_codebook", "successor_codebook")
_UNUSED = ("t2d", "d2t", "embed_tokens.weight", "verifier_norm.weight", "verifier_lm_head.weight")


class _Config(msgspec.Struct):
    mask_token_id: Index
    block_size: Annotated[int, msgspec.Meta(ge=2)] | None = None
    target_layer_ids: Taps | None = None  # of layers whose output is read
    aux_hidden_state_layer_ids: Taps | None = None  # one more than those, in the `speculators` layout
    sample_from_anchor: bool = False
    is_causal: bool | None = None
    sliding_window_non_causal: bool = False
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0)] | None = None
    causal_head: bool = False


class _Second(msgspec.Struct):
    """What DFlash 2 adds."""

    conv_kernel_size: Size
    conv_group_size: Size
    selector_rank: Size
    selector_top_k: Annotated[int, msgspec.Meta(ge=1, le=TOP_K)]


class DFlash:
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        self._source = source
        self._target = target
        settings = drafter_settings(config)
        refuse_settings(settings | {"is_causal": None}, ())
        self._config = read = msgspec.convert(settings, _Config)
        self._decoder = decoder = DecoderLayers(config, "qwen3", target)
        is_second = "dflash2" in str(config.get("architectures")).lower() or any(
            map(settings.get, _Second.__struct_fields__)
        )
        self._second = msgspec.convert(settings, _Second) if is_second else None
        if self._second and decoder.shape.width % self._second.conv_group_size:
            raise msgspec.ValidationError(f"conv_group_size={self._second.conv_group_size} doesn't divide its width")
        block = read.block_size or (8 if decoder.is_nested else 16)
        if block > WIDEST_PASS:
            raise UnsupportedError(f"its blocks have {block} tokens, and a pass takes {WIDEST_PASS}")
        self._head = Head("dflash", block - (not read.sample_from_anchor), read.mask_token_id, read.sample_from_anchor)
        if read.mask_token_id >= min(decoder.shape.vocabulary, target.vocabulary):
            raise msgspec.ValidationError(f"mask_token_id={read.mask_token_id} is outside its vocabulary")
        if read.aux_hidden_state_layer_ids:
            self.taps = counted = read.aux_hidden_state_layer_ids
        else:
            counted = [layer + 1 for layer in read.target_layer_ids or _spread(decoder.shape.layers, target.layers)]
            # The `dflash` package takes these from transformers, whose last one has been normalized.
            self.taps = [tap + (tap == target.layers) for tap in counted]
        self.target_spec = decoder.target_spec(max(counted))

    def spec(self, tensors: Tensors) -> HeadSpec:
        config = self._config
        head = self._head
        self._decoder.fit(tensors, "layers.0")
        tokens, target_spec = checked_tokens(tensors, self._source, self._target.vocabulary, self.target_spec)
        shape = replace(
            self._decoder.shape, vocabulary=self._target.vocabulary, logit_cap=config.final_logit_softcapping or None
        )
        spec = HeadSpec(head, shape, target_spec, tokens, causal=False, flags_guesses=True)
        if second := self._second:
            return replace(
                spec,
                head=msgspec.structs.replace(head, candidates=second.selector_top_k),
                features=second.selector_rank,
            )
        return spec

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        graph = builder.graph
        net = builder.net
        decoder = self._decoder
        config = self._config
        model = Weights(tensors, "")
        width = decoder.shape.width
        read = len(self.taps) * self._target.width
        layers = [model.under(f"layers.{index}") for index in range(decoder.shape.layers)]
        in_block = builder.is_guess()

        states = builder.project(builder.target_states(builder.slots(), read), model.linear("fc", width, read))
        context = net.narrow(net.norm(states, decoder.norm(model, "hidden_norm")))
        norms = [*(decoder.norm(layer, "input_layernorm") for layer in layers), decoder.norm(model, "norm")]
        stream = net.begin(Embedding(builder.target.embedding(), config.input_embedding_scale), norms[0])
        for index, weights in enumerate(layers):
            layer = decoder.layer(weights, index, net.context, norms[index + 1], causal=self._is_causal(index))
            if self._second:
                stream = self._convolved_layer(builder, self._second, weights, stream, context, layer)
                continue
            mixed = graph.op("Where", in_block, stream.normed, context)
            stream = net.layer(stream._replace(normed=mixed), layer)

        count = head_rows(tensors, 0)
        head = (model.linear("lm_head", count, width) if count else builder.target.lm_head()).rows(rows)
        x, logits = net.score(stream.normed, head.scaled(config.output_multiplier))
        net.end(logits, self._features(builder, model, rows, x, logits))
        tensors.refuse_unread("", _UNUSED)

    def _features(self, builder: HeadBuilder, model: Weights, rows: Array | slice, x: Value, logits: Value) -> Value:
        """Returns the tensor for `graph_io.FEATURES`, from the scored rows' states and logits, or "" if it has none."""
        return self._selector(builder, self._second, model.under("candidate_selector"), x) if self._second else ""

    def _convolved_layer(
        self, builder: HeadBuilder, second: _Second, weights: Weights, stream: Stream, context: Value, layer: Layer
    ) -> Stream:
        op = builder.graph.op
        net = builder.net
        sizes = self._decoder.shape.width, second.conv_kernel_size, second.conv_group_size
        assert layer.middle_norm and layer.next_norm
        builder.graph.scope = f"layer.{layer.index}"

        x = net.widen(stream.normed)
        around = DynamicConvolution(builder, weights.under("attention_conv"), x, *sizes)
        x = op("Where", builder.is_guess(), around.before(x), net.widen(context))
        residual = op("Add", stream.residual, around.after(net.mix(x, layer.mixer)))

        x = net.norm(residual, layer.middle_norm)
        around = DynamicConvolution(builder, weights.under("mlp_conv"), x, *sizes)
        residual = op("Add", residual, around.after(net.feed_forward(around.before(x), layer.feed_forward)))
        return Stream(residual, net.narrow(net.norm(residual, layer.next_norm)))

    def _selector(self, builder: HeadBuilder, second: _Second, weights: Weights, x: Value) -> Value:
        """Returns each row's features for DFlash 2's selector, and stores the codebooks as the graph's table.

        A token's row in that table has its code as a predecessor, and then its code as a successor.
        """
        rank = second.selector_rank
        names = (name if weights.has(name) else f"{name}.weight" for name in _CODEBOOKS)
        builder.graph.table = np.hstack([self._by_token(weights, name, rank) for name in names])
        return exact_product(builder.graph, x, weights.linear("hidden_projection", rank, self._decoder.shape.width))

    def _by_token(self, weights: Weights, name: str, width: int) -> Array:
        """Reads a matrix with a row for each token, cut or padded from the drafter's vocabulary to the target's."""
        vocabulary = self._target.vocabulary
        matrix = weights.read(name, self._decoder.shape.vocabulary, width)[:vocabulary]
        return np.pad(matrix, ((0, vocabulary - len(matrix)), (0, 0)))

    def _is_causal(self, layer: int) -> bool:
        config = self._config
        usual = self._decoder.windows[layer] is not None and not config.sliding_window_non_causal
        return config.causal_head or (usual if config.is_causal is None else config.is_causal)


def _spread(count: int, layers: int) -> list[int]:
    """The layers that are read where a config names none: evenly from the second to the third from the end."""
    if count == 1:
        return [layers // 2]
    return [max(round(1 + index * (layers - 4) / (count - 1)), 0) for index in range(count)]
