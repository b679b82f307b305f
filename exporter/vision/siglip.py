"""SigLIP's vision transformer, which SmolVLM and Gemma 3 share."""

from typing import Literal

import msgspec

from ..families.loading import Epsilon, Size, Weights
from ..graph.writer import Value
from ..layers.basic import Linear, join
from .encoder import Encoder, PlainLayer
from .family import head_size_of, layer_norm

MARK = "embeddings.patch_embedding.weight"


class SiglipConfig(msgspec.Struct, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6

    def __post_init__(self) -> None:
        head_size_of(self.hidden_size, self.num_attention_heads)

    @property
    def across(self) -> int:
        """The number of patches along each side of the image."""
        return self.image_size // self.patch_size


def write_siglip(encoder: Encoder, config: SiglipConfig, model: Weights, patches: Value) -> Value:
    width, side, across = config.hidden_size, config.patch_size, config.across
    kernel = model.read(MARK, width, 3, side, side).transpose(0, 2, 3, 1).reshape(width, -1)
    x = encoder.linear(patches, Linear(kernel, model.read("embeddings.patch_embedding.bias", width)), is_delicate=True)
    table = model.read("embeddings.position_embedding.weight", across**2, width)
    index = encoder.add(encoder.affine(encoder.places([0]), across), encoder.places([1]))
    x = encoder.add(x, encoder.look_up(encoder.table(table), index))
    for number in range(config.num_hidden_layers):
        encoder.graph.scope = f"layer.{number}"
        x = encoder.plain_layer(x, _layer(config, model.under(f"encoder.layers.{number}")), config.num_attention_heads)
    model.tensors.refuse_unread(f"{model.prefix}encoder.")
    return encoder.norm(x, layer_norm(model, "post_layernorm", width, config.layer_norm_eps))


def _layer(config: SiglipConfig, weights: Weights) -> PlainLayer:
    width, inner = config.hidden_size, config.intermediate_size
    *projections, output = (
        weights.linear(f"self_attn.{name}_proj", width, width, biased=True) for name in ("q", "k", "v", "out")
    )
    return PlainLayer(
        layer_norm(weights, "layer_norm1", width, config.layer_norm_eps),
        join(*projections),
        output,
        layer_norm(weights, "layer_norm2", width, config.layer_norm_eps),
        weights.linear("mlp.fc1", inner, width, biased=True),
        weights.linear("mlp.fc2", width, inner, biased=True),
    )
