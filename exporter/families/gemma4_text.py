"""Gemma 4's language model: sliding and full layers whose heads differ, and in some sizes more.

E2B and E4B have per-layer embeddings, and upper layers that share the keys and values of lower ones. The 26B has
experts beside each MLP.
"""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from ...engines.bundle.geometry import SlidingLayers
from ..errors import UnsupportedError
from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, PerLayerEmbedding
from ..layers.experts import BesideExperts
from ..layers.layer import Activation, FeedForward, Layer, PerLayerBlock
from ..layers.mlp import Mlp
from ..layers.rope import rope_section
from .decoder import ATTENTION_PROJECTIONS, FULL, SLIDING, Decoder, DecoderConfig
from .loading import Size, Weights, read_activation
from .mixture import check_routing, read_experts

_Count = Annotated[int, msgspec.Meta(ge=0)]
_ROPES: dict[str, dict[str, Any] | None] = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
_OF_KEYS_AND_VALUES = ("k_proj", "v_proj", "k_norm")


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one layer may have of its own."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(DecoderConfig, frozen=True):
    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 30
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: Size = 512
    layer_types: list[str] | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # by type of layer
    global_head_dim: Size = 512  # this and the next: of the full layers, unless `per_layer_config` has them
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None
    attention_k_eq_v: bool = False  # in the full layers
    num_kv_shared_layers: _Count = 0
    use_double_wide_mlp: bool = False  # in those
    final_logit_softcapping: Annotated[float, msgspec.Meta(gt=0)] | None = None
    use_bidirectional_attention: str | None = None
    hidden_size_per_layer_input: _Count = 256
    vocab_size_per_layer_input: _Count = 262144
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    @property
    def types(self) -> list[str]:
        given = self.layer_types or [SLIDING if number % 6 else FULL for number in range(1, self.num_hidden_layers + 1)]
        return [*given[:-1], FULL]

    @property
    def first_sharing(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def full_heads(self) -> _Heads:
        if self.per_layer_config is None:
            return _Heads(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        given = {number.lstrip("0") or "0": heads for number, heads in self.per_layer_config.items()}
        found = {(kind, given.get(str(index), _Heads())) for index, kind in enumerate(self.types)}
        full = [heads for kind, heads in found if kind == FULL]
        if len(full) > 1 or any(heads != _Heads() for kind, heads in found if kind != FULL):
            raise UnsupportedError(
                "a per_layer_config that does more than set the full layers' heads is not implemented"
            )
        return full[0]

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ATTENTION_PROJECTIONS


class Gemma4(Decoder[Gemma4Config]):
    config_type = Gemma4Config
    implemented = ("per_layer_config",)
    rotates_partly = True
    is_drafter: ClassVar[bool] = False  # all of whose layers share another model's keys and values

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        read = self.config
        if read.use_bidirectional_attention == "all":
            raise UnsupportedError("use_bidirectional_attention='all' is not implemented")
        if read.hidden_size_per_layer_input and read.vocab_size_per_layer_input < read.vocab_size:
            raise UnsupportedError("a vocab_size_per_layer_input below the vocab_size is not implemented")
        if read.enable_moe_block:
            if not (read.num_experts and read.top_k_experts and read.moe_intermediate_size):
                raise msgspec.ValidationError("its experts need num_experts, top_k_experts and moe_intermediate_size")
            check_routing(read.num_experts, read.top_k_experts)

    def complete_shape(self) -> None:
        config = self.config
        shape = self.shape
        own = config.types[: max(config.first_sharing, 0)]
        if not self.is_drafter and set(own) != set(config.types):
            raise msgspec.ValidationError(f"its {config.num_kv_shared_layers} sharing layers lack a layer to share")
        sliding = None
        if SLIDING in config.types:
            sliding = SlidingLayers(own.count(SLIDING), shape.kv_heads, shape.head_size, config.sliding_window)
        full = config.full_heads
        self.shape = replace(
            shape,
            kv_heads=full.num_key_value_heads or shape.kv_heads,
            head_size=full.head_dim or shape.head_size,
            sliding=sliding,
            sharing_layers=config.num_kv_shared_layers,
            lookup_width=shape.layers * config.hidden_size_per_layer_input,
            logit_cap=config.final_logit_softcapping,
        )

    def activation(self) -> Activation:
        return read_activation("hidden_activation", self.config.hidden_activation)

    def windows(self) -> list[int | None]:
        return self.windows_by_type(self.config.types, self.config.sliding_window)

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any]:
        given = (self.config.rope_parameters or _ROPES).get(self.config.types[index])
        if not given:
            raise msgspec.ValidationError(f"`rope_parameters` has nothing for {self.config.types[index]}")
        section = rope_section({"rope_parameters": given})
        return section if section["rope_type"] == "proportional" else section | {"partial_rotary_factor": 1}

    def score_scale(self) -> float:
        return 1.0

    def embedding_scale(self) -> float:
        return float(self.config.hidden_size**0.5)

    def embedding(self, model: Weights) -> Embedding:
        config = self.config
        width = config.hidden_size
        embedding = super().embedding(model)
        if not (size := config.hidden_size_per_layer_input):
            return embedding
        columns = self.shape.lookup_width
        table = model.lazy("embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, columns)
        projection = model.linear("per_layer_model_projection", columns, width)
        norm = self.norm(model, "per_layer_projection_norm", size)
        norm = replace(norm, epsilon=norm.epsilon * width)  # in place of dividing its input by the width's root
        per_layer = PerLayerEmbedding(table[: config.vocab_size], size**0.5, projection, norm, 0.5**0.5)
        return replace(embedding, per_layer=per_layer)

    def layer(self, weights: Weights, index: int, context: int, next_norm: Norm | None) -> Layer:
        config = self.config
        width = config.hidden_size
        layer = super().layer(weights, index, context, next_norm)
        if size := config.hidden_size_per_layer_input:
            gate = weights.linear("per_layer_input_gate", size, width)
            output = weights.linear("per_layer_projection", width, size)
            norm = self.norm(weights, "post_per_layer_input_norm", width)
            layer = replace(layer, per_layer=PerLayerBlock(gate, self.activation(), output, norm))
        return replace(layer, scale=float(weights.read("layer_scalar", 1)[0]))

    def inner_norms(self, layer: Weights) -> tuple[Norm, Norm, Norm]:
        """With experts, the feed-forward's input has no weights yet, since each of its parts has its own."""

        def norm(place: str) -> Norm:
            return self.norm(layer, f"{place}_layernorm", self.config.hidden_size)

        middle = self._plain_norm(self.shape.width) if self.config.enable_moe_block else norm("pre_feedforward")
        return norm("post_attention"), middle, norm("post_feedforward")

    def attention(self, weights: Weights, index: int, context: int, inputs: int = 0) -> Attention:
        config = self.config
        is_full = config.types[index] == FULL
        shape = self.shape.of_layer(sliding=not is_full)
        query = self.linear(weights, "q_proj", shape.heads * shape.head_size, shape.width)
        query_norm = self.norm(weights, "q_norm", shape.head_size)
        if index >= config.first_sharing:
            weights.pass_over(*_OF_KEYS_AND_VALUES)  # which checkpoints have, and nothing reads
            return replace(self.attention_of(weights, index, context, query, None, None), norms=(query_norm,))
        keys = shape.kv_heads * shape.head_size
        key = self.linear(weights, "k_proj", keys, shape.width)
        value = key if config.attention_k_eq_v and is_full else self.linear(weights, "v_proj", keys, shape.width)
        norms = query_norm, self.norm(weights, "k_norm", shape.head_size), self._plain_norm(shape.head_size)
        return replace(self.attention_of(weights, index, context, query, key, value), norms=norms)

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        width = config.hidden_size
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and index >= config.first_sharing else 1)
        dense = Mlp(*self.mlp_projections(layer.under("mlp"), inner), self.activation())
        if not (config.enable_moe_block and config.num_experts and config.top_k_experts):
            return dense

        def weight(name: str, size: int = width) -> Array:
            return layer.read(name, size).astype(np.float32)

        stored = layer.linear("router.proj", config.num_experts, width).weight.astype(np.float32)
        router = Linear(stored * weight("router.scale") * width**-0.5)
        experts = read_experts(
            layer, router, config.top_k_experts, config.moe_intermediate_size or 0, self.activation()
        )
        scales = weight("router.per_expert_scale", config.num_experts)
        routed = replace(
            experts,
            down=lambda expert: experts.down(expert).scaled(float(scales[expert])),
            input_scales=weight("pre_feedforward_layernorm_2.weight"),
        )
        dense_norm, routed_norm = (self.norm(layer, f"post_feedforward_layernorm_{part}", width) for part in (1, 2))
        return BesideExperts(weight("pre_feedforward_layernorm.weight"), dense, dense_norm, routed, routed_norm)

    def _plain_norm(self, size: int) -> Norm:
        return Norm(np.ones(size, np.float32), self.config.epsilon)
