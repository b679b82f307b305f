"""An EAGLE-3 drafter to train, whose tensors have the names that the `speculators` package gives them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .student import DEPTH, WINDOW, Batch, TargetInfo

_EPSILON = 1e-6
_THETA = 1e6
_MLP_RATIO = 1.5
_COPYING_SHARE = 2 / 3  # of the width: the channels of the attention heads that copy. The others have as many
_HEAD_SIZE = 64
_BLOCK = 128  # of inputs, which share a scale once the head is quantized
# For the first weights of the heads that copy.
_WHITENED = 8  # common tokens for each channel of the embedding, whose spread is evened out
_EMBEDDING_SHARE = 0.7  # of the state
_MATCH_GAIN = 1.7
_COPY_GAIN = 1.5


class Eagle3(nn.Module):  # type: ignore[misc]
    def __init__(self, target_info: TargetInfo) -> None:
        super().__init__()
        self._target_info = target_info
        shape = target_info.shape
        width = shape.width
        tapped = self.taps(shape.layers)
        # The token's embedding gets in through attention alone, so no heads share their values.
        self._copying_heads = math.ceil(_COPYING_SHARE * width / _HEAD_SIZE)
        self._num_heads = 2 * self._copying_heads
        heads = self._num_heads * _HEAD_SIZE

        def norm() -> nn.Module:
            return nn.RMSNorm(width, _EPSILON)

        def linears(**sizes: tuple[int, int]) -> nn.Module:
            return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

        self._inner = inner = _BLOCK * math.ceil(_MLP_RATIO * width / _BLOCK)
        layer = {
            "self_attn": linears(
                q_proj=(2 * width, heads), k_proj=(2 * width, heads), v_proj=(2 * width, heads), o_proj=(heads, width)
            ),
            "mlp": linears(gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)),
            **{name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
        }
        self.fc_norm = nn.ModuleList(norm() for _ in tapped)
        self.fc = nn.Linear(len(tapped) * width, width, bias=False)
        self.layers = nn.ModuleList([nn.ModuleDict(layer)])
        self.norm = norm()
        for fixed in (self.fc_norm, layer["input_layernorm"], layer["post_attention_layernorm"]):
            fixed.requires_grad_(False)  # see `_normed`
        with torch.no_grad():
            self.norm.weight.copy_(target_info.scale)
            self._start_attention()

    @staticmethod
    def taps(layers: int) -> list[int]:
        """Returns which hidden states the drafter reads from a target with so many `layers`.

        They are the embedding, by which it finds a token again, and late states, which leave it the least to learn.
        """
        return sorted({0, layers * 3 // 4, layers})

    def _start_attention(self) -> None:
        """Gives attention its two jobs from the start. Learning them would take most of the text that there is.

        The first heads copy: they find where the current token came before, and predict the token that followed it
        there. Slot i has both for that: the target's embedding of token i in its state, and token i + 1 as its input.
        The other heads attend to their own slot, and so read the current token.
        """
        info = self._target_info
        width = info.shape.width
        attention = self.layers[0].self_attn
        queries, keys, values = (attention[name].weight for name in ("q_proj", "k_proj", "v_proj"))
        queries.copy_(nn.init.normal_(keys, std=(2 * width) ** -0.5))

        common = info.counts.topk(min(_WHITENED * width, len(info.counts))).indices
        whiten_input, inputs = _whitened(info.embedding[info.vocabulary[common]])
        whiten_output, outputs = _whitened(info.head[common])
        channels = _HEAD_SIZE * self._copying_heads
        some = nn.init.orthogonal_(torch.empty(channels, width))  # directions of the whitened embedding
        # Only channels that RoPE hardly turns within the window can match a token at any distance.
        is_slow = _frequencies(some.device).repeat(2 * self._copying_heads) * WINDOW < 1.1
        matched = _MATCH_GAIN * is_slow[:, None] * some
        nothing = torch.zeros_like(some)
        self.fc.weight[:, :width] = _EMBEDDING_SHARE * whiten_input
        queries[:channels] = torch.cat([matched @ whiten_input, nothing], 1)
        keys[:channels] = torch.cat([nothing, matched], 1)
        values[:channels] = torch.cat([some @ whiten_input, nothing], 1)
        # From a token's embedding to the state for which the output layer scores that token highest.
        predicted = whiten_output @ outputs.T @ inputs @ some.T / self.norm.weight.clamp(min=_EPSILON)[:, None]
        attention.o_proj.weight[:, :channels] = _COPY_GAIN * width**0.5 * predicted / predicted.norm()

    def guess(self, batch: Batch) -> Iterator[Tensor]:
        """Yields the estimate of the target's final state at each depth.

        Each guess sees the target's states up to its slot, and then its own earlier ones, as in decoding.
        """
        layer = self.layers[0]
        attention = layer.self_attn
        mlp = layer.mlp
        fused = self.fc(_normed(batch.states[:, :, : len(self.fc_norm)].float()).flatten(2))
        floats = fused.dtype  # of the products
        state = layer.hidden_norm(fused.float())
        embedded = _normed(self._target_info.embedding[batch.tokens].float()).to(floats)
        slots = torch.arange(state.shape[1], device=state.device)
        behind = slots[:, None] - slots
        earlier = (behind >= 0) & (batch.texts[:, :, None] == batch.texts[:, None])
        keys: list[Tensor] = []  # of each depth so far
        values: list[Tensor] = []
        for depth, rows in enumerate(batch.rows):
            state = state[:rows]
            joined = torch.cat([batch.ahead(embedded, depth, depth), state.to(floats)], -1)
            keys.append(_heads(_rotated(attention.k_proj(joined), slots + depth)))
            values.append(_heads(attention.v_proj(joined)))
            own = (behind == 0).expand(rows, -1, -1)
            attended = functional.scaled_dot_product_attention(
                _heads(_rotated(attention.q_proj(joined), slots + depth)),
                torch.cat([part[:rows] for part in keys], 2),
                torch.cat([part[:rows] for part in values], 2),
                torch.cat([earlier[:rows] & (behind + depth < WINDOW), *[own] * depth], -1)[:, None],
            )
            state = state + attention.o_proj(attended.transpose(1, 2).flatten(2))
            x = _normed(state).to(floats)
            state = self.norm(state + mlp.down_proj(functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x)))
            yield state
            state = layer.hidden_norm(state)

    def files(self) -> tuple[dict[str, Any], str, dict[str, Tensor]]:
        target_info = self._target_info
        shape = self._target_info.shape
        vocabulary = shape.vocabulary
        width = shape.width
        ids = target_info.vocabulary.cpu()
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEPTH}],
                "verifier": {"name_or_path": target_info.target, "architectures": []},
            },
            "transformer_layer_config": {
                "model_type": "llama",
                "vocab_size": vocabulary,
                "hidden_size": width,
                "intermediate_size": self._inner,
                "num_hidden_layers": 1,
                "num_attention_heads": self._num_heads,
                "num_key_value_heads": self._num_heads,
                "head_dim": _HEAD_SIZE,
                "max_position_embeddings": shape.max_positions,
                "rms_norm_eps": _EPSILON,
                "rope_parameters": {"rope_type": "default", "rope_theta": _THETA},
                # Or it would meet distances in a long text that it has never been trained on.
                "layer_types": ["sliding_attention"],
                "sliding_window": WINDOW,
            },
            "draft_vocab_size": len(ids),
            "eagle_aux_hidden_state_layer_ids": self.taps(shape.layers),
            "num_target_layers": shape.layers,
            "fc_norm": True,
            "norm_before_residual": True,
            "norm_output": True,
        }
        # `speculators` 0.9 fills in a missing embedding only if its unwritten memory happens to hold a NaN.
        borrowed = {"embed_tokens.weight": target_info.embedding, "lm_head.weight": target_info.head}
        tensors = self.state_dict() | borrowed
        if len(ids) < vocabulary:
            tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(vocabulary), ids)}
        return config, "model.safetensors", tensors


def _normed(x: Tensor) -> Tensor:
    """Applies an RMSNorm without weights, for the norms that only a product follows.

    The product can learn whatever their weights would, so those stay at 1.
    """
    return functional.rms_norm(x, x.shape[-1:], eps=_EPSILON)


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2)


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    """Applies RoPE to `x` [B, S, heads * head size].

    It multiplies whole rows, which takes a CPU a fraction of the time that half heads do.
    """
    angles = positions[:, None] * _frequencies(x.device)
    cosines, sines = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    heads = x.shape[-1] // _HEAD_SIZE
    swapped = x.unflatten(2, (heads, 2, -1)).flip(3).flatten(2)
    return x * cosines.repeat(1, 2 * heads) + swapped * torch.cat([-sines, sines], 1).repeat(1, heads)


def _frequencies(place: torch.device) -> Tensor:
    """Returns RoPE's frequency for each pair of a head's channels."""
    return _THETA ** -(torch.arange(0, _HEAD_SIZE, 2, device=place) / _HEAD_SIZE)


def _whitened(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The symmetric matrix that spreads these rows evenly over all directions, and the rows that it gives."""
    rows = _normed(rows.cpu().float())
    powers, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    matrix = directions * (powers + 0.02) ** -0.5 @ directions.T  # the constant bounds it where rows have no spread
    return matrix, rows @ matrix
