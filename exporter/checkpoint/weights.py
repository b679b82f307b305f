"""Reading a model's weights one at a time, as it computes with them: dequantized, tied, and with any adapter merged."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ...errors import ForedraftError
from ..layers.basic import Array, Linear
from ..layers.lazy_matrix import Indices, LazyMatrix
from .lora import Adapter
from .prequantized import Quantization
from .stored import FLOATS, StoredTensors

# What some checkpoints store and no graph needs: angles, masks, and scales for a quantized KV cache.
_DERIVED = (
    *(f"rotary_emb.{name}" for name in ("inv_freq", "original_inv_freq", "cos_cached", "sin_cached")),
    *(".attn.bias", ".attn.masked_bias", "position_ids", "_extra_state"),
    *(".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"),
)


class Tensors:
    def __init__(
        self,
        source: str,
        files: list[Path],
        on_progress: Callable[[float], None],
        quantization: Quantization | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self._stored = StoredTensors(source, files)
        self._on_progress = on_progress
        self._quantization = quantization
        self._adapter = adapter
        self._tied: dict[str, str] = {}  # the stored name for each that is not stored
        self._counted: set[str] = set()
        self.parameters = 0  # in the tensors read so far
        self.prequantized = 0  # how many of those parameters are pre-quantized

    @property
    def names(self) -> list[str]:
        return list(self._stored.shapes)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._is_quantized(name)

    def prefix_of(self, suffix: str, usual: str) -> str:
        """Returns the prefix of the one tensor name that ends in `suffix`, or `usual` if there isn't exactly one.

        Prefixes vary, since a language model may be part of a larger model.
        """
        found = [name.removesuffix(suffix) for name in self.names if f".{name}".endswith(f".{suffix}")]
        return found[0] if len(found) == 1 else usual

    def tie(self, first: str, second: str) -> None:
        """Ties two tensors: if only one of them is stored, reading either name gives that one."""
        for stored, missing in ((first, second), (second, first)):
            if stored in self and missing not in self:
                self._tied[missing] = stored
        if self._adapter:
            self._adapter.tie(first, second)

    def require_head(self, name: str) -> None:
        """Raises ForedraftError if the untied output layer `name` is missing, unless an adapter may bring its own.

        That layer is read last, so without this check the failure would come late.
        """
        if name not in self and not self._adapter:
            raise ForedraftError(
                f"{self._stored.source} has no tensor {name}, and its config.json doesn't tie that to the embedding. "
                "An embedding model, or a model saved without its head, can't write text: choose a causal language "
                "model. If this is one, check that every shard is there."
            )

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored.shape(name)

    def read(self, name: str, *shape: int, types: tuple[str, ...] = FLOATS) -> Array:
        """Reads a tensor of `shape` with any adapter merged: in its stored type, or in float32 if it was computed."""
        tensor = self._base(name, shape, types).weight
        return np.asarray(self._adapter.merged(name, tensor) if self._adapter else tensor)

    def bound(self, name: str) -> float:
        """Reads a scalar that is a bound for clipping, and so may be infinite."""
        return float(self._stored.read(name, (), may_be_infinite=True))

    def read_part(self, name: str, index: int, *shape: int) -> Array:
        """Reads one `index` along the first axis of a tensor of `shape`, without the adapter's changes."""
        part: Array = self._stored.read(name, shape, part=slice(index, index + 1))[0]
        self._count(name, math.prod(shape), is_quantized=False)
        return part

    def adapted_experts(
        self, name: str, read: Callable[[int], Linear], count: int, outputs: int, inputs: int
    ) -> Callable[[int], Linear]:
        """Wraps `read`, which reads one expert's layer, so that it adds the adapter's update for that expert.

        `name` is what transformers calls the stack of experts, however the checkpoint stores them.
        """
        update = self._adapter.expert_updates(name, count, outputs, inputs) if self._adapter else None
        if update is None:
            return read
        return lambda expert: Linear(read(expert).weight.astype(np.float32) + update(expert))

    def lazy(self, name: str, rows: int, columns: int) -> LazyMatrix:
        """Returns a table that is too large to read whole, as a matrix that reads rows on demand.

        No adapter changes it.
        """
        self.read_part(name, 0, rows, columns)

        def rows_at(indices: Indices) -> Array:
            runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
            parts = [self._stored.read(name, part=slice(int(run[0]), int(run[-1]) + 1)) for run in runs]
            return np.concatenate(parts, dtype=np.float32)

        return LazyMatrix(rows, columns, rows_at)

    def pass_over(self, module: str) -> None:
        """Marks any tensors of an unused `module` as read, in the checkpoint and in the adapter."""
        for stored in [each for each in self._stored.unread if each.startswith(f"{module}.")]:
            self._stored.pass_over(stored)
        if self._adapter:
            self._adapter.pass_over(module)

    def linear(self, module: str, outputs: int, inputs: int, biased: bool = False, transposed: bool = False) -> Linear:
        """Reads the linear layer `module`. `transposed` is for one whose floats are stored as [inputs, outputs]."""
        name = f"{module}.weight"
        if transposed and not self._is_quantized(name):
            base = Linear(self._base(name, (inputs, outputs)).weight.T)
        else:
            base = self._base(name, (outputs, inputs))
        bias = self.read(f"{module}.bias", outputs) if biased else None
        if not biased and base.grid and f"{module}.bias" in self:
            self._pass_over_zeros(f"{module}.bias")
        weight = self._adapter.merged(name, base.weight, transposed) if self._adapter else base.weight
        return Linear(weight, bias, grid=base.grid if weight is base.weight else None)

    def refuse_unread(self, prefix: str, spared: tuple[str, ...] = ()) -> None:
        """Raises ForedraftError if a tensor under `prefix` was never read, or one of the adapter's was never merged.

        An unused weight means that the model computes something that the graph doesn't. Derived tensors, and names that
        end in one of `spared`, are exempt.
        """
        unread = [n for n in self._stored.unread if n.startswith(prefix) and not n.endswith(_DERIVED + spared)]
        if unread:
            raise ForedraftError(
                f"{self._stored.source} has {len(unread)} tensor(s) that its config.json doesn't account for, such as "
                f"{unread[0]}. Check that the config belongs to these weights."
            )
        if self._adapter:
            self._adapter.refuse_unmerged(self._stored.source)

    def refuse_unmerged_vision(self) -> None:
        if self._adapter:
            self._adapter.refuse_unmerged(self._stored.source, with_vision=True)

    def _base(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> Linear:
        """Reads any tensor as a `Linear`, with its grid if it has one, before the adapter's update is added."""
        stored_name = self._tied.get(name, name)
        is_quantized = self._is_quantized(stored_name)
        if self._adapter and (replacement := self._adapter.replacement(name, shape)) is not None:
            self._stored.pass_over(stored_name)
            base = Linear(replacement)
            is_quantized = False
        elif self._quantization and is_quantized:
            base = self._quantization.read(self._stored, stored_name.removesuffix(".weight"), *shape)
        else:
            base = Linear(self._stored.read(stored_name, shape, types))
        self._count(stored_name, base.weight.size, is_quantized)
        return base

    def _count(self, name: str, size: int, is_quantized: bool) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self.parameters += size
            self.prequantized += size if is_quantized else 0
            self._on_progress(self._stored.share_read)

    def _is_quantized(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return self._quantization is not None and module != name and self._quantization.holds(self._stored, module)

    def _pass_over_zeros(self, name: str) -> None:
        """Marks a bias as read if it is all zeros, as AutoGPTQ stored for a layer that has no bias."""
        if self._stored.read(name).any():
            self._stored.unread[name] = True
