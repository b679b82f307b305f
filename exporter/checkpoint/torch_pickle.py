"""Reading the tensors in a file from `torch.save`, without torch and without running anything that it names.

The file is a zip archive: a pickle that describes each tensor, and a member for the bytes of each storage.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import msgspec
import numpy as np

from ...errors import ForedraftError
from ..layers.basic import Array

# By torch's name for a storage: safetensors' name for its type, and numpy's.
_TYPES = {
    "BFloat16Storage": ("BF16", "bfloat16"),
    "HalfStorage": ("F16", "float16"),
    "FloatStorage": ("F32", "float32"),
    "DoubleStorage": ("F64", "float64"),
    "LongStorage": ("I64", "int64"),
    "IntStorage": ("I32", "int32"),
    "CharStorage": ("I8", "int8"),
    "ByteStorage": ("U8", "uint8"),
    "BoolStorage": ("BOOL", "bool"),
}
_LARGEST_PICKLE = 1 << 24  # bytes: room for 100,000 tensors
_REMEDY = "Download the checkpoint again, or use one with safetensors weights."

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Stored(msgspec.Struct, frozen=True, array_like=True):
    """The first arguments of torch's `_rebuild_tensor_v2`. Offset and strides count elements."""

    storage: tuple[str, str]  # its type and its key
    offset: _Size
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...]

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def get_dtype(self) -> str:
        return _TYPES[self.storage[0]][0]


class _Unpickler(pickle.Unpickler):
    """All that a pickle can call makes a dict or a tuple. Storage types are mere names, which can't be called."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _TYPES:
            return name
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: arguments[:4]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise ValueError(f"its pickle calls {module}.{name}, which is no tensor and is never run")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, kind, key, *_ = reference
        return kind, key


class Pickled:
    """Has the methods of safetensors' reader."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        found = [entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")]
        if len(found) != 1 or found[0].file_size > _LARGEST_PICKLE:
            raise ValueError("it is not an archive of tensors")
        self._folder = found[0].filename.removesuffix("data.pkl")
        if (order := f"{self._folder}byteorder") in archive.namelist() and archive.open(order).read(6) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        described = _Unpickler(io.BytesIO(archive.read(found[0]))).load()
        self._tensors = msgspec.convert(described, dict[str, _Stored])
        for name, tensor in self._tensors.items():
            entry, dtype = self._storage(tensor)
            last = tensor.offset + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
            if math.prod(tensor.shape) and max(last + 1, math.prod(tensor.shape)) * dtype.itemsize > entry.file_size:
                raise ValueError(f"{name} is larger than its storage")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Pickled"]:
        try:
            with zipfile.ZipFile(path) as archive:
                yield cls(archive)
        except (ForedraftError, MemoryError):
            raise
        except zipfile.BadZipFile as error:
            raise ForedraftError(
                f"Cannot read {path} ({error}): it is damaged, or was saved before torch 1.6. {_REMEDY}"
            ) from None
        except Exception as error:  # a malformed pickle raises almost anything
            raise ForedraftError(f"Cannot read {path} as named tensors ({error}). {_REMEDY}") from None

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> _Stored:
        return self._tensors[name]

    def get_tensor(self, name: str) -> Array:
        tensor = self._tensors[name]
        entry, dtype = self._storage(tensor)
        strides = [step * dtype.itemsize for step in tensor.strides]
        # numpy checks once more that the view lies inside the bytes.
        return np.ndarray(tensor.shape, dtype, self._archive.read(entry), tensor.offset * dtype.itemsize, strides)

    def _storage(self, tensor: _Stored) -> tuple[zipfile.ZipInfo, np.dtype[Any]]:
        kind, key = tensor.storage
        return self._archive.getinfo(f"{self._folder}data/{key}"), np.dtype(_TYPES[kind][1])
