"""`foredraft build`: deciding which engines a bundle lacks, adding them, and trying them if their GPU is here."""

import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import ForedraftError, install_hint, is_jetson
from .. import cuda
from ..bundle.reader import Bundle, open_bundle
from ..bundle.vision import ROLE as VISION
from ..progress import Progress, no_progress
from . import library as libraries
from .backend import NAMES
from .compiler import check_support, compile_graph
from .forms import ENCODER, Planned, graphs_by_form, plan_engines, plan_for_every_gpu
from .library import Library, Target
from .store import EngineRecord, EngineStore, Site, find_site
from .trial.choice import fastest, refusal, run_trials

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
    form: str | None = None,
) -> list[Outcome]:
    """Build what the bundle lacks, and return the outcome for each engine, the target's first.

    `sm` names compute capabilities. The default is this machine's GPU, or without one, all from Ampere on.
    `shipped` gets exactly the engines that were asked for. If the bundle is read-only, it alone gets the new ones.
    A model that can have `form` on all those GPUs gets no other.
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
    wanted = [(role, planned) for role in manifest.roles for planned in _plan(bundle, role, target, form)]
    outcomes = {}
    for role, planned in wanted:
        if not force and (record := _up_to_date(store, role, planned, exactly=shipped is not None)):
            outcomes[role, planned] = Outcome(record, built=False)
    missing = [each for each in wanted if each not in outcomes]

    def is_served(role: str, planned: Planned) -> bool:
        """Whether an engine in another form serves the same GPUs."""
        return any(role == other and each.target.covers(planned.target) for other, each in outcomes)

    place = store
    if manifest.is_shipped:
        if lacking := [role for role, planned in missing if shipped or not is_served(role, planned)]:
            raise ForedraftError(
                f"{folder} was shipped without the weights that its {lacking[0]} engine would be built from. For one "
                f"built with {target}, {store.how_to_build}."
            )
        missing = []
    elif missing:
        check_support_here(library, target)
        place = _prepared(store, shipped)
        bundle.check_weights()
    for role, planned in missing:
        try:
            with progress(f"{role.capitalize()}: {planned.form} form, {planned.target.capabilities}") as report:
                outcomes[role, planned] = Outcome(_compile(library, bundle, role, planned, place, report), built=True)
                report(1.0)
        except OSError as error:
            raise _unwritable(place, error) from None
        except ForedraftError as error:
            if not is_served(role, planned):
                raise
            logging.getLogger("foredraft").warning("The %s's other form will serve, since %s", role, error)
    for outcome in outcomes.values():
        holder = place if outcome.built else store
        if shipped and holder is not shipped:
            shipped.copy_from(holder, outcome.record)
    return [outcomes[each] for each in wanted if each in outcomes]


def try_engines(folder: Path, outcomes: Sequence[Outcome]) -> None:
    """Runs the bundle's trials, if these engines are for this machine's GPU. One that has passed is not repeated.

    Raises ForedraftError if a model's engines crash or are wrong. A GPU that is busy or too small proves nothing.
    """
    site = site_with_engines(open_bundle(folder))
    if not site or not any(site.gpu.sm in outcome.record.target.sm for outcome in outcomes):
        return
    for trials in run_trials(site, again=True).values():
        if not fastest(trials) and any(trial.outcome != "failed" for trial in trials.values()):
            raise refusal(site, trials)


def site_with_engines(bundle: Bundle) -> Site | None:
    """Returns this machine's `Site`, or None unless each of the bundle's models has an engine for it."""
    try:
        site = find_site(bundle)
        for role in bundle.manifest.graphs:
            site.candidates(role)
    except ForedraftError:
        return None
    return site


def check_support_here(library: Library, target: Target) -> None:
    """Refuses at once to build for this machine's GPU with a TensorRT-RTX that would not load the engines on it."""
    try:
        gpu = cuda.find_gpu(library.name)
    except ForedraftError:
        return
    if library.is_rtx and gpu.sm in target.sm:
        check_support(library, gpu)


def build_advice(backend: str, folder: Path) -> str:
    """Returns the message that says how to build the engines of a bundle that has just been exported."""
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
        return library, library.target_for(gpu)

    if gpu and sm in ((), (gpu.sm,)):
        return library, library.target_for(gpu)  # the builder is asked for this GPU even if it has no name for it
    offered = library.named_targets
    sm = sm or tuple(number for number in offered if number >= _OLDEST_BY_DEFAULT)
    if unknown := [number for number in sm if number not in offered]:
        raise ForedraftError(
            f"{library} cannot build for sm {unknown[0]}: `--sm` takes {', '.join(map(str, offered))}. For a Jetson or "
            "a data-center GPU, run `foredraft build` on the device itself, without `--sm`."
        )
    return library, Target(library.name, library.version, sm)


def _plan(bundle: Bundle, role: str, target: Target, form: str | None) -> list[Planned]:
    if role == VISION:
        return plan_for_every_gpu(ENCODER, target)
    planned = plan_engines(bundle.manifest.graphs[role], target)
    in_form = [each for each in planned if each.form == form]
    if {sm for each in in_form for sm in each.target.sm} == set(target.sm):
        return in_form
    if form and role == "target":
        raise ForedraftError(
            f"With {target}, this bundle can't have the {form} form everywhere. The in-place form needs TensorRT-RTX, "
            "sm 89, 120 or 121, `--backend tensorrt` and a precision other than fp32. Leave out `--form`."
        )
    return planned


def _up_to_date(store: EngineStore, role: str, planned: Planned, exactly: bool) -> EngineRecord | None:
    """Returns an intact engine that the store already has for `planned`, or None.

    Unless `exactly`, an engine that serves further GPUs will do.
    """
    for record in store.matching(role, planned.target):
        if record.form == planned.form and (record.target == planned.target or not exactly):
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
    library: Library, bundle: Bundle, role: str, planned: Planned, store: EngineStore, report: Callable[[float], None]
) -> EngineRecord:
    form, target = planned
    vision = bundle.manifest.vision if role == VISION else None
    name, model = (vision.graph, vision) if vision else graphs_by_form(bundle.manifest.graphs[role])[form]
    timings = store.folder / f"{target.label}.timing"
    return store.add(role, target, form, *compile_graph(library, bundle.folder / name, model, target, timings, report))


def _unwritable(store: EngineStore, error: OSError) -> ForedraftError:
    return ForedraftError(
        f"Cannot write to {store.folder}: {error.strerror or error}. Check the free disk space and the permissions. "
        "A read-only bundle can be built with `-o FOLDER`."
    )
