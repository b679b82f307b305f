"""The engines in a bundle, each with a record of what it was built from, with and for."""

import hashlib
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ...errors import ForedraftError
from ..bundle.held_file import HeldFile
from ..bundle.manifest import FileRecord
from ..bundle.memory_plan import Counted
from ..bundle.reader import ENGINES_FOLDER, Bundle, check_content, check_digest, check_size, path_inside
from ..bundle.vision import Vision
from ..cuda import Gpu
from ..files import write_atomically
from . import library as libraries
from .buckets import profiles
from .forms import general_form
from .library import RTX, Library, Target


class EngineRecord(msgspec.Struct, frozen=True):
    role: str
    target: Target
    source: str  # see `_fingerprint`
    engine: str  # a file beside the record
    file: FileRecord
    memory: Counted
    # None for the TensorRT-RTX engines of releases that recorded no form. They were built with the flag
    # REQUIRE_USER_ALLOCATION, which crashes the first pass on TensorRT-RTX 1.4 to 1.6, and may on later versions.
    form: str | None = None

    def __str__(self) -> str:
        return f"the {self.form} {self.role} engine" if self.form else f"an earlier release's {self.role} engine"


class EngineStore:
    """A bundle's folder of engines and their records.

    An engine exists once its record does. A record is put in place last, and in one step.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.folder = bundle.folder / ENGINES_FOLDER
        source = "FULL_BUNDLE -o " if bundle.manifest.is_shipped else ""
        self.build_command = f"foredraft build {source}{shlex.quote(str(bundle.folder))}"
        self._unusable: list[str] = []
        self.records = [record for path in sorted(self.folder.glob("*.json")) if (record := self._read(path))]

    @property
    def how_to_build(self) -> str:
        """The remedy for an engine that is missing or unusable, as part of a sentence."""
        if self.bundle.manifest.is_shipped:
            return f"go back to the full bundle, which has the weights, and run `{self.build_command} --force`"
        return f"run `{self.build_command}`"

    def matching(self, role: str, target: Target) -> list[EngineRecord]:
        """Returns the role's engines that cover `target`, those for the fewest GPUs first."""
        found = [record for record in self.records if record.role == role and record.target.covers(target)]
        return sorted(found, key=lambda record: len(record.target.sm))

    def candidates(self, role: str, target: Target) -> list[EngineRecord]:
        """Returns one engine of each form for this role and target, or raises ForedraftError if there is none.

        Each file is checked by its size alone, and `check` reads it. An engine that an earlier release built is taken
        only if there is no other.
        """
        matching = self.matching(role, target)
        if matching:
            forms: Sequence[str | None] = sorted({record.form for record in matching if record.form}) or (None,)
            return [self._first_whole([record for record in matching if record.form == form]) for form in forms]
        targets = dict.fromkeys(record.target for record in self.records if record.role == role)
        others = [f"one built with {other}" for other in targets]
        found = f" It has {', '.join(others + self._unusable)}." if others or self._unusable else ""
        elsewhere = "" if target.gpu else f", or elsewhere with the same version and `--sm {target.sm[0]}`"
        raise ForedraftError(
            f"The bundle has no {role} engine for this machine, which needs one built with {target}.{found} To "
            f"get one, {self.how_to_build} here{elsewhere}."
        )

    def path(self, record: EngineRecord) -> Path:
        return path_inside(self.bundle.folder, f"{ENGINES_FOLDER}/{record.engine}")

    def check(self, record: EngineRecord) -> None:
        check_size(self.path(record), record.file, self._restore)
        check_digest(self.path(record), record.file, self._restore)

    def check_held(self, record: EngineRecord, file: HeldFile, content: memoryview) -> None:
        check_content(file, content, record.file, self._restore)

    def check_all(self) -> None:
        if self._unusable:
            raise ForedraftError(f"{self.folder} has {self._unusable[0]}. Delete it, and {self.how_to_build}.")
        for record in self.records:
            self.check(record)
        lacking = set(self.bundle.manifest.roles) - {record.role for record in self.records}
        if lacking and self.bundle.manifest.is_shipped:
            raise ForedraftError(f"{self.folder} has no {max(lacking)} engine. {self._restore}")

    def prepare(self) -> None:
        """Fail now if nothing can be written, and clear what a killed build left."""
        self.folder.mkdir(exist_ok=True)
        for path in self.folder.glob(f"*.{'[0-9a-f]' * 8}.partial"):
            path.unlink(missing_ok=True)
        tempfile.TemporaryFile(dir=self.folder).close()

    def add(self, role: str, target: Target, form: str, engine: Any, memory: Counted) -> EngineRecord:
        """Stores the buffer `engine` and its record, and returns the record.

        An engine that it replaces stays usable until the new record is in place.
        """
        content = memoryview(engine)
        file = FileRecord(content.nbytes, hashlib.sha256(content).hexdigest())
        stem = f"{role}.{target.label}"
        name = f"{stem}.{form}.{file.sha256[:8]}.engine"
        record = EngineRecord(role, target, self._fingerprint(role), name, file, memory, form)
        write_atomically(self.folder / name, content)
        self._write_record(record)
        digest = "?" * 8
        # The last two patterns are the files of releases that recorded no form.
        replaced = f"{stem}.{form}.{digest}.engine", f"{stem}.json", f"{stem}.{digest}.engine"
        for path in [path for pattern in replaced for path in self.folder.glob(pattern) if path.name != name]:
            path.unlink(missing_ok=True)
        return record

    def copy_from(self, other: "EngineStore", record: EngineRecord) -> None:
        """Add an engine of another bundle that has the same graphs."""
        shutil.copyfile(other.path(record), self.path(record))
        self._write_record(record)

    @property
    def _restore(self) -> str:
        return f"Copy the bundle again, or {self.how_to_build}."

    def _first_whole(self, records: list[EngineRecord]) -> EngineRecord:
        for record in records[:-1]:
            with suppress(ForedraftError):
                check_size(self.path(record), record.file)
                return record
        check_size(self.path(records[-1]), records[-1].file, self._restore)
        return records[-1]

    def _write_record(self, record: EngineRecord) -> None:
        path = self.folder / f"{record.role}.{record.target.label}.{record.form}.json"
        write_atomically(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def _read(self, path: Path) -> EngineRecord | None:
        try:
            record = msgspec.json.decode(path.read_bytes(), type=EngineRecord)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            self._unusable.append(f"an unreadable {path.name} ({error})")
            return None
        if record.role not in self.bundle.manifest.roles or record.source != self._fingerprint(record.role):
            self._unusable.append(f"{path.name}, whose engine was built from another graph")
            return None
        if record.form is None and record.target.library != RTX:  # classic TensorRT only ever built one form
            return msgspec.structs.replace(record, form=general_form(self.bundle.manifest.graphs[record.role]))
        return record

    def _fingerprint(self, role: str) -> str:
        """Returns a hash of the role's graph, its weights, and the shapes that the runtime expects to be allowed."""
        manifest = self.bundle.manifest
        model = manifest.graphs.get(role) or manifest.vision
        assert model
        shapes = model.profile if isinstance(model, Vision) else profiles(model.geometry)
        parts = (manifest.record(model.graph), manifest.record(model.weights), shapes)
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()


class Site(NamedTuple):
    """Where a bundle's engines would run: this machine's GPU and TensorRT."""

    store: EngineStore
    library: Library
    gpu: Gpu

    def candidates(self, role: str) -> list[EngineRecord]:
        return self.store.candidates(role, self.library.target_for(self.gpu))


def find_site(bundle: Bundle) -> Site:
    gpu = libraries.require_tensorrt()
    store = EngineStore(bundle)
    library = libraries.load({record.target.library for record in store.records if gpu.sm in record.target.sm})
    library.check_version(bundle.manifest.backend)
    return Site(store, library, gpu)
