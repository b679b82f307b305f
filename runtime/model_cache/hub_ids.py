"""The cached bundle that a Hub id stands for in `Generator`. Nothing here downloads or exports."""

import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...engines.bundle.manifest import MANIFEST_FILE, Manifest
from ...engines.bundle.reader import Bundle, open_bundle
from ...engines.kernels.library import choose_for
from ...engines.registry import find_backend
from ...engines.user_cache import NO_CACHE
from ...errors import ForedraftError
from ...version import VERSION
from .entries import Entry, cached_entries
from .record import HUB_ID

_DEFAULT_BACKEND = "cpu"  # of `run`
_LONGEST_ID = 193  # characters: 96 for the owner and for the name


class _Rank(NamedTuple):
    """The sort key for a model's cached bundles. The fields are in order of importance, and the greatest wins."""

    holds_context: bool
    is_of_this_release: bool
    is_for_default_backend: bool
    has_default_draft: bool
    has_default_context: bool
    exported_at: int


def open_path_or_id(given: str | os.PathLike[str], backend: str | None, context: int | None) -> Bundle:
    if not isinstance(given, str) or not _is_hub_id(given):
        return open_bundle(Path(os.path.expanduser(given)))  # noqa: PTH111  (Path's may raise)
    if backend is not None:
        find_backend(backend)
    command = shlex.join(["foredraft", "run", given, "Hello", *(["--backend", backend] if backend else [])])
    damage = None
    for rank, entry in _ranked(given, backend, context):
        try:
            bundle = open_bundle(entry.path)
        except ForedraftError:
            damage = damage or entry
            continue
        if not rank.is_of_this_release:
            logging.getLogger("foredraft").warning(
                "The cached bundle of %s is from another release. To export it again, run `%s`.", given, command
            )
        return bundle
    if damage:
        raise ForedraftError(
            f"The cached bundle of {given} is damaged, or from a later release. Run `foredraft cache remove "
            f"{damage.path.name}`, and then `{command}`."
        )
    raise ForedraftError(
        f"{given} does not exist, and no model of that name is cached{f' for {backend}' if backend else ''}. Name a "
        f"folder written by `foredraft export MODEL -o BUNDLE`. For a model on the Hugging Face Hub, first run "
        f"`{command}`, which caches it."
    )


def _is_hub_id(name: str) -> bool:
    """Whether `name` should be read as a Hub id. An existing file or folder of that name takes precedence."""
    has_shape = len(name) <= _LONGEST_ID and HUB_ID.fullmatch(name) and not name.lower().endswith(".gguf")
    return bool(has_shape) and not os.path.lexists(name)


def _ranked(hub_id: str, backend: str | None, context: int | None) -> list[tuple[_Rank, Entry]]:
    """Return the cached bundles of `hub_id` for `backend` (any, if None) with their ranks, the best first."""
    entries = []
    with suppress(*NO_CACHE):
        entries = [each for each in cached_entries() if each.hub_id == hub_id and not each.is_unfinished]
    ranked = [(_rank(entry, context), entry) for entry in entries if backend in (None, entry.backend)]
    return sorted(ranked, key=lambda pair: pair[0], reverse=True)


def _rank(entry: Entry, context: int | None) -> _Rank:
    manifest, record = entry.manifest, entry.record
    exported_at = 0
    with suppress(OSError):
        exported_at = (entry.path / MANIFEST_FILE).stat().st_mtime_ns
    return _Rank(
        holds_context=manifest is not None and (type(context) is not int or context <= _longest(manifest)),
        is_of_this_release=manifest is not None and manifest.created_by == f"foredraft {VERSION}",
        is_for_default_backend=entry.backend == _DEFAULT_BACKEND,
        has_default_draft=record is not None and record.draft is None,
        has_default_context=record is not None and record.context is None,
        exported_at=exported_at,
    )


def _longest(manifest: Manifest) -> int:
    """Return the longest context that a bundle can have on this machine.

    A paged variant has a longer one, which on the CPU counts only if the kernels can run.
    """
    target = manifest.target
    if target.paging and (not target.paging.on_host or choose_for(target).variant):
        return target.paging.context
    return target.geometry.context
