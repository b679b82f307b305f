"""OLMo 3: norms on each block's output and none on its input, and on queries and keys over all their heads."""

from dataclasses import replace
from typing import Any

from ..layers.attention import Attention
from ..layers.basic import Norm
from ..layers.rope import rope_section
from .decoder import ATTENTION_PROJECTIONS, FULL, SLIDING, Decoder, DecoderConfig
from .loading import Epsilon, Size, Weights

_THETA = 500_000.0


class Olmo3Config(DecoderConfig, frozen=True):
    vocab_size: Size = 50304
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: bool = False
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None
    rope_theta: float = _THETA  # this and the next are of the full layers
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # by type of layer

    @property
    def types(self) -> list[str]:
        return self.layer_types or [SLIDING if number % 4 else FULL for number in range(1, self.num_hidden_layers + 1)]

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS


class Olmo3(Decoder[Olmo3Config]):
    config_type = Olmo3Config

    def windows(self) -> list[int | None]:
        return self.windows_by_type(self.config.types, self.config.sliding_window)

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        read = self.config
        kind = read.types[index]
        theta, scaling = (read.rope_theta, read.rope_scaling) if kind == FULL else (_THETA, None)
        given = ((read.rope_parameters or {}).get(kind) or {}) | (scaling or {})
        return rope_section({"rope_theta": theta, "rope_parameters": given})

    def input_norm(self, model: Weights, index: int) -> Norm | None:
        return super().input_norm(model, index) if index == self.shape.layers else None

    def inner_norms(self, layer: Weights) -> tuple[Norm, None, Norm]:
        width = self.shape.width
        return (
            self.norm(layer, "post_attention_layernorm", width),
            None,
            self.norm(layer, "post_feedforward_layernorm", width),
        )

    def attention(self, weights: Weights, index: int, context: int, inputs: int = 0) -> Attention:
        block = super().attention(weights, index, context, inputs)
        norms = (
            self.norm(weights, "q_norm", len(block.query.weight)),
            self.norm(weights, "k_norm", self.shape.kv_heads * self.shape.head_size),
        )
        return replace(block, whole_norms=norms)
