"""SmolVLM and Idefics 3: tiles and a view of the whole image, each through SigLIP, pixel shuffle and one layer."""

import msgspec

from ...engines.bundle.image_sizing import Tiles
from ...engines.bundle.vision import Framing
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Size
from ..graph.writer import Value
from . import siglip
from .encoder import Encoder
from .family import LANCZOS, Processing, Token, VisionFamily, VisionSource

_AROUND = "<fake_token_around_image>"
_PROJECTION = "connector.modality_projection.proj"


class _Encoder(siglip.SiglipConfig, frozen=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class _Config(msgspec.Struct):
    vision_config: _Encoder
    image_token_id: Token = 128257
    scale_factor: Size = 2


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class _Processing(Processing, frozen=True):
    resample: int = LANCZOS
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_image_splitting: bool = True


class SmolVlmVision(VisionFamily):
    mark = siglip.MARK

    def __init__(self, source: VisionSource) -> None:
        super().__init__(source)
        self._config = config = msgspec.convert(source.config, _Config)
        self.processing = processing = msgspec.convert(source.processing, _Processing)
        self.patch = config.vision_config.patch_size
        side, across = processing.max_image_size.longest_edge, config.vision_config.across
        if side // self.patch != across or across % config.scale_factor:
            raise UnsupportedError(f"tiles of {side} pixels are not implemented for its encoder")
        self.sizing = Tiles(
            cell=self.patch * config.scale_factor,
            side=side,
            longest=processing.size.longest_edge,
            splits=processing.do_image_splitting,
            before_tile=_AROUND + "<row_{row}_col_{column}>",
            after_row="\n",
            after_tiles="\n",
        )
        token = config.image_token_id
        self.framing = Framing(token, token, token, f"{_AROUND}<global-img>", _AROUND)

    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        config = self._config.vision_config
        x = siglip.write_siglip(encoder, config, self.weights(tensors), self.processing.normalized(encoder))
        joined = config.hidden_size * self._config.scale_factor**2
        name = tensors.prefix_of(f"{_PROJECTION}.weight", "model.") + _PROJECTION
        return encoder.linear(encoder.reshape(x, joined), tensors.linear(name, self.text_width, joined))
