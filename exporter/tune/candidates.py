"""Writing a bundle for each candidate. The target is exported once and shared, but anew for a head."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from ...engines.bundle.reader import ENGINES_FOLDER, Bundle, open_bundle
from ...engines.files import link_or_copy
from ...engines.progress import Announce, Progress
from ...engines.registry import find_backend
from ...engines.trt.build import build_engines
from ...errors import ForedraftError
from ..errors import UnsupportedError
from ..export import export, open_models
from ..heads.export import HeadModel, pair_with_own_head
from ..native import NativeModel
from ..settings import NO_DRAFT, OWN_DRAFT, ExportSettings


def plan_candidates(target: ExportSettings, drafts: Sequence[str], precisions: Sequence[str]) -> list[ExportSettings]:
    """No draft comes first. A checkpoint that can't be exported is refused here, before anything is written."""

    def in_each_precision(draft: str) -> list[ExportSettings]:
        settings, native = _needing_via(replace(target, draft=draft))
        tried = dict.fromkeys(precisions or _precisions(target)) if native else [None]  # Optimum's graph has its own
        return [replace(settings, draft_precision=precision) for precision in tried]

    planned = [_needing_via(replace(target, draft=NO_DRAFT))[0]]
    for draft in dict.fromkeys(drafts):
        planned += in_each_precision(draft) if draft != NO_DRAFT else []
    if OWN_DRAFT not in drafts and pair_with_own_head(open_models(planned[0])["target"]):
        planned += in_each_precision(OWN_DRAFT)
    if len(planned) == 1:
        raise ForedraftError(f"{target.target} holds no MTP head, so there is nothing to compare. Name a `--draft`.")
    return planned


def write_candidates(
    planned: Sequence[ExportSettings], folder: Path, progress: Progress, announce: Announce
) -> Iterator[Bundle]:
    announce_once = cache(announce)
    alone: Bundle | None = None
    for index, settings in enumerate(planned):
        place = folder / str(index)
        export(settings, place, False, progress, announce_once, same_target=alone)
        bundle = open_bundle(place)
        if find_backend(settings.backend).compiled:
            if alone and not bundle.manifest.head:
                shutil.copytree(alone.folder / ENGINES_FOLDER, place / ENGINES_FOLDER, copy_function=link_or_copy)
            build_engines(place, progress=progress)
        alone = alone or bundle
        yield bundle


def _precisions(target: ExportSettings) -> list[str]:
    """The coarsest quantized one, the finest, and one float type."""
    own = target.native_precision("target")
    if not own.startswith("int"):
        return ["int4", "int8", own]
    return ["int4", "int8", "fp32" if find_backend(target.backend).on_host else "fp16"]


def _needing_via(settings: ExportSettings) -> tuple[ExportSettings, bool]:
    """The settings, with `via` only if a model has no family, and whether the draft is native."""
    try:
        models = open_models(native := replace(settings, via=None))
        settings = native
    except UnsupportedError:
        models = open_models(settings)
    return settings, isinstance(models.get("draft"), NativeModel | HeadModel)
