"""An EAGLE-3 drafter to train, whose tensors have the names that the `speculators` package gives them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .student import DEPTH, WINDOW, Batch, TargetInfo

_EPSILON = 1e-6
_THETA = 1e6
_MLP_RATIO = 2
_HEAD_SIZE = 64


class Eagle3(nn.Module):  # type: ignore[misc]
    def __init__(self, target_info: TargetInfo) -> None:
        super().__init__()
        self._target_info = target_info
        shape = target_info.shape
        width = shape.width
        tapped = self.taps(shape.layers)
        # The token's embedding gets in through attention alone, so the values are as wide as it, in heads of their own.
        self._num_heads = -(-width // _HEAD_SIZE)
        heads = self._num_heads * _HEAD_SIZE

        def norm() -> nn.Module:
            return nn.RMSNorm(width, _EPSILON)

        def linears(**sizes: tuple[int, int]) -> nn.Module:
            return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

        inner = _MLP_RATIO * width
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
        attention = self.layers[0].self_attn
        # With queries that equal their keys, a slot starts by attending to itself, and so reads its token at once.
        attention.q_proj.weight.data.copy_(nn.init.normal_(attention.k_proj.weight, std=(2 * width) ** -0.5))
        self.norm = norm()
        self.norm.weight.data.copy_(target_info.scale)

    @staticmethod
    def taps(layers: int) -> list[int]:
        """The usual three, or all of a model that is too shallow for them to differ."""
        return [2, layers // 2, layers - 3] if layers > 6 else list(range(layers + 1))[-3:]

    def guess(self, batch: Batch) -> Iterator[Tensor]:
        """Each guess sees the target's states up to its slot, and then its own earlier ones, as in decoding."""
        layer = self.layers[0]
        attention = layer.self_attn
        mlp = layer.mlp
        tapped = [norm(batch.states[:, :, index].float()) for index, norm in enumerate(self.fc_norm)]
        state = layer.hidden_norm(self.fc(torch.cat(tapped, -1)).float())
        embedded = layer.input_layernorm(self._target_info.embedding[batch.tokens].float())
        slots = torch.arange(state.shape[1], device=state.device)
        behind = slots[:, None] - slots
        earlier = (behind >= 0) & (batch.texts[:, :, None] == batch.texts[:, None])
        keys: list[Tensor] = []  # of each depth so far
        values: list[Tensor] = []
        for depth, rows in enumerate(batch.rows):
            state = state[:rows]
            joined = torch.cat([batch.ahead(embedded, depth, depth), state], -1)
            keys.append(self._rotate(self._heads(attention.k_proj(joined)), slots + depth))
            values.append(self._heads(attention.v_proj(joined)))
            own = (behind == 0).expand(rows, -1, -1)
            attended = functional.scaled_dot_product_attention(
                self._rotate(self._heads(attention.q_proj(joined)), slots + depth),
                *(torch.cat([part[:rows] for part in parts], 2) for parts in (keys, values)),
                torch.cat([earlier[:rows] & (behind + depth < WINDOW), *[own] * depth], -1)[:, None],
            )
            state = state + attention.o_proj(attended.transpose(1, 2).flatten(2))
            x = layer.post_attention_layernorm(state)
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
                "intermediate_size": _MLP_RATIO * width,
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

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        size = x.shape[-1]
        angles = positions[:, None] * _THETA ** -(torch.arange(0, size, 2, device=x.device) / size)
        cosines = angles.cos().to(x.dtype)
        sines = angles.sin().to(x.dtype)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)
