"""The decoder layers of EAGLE-3 and DFlash, which are Llama's or Qwen3's."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from ..errors import UnsupportedError
from ..families import read_family
from ..families.decoder import FULL, Decoder
from ..families.loading import Size, Weights
from ..layers.basic import Norm, Shape
from ..layers.layer import Layer
from .base import TargetSpec

Index = Annotated[int, msgspec.Meta(ge=0)]
Taps = Annotated[list[Index], msgspec.Meta(min_length=1)]

_FAMILIES = ("llama", "qwen3")
_HANDLED = ("layer_types", "sliding_window", "use_sliding_window", "is_causal")


class _Settings(msgspec.Struct):
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    target_hidden_size: Size | None = None
    target_vocab_size: Size | None = None
    num_target_layers: Size | None = None


class DecoderLayers:
    def __init__(self, config: dict[str, Any], default_family: str) -> None:
        """The `speculators` package nests the layers' settings, and others put them beside the drafter's."""
        self.is_nested = "transformer_layer_config" in config
        inner = msgspec.convert(config.get("transformer_layer_config", config), dict[str, Any])
        self._settings = settings = msgspec.convert(config | inner, _Settings)
        name = inner.get("model_type") or ("qwen3" if self.is_nested else default_family)
        family = name in _FAMILIES and read_family(
            {key: value for key, value in inner.items() if key not in _HANDLED} | {"model_type": name}
        )
        if not isinstance(family, Decoder):
            raise UnsupportedError(f"its layers are {name!r}, and only {' and '.join(_FAMILIES)} are implemented")
        self._family: Decoder[Any] = family
        self.shape: Shape = replace(family.shape, vocabulary=settings.target_vocab_size or family.shape.vocabulary)
        self.windows = family.windows_by_type(
            settings.layer_types or [FULL] * self.shape.layers, settings.sliding_window
        )

    def target_spec(self, deepest: int) -> TargetSpec:
        settings = self._settings
        shape = self.shape
        return TargetSpec(
            settings.target_hidden_size or shape.width, shape.vocabulary, settings.num_target_layers, deepest
        )

    def norm(self, weights: Weights, name: str, size: int = 0) -> Norm:
        return self._family.norm(weights, name, size or self.shape.width)

    def layer(
        self, weights: Weights, index: int, context: int, next_norm: Norm, inputs: int = 0, causal: bool = True
    ) -> Layer:
        """`inputs` is the width that its attention reads, if not the model's."""
        family = self._family
        attention = family.attention(weights.under("self_attn"), index, context, inputs)
        attention = replace(attention, window=self.windows[index], causal=causal)
        middle_norm = self.norm(weights, "post_attention_layernorm")
        return Layer(index, attention, middle_norm, family.feed_forward(weights, index), next_norm)
