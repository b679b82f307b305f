"""Qwen3 with mixtures of experts."""

from dataclasses import replace

from ..layers.layer import FeedForward
from .loading import Size, Weights
from .mixture import check_routing, read_experts
from .qwen3 import Qwen3, Qwen3Config


class Qwen3MoeConfig(Qwen3Config, frozen=True):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Size = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # as transformers saves `num_experts`
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        check_routing(self.experts, self.num_experts_per_tok)

    @property
    def experts(self) -> int:
        return self.num_local_experts or self.num_experts


class Qwen3Moe(Qwen3):
    config_type = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def windows(self) -> list[int | None]:
        """Unlike Qwen3, every layer slides or none does."""
        return [(self.config.use_sliding_window and self.config.sliding_window) or None] * self.shape.layers

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(layer, index)
        weights = layer.under("mlp")
        router = weights.linear("gate", config.experts, config.hidden_size)
        experts = read_experts(
            weights, router, config.num_experts_per_tok, config.moe_intermediate_size, self.activation()
        )
        return replace(experts, renormalizes=config.norm_topk_prob)
