"""Reading the tensors in a file from `torch.save`, without torch and without running anything that it names.

The file is a zip archive: a pickle that describes each tensor, and a member for the bytes of each storage. Before
torch 1.6 it was a run of pickles, and then each storage's length and bytes.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any, Protocol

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
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_REMEDY = (
    "Download the checkpoint again. Or if you trust it, convert it to safetensors with transformers: "
    "`AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER)`."
)

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Stored(msgspec.Struct, frozen=True, array_like=True):
    """The first arguments of torch's `_rebuild_tensor_v2`. Offset and strides count elements."""

    storage: tuple[str, str]  # its type and its key
    offset: _Size
    shape: tuple[_Size, ...]
    strides: tuple[_Size, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_TYPES[self.storage[0]][1])

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        if not math.prod(self.shape):
            return 0
        return 1 + sum((count - 1) * step for count, step in zip(self.shape, self.strides, strict=True))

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
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: arguments[:4]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise ValueError(f"its pickle calls {module}.{name}, which is no tensor and is never run")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, kind, key, *_ = reference
        return kind, key


class _Storages(Protocol):
    tensors: dict[str, _Stored]

    def size(self, key: str) -> int:
        """In bytes."""

    def read(self, key: str, start: int, count: int) -> bytes: ...


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        found = [entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")]
        if len(found) != 1 or found[0].file_size > _LARGEST_PICKLE:
            raise ValueError("it is not an archive of tensors")
        self._folder = found[0].filename.removesuffix("data.pkl")
        if (order := f"{self._folder}byteorder") in archive.namelist() and archive.open(order).read(6) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        self.tensors = _described(io.BytesIO(archive.read(found[0])))

    def size(self, key: str) -> int:
        return self._archive.getinfo(f"{self._folder}data/{key}").file_size

    def read(self, key: str, start: int, count: int) -> bytes:
        with self._archive.open(f"{self._folder}data/{key}") as member:
            member.seek(start)
            return member.read(count)


class _OldFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        head = io.BytesIO(file.read(_LARGEST_PICKLE))
        if _Unpickler(head).load() != _OLD_MAGIC:
            raise ValueError("torch didn't write it")
        _Unpickler(head).load()  # the format's version
        if not _Unpickler(head).load()["little_endian"]:
            raise ValueError("it was saved on a big-endian machine")
        self.tensors = _described(head)
        types = {tensor.storage[1]: tensor.dtype for tensor in self.tensors.values()}
        keys = _Unpickler(head).load()

        self._places: dict[str, tuple[int, int]] = {}  # the start and the size of each storage
        end = head.tell()
        for key in keys:
            file.seek(end)
            size = int.from_bytes(file.read(8), "little") * types[key].itemsize
            self._places[key] = end + 8, size
            end += 8 + size
        if end > file.seek(0, io.SEEK_END):
            raise ValueError("it is cut short")

    def size(self, key: str) -> int:
        return self._places[key][1]

    def read(self, key: str, start: int, count: int) -> bytes:
        self._file.seek(self._places[key][0] + start)
        return self._file.read(count)


def _described(pickled: IO[bytes]) -> dict[str, _Stored]:
    return msgspec.convert(_Unpickler(pickled).load(), dict[str, _Stored])


class Pickled:
    """Has the methods of safetensors' reader."""

    def __init__(self, storages: _Storages) -> None:
        self._storages = storages
        self._tensors = storages.tensors
        for name, tensor in self._tensors.items():
            needed = max(tensor.offset + tensor.span, math.prod(tensor.shape)) * tensor.dtype.itemsize
            if tensor.span and needed > storages.size(tensor.storage[1]):
                raise ValueError(f"{name} is larger than its storage")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Pickled"]:
        try:
            with path.open("rb") as file:
                is_archive = file.read(2) == b"PK"
                file.seek(0)
                yield cls(_Archive(zipfile.ZipFile(file)) if is_archive else _OldFile(file))
        except ForedraftError:
            raise
        except Exception as error:  # a malformed pickle raises almost anything
            raise ForedraftError(
                f"The weights in {path.parent} are pickled ({path.name}), and can't be read as named tensors "
                f"({str(error) or type(error).__name__}). {_REMEDY}"
            ) from None

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> _Stored:
        return self._tensors[name]

    def get_tensor(self, name: str) -> Array:
        return self._read(self._tensors[name])

    def get_part(self, name: str, part: slice) -> Array:
        """Along its first axis."""
        whole = self._tensors[name]
        offset = whole.offset + part.start * whole.strides[0]
        shape = (part.stop - part.start, *whole.shape[1:])
        return self._read(msgspec.structs.replace(whole, offset=offset, shape=shape))

    def _read(self, tensor: _Stored) -> Array:
        """Only its own bytes, since one storage may hold a whole model."""
        size = tensor.dtype.itemsize
        data = self._storages.read(tensor.storage[1], tensor.offset * size, tensor.span * size)
        # numpy checks once more that the view lies inside the bytes.
        return np.ndarray(tensor.shape, tensor.dtype, data, 0, [step * size for step in tensor.strides])
