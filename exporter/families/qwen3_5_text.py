"""The language model of Qwen3.5 and its successors: three Gated DeltaNet layers to each of gated attention."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ...engines.bundle.geometry import Recurrence
from ..errors import UnsupportedError
from ..layers.attention import Attention
from ..layers.basic import Norm, join
from ..layers.delta_net import DeltaNet
from ..layers.layer import Mixer
from ..layers.rope import text_rope_section
from .decoder import ATTENTION_PROJECTIONS, FULL, Decoder, DecoderConfig
from .loading import Size, Weights, plan_recurrence, read_activation

_LINEAR = "linear_attention"


class Qwen35Config(DecoderConfig, frozen=True):
    vocab_size: Size = 248320
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    full_attention_interval: Size = 4
    layer_types: list[str] | None = None

    @property
    def types(self) -> list[str]:
        layers = range(1, self.num_hidden_layers + 1)
        return self.layer_types or [_LINEAR if number % self.full_attention_interval else FULL for number in layers]

    @property
    def channels(self) -> int:
        """The total width of a DeltaNet's queries, keys and values."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS


class Qwen35(Decoder[Qwen35Config]):
    config_type = Qwen35Config
    rotates_partly = True
    normalizes_heads = True

    def recurrence(self) -> Recurrence | None:
        config = self.config
        heads = config.linear_num_value_heads
        if heads % config.linear_num_key_heads:
            raise msgspec.ValidationError(f"{heads} value heads can't share {config.linear_num_key_heads} key heads")
        if read_activation("hidden_act", config.hidden_act) != "silu":
            raise UnsupportedError(f"hidden_act={config.hidden_act!r} is not implemented for this family")
        layers = self.checked_types(config.types, _LINEAR).count(_LINEAR)
        state = heads, config.linear_key_head_dim, config.linear_value_head_dim
        return plan_recurrence(layers, config.linear_conv_kernel_dim, config.channels + 2 * heads, state)

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        return {"rope_theta": self.default_theta, "partial_rotary_factor": 0.25} | text_rope_section(config)

    def norm(self, weights: Weights, name: str, size: int) -> Norm:
        return Norm(1 + weights.read(f"{name}.weight", size).astype(np.float32), self.config.rms_norm_eps)

    def mixer(self, layer: Weights, index: int, context: int) -> Mixer:
        if self.config.types[index] == _LINEAR:
            return self._delta_net(layer.under("linear_attn"))
        return self.attention(layer.under("self_attn"), index, context)

    def attention(self, weights: Weights, index: int, context: int, inputs: int = 0) -> Attention:
        """Reads a gated attention block, whose `q_proj` stores a gate after each head's query."""
        shape = self.shape
        both = self.linear(weights, "q_proj", 2 * shape.heads * shape.head_size, shape.width)
        queries, gates = np.arange(len(both.weight)).reshape(shape.heads, 2, -1).swapaxes(0, 1).reshape(2, -1)
        keys = shape.kv_heads * shape.head_size
        key, value = (self.linear(weights, name, keys, shape.width) for name in ("k_proj", "v_proj"))
        return replace(
            self.attention_of(weights, index, context, both.rows(queries), key, value), gate=both.rows(gates)
        )

    def _delta_net(self, weights: Weights) -> DeltaNet:
        config = self.config
        width = config.hidden_size
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        rates = [weights.linear(name, heads, width) for name in ("in_proj_a", "in_proj_b")]
        return DeltaNet(
            heads=weights.linear("in_proj_qkv", config.channels, width),
            rates=join(*rates),
            convolution=weights.convolution("conv1d", config.channels, config.linear_conv_kernel_dim),
            decay_bias=weights.read("dt_bias", heads).astype(np.float32),
            decay_scale=-np.exp(weights.read("A_log", heads).astype(np.float32)),
            norm=Norm(weights.read("norm.weight", config.linear_value_head_dim), config.rms_norm_eps),
            gate=weights.linear("in_proj_z", values, width),
            output=weights.linear("out_proj", width, values),
            key_heads=config.linear_num_key_heads,
            key_size=config.linear_key_head_dim,
        )
