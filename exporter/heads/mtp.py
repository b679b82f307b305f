"""Qwen3.5's multi-token prediction head, which its checkpoint holds beside the model.

It drafts as EAGLE-3 does: one layer of the target's own kind reads a token and the final state before it.
"""

from dataclasses import replace
from typing import Any

from ...engines.bundle.manifest import Head
from ..checkpoint.weights import Tensors
from ..families import read_family
from ..families.decoder import FULL, Decoder
from ..families.loading import Weights
from ..graph.dialect import Stream
from ..layers.basic import Array, Shape
from .base import HeadBuilder, HeadSpec, TargetSpec

_MARK = "mtp.pre_fc_norm_hidden.weight"
_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")


def may_have_mtp(config: dict[str, Any]) -> bool:
    """Only the weights tell, since a fine-tune often keeps the setting and drops the head."""
    return config.get("model_type") in _FAMILIES


def has_mtp(tensors: Tensors) -> bool:
    return tensors.prefix_of(_MARK, usual="") + _MARK in tensors


class Mtp:
    def __init__(self, config: dict[str, Any], target: Shape) -> None:
        """`config` is the target's."""
        family = read_family(config | {"num_hidden_layers": 1, "layer_types": [FULL]})
        assert isinstance(family, Decoder)
        self._family: Decoder[Any] = family
        self._shape = replace(family.shape, vocabulary=target.vocabulary, lookup_width=target.width)
        self.taps = [target.layers + 1]
        self.target_spec = TargetSpec()

    def spec(self, tensors: Tensors) -> HeadSpec:
        head = Head("mtp", takes_trees=True)
        return HeadSpec(head, self._shape, self.target_spec, None, own_state=self._shape.width, flags_guesses=True)

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        net = builder.net
        family = self._family
        width = self._shape.width
        model = Weights(tensors, tensors.prefix_of(_MARK, usual="") + "mtp.")
        builder.hide_first_slot()

        state = builder.state_before(builder.target_states(builder.slots(back=1), width), width)
        parts = {"pre_fc_norm_embedding": builder.embedded(), "pre_fc_norm_hidden": state}
        normed = [net.norm(x, family.norm(model, name, width)) for name, x in parts.items()]
        x = net.linear(builder.graph.op("Concat", *normed, axis=2), model.linear("fc", width, 2 * width))
        weights = model.under("layers.0")
        stream = Stream(x, net.narrow(net.norm(x, family.norm(weights, "input_layernorm", width))))
        stream = net.layer(stream, family.layer(weights, 0, net.context, family.norm(model, "norm", width)))
        net.keep_states([net.widen(stream.normed)])
        net.lm_head(stream.normed, builder.target.lm_head().rows(rows))
        tensors.refuse_unread(weights.prefix)  # a further layer would be for later guesses, which the first makes too
