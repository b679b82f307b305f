"""The decoder layers of EAGLE-3 and DFlash, which are Llama's or Qwen3's."""

from dataclasses import replace
from itertools import count
from typing import Annotated, Any

import msgspec
import numpy as np

from ..checkpoint.config import drafter_settings
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families import read_family
from ..families.decoder import FULL, SLIDING, Decoder
from ..families.loading import Size, Weights
from ..layers.attention import Attention
from ..layers.basic import Array, Norm, Shape
from ..layers.layer import Layer
from ..layers.rope import rope_section
from .base import TargetSpec

Index = Annotated[int, msgspec.Meta(ge=0)]
Taps = Annotated[list[Index], msgspec.Meta(min_length=1)]

_FAMILIES = ("llama", "qwen3")
_HANDLED = ("layer_types", "sliding_window", "use_sliding_window", "is_causal")
_NOT_FOR_TEXT = ("partial_rotary_factor", "mrope_")
_LEAST_LEEWAY = 256  # tokens


class _Settings(msgspec.Struct):
    layer_types: list[str] | None = None
    sliding_window: Size | None = None
    target_hidden_size: Size | None = None
    target_vocab_size: Size | None = None
    num_target_layers: Size | None = None
    rope_is_neox_style: bool = True  # otherwise RoPE turns neighbouring channels together


class DecoderLayers:
    """Reads the settings and the weights of a drafter's decoder layers, in either of two layouts.

    The `speculators` package nests the layers' settings, and its loader follows them. Others put them beside the
    drafter's, in a copy of the target's config, and their loaders build one kind of layer whatever that says. So in
    that layout the tensors decide, once `fit` has seen them.
    """

    def __init__(self, config: dict[str, Any], default_family: str, target: Shape) -> None:
        self.is_nested = "transformer_layer_config" in config
        self._target = target
        self._inner = inner = msgspec.convert(config.get("transformer_layer_config", config), dict[str, Any])
        self._settings = msgspec.convert(drafter_settings(config) | inner, _Settings)
        name = str(inner.get("model_type") or ("qwen3" if self.is_nested else default_family))
        has_llama_class = "llamaforcausallmeagle3" in str(config.get("architectures")).lower()
        has_latent_attention = ("deepseek" in name or inner.get("kv_lora_rank")) and not has_llama_class
        if has_latent_attention or (self.is_nested and name not in _FAMILIES):
            raise UnsupportedError(f"its layers are {name!r}, and only {' and '.join(_FAMILIES)} are implemented")
        self._read({"model_type": name if name in _FAMILIES else default_family})

    def fit(self, tensors: Tensors, first: str) -> None:
        """Corrects the layers' settings to match the tensors, unless the config nests them.

        `first` is the name of the drafter's first layer.
        """
        if self.is_nested:
            return

        def rows(name: str) -> int:
            return (*tensors.shape(f"{first}.{name}.weight"), 0)[0]

        head_size = max(rows("self_attn.q_proj") // self.shape.heads, 1)
        self._read(
            {
                "model_type": "qwen3" if f"{first}.self_attn.q_norm.weight" in tensors else "llama",
                "num_hidden_layers": next(n for n in count(1) if f"layers.{n}.mlp.up_proj.weight" not in tensors),
                "head_dim": head_size,
                "num_key_value_heads": max(rows("self_attn.k_proj") // head_size, 1),
                "intermediate_size": max(rows("mlp.up_proj"), 1),
                "attention_bias": f"{first}.self_attn.q_proj.bias" in tensors,
                "mlp_bias": f"{first}.mlp.up_proj.bias" in tensors,
            }
        )

    def target_spec(self, deepest: int) -> TargetSpec:
        """Returns the target that the config describes, which must have at least `deepest` layers.

        Unless the settings are nested, a vocabulary of nearly the same size is accepted, since configs often count
        padding or a few added tokens differently.
        """
        settings = self._settings
        vocabulary = self.shape.vocabulary
        is_close = abs(vocabulary - self._target.vocabulary) <= max(_LEAST_LEEWAY, vocabulary // 100)
        return TargetSpec(
            settings.target_hidden_size or self.shape.width,
            None if is_close and not self.is_nested else vocabulary,
            settings.num_target_layers,
            deepest,
            named_vocabulary=vocabulary,
        )

    def _read(self, overrides: dict[str, Any]) -> None:
        settings = self._settings
        given = {key: value for key, value in self._inner.items() if key not in _HANDLED}
        family = read_family((given if self.is_nested else _without_targets_rope(given)) | overrides)
        assert isinstance(family, Decoder)
        self._family: Decoder[Any] = family
        self.shape: Shape = replace(family.shape, vocabulary=settings.target_vocab_size or family.shape.vocabulary)
        types = settings.layer_types or [FULL] * self.shape.layers
        is_the_targets = len(types) != self.shape.layers or not set(types) <= {FULL, SLIDING}
        if is_the_targets and not self.is_nested:
            types = [FULL] * self.shape.layers
        self.windows = family.windows_by_type(types, settings.sliding_window)

    def norm(self, weights: Weights, name: str, size: int = 0) -> Norm:
        return self._family.norm(weights, name, size or self.shape.width)

    def layer(
        self, weights: Weights, index: int, context: int, next_norm: Norm, inputs: int = 0, causal: bool = True
    ) -> Layer:
        """Reads decoder layer `index`. `inputs` is the width of its attention's input, if not the model's width."""
        family = self._family
        attention = family.attention(weights.under("self_attn"), index, context, inputs)
        attention = replace(attention, window=self.windows[index], causal=causal, sliding=False)
        if not self._settings.rope_is_neox_style:
            attention = _with_pairs_apart(attention, self.shape)
        middle_norm = self.norm(weights, "post_attention_layernorm")
        return Layer(index, attention, middle_norm, family.feed_forward(weights, index), next_norm)


def _with_pairs_apart(block: Attention, shape: Shape) -> Attention:
    """Returns the block with each head's even query and key channels before its odd ones, as `Rope` pairs them.

    That changes no score.
    """

    def order(heads: int) -> Array:
        return np.arange(heads * shape.head_size).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1)

    assert block.key
    query, key = block.query.rows(order(shape.heads)), block.key.rows(order(shape.kv_heads))
    return replace(block, query=query, key=key, norms=tuple(norm.channels(order(1)) for norm in block.norms))


def _without_targets_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without the partial and multimodal RoPE settings that were copied from the target's.

    A drafter's layers rotate whole heads, and on text, multimodal RoPE is the plain kind.
    """
    section = {key: value for key, value in rope_section(config).items() if not key.startswith(_NOT_FOR_TEXT)}
    if section["rope_type"] == "mrope":
        section["rope_type"] = "default"
    return config | {"rope_scaling": None, "rope_parameters": section, "partial_rotary_factor": None}
