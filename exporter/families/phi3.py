"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: projections that are stored joined, and partial and long RoPE."""

from typing import Any

from ..layers.basic import Linear, split
from ..layers.rope import rope_section
from .decoder import Decoder, DecoderConfig
from .loading import Epsilon, Size, Weights


class Phi3Config(DecoderConfig, frozen=True):
    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Size | None = None


class Phi3(Decoder[Phi3Config]):
    config_type = Phi3Config
    rotates_partly = True

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        section = {"rope_theta": self.default_theta} | rope_section(config)
        if section["rope_type"] in ("su", "yarn"):  # its earlier names in this family
            section["rope_type"] = "longrope"
        return section | {"original_max_position_embeddings": self.config.original_max_position_embeddings}

    def windows(self) -> list[int | None]:
        return [self.config.sliding_window] * self.shape.layers

    def attention_projections(self, weights: Weights, queries: int, keys: int, inputs: int) -> list[Linear]:
        return split(weights.linear("qkv_proj", queries + 2 * keys, inputs), queries, keys, keys)

    def mlp_projections(self, weights: Weights, inner: int = 0) -> tuple[Linear, Linear, Linear]:
        width = self.config.hidden_size
        inner = inner or self.config.inner_width
        gate, up = split(weights.linear("gate_up_proj", 2 * inner, width), inner, inner)
        return gate, up, weights.linear("down_proj", width, inner)
