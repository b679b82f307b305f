"""The decoder that Llama made common. A family subclasses it, and overrides what it does differently."""

from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from ...engines.bundle.geometry import Recurrence, SlidingLayers
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..graph.dialect import Net
from ..layers.attention import Attention
from ..layers.basic import Embedding, Linear, Norm, Shape
from ..layers.layer import Activation, FeedForward, Layer, Mixer
from ..layers.mlp import Mlp
from ..layers.rope import RopeSettings, read_rope, rope_section
from .loading import Epsilon, Size, Weights, read_activation, refuse_settings

FULL = "full_attention"
SLIDING = "sliding_attention"
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_TABLE = "embed_tokens.weight"
_MOST_LAYERS_OR_HEAD_SIZE = 1 << 14


class DecoderConfig(msgspec.Struct, frozen=True):
    """The settings that a decoder reads from its config.json, with Llama's defaults.

    A family's defaults must be those of transformers, since a nested `text_config` leaves out what equals them.
    """

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: str = "silu"
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False

    @property
    def epsilon(self) -> float:
        return self.rms_norm_eps

    @property
    def inner_width(self) -> int:
        """The width of a dense MLP's hidden layer."""
        return self.intermediate_size

    def has_bias(self, projection: str) -> bool:
        return False


_Config = TypeVar("_Config", bound=DecoderConfig)


class Decoder(Generic[_Config]):
    table = _TABLE
    config_type: type[_Config]
    default_theta: ClassVar[float] = 10_000.0
    unimplemented: ClassVar[tuple[str, ...]] = ()  # settings that are refused if they are on
    implemented: ClassVar[tuple[str, ...]] = ()  # settings that families refuse by default, but this one implements
    rotates_partly: ClassVar[bool] = False
    normalizes_heads: ClassVar[bool] = False
    names: ClassVar[dict[str, str]] = {}  # the family's name for each module that Llama or Qwen3 names differently

    def __init__(self, config: dict[str, Any]) -> None:
        refuse_settings(config | dict.fromkeys(self.implemented), self.unimplemented)
        self.config = read = msgspec.convert(config, self.config_type)
        self.shape = Shape(
            vocabulary=read.vocab_size,
            layers=read.num_hidden_layers,
            heads=read.num_attention_heads,
            kv_heads=read.num_key_value_heads or read.num_attention_heads,
            head_size=read.head_dim or read.hidden_size // read.num_attention_heads,
            max_positions=read.max_position_embeddings,
            width=read.hidden_size,
        )
        if max(self.shape.layers, self.shape.head_size) > _MOST_LAYERS_OR_HEAD_SIZE:
            raise msgspec.ValidationError(
                f"no model has {self.shape.layers} layers with heads of {self.shape.head_size}"
            )
        self._activation = self.activation()
        self._windows = self.windows()
        self.complete_shape()
        self._ropes = [self._read_rope(self.rope(config, index), index) for index in range(self.shape.layers)]
        short_lengths = {rope.short_length for rope in self._ropes if rope and rope.short_length}
        if len(short_lengths) > 1:
            raise UnsupportedError("long RoPE with an original length that differs between layers is not implemented")
        self.shape = replace(self.shape, short_rope_length=max(short_lengths, default=0))

    def complete_shape(self) -> None:
        """Adds to `shape` what the layers keep, beside or in place of a KV cache."""
        shape = self.shape
        windows = [window for window in self._windows if window]
        sliding = SlidingLayers(len(windows), shape.kv_heads, shape.head_size, max(windows)) if windows else None
        self.shape = replace(shape, recurrence=self.recurrence(), sliding=sliding)
        if not self.shape.cached_layers:
            raise UnsupportedError("a model with no attention layer is not implemented")

    def build(self, net: Net, tensors: Tensors) -> None:
        config = self.config
        width = config.hidden_size
        model = Weights.of_model(tensors, _TABLE, "model.", config.tie_word_embeddings)
        stream = net.begin(self.embedding(model), self.input_norm(model, 0))
        for index in range(self.shape.layers):
            next_norm = self.input_norm(model, index + 1)
            stream = net.layer(stream, self.layer(model.under(f"layers.{index}"), index, net.context, next_norm))
        net.lm_head(stream.normed, model.lm_head(config.vocab_size, width).scaled(self.shape.logit_scale))
        tensors.refuse_unread(model.prefix)

    def layer(self, weights: Weights, index: int, context: int, next_norm: Norm | None) -> Layer:
        after_mixer, middle_norm, after_feed_forward = self.inner_norms(weights)
        mixer = self.mixer(weights, index, context)
        feed_forward = self.feed_forward(weights, index)
        return Layer(index, mixer, middle_norm, feed_forward, next_norm, after_mixer, after_feed_forward)

    def mixer(self, layer: Weights, index: int, context: int) -> Mixer:
        return self.attention(layer.under("self_attn"), index, context)

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        return Mlp(*self.mlp_projections(layer.under(self.names.get("mlp", "mlp"))), self._activation)

    def activation(self) -> Activation:
        return read_activation("hidden_act", self.config.hidden_act)

    def recurrence(self) -> Recurrence | None:
        return None

    def windows(self) -> list[int | None]:
        """Returns each layer's sliding window, or None for a layer that has none."""
        return [None] * self.shape.layers

    def rope(self, config: dict[str, Any], index: int) -> dict[str, Any] | None:
        """Returns the RoPE settings of layer `index`, or None if that layer doesn't rotate."""
        return {"rope_theta": self.default_theta} | rope_section(config)

    def embedding(self, model: Weights) -> Embedding:
        return Embedding(model.read(_TABLE, self.shape.vocabulary, self.shape.width), self.embedding_scale())

    def embedding_scale(self) -> float:
        return 1.0

    def score_scale(self) -> float:
        return float(self.shape.head_size**-0.5)

    def norm(self, weights: Weights, name: str, size: int) -> Norm:
        return Norm(weights.read(f"{self.names.get(name, name)}.weight", size), self.config.epsilon)

    def input_norm(self, model: Weights, index: int) -> Norm | None:
        """Reads the norm of layer `index`'s input. An index just past the last layer gives the output layer's norm."""
        if index == self.shape.layers:
            return self.norm(model, "norm", self.shape.width)
        return self.norm(model.under(f"layers.{index}"), "input_layernorm", self.shape.width)

    def inner_norms(self, layer: Weights) -> tuple[Norm | None, Norm | None, Norm | None]:
        """Reads the norms of the mixer's output, the feed-forward's input and its output. Each may be None."""
        return None, self.norm(layer, "post_attention_layernorm", self.config.hidden_size), None

    def attention_projections(self, weights: Weights, queries: int, keys: int, inputs: int) -> list[Linear]:
        """Reads the query, key and value projections."""
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return [self.linear(weights, name, outputs, inputs) for name, outputs in sizes.items()]

    def mlp_projections(self, weights: Weights, inner: int = 0) -> tuple[Linear, Linear, Linear]:
        """Reads the gate, up and down projections. `inner` is the hidden layer's width, if not the config's."""
        width = self.config.hidden_size
        inner = inner or self.config.inner_width
        gate, up = (self.linear(weights, name, inner, width) for name in ("gate_proj", "up_proj"))
        return gate, up, self.linear(weights, "down_proj", width, inner)

    def linear(self, weights: Weights, name: str, outputs: int, inputs: int) -> Linear:
        return weights.linear(self.names.get(name, name), outputs, inputs, self.config.has_bias(name))

    def checked_types(self, layer_types: list[str], other: str) -> list[str]:
        """Returns `layer_types`, after checking that it has one type for each layer: full attention or `other`."""
        if unknown := set(layer_types) - {FULL, other}:
            raise UnsupportedError(f"layers of type {min(unknown)!r} are not implemented")
        if len(layer_types) != self.shape.layers:
            raise msgspec.ValidationError(f"`layer_types` names {len(layer_types)} layers, not {self.shape.layers}")
        return layer_types

    def windows_by_type(self, layer_types: list[str], window: int | None) -> list[int | None]:
        if SLIDING in self.checked_types(layer_types, SLIDING) and window is None:
            raise msgspec.ValidationError("`layer_types` has sliding layers, and no `sliding_window` is in effect")
        return [window if kind == SLIDING else None for kind in layer_types]

    def attention(self, weights: Weights, index: int, context: int, inputs: int = 0) -> Attention:
        """Reads layer `index`'s attention block. `inputs` is the width of its input, if not the model's width."""
        shape = self.shape
        queries = shape.heads * shape.head_size
        keys = shape.kv_heads * shape.head_size
        query, key, value = self.attention_projections(weights, queries, keys, inputs or shape.width)
        return self.attention_of(weights, index, context, query, key, value)

    def attention_of(
        self, weights: Weights, index: int, context: int, query: Linear, key: Linear | None, value: Linear | None
    ) -> Attention:
        """Builds an attention block around these projections, reading its head norms and its output projection."""
        window = self._windows[index]
        shape = self.shape.of_layer(sliding=window is not None)
        settings = self._ropes[index]
        rope = settings.rope() if settings else None
        norms: tuple[Norm, ...] = ()
        if self.normalizes_heads:
            norms = self.norm(weights, "q_norm", shape.head_size), self.norm(weights, "k_norm", shape.head_size)
        if rope and rope.still_pairs:
            query = query.rows(rope.pairing(shape.heads))
            key = key and key.rows(rope.pairing(shape.kv_heads))
            norms = tuple(norm.channels(rope.pairing(1)) for norm in norms)
        output = self.linear(weights, "o_proj", self.config.hidden_size, shape.heads * shape.head_size)
        seen = window if window and window < context else None
        return Attention(query, key, value, output, self.score_scale(), rope, seen, norms, sliding=window is not None)

    def _read_rope(self, section: dict[str, Any] | None, index: int) -> RopeSettings | None:
        if section is None:
            return None
        if (share := section.get("partial_rotary_factor", 1)) != 1 and not self.rotates_partly:
            raise UnsupportedError(f"partial_rotary_factor={share} is not implemented for this family")
        return read_rope(
            section, self.shape.of_layer(self._windows[index] is not None).head_size, self.shape.max_positions
        )
