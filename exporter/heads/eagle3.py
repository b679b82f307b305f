"""EAGLE-3: a decoder layer that reads a token and the hidden state before it, and feeds its own state back.

Slot i of its KV cache holds token i, with the target's states of slot i - 1, or for a guess, with its own state
of the guess's parent.
"""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ...engines.bundle.manifest import Head
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..graph.dialect import Stream
from ..graph.writer import Value
from ..layers.basic import Array, Embedding, Shape
from .base import HeadBuilder, HeadSpec, checked_tokens, head_rows
from .decoder_layers import DecoderLayers, Taps

_TABLE = "embed_tokens.weight"
_FOR_TRAINING = ("t2d", "d2t", "verifier_norm.weight", "verifier_lm_head.weight")


class _Nested(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: Taps | None = None
    use_aux_hidden_state: bool = True


class _Config(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: Taps | None = None
    eagle_config: _Nested | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class Eagle3:
    def __init__(self, source: str, config: dict[str, Any], target: Shape) -> None:
        self._source = source
        self._target = target
        self._config = read = msgspec.convert(config, _Config)
        self._decoder = DecoderLayers({"num_hidden_layers": 1} | config, "llama", target)
        nested = read.eagle_config or _Nested()
        if not nested.use_aux_hidden_state:
            raise UnsupportedError("use_aux_hidden_state=False is not implemented")
        named = nested.eagle_aux_hidden_state_layer_ids or []
        # Published lists count either the layers whose output is read, and then start at 1, or those that read it.
        named = read.eagle_aux_hidden_state_layer_ids or [layer + (named[0] == 1) for layer in named]
        self.taps = named or [2, target.layers // 2, target.layers - 3]
        self.target_spec = self._decoder.target_spec(max(named, default=3))

    def spec(self, tensors: Tensors) -> HeadSpec:
        self._decoder.fit(tensors, _first_layer(tensors))
        tokens, target_spec = checked_tokens(tensors, self._source, self._target.vocabulary, self.target_spec)
        shape = replace(self._decoder.shape, vocabulary=self._target.vocabulary)
        return HeadSpec(
            Head("eagle3", takes_trees=True), shape, target_spec, tokens, own_state=shape.width, flags_guesses=True
        )

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        graph = builder.graph
        net = builder.net
        decoder = self._decoder
        shape = self._decoder.shape
        model = Weights(tensors, "")
        first = _first_layer(tensors)
        layers = [model.under(f"layers.{index}" if index else first) for index in range(shape.layers)]
        builder.hide_first_slot()

        state = builder.state_before(self._fuse(builder, model, builder.slots(back=1)), shape.width)
        table = self._own_embedding(tensors) if _TABLE in tensors else builder.target.embedding()
        embedded = net.norm(net.embed(Embedding(table)), decoder.norm(layers[0], "input_layernorm"))
        normed = net.norm(state, decoder.norm(layers[0], "hidden_norm"))
        x = net.narrow(graph.op("Concat", embedded, normed, axis=2))
        stream = Stream(normed if self._config.norm_before_residual else state, x)

        following = [*(decoder.norm(layer, "input_layernorm") for layer in layers[1:]), decoder.norm(model, "norm")]
        for index, weights in enumerate(layers):
            inputs = shape.width if index else 2 * shape.width
            stream = net.layer(stream, decoder.layer(weights, index, net.context, following[index], inputs))
        net.keep_states([net.widen(stream.normed) if self._config.norm_output else stream.residual])
        count = head_rows(tensors, 0)
        head = model.linear("lm_head", count, shape.width) if count else builder.target.lm_head()
        net.lm_head(stream.normed, head.rows(rows))
        tensors.refuse_unread("", _FOR_TRAINING)

    def _own_embedding(self, tensors: Tensors) -> Array:
        """With as many rows as the target's."""
        vocabulary = self._target.vocabulary
        rows = (*tensors.shape(_TABLE), 0)[0]
        table = tensors.read(_TABLE, rows, self._decoder.shape.width)[:vocabulary]
        return table if rows >= vocabulary else np.pad(table, ((0, vocabulary - rows), (0, 0)))

    def _fuse(self, builder: HeadBuilder, model: Weights, slots: Value) -> Value:
        """The target's states as one."""
        graph = builder.graph
        net = builder.net
        count = len(self.taps)
        width = self._target.width
        x = builder.target_states(slots, count * width)
        if self._config.norm_before_fc:
            x = net.norm(x, self._decoder.norm(model, "input_norm", count * width))
        if self._config.fc_norm:
            parts = graph.node("Split", [x, graph.constant([width] * count)], [None] * count, axis=2)
            norms = (self._decoder.norm(model, f"fc_norm.{index}", width) for index in range(count))
            x = graph.op("Concat", *map(net.norm, parts, norms), axis=2)
        return builder.project(x, model.linear("fc", self._decoder.shape.width, count * width))


def _first_layer(tensors: Tensors) -> str:
    return "midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0"
