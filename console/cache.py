"""What `foredraft cache` lists and removes."""

from dataclasses import dataclass
from typing import Literal

from ..engines.bundle.manifest import FORMAT_VERSION
from ..engines.bundle.memory_plan import format_bytes
from ..engines.bundle.reader import format_version, open_bundle
from ..engines.user_cache import cache_folder
from ..errors import ForedraftError
from ..exporter.auto_export import is_current
from ..runtime.model_cache.entries import Entry, cached_entries
from ..runtime.model_cache.removal import folder_bytes, matching, remove
from .tables import Table, print_table
from .terminal import note

Status = Literal["current", "outdated", "damaged", "unfinished"]


@dataclass(frozen=True)
class Row:
    name: str
    model: str | None
    draft: str | None
    backend: str | None
    size: int  # bytes
    status: Status


@dataclass(frozen=True)
class Listing:
    folder: str
    bundles: list[Row]


def list_cache() -> Listing:
    return Listing(_printable(str(cache_folder().absolute())), [_row(entry) for entry in cached_entries()])


def print_listing(listing: Listing) -> None:
    if not listing.bundles:
        note(f"No bundles are cached in {listing.folder}.")
        return
    rows = [
        [row.model or "?", row.draft or "-", row.backend or "?", format_bytes(row.size), row.status, row.name]
        for row in listing.bundles
    ]
    print_table(Table(["Model", "Draft", "Backend", "Size", "Status", "Name"], rows), whole_lines=True)
    total = format_bytes(sum(row.size for row in listing.bundles))
    note(f"{total} in {listing.folder}. To free some, run `foredraft cache remove` with a model or a name.")


def remove_from_cache(model: str) -> None:
    """Deletes the cached bundles that match `model`, and prints what each freed.

    If one can't be removed, the others still are, and ForedraftError is raised at the end.
    """
    refusals = []
    for entry in matching(model):
        try:
            freed = remove(entry)
        except ForedraftError as error:
            refusals.append(str(error))
            continue
        weights = f", and {format_bytes(freed.repacked)} of its repacked weights" if freed.repacked else ""
        print(f"Removed {entry.path.name}: freed {format_bytes(freed.bundle)}{weights}.", flush=True)
    if refusals:
        raise ForedraftError(" ".join(dict.fromkeys(refusals)))


def _row(entry: Entry) -> Row:
    model, draft = (name and _printable(name) for name in (entry.model, entry.draft))
    return Row(entry.path.name, model, draft, entry.backend, folder_bytes(entry.path), _status(entry))


def _status(entry: Entry) -> Status:
    """Returns a cached bundle's status. Its weights are checked by their size alone, so that listing is quick."""
    if entry.is_unfinished:
        return "unfinished"
    try:
        open_bundle(entry.path)
    except ForedraftError:
        return "outdated" if (format_version(entry.path) or 0) > FORMAT_VERSION else "damaged"
    return "current" if is_current(entry) else "outdated"


def _printable(path: str) -> str:
    """Returns `path` with whatever isn't valid UTF-8 replaced. A path may have such bytes, and JSON may not."""
    return path.encode(errors="replace").decode()
