"""Qwen3.5 with a mixture of experts in every layer, and beside it an expert that all tokens share."""

from ..layers.experts import WithSharedExpert
from ..layers.layer import FeedForward
from ..layers.mlp import Mlp
from .loading import Size, Weights
from .mixture import check_routing, read_experts
from .qwen3_5_text import Qwen35, Qwen35Config


class Qwen35MoeConfig(Qwen35Config, frozen=True):
    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    def __post_init__(self) -> None:
        check_routing(self.num_experts, self.num_experts_per_tok)

    @property
    def inner_width(self) -> int:
        return self.shared_expert_intermediate_size


class Qwen35Moe(Qwen35):
    config_type = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        weights = layer.under("mlp")
        router = weights.linear("gate", config.num_experts, config.hidden_size)
        return WithSharedExpert(
            read_experts(weights, router, config.num_experts_per_tok, config.moe_intermediate_size, "silu"),
            Mlp(*self.mlp_projections(weights.under("shared_expert")), "silu"),
            weights.linear("shared_expert_gate", 1, config.hidden_size),
        )
