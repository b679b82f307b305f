"""Mistral: a sliding window in every layer, or in those that `layer_types` names."""

from .decoder import Decoder, DecoderConfig
from .loading import Size


class MistralConfig(DecoderConfig, frozen=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None


class Mistral(Decoder[MistralConfig]):
    config_type = MistralConfig

    def windows(self) -> list[int | None]:
        if self.config.layer_types:
            return self.windows_by_type(self.config.layer_types, self.config.sliding_window)
        return [self.config.sliding_window] * self.shape.layers
