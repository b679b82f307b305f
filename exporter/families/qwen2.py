"""Qwen2 and Qwen2.5: biased queries, keys and values, and an optional window in the upper layers."""

from typing import Annotated

import msgspec

from .decoder import FULL, SLIDING, Decoder, DecoderConfig
from .loading import Size


class Qwen2Config(DecoderConfig, frozen=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[str] | None = None

    def has_bias(self, projection: str) -> bool:
        return projection in ("q_proj", "k_proj", "v_proj")


class Qwen2(Decoder[Qwen2Config]):
    config_type = Qwen2Config
    unimplemented = ("use_mrope",)

    def windows(self) -> list[int | None]:
        config = self.config
        window = (config.use_sliding_window and config.sliding_window) or None
        usual = [SLIDING if window and n >= config.max_window_layers else FULL for n in range(self.shape.layers)]
        return self.windows_by_type(config.layer_types or usual, window)
