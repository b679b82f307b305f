"""LFM2 and LFM2.5: gated short convolutions, and attention in a few layers."""

from typing import Any, ClassVar

from ...engines.bundle.geometry import Recurrence
from ..layers.convolution import GatedConvolution
from ..layers.layer import Mixer
from .decoder import FULL, Decoder, DecoderConfig
from .loading import Epsilon, Size, Weights, plan_recurrence

_CONVOLUTION = "conv"
_OLDER_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}  # which outrank the newer


class Lfm2Config(DecoderConfig, frozen=True):
    vocab_size: Size = 65536
    hidden_size: Size = 2560
    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    tie_word_embeddings: bool = True
    norm_eps: Epsilon = 1e-5
    conv_bias: bool = False
    conv_L_cache: Size = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[str] | None = None

    @property
    def types(self) -> list[str]:
        layers = range(self.num_hidden_layers)
        attending = layers if self.full_attn_idxs is None else self.full_attn_idxs
        return self.layer_types or [FULL if index in attending else _CONVOLUTION for index in layers]

    @property
    def epsilon(self) -> float:
        return self.norm_eps

    @property
    def inner_width(self) -> int:
        width = self.intermediate_size
        if not self.block_auto_adjust_ff_dim:
            return width
        width = 2 * width // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of


class Lfm2(Decoder[Lfm2Config]):
    config_type = Lfm2Config
    default_theta = 1_000_000.0
    normalizes_heads = True
    names: ClassVar = {
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "norm": "embedding_norm",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
        "o_proj": "out_proj",
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
    }

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | {new: config[old] for old, new in _OLDER_NAMES.items() if old in config})

    def recurrence(self) -> Recurrence | None:
        layers = self.checked_types(self.config.types, _CONVOLUTION).count(_CONVOLUTION)
        return plan_recurrence(layers, self.config.conv_L_cache, self.config.hidden_size, None)

    def mixer(self, layer: Weights, index: int, context: int) -> Mixer:
        config = self.config
        if config.types[index] == FULL:
            return super().mixer(layer, index, context)
        weights = layer.under("conv")
        width = config.hidden_size
        return GatedConvolution(
            weights.linear("in_proj", 3 * width, width, config.conv_bias),
            weights.convolution("conv", width, config.conv_L_cache, config.conv_bias),
            weights.linear("out_proj", width, width, config.conv_bias),
        )
