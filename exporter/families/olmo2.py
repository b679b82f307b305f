"""OLMo 2: OLMo 3 with no sliding layers, and so with one RoPE for all."""

from typing import Any

from ..layers.rope import rope_section
from .olmo3 import Olmo3

# What OLMo 3 has for each type of layer, which this family doesn't read in that form.
_BY_TYPE = ("layer_types", "sliding_window", "rope_parameters")


class Olmo2(Olmo3):
    def __init__(self, config: dict[str, Any]) -> None:
        self._rope = {"rope_theta": self.default_theta} | rope_section(config)
        super().__init__(config | dict.fromkeys(_BY_TYPE))

    def windows(self) -> list[int | None]:
        return [None] * self.shape.layers

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        return self._rope
