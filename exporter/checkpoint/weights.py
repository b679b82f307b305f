"""Reading a checkpoint's weights, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy, and so safetensors, bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ...errors import ForedraftError
from ..layers.basic import Array
from .torch_pickle import Pickled

_PICKLED = (".pt", ".bin")  # which only a drafter's weights may be
_FLOAT_TYPES = ("BF16", "F16", "F32")
# Angles and masks that old checkpoints store, and that transformers computes afresh too.
_DERIVED = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


class Tensors:
    def __init__(self, source: str, files: list[Path], on_progress: Callable[[float], None]) -> None:
        self._source = source
        self._on_progress = on_progress
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._read: set[str] = set()
        self.parameters = 0  # in the tensors read so far
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a mapping)
                    self._files[name] = path
                    self._shapes[name] = tuple(file.get_slice(name).get_shape())
        self._stored = sum(map(math.prod, self._shapes.values()))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def prefix_of(self, suffix: str, usual: str) -> str:
        """What precedes `suffix` in this checkpoint, whose language model may be part of a larger one."""
        found = [name.removesuffix(suffix) for name in self._files if f".{name}".endswith(f".{suffix}")]
        return found[0] if len(found) == 1 else usual

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._files:
            raise ForedraftError(
                f"{self._source} has no tensor {name}, which its config.json calls for. Check that the config "
                "belongs to these weights, and that every shard is there."
            )
        return self._shapes[name]

    def read(self, name: str, *shape: int, types: tuple[str, ...] = _FLOAT_TYPES) -> Array:
        """The tensor in its stored type. The file is mapped anew each time, so its pages don't pile up."""
        found = self.shape(name)
        with _open(self._files[name]) as file:
            if (stored := file.get_slice(name).get_dtype()) not in types:
                raise ForedraftError(
                    f"{name} in {self._source} is stored as {stored}, expected one of "
                    f"{', '.join(types)}. If the checkpoint is pre-quantized, export its original."
                )
            if found != shape:
                raise ForedraftError(
                    f"{name} in {self._source} has shape {list(found)}, and config.json implies "
                    f"{list(shape)}. Check that the config belongs to these weights."
                )
            tensor: Array = file.get_tensor(name)
        if not np.isfinite(tensor).all():
            raise ForedraftError(
                f"{name} in {self._source} holds NaN or infinite values. Download or save the checkpoint again."
            )
        if name not in self._read:
            self._read.add(name)
            self.parameters += tensor.size
            self._on_progress(self.parameters / self._stored)
        return tensor

    def refuse_unread(self, prefix: str, spared: tuple[str, ...] = ()) -> None:
        """A weight that the graph doesn't use means that the model computes something the graph doesn't."""
        unread = [
            name
            for name in self._files
            if name.startswith(prefix) and name not in self._read and not name.endswith(_DERIVED + spared)
        ]
        if unread:
            raise ForedraftError(
                f"{self._source} has {len(unread)} tensor(s) that its config.json doesn't account for, such as "
                f"{unread[0]}. Check that the config belongs to these weights."
            )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") if path.suffix not in _PICKLED else Pickled.open(path) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ForedraftError(f"Cannot read {path} ({error}). Download or save the checkpoint again.") from None
