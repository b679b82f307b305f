"""Opening a bundle, and checking that it is whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

import msgspec

from ...errors import ForedraftError, gguf_refusal
from ..files import change_time
from . import graph_io
from .held_file import HeldFile, changed_error
from .manifest import (
    CACHE_RECORD_FILE,
    CHECKSUM,
    CHECKSUM_SINCE,
    FORMAT,
    FORMAT_VERSION,
    KERNELS,
    LICENSES_FOLDER,
    MANIFEST_FILE,
    PAGED,
    FileRecord,
    Graph,
    Manifest,
    checksum_of,
)
from .upgrade import upgrade

ENGINES_FOLDER = "engines"

_ENGINE_FILE = re.compile(r"(target|draft|vision)\..*\.(engine|json|partial)|tensorrt.*\.timing(\..*\.partial)?")
_RESTORE = "Copy the bundle again, or export it again."

# a file's inode, size and times, which show whether it has changed. None if it is missing
Stamp = tuple[int, ...] | None


class _Header(msgspec.Struct):
    """What can be read from a manifest of any format version."""

    format: str
    format_version: int
    files: object = None


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. Its files all have their recorded sizes, and all but the weights have been checksummed."""

    folder: Path
    manifest: Manifest
    stamps: Mapping[str, Stamp] = field(default_factory=dict)  # of its files, from before they were checked
    shares_weights: bool = True  # with other processes, through a copy in the user's cache

    def with_graphs(self, graphs: Mapping[str, Graph]) -> "Bundle":
        """Returns the same bundle with these graphs, by role, in place of its manifest's."""
        return replace(self, manifest=msgspec.structs.replace(self.manifest, **graphs))

    def read_text(self, name: str) -> str:
        return (self.folder / name).read_bytes().decode("utf-8")

    def check_weights(self, of_encoder: bool = True) -> None:
        for name in _large_files(self.manifest, of_encoder):
            check_digest(self.folder / name, self.manifest.files[name])

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A context for any code that reads the bundle's files by name.

        On exit it raises ForedraftError if they are no longer the files that were checked. That error replaces any from
        the body.
        """
        try:
            yield
        finally:
            for name, stamp in self.stamps.items():
                if _stamp(self.folder / name) != stamp:
                    raise changed_error(self.folder / name) from None

    @contextmanager
    def checking_weights(self) -> Iterator[None]:
        """Checks the weights' checksums on another thread while the body loads them.

        If they are damaged, that error replaces any from the body. The image encoder's weights are checked later, when
        the first image reads them.
        """
        with ThreadPoolExecutor(1) as pool:
            check = pool.submit(self.check_weights, of_encoder=False)
            try:
                yield
            finally:
                check.result()


def open_bundle(folder: Path) -> Bundle:
    if folder.suffix.lower() == ".gguf" and not os.path.isdir(folder):  # noqa: PTH112  (Path's may raise)
        raise gguf_refusal(folder)
    try:
        manifest = read_manifest(folder)
        _check_consistent(folder, manifest)
        weights = _large_files(manifest, of_encoder=True)
        stamps = {}
        for name, record in manifest.files.items():
            path = path_inside(folder, name)
            stamps[name] = _stamp(path)
            check_size(path, record)
            if name not in weights:
                check_digest(path, record)
    except OSError as error:
        raise _unreadable(Path(error.filename or folder), error) from None
    return Bundle(folder.absolute(), manifest, stamps)


def _read_header(folder: Path) -> _Header | None:
    try:
        header = msgspec.json.decode((folder / MANIFEST_FILE).read_bytes(), type=_Header)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return header if header.format == FORMAT else None


def format_version(folder: Path) -> int | None:
    """Returns the bundle's format version, even one that this release can't read. None if no bundle is there."""
    header = _read_header(folder)
    return header.format_version if header else None


def listed_files(folder: Path) -> set[str] | None:
    """The files that the bundle in `folder` owns, in any format version. None if no bundle is there."""
    header = _read_header(folder)
    if not header or not isinstance(header.files, dict):
        return None
    engines = folder / ENGINES_FOLDER
    only_engines = engines.is_dir() and all(p.is_file() and _ENGINE_FILE.fullmatch(p.name) for p in engines.iterdir())
    in_licenses = [path for path in (folder / LICENSES_FOLDER).rglob("*") if not path.is_dir()]
    only_licenses = in_licenses and all(path.relative_to(folder).as_posix() in header.files for path in in_licenses)
    folders = [
        name for name, is_owned in ((ENGINES_FOLDER, only_engines), (LICENSES_FOLDER, only_licenses)) if is_owned
    ]
    return {MANIFEST_FILE, CACHE_RECORD_FILE, *header.files, *folders}


def record_file(path: Path) -> FileRecord:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
        return FileRecord(file.tell(), digest.hexdigest())


def _large_files(manifest: Manifest, of_encoder: bool) -> list[str]:
    names = [name for graph in manifest.graphs.values() for name in graph.large_files]
    if manifest.vision and of_encoder:
        names.append(manifest.vision.weights)
    return [name for name in names if name in manifest.files]


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, change_time(path)
    except OSError:
        return None


def read_manifest(folder: Path) -> Manifest:
    """Reads and validates a bundle's manifest, without checking the files that it names.

    Raises ForedraftError or OSError.
    """
    path = folder / MANIFEST_FILE
    if not path.is_file():
        if (folder / "config.json").is_file():
            found = "is a checkpoint, not a bundle"
        else:
            found = f"is not a bundle: it has no {MANIFEST_FILE}" if folder.exists() else "does not exist"
        raise ForedraftError(f"{folder} {found}. Name a folder written by `foredraft export MODEL -o BUNDLE`.")
    data = path.read_bytes()
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT or header.format_version < 1:
            raise ValueError(f"format {header.format!r}, version {header.format_version}")
        if header.format_version > FORMAT_VERSION:
            raise ForedraftError(
                f"{folder} has bundle format version {header.format_version}, and this Foredraft reads up "
                f"to version {FORMAT_VERSION}. Upgrade Foredraft, or export the bundle again with this one."
            )
        fields = json.loads(data)
        is_sealed = CHECKSUM in fields or header.format_version >= CHECKSUM_SINCE
        if is_sealed and fields.get(CHECKSUM) != checksum_of(fields):
            raise ForedraftError(f"{path} is damaged or was edited: its checksum is not the one recorded. {_RESTORE}")
        return upgrade(msgspec.json.decode(data, type=Manifest))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ForedraftError(f"{path} is not a valid bundle manifest ({error}). {_RESTORE}") from None


def _check_consistent(folder: Path, manifest: Manifest) -> None:
    named = [manifest.text.tokenizer, *manifest.text.chat_templates.values(), *filter(None, [manifest.warm_table])]
    for role, graph in manifest.graphs.items():
        left_out = manifest.left_out.keys() & graph.onnx_files
        named += [name for name in graph.files if name not in left_out]
        geometry = graph.geometry
        if (
            graph.inputs != graph_io.inputs(geometry)
            or graph.outputs != graph_io.outputs(geometry)
            or geometry.capacity_for(geometry.context) != geometry.capacity
            or geometry.target_states != (graph.head and manifest.target.geometry.states)
            or geometry.paging
            or (graph.paging and (KERNELS if graph.paging.on_host else PAGED) not in graph.auxiliaries)
            or geometry.lookup_width not in (0, graph.table and graph.table.width)
        ):
            raise ForedraftError(
                f"{folder / MANIFEST_FILE} gives the {role} a geometry that contradicts its tensors. {_RESTORE}"
            )
    vision, images = manifest.vision, manifest.target.geometry.images
    if (vision and vision.width) != (images and images.width):
        raise ForedraftError(f"{folder / MANIFEST_FILE} has an image encoder that doesn't fit its target. {_RESTORE}")
    named += [name for name in vision.files if name not in manifest.left_out] if vision else []
    for name in named:
        path_inside(folder, name)
        if name not in manifest.files:
            raise ForedraftError(f"{folder / MANIFEST_FILE} has no checksum for {name}. {_RESTORE}")


def path_inside(folder: Path, name: str) -> Path:
    # Windows reads both kinds of separator, and drives too, so its rules cover every platform.
    spelled = PureWindowsPath(name)
    path = folder / name
    if "\0" in name or spelled.anchor or ".." in spelled.parts or folder.resolve() not in path.resolve().parents:
        raise ForedraftError(
            f"{folder} names {name!r}, which leads outside the bundle. A bundle holds all "
            f"its own files, with no links to others. {_RESTORE}"
        )
    return path


def check_size(path: Path, record: FileRecord, remedy: str = _RESTORE) -> None:
    if not path.is_file():
        raise ForedraftError(f"{path} is missing from the bundle. {remedy}")
    size = path.stat().st_size
    if size != record.size:
        fault = "truncated" if size < record.size else "damaged"
        raise ForedraftError(f"{path} is {fault}: it has {size} bytes, expected {record.size}. {remedy}")


def check_digest(path: Path, record: FileRecord, remedy: str = _RESTORE) -> None:
    try:
        found = record_file(path)
    except OSError as error:
        raise _unreadable(path, error) from None
    if found != record:
        raise _damaged(path, remedy)


def check_content(file: HeldFile, content: memoryview, record: FileRecord, remedy: str = _RESTORE) -> None:
    """Raises ForedraftError unless `content`, the whole of `file` as it was read, has the recorded checksum.

    Unlike `check_digest` it doesn't open the path, which may name another file by now.
    """
    if hashlib.sha256(content).hexdigest() != record.sha256:
        file.check()
        raise _damaged(file.path, remedy)


def _damaged(path: Path, remedy: str) -> ForedraftError:
    return ForedraftError(f"{path} is damaged: its SHA-256 checksum is not the one recorded. {remedy}")


def _unreadable(path: Path, error: OSError) -> ForedraftError:
    return ForedraftError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")
