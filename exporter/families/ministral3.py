"""Ministral 3: Mistral with YaRN, whose queries grow beyond the original context."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from ..layers.attention import Attention
from ..layers.rope import rope_section
from .decoder import Decoder, DecoderConfig
from .loading import Epsilon, Size, Weights

_GROWTH = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH: 0.1,
}


class Ministral3Config(DecoderConfig, frozen=True):
    vocab_size: Size = 131072
    intermediate_size: Size = 14336
    num_hidden_layers: Size = 34
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None


class _Growth(msgspec.Struct):
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Annotated[float, msgspec.Meta(ge=1)] = float("inf")


class Ministral3(Decoder[Ministral3Config]):
    config_type = Ministral3Config

    def __init__(self, config: dict[str, Any]) -> None:
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            config = config | {"rope_parameters": _DEFAULT_ROPE}
        self._growth = msgspec.convert(rope_section(config), _Growth)
        super().__init__(config)

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        section = {"rope_theta": self.default_theta} | rope_section(config)
        return {name: value for name, value in section.items() if name != _GROWTH}

    def windows(self) -> list[int | None]:
        return [self.config.sliding_window] * self.shape.layers

    def attention(self, weights: Weights, index: int, context: int, inputs: int = 0) -> Attention:
        contexts_before = np.arange(context) // self._growth.original_max_position_embeddings
        scales = (1 + self._growth.llama_4_scaling_beta * np.log1p(contexts_before)).astype(np.float32)
        attention = super().attention(weights, index, context, inputs)
        return attention if (scales == 1).all() else replace(attention, query_scales=scales)
