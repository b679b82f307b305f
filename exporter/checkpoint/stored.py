"""Tensors as their files store them: safetensors, or torch's pickles."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ...errors import ForedraftError
from ..layers.basic import Array
from .torch_pickle import Pickled

FLOATS = ("BF16", "F16", "F32", "F64")
# safetensors has these types, but can't give them to numpy.
BYTE_FLOATS = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}

_PICKLED = (".pt", ".bin")


class StoredTensors:
    def __init__(self, source: str, files: list[Path]) -> None:
        self.source = source
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}  # by safetensors' names
        self._files: dict[str, Path] = {}
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a mapping)
                    header = file.get_slice(name)
                    self._files[name] = path
                    self.shapes[name] = tuple(header.get_shape())
                    self.types[name] = header.get_dtype()
        self.unread = dict.fromkeys(self._files, True)  # an ordered set
        self._elements = sum(map(math.prod, self.shapes.values()))
        self._elements_read = 0

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @property
    def share_read(self) -> float:
        return self._elements_read / max(self._elements, 1)

    def shape(self, name: str) -> tuple[int, ...]:
        module = name.removesuffix(".weight")
        if name not in self._files and (f"{module}.qweight" in self or f"{module}.weight_packed" in self):
            raise ForedraftError(
                f"{module} in {self.source} is pre-quantized, and its config.json doesn't say how. Add the "
                "`quantization_config` that it was made with, which quantize_config.json or quant_config.json may hold."
            )
        if name not in self._files:
            raise ForedraftError(
                f"{self.source} has no tensor {name}, which its config.json calls for. Check that the config "
                "belongs to these weights, and that every shard is there."
            )
        return self.shapes[name]

    def read(
        self,
        name: str,
        shape: tuple[int, ...] | None = None,
        types: tuple[str, ...] = FLOATS,
        part: slice | None = None,
        may_be_infinite: bool = False,
    ) -> Array:
        """Reads and checks a tensor, and returns it in its stored type, except that float64 becomes float32.

        With `part`, only that slice of its first axis is read. The file is mapped anew each time, so that pages don't
        pile up.
        """
        found = self.shape(name)
        stored = self.types[name]
        if stored not in types:
            raise ForedraftError(
                f"{name} in {self.source} is stored as {stored}, expected one of {', '.join(types)}. If the checkpoint "
                "is pre-quantized, its config.json needs the `quantization_config` that it was made with."
            )
        if shape is not None and found != shape:
            raise ForedraftError(
                f"{name} in {self.source} has shape {list(found)}, and config.json implies {list(shape)}. Check that "
                "the config belongs to these weights."
            )
        tensor = self._load(name) if part is None else self._load_part(name, part)
        if np.isnan(tensor).any() if may_be_infinite else not np.isfinite(tensor).all():
            raise ForedraftError(
                f"{name} in {self.source} holds NaN or infinite values. Download or save the checkpoint again."
            )
        self.pass_over(name)
        return tensor

    def pass_over(self, name: str) -> None:
        """Marks the tensor `name` as read, if the files have it."""
        if self.unread.pop(name, None):
            self._elements_read += math.prod(self.shapes[name])

    def _load(self, name: str) -> Array:
        path = self._files[name]
        stored = self.types[name]
        if stored in BYTE_FLOATS:
            floats: Array = _read_bytes(path, name).view(BYTE_FLOATS[stored])
            return floats.reshape(self.shapes[name])
        with _open(path) as file:
            tensor: Array = file.get_tensor(name)
        with np.errstate(over="ignore"):
            return tensor.astype(np.float32) if stored == "F64" else tensor

    def _load_part(self, name: str, part: slice) -> Array:
        with _open(self._files[name]) as file:
            tensor: Array = file.get_part(name, part) if isinstance(file, Pickled) else file.get_slice(name)[part]
        with np.errstate(over="ignore"):
            return tensor.astype(np.float32) if self.types[name] == "F64" else tensor


def _read_bytes(path: Path, name: str) -> Array:
    """Reads a tensor's raw bytes from a safetensors file that the library has already checked.

    The file holds the header's length, the header, and then the data.
    """
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[name]["data_offsets"]
        return np.fromfile(file, np.uint8, end - start, offset=start)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") if path.suffix not in _PICKLED else Pickled.open(path) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ForedraftError(f"Cannot read {path} ({error}). Download or save the checkpoint again.") from None
