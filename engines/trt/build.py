"""`foredraft build`: deciding which engines a bundle lacks, and adding them."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import ForedraftError, install_hint, is_jetson
from .. import cuda
from ..bundle.reader import Bundle, open_bundle
from ..progress import Progress, no_progress
from . import library as libraries
from .backend import NAMES
from .compiler import compile_graph
from .library import Library
from .store import EngineRecord, EngineStore, Target, target_here

_OLDEST_BY_DEFAULT = 80  # before Ampere there is no bf16 or int4
_FOR_JETSON = "tensorrt-legacy"


@dataclass(frozen=True)
class Outcome:
    record: EngineRecord
    built: bool  # else it was up to date


def build_engines(
    folder: Path,
    sm: Sequence[int] = (),
    force: bool = False,
    progress: Progress = no_progress,
    shipped: EngineStore | None = None,
) -> list[Outcome]:
    """Build what the bundle lacks, and return the outcome for each of its models.

    `sm` names compute capabilities. The default is this machine's GPU, or without one, all from Ampere on.
    `shipped` gets the same engines. If the bundle is read-only, it alone gets the new ones.
    """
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
    outcomes = {}
    for role in manifest.graphs:
        if not force and (record := _smallest_intact(store, role, target)):
            outcomes[role] = Outcome(record, built=False)
    missing = [role for role in manifest.graphs if role not in outcomes]
    if missing and manifest.is_shipped:
        raise ForedraftError(
            f"{folder} was shipped without the weights that its {missing[0]} engine would be built from. For one built "
            f"with {target}, {store.how_to_build}."
        )

    place = store
    if missing:
        place = _prepared(store, shipped)
        bundle.check_weights()
    for role in missing:
        with progress(f"{role.capitalize()}: {target}") as report:
            outcomes[role] = Outcome(_compile(library, bundle, role, target, place, report), built=True)
            report(1.0)
    for outcome in outcomes.values():
        holder = place if outcome.built else store
        if shipped and holder is not shipped:
            shipped.copy_from(holder, outcome.record)
    return [outcomes[role] for role in manifest.graphs]


def build_advice(backend: str, folder: Path) -> str:
    """What to do next with a bundle that has just been exported."""
    command = f"foredraft build {shlex.quote(str(folder))}"
    if backend == _FOR_JETSON:
        return f"Next, copy it to the Jetson, or whichever device will run it, and compile its engines there: {command}"
    return f"Next, compile its engines (for a Jetson or a data-center GPU, on the device itself): {command}"


def caveat(folder: Path, target: Target) -> str | None:
    """A warning, if engines for `target` are unlikely to suit the device that the bundle was exported for."""
    if target.library != libraries.RTX or open_bundle(folder).manifest.backend != _FOR_JETSON:
        return None
    return (
        "Note: no Jetson loads these engines, which are TensorRT-RTX's. For a Jetson, copy the full bundle to it and "
        "run `foredraft build` there."
    )


def choose_target(sm: tuple[int, ...]) -> tuple[Library, Target]:
    extra = libraries.installed()[0]
    gpu: cuda.Gpu | None = None
    try:
        gpu = cuda.find_gpu(extra)
    except ForedraftError as error:
        no_gpu = str(error)
    library = libraries.load([libraries.CLASSIC if gpu and not sm else libraries.RTX])

    if not library.is_rtx:
        elsewhere = "Only TensorRT-RTX builds for an RTX card that is in another machine."
        if not is_jetson():
            elsewhere += f" {install_hint(libraries.RTX)}"
        if gpu is None:
            raise ForedraftError(f"{library} builds on the GPU that will run the engine. {no_gpu} {elsewhere}")
        if sm not in ((), (gpu.sm,)):
            raise ForedraftError(
                f"{library} builds only for the GPU in this machine, {gpu.name} (sm {gpu.sm}). Leave out `--sm`. "
                + elsewhere
            )
        return library, target_here(library, gpu)

    if gpu and sm in ((), (gpu.sm,)):
        return library, target_here(library, gpu)  # which the builder is asked for even if it has no name for it
    offered = library.named_targets
    sm = sm or tuple(number for number in offered if number >= _OLDEST_BY_DEFAULT)
    if unknown := [number for number in sm if number not in offered]:
        raise ForedraftError(
            f"{library} cannot build for sm {unknown[0]}: `--sm` takes {', '.join(map(str, offered))}. For a Jetson or "
            "a data-center GPU, run `foredraft build` on the device itself, without `--sm`."
        )
    return library, Target(library.name, library.version, sm)


def _smallest_intact(store: EngineStore, role: str, target: Target) -> EngineRecord | None:
    for record in sorted(store.matching(role, target), key=lambda record: record.file.size):
        with suppress(ForedraftError):
            store.check(record)
            return record
    return None


def _prepared(store: EngineStore, shipped: EngineStore | None) -> EngineStore:
    """Where new engines go: the bundle's own store, or `shipped` if that can't be written."""
    try:
        store.prepare()
    except OSError as error:
        if shipped is None:
            raise _unwritable(store, error) from None
        return shipped
    return store


def _compile(
    library: Library, bundle: Bundle, role: str, target: Target, store: EngineStore, report: Callable[[float], None]
) -> EngineRecord:
    timings = store.folder / f"{target.label}.timing"
    try:
        compiled = compile_graph(library, bundle.folder, bundle.manifest.graphs[role], target, timings, report)
        return store.add(role, target, *compiled)
    except OSError as error:
        raise _unwritable(store, error) from None
    except ForedraftError as error:
        if library.is_rtx and target.gpu:
            raise ForedraftError(
                f"{error} {library} has no named target for {target.gpu} (sm {target.sm[0]}), so it may not support "
                f"it at all. Classic TensorRT does. {install_hint(libraries.CLASSIC)}"
            ) from None
        raise


def _unwritable(store: EngineStore, error: OSError) -> ForedraftError:
    return ForedraftError(
        f"Cannot write to {store.folder}: {error.strerror or error}. Check the free disk space and the permissions. "
        "A read-only bundle can be built with `-o FOLDER`."
    )
