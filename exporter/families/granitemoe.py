"""Granite with a mixture of experts in every layer."""

from dataclasses import replace

from ..layers.experts import Experts
from ..layers.layer import Activation, FeedForward
from .granite import Granite, GraniteConfig
from .loading import Size, Weights
from .mixture import check_routing, read_experts


class GraniteMoeConfig(GraniteConfig, frozen=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        check_routing(self.num_local_experts, self.num_experts_per_tok)


class GraniteMoe(Granite):
    config_type = GraniteMoeConfig
    config: GraniteMoeConfig

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        return granite_experts(layer, config, config.num_local_experts, config.num_experts_per_tok, self.activation())


def granite_experts(layer: Weights, config: GraniteConfig, count: int, chosen: int, activation: Activation) -> Experts:
    """Reads a layer's experts, with the residual multiplier folded into their down projections.

    It accepts both the tensor names of published checkpoints and those of transformers' modules.
    """
    weights = layer.under("block_sparse_moe")
    is_published = weights.has("input_linear.weight")
    router = weights.linear("router.layer" if is_published else "router", count, config.hidden_size)
    stacks = ("input_linear.weight", "output_linear.weight") if is_published else None
    experts = read_experts(weights, router, chosen, config.intermediate_size, activation, stacks)
    return replace(experts, down=lambda expert: experts.down(expert).scaled(config.residual_multiplier))
