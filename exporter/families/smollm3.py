"""SmolLM3: Llama, with no rotation in every fourth layer."""

from typing import Any

import msgspec

from .decoder import FULL, SLIDING, Decoder
from .llama import LlamaConfig
from .loading import Size


class SmolLm3Config(LlamaConfig, frozen=True):
    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Size = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    no_rope_layers: list[int | bool] | None = None  # despite its name, 1 where a layer does rotate
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: list[str] | None = None

    def rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise msgspec.ValidationError(f"`no_rope_layers` has no entry for layer {index}")
        return bool(self.no_rope_layers[index])


class SmolLm3(Decoder[SmolLm3Config]):
    config_type = SmolLm3Config
    default_theta = 2_000_000.0

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any] | None:
        return super().rope(config, index) if self.config.rotates(index) else None

    def windows(self) -> list[int | None]:
        config = self.config
        slides = config.use_sliding_window and config.sliding_window
        usual = [SLIDING if slides and not config.rotates(n) else FULL for n in range(self.shape.layers)]
        return self.windows_by_type(config.layer_types or usual, config.sliding_window)
