"""A model's weights as the kernels read them, in a file of the cache folder that any number of processes map.

The file starts as the bundle's weights do, with a hole for each matrix that the kernels repack. The repacked matrices
follow, and then an index. Nothing ever writes to it again, so a change to the bundle doesn't reach an open model.
"""

import ctypes
import hashlib
import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np

from ...errors import ForedraftError
from ..backend import Bytes
from ..bounded_folder import BoundedFolder
from ..bundle.manifest import KERNELS, FileRecord, Manifest
from ..host_memory import on_huge_pages
from ..user_cache import NO_CACHE, cache_folder
from . import library

LEAST_BYTES = 32 << 20  # smaller weights are not worth a file

_MOST_BYTES = 30_000_000_000  # of all such files
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_TRAILER = 8  # bytes: the index's size and its CRC-32

_Range = tuple[int, int]  # an offset and a size


class _Packing(ctypes.Structure):
    """As in operators.h."""

    _fields_ = (
        ("packed", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("stored", ctypes.c_size_t * 3),
        ("sizes", ctypes.c_size_t * 3),
    )


_Hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Packing))


class _Index(msgspec.Struct):
    name: str
    size: int  # of the bundle's file
    ranges: list[_Range]  # all that is no hole. The last has the repacked matrices
    checksum: int  # of those
    matrices: dict[int, int]  # by the offset of a matrix's values: where it is in the last range


class Mapped(NamedTuple):
    content: Bytes  # in the place of the bundle's file
    packed: Bytes
    matrices: dict[int, int]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around opening a session, whose products then pack nothing."""

        served = []

        def find(packing: _Packing) -> None:
            if not packing.packed:
                packing.packed = self.packed.ctypes.data + self.matrices[packing.stored[0] - self.content.ctypes.data]
                served.append(packing.packed)

        hook = _Hook(lambda pointer: find(pointer[0]))
        with library.with_packing_hook(hook):
            yield
        if len(served) != len(self.matrices):  # Ctrl-C can't pass through C, and a product has then packed a hole
            raise ForedraftError("Loading the weights was interrupted. Load the bundle again.")


def weights_folder() -> Path:
    return cache_folder() / "weights"


def possible_names(manifest: Manifest) -> set[str]:
    """The files that these kernels, in any variant, would keep there for the bundle."""
    variants = library.variants() if library.has_library() else []
    files = manifest.files
    return {
        _file_name(files[graph.auxiliaries[KERNELS]], files[graph.weights], variant)
        for graph in manifest.graphs.values()
        if graph.auxiliaries.get(KERNELS) in files and graph.weights in files
        for variant in variants
    }


def _file_name(graph: FileRecord, weights: FileRecord, variant: str | None) -> str:
    return hashlib.sha256(f"{graph.sha256} {weights.sha256} {library.fingerprint(variant)}".encode()).hexdigest()[:32]


class SharedWeights:
    """Of one graph, for the variant of the kernels that runs here. Without a cache folder, nothing is shared."""

    def __init__(self, graph: FileRecord, weights: FileRecord) -> None:
        self._weights = weights
        self._name = _file_name(graph, weights, library.choose().variant)
        self._packings: list[_Packing] = []
        self._folder = None
        with suppress(*NO_CACHE):
            self._folder = BoundedFolder(weights_folder(), _MOST_BYTES)

    def map(self) -> Mapped | None:
        """None if there is no such file, or it is damaged."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            if self._folder:
                with (self._folder.path / self._name).open("rb") as file:
                    mapped = self._checked(file)
                self._folder.touch([self._name])
                return mapped
        return None

    def can_store(self, content: Bytes) -> bool:
        """Call it before the kernels have `content`. A damaged bundle must leave no file behind."""
        is_room = self._folder is not None and self._weights.size < self._folder.most_bytes
        return is_room and hashlib.sha256(content.data).hexdigest() == self._weights.sha256

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around opening a session, whose products then tell what they have packed."""

        def note(packing: _Packing) -> None:
            if packing.packed:
                self._packings.append(_Packing.from_buffer_copy(packing))

        hook = _Hook(lambda pointer: note(pointer[0]))
        with library.with_packing_hook(hook):
            yield

    def store(self, content: Bytes) -> Mapped | None:
        """Call it while the session that was watched is open."""
        assert self._folder
        spent = [pair for each in self._packings for pair in zip(each.stored, each.sizes, strict=True) if pair[1]]
        holes = sorted((address - content.ctypes.data, size) for address, size in spent)
        if not holes or holes[0][0] < 0 or holes[-1][0] >= len(content):  # onnxruntime has copied one
            return None
        with suppress(OSError):
            with self._folder.creating(self._name, len(content)) as file:
                self._write(file, content, holes)
            return self.map()
        return None

    def _write(self, file: BinaryIO, content: Bytes, holes: list[_Range]) -> None:
        index = _Index(self._name, len(content), [], 0, {})

        def put(data: memoryview | bytes) -> None:
            index.checksum = zlib.crc32(data, index.checksum)
            file.write(data)

        first = 0
        for offset, size in [*holes, (len(content), 0)]:
            if offset - first >= mmap.PAGESIZE or content[first:offset].any():  # or it only aligns the next
                file.seek(first)
                put(content[first:offset].data)
                index.ranges.append((first, offset - first))
            first = offset + size
        start = file.seek(len(content) + -len(content) % _HUGE_PAGE)
        pending = bytearray()  # only whole huge pages that are written at once become huge pages of the system's cache
        for packing in self._packings:
            index.matrices[packing.stored[0] - content.ctypes.data] = file.tell() + len(pending) - start
            pending += ctypes.string_at(packing.packed, packing.size) + bytes(-packing.size % _CACHE_LINE)
            whole = len(pending) - len(pending) % _HUGE_PAGE
            put(bytes(pending[:whole]))
            del pending[:whole]
        put(bytes(pending))
        index.ranges.append((start, file.tell() - start))
        encoded = msgspec.json.encode(index)
        file.write(encoded + np.array([len(encoded), zlib.crc32(encoded)], np.uint32).tobytes())

    def _checked(self, file: BinaryIO) -> Mapped:
        """Raises ValueError or OSError if it is damaged."""
        file.seek(-_TRAILER, os.SEEK_END)
        size, checksum = np.frombuffer(file.read(), np.uint32).tolist()
        file.seek(-_TRAILER - size, os.SEEK_END)
        encoded = file.read(size)
        index = msgspec.json.decode(encoded, type=_Index)
        *kept, (start, size) = index.ranges
        packed = on_huge_pages(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start))
        found = 0
        for first, count in kept:  # not through the mapping, since most rows of an embedding are never needed
            file.seek(first)
            for offset in range(0, count, _HUGE_PAGE):
                found = zlib.crc32(file.read(min(count - offset, _HUGE_PAGE)), found)
        if (zlib.crc32(encoded), index.name, zlib.crc32(packed.data, found)) != (checksum, self._name, index.checksum):
            raise ValueError("it is damaged")
        content = np.frombuffer(mmap.mmap(file.fileno(), index.size, access=mmap.ACCESS_READ), np.uint8)
        return Mapped(content, packed, index.matrices)
