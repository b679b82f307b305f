"""Deleting cached bundles, and the repacked weights that only they needed."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...engines.bounded_folder import bytes_on_disk
from ...engines.bundle.manifest import CACHE_RECORD_FILE
from ...engines.bundle.reader import listed_files
from ...engines.files import locked_folder
from ...engines.kernels.shared_weights import weights_folder
from ...engines.user_cache import cache_folder
from ...errors import ForedraftError
from .entries import Entry, cached_entries, staging_folder
from .record import NAME, label_of


class Freed(NamedTuple):
    """The bytes that removing an entry freed, in its own folder and in repacked weights."""

    bundle: int
    repacked: int


def matching(model: str) -> list[Entry]:
    """Return the cached entries that `model` names, or raise `ForedraftError` if there are none.

    `model` is an entry's name or path, a checkpoint's folder or a Hub id.
    """
    entries = cached_entries()
    path = Path(os.path.realpath(model))
    found = model and (
        [each for each in entries if model == each.path.name or path == each.path.resolve()]
        or [each for each in entries if _is_of(each, model, path)]
    )
    if not found:
        raise ForedraftError(
            f"No bundle of {model!r} is cached in {cache_folder()}. Give a model or a name that `foredraft cache "
            "list` shows."
        )
    return found


def _is_of(entry: Entry, model: str, path: Path) -> bool:
    if entry.model is None:  # with no record or manifest, only the folder's name tells the model
        name = NAME.fullmatch(entry.bundle_name)
        return name is not None and name["label"] == label_of(model)
    if entry.hub_id:
        return entry.hub_id == model and not (path / "config.json").is_file()
    if entry.record:
        return entry.model == str(path)
    return entry.model == model or (path.is_dir() and entry.model == path.name)


def remove(entry: Entry) -> Freed:
    """Delete a cached entry and the repacked weights that only it needed, and return the bytes freed.

    A bundle is first moved to its staging folder. So an interruption leaves an unfinished entry, and not a damaged
    bundle that `run` would find.
    """
    staging = staging_folder(entry)
    if not entry.is_unfinished:
        _check_holds_nothing_else(entry.path)
    size = folder_bytes(entry.path)
    if staging.is_symlink() or (staging / "lock").is_symlink():
        raise ForedraftError(f"{staging} is a link, or holds one, which Foredraft did not make. Delete it first.")
    with locked_folder(staging, f"An export is at work in {staging}. Wait for it to finish, or stop it."):
        for leftover in (staging / "new", staging / "old"):
            if leftover.exists():
                shutil.rmtree(leftover)
        if not entry.is_unfinished:
            shutil.rmtree(entry.path.rename(staging / "new"))
    return Freed(size, _remove_repacked(entry))


def folder_bytes(folder: Path) -> int:
    """Return the total size of the files under `folder`. Links are not followed."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # an export may be at work there
                total += Path(parent, name).lstat().st_size
    return total


def _check_holds_nothing_else(bundle: Path) -> None:
    """Raise `ForedraftError` if the bundle's folder has files that are not part of the bundle.

    Nothing is checked if the manifest can no longer tell which files are its own.
    """
    if own := listed_files(bundle):
        others = [path.name for path in bundle.iterdir() if path.name not in own]
        if others := sorted(name for name in others if not name.startswith(CACHE_RECORD_FILE)):
            raise ForedraftError(
                f"{bundle} holds files that are not part of a bundle, such as {others[0]}. Move or delete them first."
            )


def _remove_repacked(entry: Entry) -> int:
    """Delete the entry's repacked weights that no other cached entry needs, and return the bytes freed.

    If a bundle outside the cache folder has the same weights, it repacks them again at its next load.
    """
    folder = weights_folder()
    if folder.is_symlink() or not folder.is_dir():
        return 0
    unneeded = entry.repacked.difference(*(other.repacked for other in cached_entries()))
    freed = 0
    for path in folder.iterdir():
        if path.name in unneeded:
            with suppress(OSError):  # Windows keeps a file that is mapped
                size = bytes_on_disk(path.lstat())
                path.unlink()
                freed += size
    return freed
