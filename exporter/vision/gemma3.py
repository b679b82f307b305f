"""Gemma 3: one square through SigLIP, pooled. In the language model, an image's rows all see each other."""

import math
from dataclasses import replace

import msgspec
import numpy as np

from ...engines.bundle.geometry import ImageGeometry
from ...engines.bundle.image_sizing import Square
from ...engines.bundle.vision import Framing
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Size, Weights
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Linear, Norm
from . import siglip
from .encoder import Encoder
from .family import BILINEAR, Processing, Token, VisionFamily, VisionSource

_PROJECTION = "mm_input_projection_weight"


class _Config(msgspec.Struct):
    vision_config: siglip.SiglipConfig
    mm_tokens_per_image: Size = 256
    boi_token_index: Token = 255999
    eoi_token_index: Token = 256000
    image_token_index: Token = 262144


class _Sides(msgspec.Struct, frozen=True):
    height: Size = 224
    width: Size = 224


class _Processing(Processing, frozen=True):
    resample: int = BILINEAR
    size: _Sides = _Sides()


class Gemma3Vision(VisionFamily):
    mark = siglip.MARK

    def __init__(self, source: VisionSource) -> None:
        super().__init__(source)
        self._config = config = msgspec.convert(source.config, _Config)
        self.processing = processing = msgspec.convert(source.processing, _Processing)
        self.patch, side = config.vision_config.patch_size, config.vision_config.image_size
        self._pooled, rest = divmod(config.vision_config.across, math.isqrt(config.mm_tokens_per_image))
        if rest or processing.size != _Sides(side, side):
            raise UnsupportedError("its processor's size or its mm_tokens_per_image doesn't fit its encoder")
        self.sizing = Square(self.patch * self._pooled, side)
        marker, token = config.boi_token_index, config.image_token_index
        self.framing = Framing(
            marker, token, token, source.spelling(marker), source.spelling(config.eoi_token_index), margin="\n\n"
        )

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(self.text_width, most_together=self.sizing.most_view_tokens)

    def attention(self, block: Attention) -> Attention:
        return replace(block, whole_images=True)

    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        config = self._config.vision_config
        width = config.hidden_size
        x = siglip.write_siglip(encoder, config, self.weights(tensors), self.processing.normalized(encoder))
        projector = Weights(tensors, tensors.prefix_of(_PROJECTION, "multi_modal_projector."))
        norm = Norm(1 + projector.read("mm_soft_emb_norm.weight", width).astype(np.float32), config.layer_norm_eps)
        x = encoder.norm(encoder.mean_of_cells(x, self._pooled**2, width), norm)
        return encoder.linear(x, Linear(projector.read(_PROJECTION, width, self.text_width).T), is_delicate=True)
