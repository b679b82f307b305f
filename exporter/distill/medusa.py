"""Medusa heads to train: a residual layer each, before the target's own output layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .student import DEPTH, Batch, TargetInfo


class Medusa(nn.Module):  # type: ignore[misc]
    def __init__(self, target_info: TargetInfo) -> None:
        super().__init__()
        self._target_info = target_info
        width = target_info.shape.width
        self.heads = nn.ModuleList(nn.Linear(width, width) for _ in range(DEPTH))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.outputs = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(DEPTH))
        for output in self.outputs:  # multiplied into the target's head in the end, and far cheaper to train than it
            nn.init.eye_(output.weight)

    @staticmethod
    def taps(layers: int) -> list[int]:
        return []

    def guess(self, batch: Batch) -> Iterator[Tensor]:
        for rows, head, output in zip(batch.rows, self.heads, self.outputs, strict=True):
            state = batch.states[:rows, :, -1].float()
            yield output(state + nn.functional.silu(head(state)))

    def files(self) -> tuple[dict[str, Any], str, dict[str, Tensor]]:
        """Returns the config, and the name and the tensors of the weights' file, in Medusa's format.

        That format has no list of tokens. Those that the heads were not trained on get zeros, and export leaves them
        out.
        """
        target_info = self._target_info
        shape = self._target_info.shape
        tensors: dict[str, Tensor] = {}
        for index, (head, output) in enumerate(zip(self.heads, self.outputs, strict=True)):
            rows = target_info.head.float() @ output.weight
            whole = torch.zeros(shape.vocabulary, shape.width, dtype=torch.bfloat16)
            whole[target_info.vocabulary.cpu()] = rows.to(whole)
            tensors |= {f"{index}.0.linear.{name}": value for name, value in head.state_dict().items()}
            tensors[f"{index}.1.weight"] = whole
        config = {
            "base_model_name_or_path": target_info.target,
            "medusa_num_heads": DEPTH,
            "medusa_num_layers": 1,
            "hidden_size": shape.width,
            "vocab_size": shape.vocabulary,
            "num_target_layers": shape.layers,
        }
        return config, "medusa_lm_head.safetensors", tensors
