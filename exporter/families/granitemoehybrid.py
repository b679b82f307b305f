"""Granite 4 without Mamba layers: an MLP whose gate and up are stored joined, with or without experts beside it."""

from typing import Annotated, Any

import msgspec
import numpy as np

from ...errors import ForedraftError
from ..layers.basic import Linear, split
from ..layers.experts import WithSharedExpert
from ..layers.layer import FeedForward
from ..layers.mlp import Mlp
from .granite import Granite, GraniteConfig
from .granitemoe import granite_experts
from .loading import Size, Weights
from .mixture import check_routing

_Count = Annotated[int, msgspec.Meta(ge=0)]
_MAMBA = ("mamba", "linear_attention")  # as published, and as transformers saves it


class GraniteMoeHybridConfig(GraniteConfig, frozen=True):
    shared_intermediate_size: Size = 1024
    num_local_experts: _Count = 8
    num_experts_per_tok: _Count = 2
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None  # without it, every layer is Mamba

    def __post_init__(self) -> None:
        if self.num_local_experts:
            check_routing(self.num_local_experts, self.num_experts_per_tok)


class GraniteMoeHybrid(Granite):
    config_type = GraniteMoeHybridConfig
    config: GraniteMoeHybridConfig

    def windows(self) -> list[int | None]:
        types = self.config.layer_types or [_MAMBA[0]] * self.shape.layers
        if count := sum(kind in _MAMBA for kind in types):
            raise ForedraftError(
                f"{count} of its {len(types)} layers are Mamba layers, which are not implemented. Choose a Granite 4 "
                "that has attention layers alone, such as ibm-granite/granite-4.0-350m."
            )
        self.checked_types(types, "attention")
        return super().windows()

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any] | None:
        return super().rope(config, index) if self.config.position_embedding_type == "rope" else None

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        width, inner = config.hidden_size, config.shared_intermediate_size
        gate, up = split(layer.linear("shared_mlp.input_linear", 2 * inner, width), inner, inner)
        down = layer.linear("shared_mlp.output_linear", width, inner)
        if not config.num_local_experts:
            return Mlp(gate, up, down.scaled(config.residual_multiplier), self.activation())
        routed = granite_experts(layer, config, config.num_local_experts, config.num_experts_per_tok, self.activation())
        # The shared MLP has no gate. One of zeros lets exactly half through, so the MLP's output is doubled.
        shared = Mlp(gate, up, down.scaled(2 * config.residual_multiplier), self.activation())
        return WithSharedExpert(routed, shared, Linear(np.zeros((1, width), np.float32)))
