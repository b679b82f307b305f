"""A checkpoint's licence: the name that its model card gives, and the files that go into a bundle with it."""

import re
import shutil
from pathlib import Path

import yaml

from ...engines.progress import Announce
from ...errors import ForedraftError
from . import hub
from .repository import Repository

_CARD = "README.md"
_FILES = ("LICEN[CS]E*", "[Ll]icen[cs]e*", "*[-_]LICEN[CS]E*", "NOTICE*", "[Nn]otice*", "COPYING*", "USE_POLICY*")
_METADATA = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)


def copy_license(files: Repository, folder: Path, announce: Announce) -> str | None:
    """Copies a checkpoint's licence files into `folder`, and returns the licence's name, if its card gives one.

    `folder` is created only if there are such files.
    """
    if files.on_hub:
        try:
            hub.fetch_optional(files.source, files.folder, [_CARD, *_FILES])
        except ForedraftError as error:  # as when the weights were cached without them, and there is no network now
            announce(f"Note: the bundle may lack the licence of {files.source}. {error}")
    for path in {path for pattern in _FILES for path in files.folder.glob(pattern)}:
        for source in filter(Path.is_file, [path, *path.glob("*")]):  # LICENSES may be a folder
            folder.mkdir(parents=True, exist_ok=True)
            name = source.relative_to(files.folder).as_posix()
            shutil.copyfile(source, folder / re.sub(r"[^\w.-]", "_", name, flags=re.ASCII))
    try:
        return _name_in(files.read_text(_CARD) or "")
    except (ForedraftError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        announce(f"Note: the bundle names no licence for {files.source}, since its {_CARD} can't be read: {cause}")
        return None


def _name_in(card: str) -> str | None:
    """Returns the licence that a model card's metadata names, or None. Several are joined with commas.

    A licence that the Hub has no identifier for is listed as `other`, and named by `license_name`.
    """
    block = _METADATA.match(card)
    metadata = yaml.load(block[1], yaml.BaseLoader) if block else None  # which reads every value as text
    if not isinstance(metadata, dict):
        return None
    given = metadata.get("license")
    listed = given if isinstance(given, list) else [given]
    names = [metadata.get("license_name") or name if name in ("other", None) else name for name in listed]
    return ", ".join(name for name in names if isinstance(name, str)).encode(errors="replace").decode() or None
