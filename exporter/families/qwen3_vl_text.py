"""The language model of Qwen3-VL: Qwen3 with other defaults, and with no sliding layers."""

from typing import Any

from ..layers.rope import text_rope_section
from .loading import Size
from .qwen3 import Qwen3, Qwen3Config


class Qwen3VlConfig(Qwen3Config, frozen=True):
    max_position_embeddings: Size = 128000


class Qwen3Vl(Qwen3):
    config_type = Qwen3VlConfig
    default_theta = 500_000.0

    def windows(self) -> list[int | None]:
        return [None] * self.shape.layers

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        return {"rope_theta": self.default_theta} | text_rope_section(config)
