"""Granite: Llama with four multipliers, which go into the embedding, the scores and the weights."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from ..layers.basic import Linear
from .decoder import Decoder
from .llama import LlamaConfig
from .loading import Weights

_Multiplier = Annotated[float, msgspec.Meta(gt=0)]


class GraniteConfig(LlamaConfig, frozen=True):
    embedding_multiplier: _Multiplier = 1.0
    attention_multiplier: _Multiplier = 1.0
    residual_multiplier: _Multiplier = 1.0
    logits_scaling: _Multiplier = 1.0  # a divisor


class Granite(Decoder[GraniteConfig]):
    config_type = GraniteConfig

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.shape = replace(self.shape, logit_scale=1 / self.config.logits_scaling)

    def embedding_scale(self) -> float:
        return self.config.embedding_multiplier

    def score_scale(self) -> float:
        return self.config.attention_multiplier

    def linear(self, weights: Weights, name: str, outputs: int, inputs: int) -> Linear:
        linear = super().linear(weights, name, outputs, inputs)
        return linear.scaled(self.config.residual_multiplier) if name in ("o_proj", "down_proj") else linear
