"""Finding the bundles in the cache folder: of any release, whole, damaged or half finished."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...engines.bundle.manifest import CACHE_RECORD_FILE, MANIFEST_FILE, Manifest
from ...engines.bundle.reader import listed_files, read_manifest
from ...engines.kernels.shared_weights import possible_names
from ...engines.user_cache import cache_folder
from ...errors import ForedraftError
from .record import NAME, Record, read_record

_STAGING = re.compile(r"\.(.+)\.partial")  # where an export works: see `exporter/atomic_folder.py`
_IN_STAGING = {"lock", "new", "old"}
_TELLTALES = {CACHE_RECORD_FILE, "target.onnx", "target.weights"}  # files that identify a bundle whose manifest is lost


@dataclass(frozen=True)
class Entry:
    path: Path
    bundle_name: str  # for an unfinished export, that of the bundle which it was to become
    manifest: Manifest | None  # None if it can't be read
    record: Record | None

    @property
    def is_unfinished(self) -> bool:
        return self.path.name != self.bundle_name

    @property
    def model(self) -> str | None:
        """The model's Hub id or folder path. Without a record, only the last part of a path is known."""
        return self.record.model if self.record else self._source("target")

    @property
    def draft(self) -> str | None:
        """The bundle's draft, or None. This includes a draft that was not asked for, such as the target's MTP head."""
        if self.manifest and not self.manifest.draft:
            return None
        return (self.record and self.record.draft) or self._source("draft")

    @property
    def backend(self) -> str | None:
        known = self.record or self.manifest
        return known.backend if known else None

    @property
    def hub_id(self) -> str | None:
        """The model's Hub id, or None if it came from a local folder, even one that is named like a Hub model."""
        if self.record:
            return None if Path(self.record.model).is_absolute() else self.record.model
        if not self.manifest:
            return None
        origin = self.manifest.adapters.get("target") or self.manifest.origins.get("target")
        is_on_hub = origin.commit if origin else "/" in self.manifest.target.source
        return self.model if is_on_hub else None

    @property
    def repacked(self) -> set[str]:
        """The names of the repacked files in the cache's `weights` folder that may belong to this bundle."""
        return {
            *(self.record.repacked if self.record else ()),
            *(possible_names(self.manifest) if self.manifest else ()),
        }

    def _source(self, role: str) -> str | None:
        if not self.manifest or role not in self.manifest.graphs:
            return None
        adapter = self.manifest.adapters.get(role)
        return adapter.name if adapter else self.manifest.graphs[role].source


def cached_entries() -> list[Entry]:
    """List the bundles and unfinished exports in the cache folder, sorted by name.

    The folder may hold other things too, so only what looks like a bundle or a staging folder is listed.
    """
    folder = cache_folder()
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for path in paths if (entry := _entry(path))]


def staging_folder(entry: Entry) -> Path:
    return entry.path.with_name(f".{entry.bundle_name}.partial")


def _entry(path: Path) -> Entry | None:
    staging = _STAGING.fullmatch(path.name)
    name = staging[1] if staging else path.name
    if not NAME.fullmatch(name) or path.is_symlink():
        return None
    try:
        inside = {each.name for each in path.iterdir()}
    except OSError:  # a file, another user's folder, or one that has just been removed
        return None
    if staging:
        return _read(path, name, path / "new") if inside <= _IN_STAGING else None
    is_bundle = not inside or inside & _TELLTALES or (MANIFEST_FILE in inside and listed_files(path))
    return _read(path, name, path) if is_bundle else None


def _read(path: Path, name: str, bundle: Path) -> Entry:
    manifest = None
    with suppress(ForedraftError, OSError):
        manifest = read_manifest(bundle)
    return Entry(path, name, manifest, read_record(bundle))
