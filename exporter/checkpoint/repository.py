"""The files of a checkpoint or an adapter, in a folder or on the Hugging Face Hub."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ...engines.bundle.manifest import Origin
from ...engines.bundle.reader import record_file
from ...errors import ForedraftError, gguf_refusal
from . import hub

_Parsed = TypeVar("_Parsed")

_LFS_POINTER = b"version https://git-lfs"


class Repository:
    def __init__(self, source: str, revision: str | None = None) -> None:
        """`source` is a folder or a Hub id. Of the latter, only the small files are fetched now."""
        if not source:  # as an unset shell variable gives; as a path it would be the current folder
            raise ForedraftError("A model's name is empty. Name a Hugging Face id or a checkpoint folder.")
        self.source = source
        self.on_hub = not Path(source).is_dir()
        if self.on_hub and (source.lower().endswith(".gguf") or "-gguf:" in source.lower()):
            raise gguf_refusal(source)
        if self.on_hub and Path(source).exists():
            raise ForedraftError(f"{source} is a file. Name the checkpoint folder that holds config.json.")
        if revision is not None and not self.on_hub:
            raise ForedraftError(
                f"{source} is a folder, and only a model on the Hugging Face Hub has revisions. Leave out the "
                "revision, or name the model by its id."
            )
        self.folder = hub.fetch_small_files(source, revision) if self.on_hub else Path(source)
        # Recorded in the bundle, which should not carry the build machine's paths around.
        self.name = source if self.on_hub else self.folder.resolve().name.encode(errors="replace").decode()
        if revision:
            self.name += f"@{revision}"

    def has(self, name: str) -> bool:
        """Whether the file is here, without a download."""
        return (self.folder / name).is_file()

    def list_files(self) -> list[str]:
        return hub.list_files(self.source, self.folder) if self.on_hub else [p.name for p in self.folder.iterdir()]

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first that it has. One that was downloaded before needs no network."""
        present = [name for name in names if self.has(name)]
        if self.on_hub and not present:
            present = self.list_files()
        return next((name for name in names if name in present), None)

    def fetch(self, names: list[str]) -> list[Path]:
        """Downloads them first if need be. Raises ForedraftError for one that is missing."""
        if self.on_hub:
            hub.fetch_weights(self.source, self.folder, names)
        for name in names:
            if not self.has(name):
                raise ForedraftError(f"{self.source} has no {name}. Fetch the missing file, or the whole checkpoint.")
            with (self.folder / name).open("rb") as file:
                self._refuse_pointer(name, file.read(len(_LFS_POINTER)))
        return [self.folder / name for name in names]

    def read_text(self, name: str) -> str | None:
        """None if the file is absent."""
        path = self.folder / name
        try:
            data = path.read_bytes()
            self._refuse_pointer(name, data)
            return data.decode(json.detect_encoding(data))
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise ForedraftError(f"Cannot read {path} ({error}). Check that it is readable UTF-8.") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is absent."""
        text = self.read_text(name)
        try:
            content = {} if text is None else json.loads(text)
            json.dumps(content, ensure_ascii=False).encode()  # JSON can spell half of a character, and no bundle can
            return msgspec.convert(content, dict[str, Any])
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise ForedraftError(
                f"{self.folder / name} is not a JSON object ({error}). Correct it, or fetch the checkpoint again."
            ) from None

    def parse(self, name: str, kind: type[_Parsed], content: object = None) -> _Parsed:
        """The JSON file as `kind`, or else `content`, which came from it."""
        try:
            return msgspec.convert(self.read_json(name) if content is None else content, kind, str_keys=True)
        except (msgspec.ValidationError, OverflowError) as error:
            raise ForedraftError(
                f"{self.folder / name} is malformed: {error}. Correct it, or fetch the checkpoint again."
            ) from None

    def origin(self, weights: Iterable[Path]) -> Origin:
        """A folder's digest covers these files and the small ones."""
        if self.on_hub:
            return Origin(self.name, commit=self.folder.name)
        small = (path for pattern in hub.SMALL_FILES for path in self.folder.glob(pattern) if path.is_file())
        files = {path.relative_to(self.folder).as_posix(): path for path in (*small, *weights)}
        listing = "".join(f"{record_file(files[name]).sha256}  {name}\n" for name in sorted(files))
        return Origin(self.name, digest=f"sha256:{hashlib.sha256(listing.encode(errors='replace')).hexdigest()}")

    def _refuse_pointer(self, name: str, start: bytes) -> None:
        if start.startswith(_LFS_POINTER):
            raise ForedraftError(
                f"{self.folder / name} is a Git LFS pointer, and not the file itself. Run `git lfs pull` there."
            )
