"""DFlash: block diffusion in one step. A block of masks attends to the target's states, and becomes guesses.

A row is a token that the target has read, which leaves keys and values from its states, or one of the block.
The first kind goes through whole layers, though only its keys and values are used, so that one graph serves both.
"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from ...engines.bundle.graph_io import WIDEST_PASS
from ...engines.bundle.manifest import Head
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Weights, refuse_settings
from ..layers.basic import Array, Embedding, Linear, Shape
from .base import HeadBuilder, HeadSpec, checked_tokens, head_rows
from .decoder_layers import DecoderLayers, Index, Taps

_UNIMPLEMENTED = ("final_logit_softcapping", "conv_kernel_size", "selector_rank")  # the last two are DFlash 2's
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


class DFlash:
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        self._source = source
        self._target = target
        settings = config | msgspec.convert(config.get("dflash_config") or {}, dict[str, Any])
        refuse_settings(settings | {"is_causal": None}, _UNIMPLEMENTED)
        self._config = read = msgspec.convert(settings, _Config)
        self._decoder = decoder = DecoderLayers(config, "qwen3", target)
        self._block = read.block_size or (8 if decoder.is_nested else 16)
        if self._block > WIDEST_PASS:
            raise UnsupportedError(f"its blocks have {self._block} tokens, and a pass takes {WIDEST_PASS}")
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
        head = Head(
            "dflash", self._block - (not config.sample_from_anchor), config.mask_token_id, config.sample_from_anchor
        )
        self._decoder.fit(tensors, "layers.0")
        tokens, target_spec = checked_tokens(tensors, self._source, self._target.vocabulary, self.target_spec)
        shape = replace(self._decoder.shape, vocabulary=self._target.vocabulary)
        return HeadSpec(head, shape, target_spec, tokens, causal=False, flags_guesses=True)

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
            mixed = graph.op("Where", in_block, stream.normed, context)
            stream = net.layer(stream._replace(normed=mixed), layer)

        count = head_rows(tensors, 0)
        head = (model.linear("lm_head", count, width) if count else builder.target.lm_head()).rows(rows)
        if config.output_multiplier != 1:
            head = Linear(head.weight.astype("float32") * config.output_multiplier)
        net.lm_head(stream.normed, head)
        tensors.refuse_unread("", _UNUSED)

    def _is_causal(self, layer: int) -> bool:
        config = self._config
        usual = self._decoder.windows[layer] is not None and not config.sliding_window_non_causal
        return usual if config.is_causal is None else config.is_causal


def _spread(count: int, layers: int) -> list[int]:
    """The layers that are read where a config names none: evenly from the second to the third from the end."""
    if count == 1:
        return [layers // 2]
    return [max(round(1 + index * (layers - 4) / (count - 1)), 0) for index in range(count)]
