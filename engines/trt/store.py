"""The engines in a bundle, each with a record of what it was built from, with and for."""

import hashlib
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from ...errors import ForedraftError
from ..bundle.manifest import FileRecord
from ..bundle.memory_plan import Counted
from ..bundle.reader import ENGINES_FOLDER, Bundle, check_digest, check_size, path_inside
from ..cuda import Gpu
from ..files import write_atomically
from .buckets import profiles
from .library import Library


class Target(msgspec.Struct, frozen=True):
    """What an engine runs with and on."""

    library: str
    version: str
    sm: tuple[int, ...]
    gpu: str | None = None  # set if it was built on, and so for, one model of GPU

    def covers(self, other: "Target") -> bool:
        return msgspec.structs.replace(self, sm=other.sm) == other and set(self.sm) >= set(other.sm)

    def __str__(self) -> str:
        capabilities = f"sm {','.join(map(str, self.sm))}"
        return f"{self.library} {self.version} for " + (f"{self.gpu} ({capabilities})" if self.gpu else capabilities)

    @property
    def label(self) -> str:
        """For file names."""
        return re.sub(r"[^a-z0-9.]+", "-", str(self).lower()).strip("-")


class EngineRecord(msgspec.Struct, frozen=True):
    role: str
    target: Target
    source: str  # see `_fingerprint`
    engine: str  # a file beside the record
    file: FileRecord
    memory: Counted


def target_here(library: Library, gpu: Gpu) -> Target:
    """What an engine for this machine is built for: its compute capability if that has a name, else its GPU."""
    return Target(library.name, library.version, (gpu.sm,), None if gpu.sm in library.named_targets else gpu.name)


class EngineStore:
    """An engine exists once its record does. A record is put in place last, and in one step."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self.folder = bundle.folder / ENGINES_FOLDER
        source = "FULL_BUNDLE -o " if bundle.manifest.is_shipped else ""
        self.build_command = f"foredraft build {source}{shlex.quote(str(bundle.folder))}"
        self._unusable: list[str] = []
        self.records = [record for path in sorted(self.folder.glob("*.json")) if (record := self._read(path))]

    @property
    def how_to_build(self) -> str:
        """The remedy for an engine that is missing or unusable, as part of a sentence."""
        if self._bundle.manifest.is_shipped:
            return f"go back to the full bundle, which has the weights, and run `{self.build_command} --force`"
        return f"run `{self.build_command}`"

    def matching(self, role: str, target: Target) -> list[EngineRecord]:
        return [record for record in self.records if record.role == role and record.target.covers(target)]

    def require(self, role: str, target: Target) -> EngineRecord:
        """An engine that is there at its recorded size. `check` reads it."""
        faults = []
        for record in self.matching(role, target):
            try:
                check_size(self.path(record), record.file, self._restore)
                return record
            except ForedraftError as error:
                faults.append(error)
        if faults:
            raise faults[0]
        others = [f"one built with {record.target}" for record in self.records if record.role == role]
        found = f" It has {', '.join(others + self._unusable)}." if others or self._unusable else ""
        elsewhere = "" if target.gpu else f", or elsewhere with the same version and `--sm {target.sm[0]}`"
        raise ForedraftError(
            f"The bundle has no {role} engine for this machine, which needs one built with {target}.{found} To "
            f"get one, {self.how_to_build} here{elsewhere}."
        )

    def path(self, record: EngineRecord) -> Path:
        return path_inside(self._bundle.folder, f"{ENGINES_FOLDER}/{record.engine}")

    def check(self, record: EngineRecord) -> None:
        check_size(self.path(record), record.file, self._restore)
        check_digest(self.path(record), record.file, self._restore)

    def check_all(self) -> None:
        if self._unusable:
            raise ForedraftError(f"{self.folder} has {self._unusable[0]}. Delete it, and {self.how_to_build}.")
        for record in self.records:
            self.check(record)
        lacking = self._bundle.manifest.graphs.keys() - {record.role for record in self.records}
        if lacking and self._bundle.manifest.is_shipped:
            raise ForedraftError(f"{self.folder} has no {max(lacking)} engine. {self._restore}")

    def prepare(self) -> None:
        """Fail now if nothing can be written, and clear what a killed build left."""
        self.folder.mkdir(exist_ok=True)
        for path in self.folder.glob(f"*.{'[0-9a-f]' * 8}.partial"):
            path.unlink(missing_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()

    def add(self, role: str, target: Target, engine: Any, memory: Counted) -> EngineRecord:
        """`engine` is a buffer. What it replaces stays usable until the new record is in place."""
        content = memoryview(engine)
        file = FileRecord(content.nbytes, hashlib.sha256(content).hexdigest())
        stem = f"{role}.{target.label}"
        name = f"{stem}.{file.sha256[:8]}.engine"
        record = EngineRecord(role, target, self._fingerprint(role), name, file, memory)
        write_atomically(self.folder / name, content)
        self._write_record(record)
        for path in self.folder.glob(f"{stem}.{'?' * 8}.engine"):
            if path.name != name:
                path.unlink(missing_ok=True)
        return record

    def copy_from(self, other: "EngineStore", record: EngineRecord) -> None:
        """Add an engine of another bundle that has the same graphs."""
        shutil.copyfile(other.path(record), self.path(record))
        self._write_record(record)

    @property
    def _restore(self) -> str:
        return f"Copy the bundle again, or {self.how_to_build}."

    def _write_record(self, record: EngineRecord) -> None:
        path = self.folder / f"{record.role}.{record.target.label}.json"
        write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def _read(self, path: Path) -> EngineRecord | None:
        try:
            record = msgspec.json.decode(path.read_bytes(), type=EngineRecord)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self._unusable.append(f"an unreadable {path.name} ({error})")
            return None
        if record.role not in self._bundle.manifest.graphs or record.source != self._fingerprint(record.role):
            self._unusable.append(f"{path.name}, whose engine was built from another graph")
            return None
        return record

    def _fingerprint(self, role: str) -> str:
        """Of the graph, its weights, and the shapes that the runtime expects to be allowed."""
        manifest = self._bundle.manifest
        graph = manifest.graphs[role]
        parts = (manifest.record(graph.graph), manifest.record(graph.weights), profiles(graph.geometry))
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
