"""`foredraft build`: deciding which engines a bundle lacks, and adding them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import ForedraftError, install_hint
from .. import cuda
from ..bundle import open_bundle
from ..progress import Progress, no_progress
from . import library as libraries
from .backend import NAMES
from .compiler import compile_graph, rtx_capabilities
from .library import Library
from .store import EngineRecord, EngineStore, Target, target_here

_OLDEST_BY_DEFAULT = 80  # before Ampere there is no bf16 or int4


@dataclass(frozen=True)
class Outcome:
    record: EngineRecord
    built: bool  # else it was up to date


def build_engines(
    folder: Path, sm: Sequence[int] = (), force: bool = False, progress: Progress = no_progress
) -> list[Outcome]:
    """`sm` names compute capabilities. The default is this machine's GPU, or without one, all from Ampere on."""
    bundle = open_bundle(folder)
    manifest = bundle.manifest
    if manifest.backend not in NAMES:
        raise ForedraftError(
            f"{folder} was exported for {manifest.backend}, which needs no engines. For TensorRT, export again with "
            "`--backend tensorrt`, or `--backend tensorrt-legacy` before TensorRT 10.15."
        )
    library, target = choose_target(tuple(sorted(set(sm))))
    library.check_version(manifest.backend)
    store = EngineStore(bundle)
    outcomes = {
        role: Outcome(record, built=False)
        for role in ([] if force else manifest.graphs)
        for record in store.matching(role, target)
        if _intact(store, record)
    }
    try:
        if missing := [role for role in manifest.graphs if role not in outcomes]:
            store.prepare()
            bundle.check_weights()
        for role in missing:
            with progress(f"{role.capitalize()}: {target}") as report:
                timings = store.folder / f"{target.label}.timing"
                compiled = compile_graph(library, bundle.folder, manifest.graphs[role], target, timings, report)
                outcomes[role] = Outcome(store.add(role, target, *compiled), built=True)
                del compiled  # as large as the weights
                report(1.0)
    except OSError as error:
        raise ForedraftError(
            f"Cannot write to {store.folder}: {error.strerror or error}. Check the free disk space and the "
            "permissions, or build in a copy of the bundle."
        ) from None
    return [outcomes[role] for role in manifest.graphs]


def choose_target(sm: tuple[int, ...]) -> tuple[Library, Target]:
    extra = libraries.installed()[0]
    gpu: cuda.Gpu | None = None
    try:
        gpu = cuda.find_gpu(extra)
    except ForedraftError as error:
        no_gpu = str(error)
    library = libraries.load([libraries.CLASSIC if gpu and not sm else libraries.RTX])

    if not library.is_rtx:
        elsewhere = (
            f"To build on another machine than the one that runs, use TensorRT-RTX. {install_hint(libraries.RTX)}"
        )
        if gpu is None:
            raise ForedraftError(f"{library} builds on the GPU that will run the engine. {no_gpu} {elsewhere}")
        if sm not in ((), (gpu.sm,)):
            raise ForedraftError(
                f"{library} builds only for the GPU in this machine, {gpu.name} (sm {gpu.sm}). Leave out `--sm`. "
                + elsewhere
            )
        return library, target_here(library, gpu)

    offered = rtx_capabilities(library)
    sm = sm or ((gpu.sm,) if gpu else tuple(number for number in offered if number >= _OLDEST_BY_DEFAULT))
    if unknown := [number for number in sm if number not in offered]:
        raise ForedraftError(
            f"{library} cannot build for sm {unknown[0]}: `--sm` takes {', '.join(map(str, offered))}. For a Jetson or "
            "a data-center GPU, run `foredraft build` on the device itself, with classic TensorRT."
        )
    return library, Target(library.name, library.version, sm)


def _intact(store: EngineStore, record: EngineRecord) -> bool:
    try:
        store.check(record)
    except ForedraftError:
        return False
    return True
