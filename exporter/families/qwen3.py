"""Qwen3: Qwen2 with normalized query and key heads in place of the biases."""

from .decoder import ATTENTION_PROJECTIONS
from .loading import Size
from .qwen2 import Qwen2, Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS


class Qwen3(Qwen2):
    config_type = Qwen3Config
    normalizes_heads = True
