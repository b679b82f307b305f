"""Gemma 4 12B, which has no encoder: each cell of pixels goes through two linear layers, by itself."""

import msgspec

from ..checkpoint.weights import Tensors
from ..families.loading import Epsilon, Size
from ..graph.writer import Value
from .encoder import Encoder
from .family import VisionSource, layer_norm
from .gemma4 import Gemma4Images

_EPSILON = 1e-5  # of its layer norms, which no config sets


class _Config(msgspec.Struct):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120
    rms_norm_eps: Epsilon = 1e-6


class Gemma4UnifiedVision(Gemma4Images):
    mark = "patch_ln1.weight"

    def __init__(self, source: VisionSource) -> None:
        self._config = config = msgspec.convert(source.config["vision_config"], _Config)
        self.patch = config.patch_size * config.pooling_kernel_size
        super().__init__(source, self.patch, attends_by_default="vision")

    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        config = self._config
        width, values = config.mm_embed_dim, 3 * self.patch**2
        model = self.weights(tensors)
        x = encoder.norm(self.processing.normalized(encoder), layer_norm(model, "patch_ln1", values, _EPSILON))
        x = encoder.linear(x, model.linear("patch_dense", width, values, biased=True), may_be_huge=True)
        x = encoder.norm(x, layer_norm(model, "patch_ln2", width, _EPSILON))
        x = self.with_positions(
            encoder, x, *model.read("pos_embedding", config.mm_posemb_size, 2, width).swapaxes(0, 1)
        )
        x = encoder.norm(x, layer_norm(model, "pos_norm", width, _EPSILON))
        return self.projected(encoder, x, tensors, width, config.rms_norm_eps)
