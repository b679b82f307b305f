"""A cached bundle's name, and the record inside it of what it was exported from."""

import json
import re
from pathlib import Path

import msgspec

from ...engines.bundle.manifest import CACHE_RECORD_FILE
from ...engines.files import write_atomically

NAME = re.compile(r"(?P<label>[\w.-]{0,64})-[0-9a-f]{16}", re.ASCII)  # in every release so far
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Record(msgspec.Struct, frozen=True):
    """The arguments that a cached bundle was exported with.

    The manifest can't give them, since it holds no local paths.
    """

    model: str  # a Hub id, or a folder's absolute path
    draft: str | None  # a Hub id, a folder's absolute path, or a keyword of `--draft`
    backend: str
    context: int | None
    repacked: tuple[str, ...] = ()  # the names that its weights have had in `weights`, under any build of the kernels


def label_of(model: str) -> str:
    """Return the readable label that the names of a model's cached bundles start with."""
    return re.sub(r"[^\w.-]", "_", Path(model).resolve().name, flags=re.ASCII)[:64]


def bundle_name(model: str, digest: str) -> str:
    return f"{label_of(model)}-{digest[:16]}"


def read_record(bundle: Path) -> Record | None:
    """Read a bundle's record. Returns None if it is damaged, or if the bundle is from before there were records."""
    try:
        return msgspec.convert(json.loads((bundle / CACHE_RECORD_FILE).read_bytes()), Record)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None


def write_record(bundle: Path, record: Record) -> None:
    """Write a bundle's record atomically, with `json`, which unlike msgspec can encode a path that is not UTF-8."""
    write_atomically(bundle / CACHE_RECORD_FILE, json.dumps(msgspec.structs.asdict(record), indent=1).encode())
