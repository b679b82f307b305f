"""Llama, and the models that share its `model_type`, such as SmolLM2 and TinyLlama."""

from typing import Annotated, Any

import msgspec

from ...errors import ForedraftError
from ..dialect import Dialect, Linear, Norm, Shape
from ..rope import read_rope
from ..tensors import Tensors

_Size = Annotated[int, msgspec.Meta(ge=1)]


class _Config(msgspec.Struct, frozen=True):
    """The defaults are transformers', since a nested `text_config` leaves out whatever equals them."""

    vocab_size: _Size = 32000
    hidden_size: _Size = 4096
    intermediate_size: _Size = 11008
    num_hidden_layers: _Size = 32
    num_attention_heads: _Size = 32
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = read = msgspec.convert(config, _Config)
        if read.hidden_act not in ("silu", "swish"):
            raise ForedraftError(
                f"hidden_act={read.hidden_act!r} is not implemented. Choose a Llama checkpoint that uses 'silu'."
            )
        self.shape = Shape(
            vocabulary=read.vocab_size,
            layers=read.num_hidden_layers,
            heads=read.num_attention_heads,
            kv_heads=read.num_key_value_heads or read.num_attention_heads,
            head_size=read.head_dim or read.hidden_size // read.num_attention_heads,
            max_positions=read.max_position_embeddings,
        )
        self._rope = read_rope(config, self.shape.head_size, self.shape.max_positions, default_theta=10000.0)

    def build(self, net: Dialect, tensors: Tensors) -> None:
        config, shape = self._config, self.shape
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        root = tensors.prefix_of("embed_tokens.weight", usual="model.")

        def norm(name: str) -> Norm:
            return Norm(tensors.read(f"{root}{name}.weight", width), config.rms_norm_eps)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            biased = config.mlp_bias if ".mlp." in name else config.attention_bias
            bias = tensors.read(f"{root}{name}.bias", outputs) if biased else None
            return Linear(tensors.read(f"{root}{name}.weight", outputs, inputs), bias)

        embedding = f"{root}embed_tokens.weight"
        residual = net.embed(tensors.read(embedding, shape.vocabulary, width))
        x = net.norm(residual, norm("layers.0.input_layernorm"))
        for index in range(shape.layers):
            layer = f"layers.{index}"
            x = net.attention(
                x,
                index,
                self._rope,
                query=linear(f"{layer}.self_attn.q_proj", queries, width),
                key=linear(f"{layer}.self_attn.k_proj", keys, width),
                value=linear(f"{layer}.self_attn.v_proj", keys, width),
                output=linear(f"{layer}.self_attn.o_proj", width, queries),
            )
            residual, x = net.add_norm(residual, x, norm(f"{layer}.post_attention_layernorm"))
            x = net.swiglu(
                x,
                gate=linear(f"{layer}.mlp.gate_proj", inner, width),
                up=linear(f"{layer}.mlp.up_proj", inner, width),
                down=linear(f"{layer}.mlp.down_proj", width, inner),
            )
            following = f"layers.{index + 1}.input_layernorm" if index + 1 < shape.layers else "norm"
            residual, x = net.add_norm(residual, x, norm(following))

        head = tensors.prefix_of("lm_head.weight", usual="") + "lm_head.weight"
        tied = config.tie_word_embeddings and head not in tensors
        net.head(x, Linear(tensors.read(embedding if tied else head, shape.vocabulary, width)))
        tensors.refuse_unread(root)
