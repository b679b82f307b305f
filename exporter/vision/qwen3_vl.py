"""Qwen3-VL and Qwen3.5: an image at about its own size, and multimodal RoPE in the language model.

Qwen3-VL also adds the features of three earlier layers of the encoder after the language model's first three.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np

from ...engines.bundle.geometry import ImageGeometry
from ...engines.bundle.image_sizing import Budget
from ...engines.bundle.vision import Framing
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Size, Weights
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Linear
from ..layers.rope import rope_section
from .encoder import Encoder, PlainLayer
from .family import AxialRope, ByColour, Processing, Token, VisionFamily, VisionSource, head_size_of, layer_norm

_EPSILON = 1e-6
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Config(msgspec.Struct):
    depth: Size = 27
    hidden_size: Size = 1152
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[_Count, ...] = (8, 16, 24)
    rope_parameters: AxialRope | None = None


class _Pixels(msgspec.Struct, frozen=True):
    shortest_edge: Size = 56 * 56  # both count pixels in all
    longest_edge: Size = 28 * 28 * 1280


class _Processing(Processing, frozen=True):
    image_mean: ByColour = (0.48145466, 0.4578275, 0.40821073)
    image_std: ByColour = (0.26862954, 0.26130258, 0.27577711)
    size: _Pixels = _Pixels()
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    patch_size: Size = 14
    merge_size: Size = 2


class Qwen3VlVision(VisionFamily):
    mark = "patch_embed.proj.weight"
    default_token: ClassVar[int] = 151655
    default_sections: ClassVar[tuple[int, int, int]] = (24, 20, 20)
    is_deep: ClassVar[bool] = True

    def __init__(self, source: VisionSource) -> None:
        super().__init__(source)
        self._config = config = msgspec.convert(source.config["vision_config"], _Config)
        self.processing = processing = msgspec.convert(source.processing, _Processing)
        self.patch = config.patch_size
        if (processing.patch_size, processing.merge_size) != (self.patch, config.spatial_merge_size):
            raise UnsupportedError("its processor's patches don't fit its encoder")
        if head_size_of(config.hidden_size, config.num_heads) % 4:
            raise UnsupportedError("an encoder with heads that 4 doesn't divide is not implemented")
        self.sizing = Budget(
            self.patch * config.spatial_merge_size,
            processing.min_pixels or processing.size.shortest_edge,
            processing.max_pixels or processing.size.longest_edge,
        )
        token = msgspec.convert(source.config.get("image_token_id", self.default_token), Token)
        self.framing = Framing(token, token, token)
        sections = rope_section(source.text_config).get("mrope_section", self.default_sections)
        self._sections = msgspec.convert(sections, tuple[_Count, _Count, _Count])
        self._tapped = [n for n in range(config.depth) if n in config.deepstack_visual_indexes and self.is_deep]

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(self.text_width * (1 + len(self._tapped)), has_axes=True)

    def attention(self, block: Attention) -> Attention:
        """Returns the block with multimodal RoPE, whose pairs are turned by time, height and width in alternation.

        A pair beyond the section of height or of width is turned by time.
        """
        assert block.rope
        pairs = range(len(block.rope.frequencies))
        axes = tuple(pair % 3 if pair // 3 < self._sections[pair % 3] else 0 for pair in pairs)
        return replace(block, rope=replace(block.rope, axes=axes))

    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        config = self._config
        width = config.hidden_size
        model = self.weights(tensors)
        # The frames of a still image are all the same.
        kernel = model.read(self.mark, width, 3, config.temporal_patch_size, self.patch, self.patch)
        kernel = kernel.sum(axis=2, dtype=np.float32).transpose(0, 2, 3, 1).reshape(width, -1)
        embedding = Linear(kernel, model.read("patch_embed.proj.bias", width))
        x = encoder.linear(self.processing.normalized(encoder), embedding, is_delicate=True)
        x = _with_positions(encoder, x, model.read("pos_embed.weight", config.num_position_embeddings, width))
        theta = (config.rope_parameters or AxialRope()).rope_theta or 10_000.0
        rotation = encoder.rotation((0, 1), width // config.num_heads, theta)
        deep = []
        for number in range(config.depth):
            encoder.graph.scope = f"layer.{number}"
            x = encoder.plain_layer(x, self._layer(model.under(f"blocks.{number}")), config.num_heads, rotation)
            if number in self._tapped:
                merger = model.under(f"deepstack_merger_list.{config.deepstack_visual_indexes.index(number)}")
                deep.append(self._merged(encoder, x, merger, normalizes_cells=True))
        x = self._merged(encoder, x, model.under("merger"), normalizes_cells=False)
        tensors.refuse_unread(f"{model.prefix}blocks.")
        return encoder.graph.op("Concat", x, *deep, axis=2) if deep else x

    def _layer(self, weights: Weights) -> PlainLayer:
        width, inner = self._config.hidden_size, self._config.intermediate_size
        return PlainLayer(
            layer_norm(weights, "norm1", width, _EPSILON),
            weights.linear("attn.qkv", 3 * width, width, biased=True),
            weights.linear("attn.proj", width, width, biased=True),
            layer_norm(weights, "norm2", width, _EPSILON),
            weights.linear("mlp.linear_fc1", inner, width, biased=True),
            weights.linear("mlp.linear_fc2", width, inner, biased=True),
        )

    def _merged(self, encoder: Encoder, x: Value, weights: Weights, normalizes_cells: bool) -> Value:
        joined = self._config.hidden_size * self._config.spatial_merge_size**2
        size = joined if normalizes_cells else self._config.hidden_size
        x = encoder.reshape(encoder.norm(encoder.reshape(x, size), layer_norm(weights, "norm", size, _EPSILON)), joined)
        x = encoder.gelu(encoder.linear(x, weights.linear("linear_fc1", joined, joined, biased=True)), is_exact=True)
        return encoder.linear(x, weights.linear("linear_fc2", self.text_width, joined, biased=True))


class Qwen35Vision(Qwen3VlVision):
    default_token = 248056
    default_sections = (11, 11, 10)
    is_deep = False


def _with_positions(encoder: Encoder, x: Value, table: Array) -> Value:
    """Adds position embeddings to `x`, by stretching the square `table` over the view, corner to corner, bilinearly."""
    op = encoder.graph.op
    side = math.isqrt(len(table))
    stored = encoder.table(table)
    neighbours = []  # along each axis: the line of the table before a patch and the one after, with their shares
    for axis in range(2):
        last = encoder.clip(encoder.affine(encoder.places([axis + 2]), 1, -1), 1, math.inf)
        exact = op("Div", encoder.affine(encoder.places([axis]), side - 1), last)
        before = op("Floor", exact)
        share = op("Sub", exact, before)
        after = encoder.clip(encoder.affine(before, 1, 1), 0, side - 1)
        neighbours.append([(before, encoder.affine(share, -1, 1)), (after, share)])
    for (row, row_share), (column, column_share) in product(*neighbours):
        found = encoder.look_up(stored, encoder.add(encoder.affine(row, side), column))
        x = encoder.add(x, op("Mul", found, op("Mul", row_share, column_share)))
    return x
