"""Gemma 4 12B's language model: Gemma 4 with other defaults, and with neither per-layer embeddings nor experts."""

from typing import Any

from .gemma4_text import Gemma4, Gemma4Config
from .loading import Size

_ABSENT = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}  # whatever a config says, as in transformers


class Gemma4UnifiedConfig(Gemma4Config, frozen=True):
    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    use_bidirectional_attention: str | None = "vision"


class Gemma4Unified(Gemma4):
    config_type = Gemma4UnifiedConfig

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config | _ABSENT)
