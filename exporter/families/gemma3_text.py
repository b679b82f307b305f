"""Gemma 3's language model: sliding and full layers with a RoPE each, and a norm on either side of every block."""

from typing import Annotated, Any

import msgspec
import numpy as np

from ..layers.basic import Norm
from ..layers.layer import Activation
from ..layers.rope import rope_section
from .decoder import ATTENTION_PROJECTIONS, FULL, SLIDING, Decoder, DecoderConfig
from .loading import Size, Weights, read_activation


class Gemma3Config(DecoderConfig, frozen=True):
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0)] = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6  # one layer in this many is full
    layer_types: list[str] | None = None
    rope_theta: float = 1_000_000.0
    rope_local_base_freq: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None  # of the full layers
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # by type of layer

    @property
    def types(self) -> list[str]:
        layers = range(1, self.num_hidden_layers + 1)
        return self.layer_types or [SLIDING if number % self.sliding_window_pattern else FULL for number in layers]

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS


class Gemma3(Decoder[Gemma3Config]):
    config_type = Gemma3Config
    unimplemented = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    normalizes_heads = True

    def activation(self) -> Activation:
        return read_activation("hidden_activation", self.config.hidden_activation)

    def windows(self) -> list[int | None]:
        return self.windows_by_type(self.config.types, self.config.sliding_window)

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        read = self.config
        kind = self.config.types[index]
        theta, scaling = (read.rope_theta, read.rope_scaling) if kind == FULL else (read.rope_local_base_freq, None)
        given = ((read.rope_parameters or {}).get(kind) or {}) | (scaling or {})
        return rope_section({"rope_theta": theta, "rope_parameters": given})

    def embedding_scale(self) -> float:
        return float(self.config.hidden_size**0.5)

    def score_scale(self) -> float:
        return float(self.config.query_pre_attn_scalar**-0.5)

    def norm(self, weights: Weights, name: str, size: int) -> Norm:
        return Norm(1 + weights.read(f"{name}.weight", size).astype(np.float32), self.config.rms_norm_eps)

    def inner_norms(self, layer: Weights) -> tuple[Norm, Norm, Norm]:
        def norm(place: str) -> Norm:
            return self.norm(layer, f"{place}_layernorm", self.config.hidden_size)

        return norm("post_attention"), norm("pre_feedforward"), norm("post_feedforward")
