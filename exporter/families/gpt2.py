"""GPT-2: learned positions, layer norms with a bias, and an MLP with no gate."""

from typing import Any

import msgspec
import numpy as np

from ..checkpoint.weights import Tensors
from ..graph.dialect import Net
from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, Shape, split
from ..layers.layer import Layer
from ..layers.mlp import Mlp
from .loading import Epsilon, Size, Weights, read_activation, refuse_settings

_TABLE = "wte.weight"
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Gpt2Config(msgspec.Struct, frozen=True):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


class Gpt2:
    table = _TABLE

    def __init__(self, config: dict[str, Any]) -> None:
        refuse_settings(config, ["add_cross_attention"])
        renamed = {ours: config[theirs] for theirs, ours in _OTHER_NAMES.items() if theirs in config}
        self._config = read = msgspec.convert(config | renamed, Gpt2Config)
        self._activation = read_activation("activation_function", read.activation_function)
        if read.n_embd % read.n_head:
            raise msgspec.ValidationError(f"n_head={read.n_head} doesn't divide n_embd={read.n_embd}")
        head_size = read.n_embd // read.n_head
        heads = read.n_head, read.n_head, head_size
        self.shape = Shape(read.vocab_size, read.n_layer, *heads, read.n_positions, read.n_embd)

    def build(self, net: Net, tensors: Tensors) -> None:
        config = self._config
        width = self._config.n_embd
        inner = config.n_inner or 4 * width
        model = Weights.of_model(tensors, _TABLE, "transformer.", config.tie_word_embeddings)

        def norm(name: str, folded: Array | None = None) -> Norm:
            weight, bias = (
                model.read(f"{name}.{part}", width).astype(np.float32) * (1 if folded is None else folded)
                for part in ("weight", "bias")
            )
            return Norm(weight, config.layer_norm_epsilon, bias, folded)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return model.linear(name, outputs, inputs, biased=True, transposed=True)

        def layer(index: int, next_norm: Norm) -> Layer:
            name = f"h.{index}"
            query, key, value = split(linear(f"{name}.attn.c_attn", 3 * width, width), width, width, width)
            output = linear(f"{name}.attn.c_proj", width, width)
            attention = Attention(query, key, value, output, self._score_scale(index))
            up = linear(f"{name}.mlp.c_fc", inner, width)
            down = linear(f"{name}.mlp.c_proj", width, inner)
            return Layer(index, attention, norm(f"{name}.ln_2"), Mlp(None, up, down, self._activation), next_norm)

        positions = model.read("wpe.weight", config.n_positions, width)[: net.context]
        stream = net.begin(
            Embedding(model.read(_TABLE, config.vocab_size, width), positions=positions), norm("h.0.ln_1")
        )
        last = config.n_layer - 1
        for index in range(last):
            stream = net.layer(stream, layer(index, norm(f"h.{index + 1}.ln_1")))
        head, means, spreads = levelled(np.asarray(model.lm_head(config.vocab_size, width).weight))
        stream = net.layer(stream, layer(last, norm("ln_f", spreads)))
        net.lm_head(stream.normed, Linear(head), means / spreads)
        tensors.refuse_unread(model.prefix)

    def _score_scale(self, index: int) -> float:
        scale = float(self.shape.head_size**-0.5) if self._config.scale_attn_weights else 1.0
        return scale / (index + 1) if self._config.scale_attn_by_inverse_layer_idx else scale


def levelled(head: Array) -> tuple[Array, Array, Array]:
    """The head with its columns centred and equally spread, and the means and relative spreads that restore it.

    A few of GPT-2's last activations are 500 times the rest, and meet columns that hardly differ between tokens.
    Quantized as it is stored, the head alone changes the top token one time in five.
    """
    head = head.astype(np.float32)
    means = head.mean(axis=0, dtype=np.float64).astype(np.float32)
    head -= means
    spreads = np.sqrt(np.einsum("vc,vc->c", head, head))
    spreads = (spreads / (np.median(spreads) or 1)).clip(1e-3, 1e3)
    head /= spreads
    return head, means, spreads
