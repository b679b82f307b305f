"""Running the checks, the most basic first, so that the first failure is the cause of any others."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ....engines.bundle.reader import listed_files, open_bundle
from ....engines.trt.store import EngineStore
from ....errors import ForedraftError
from ..instrumented import InstrumentedGenerator
from ..workload import built_in_questions, encode_case, tasks_in_turn
from . import mask_and_cache
from .batch import check_batch
from .check import Check, tie_margin, why_inexact
from .distribution import check_distributions
from .reference import check_encoder, check_reference
from .same_tokens import MODES, check_answers

_TASKS = ("editing", "chat")  # one whose answer repeats the prompt, for `lookup`, and one whose answer is open

_Stage = Callable[[], Iterable[Check]]


@dataclass(frozen=True)
class Verdict:
    bundle: str
    backend: str | None  # None if it was never loaded
    passed: bool
    cause: str | None  # that of the first check to fail
    tie_margin: float | None
    checks: list[Check]
    why_inexact: str | None = None  # on `cuda`, where the margin is not 0


def verify_bundle(
    folder: Path,
    backend: str | None = None,
    threads: int | None = None,
    quick: bool = False,
    show: Callable[[Check], None] = lambda check: None,
) -> Verdict:
    """Run the checks on the bundle in `folder`, and return the verdict.

    `quick` checks only the checksums and the reference values. `show` is given each check as soon as it ends. Raises
    `ForedraftError` only if there is no bundle, or the backend can't load it here.
    """
    checks = [_check_files(folder)]
    show(checks[0])
    if checks[0].cause:
        return Verdict(str(folder), None, False, checks[0].cause, None, checks)
    with InstrumentedGenerator(folder, backend, threads) as generator:
        generator.drop_generation_defaults()  # each check has its own options, and a reference for just those
        margin = tie_margin(generator.bundle.manifest.target)
        stages: Mapping[str, _Stage] = (
            {"reference": partial(_reference, generator)} if quick else _stages(generator, threads, margin)
        )
        for name, stage in stages.items():
            for check in _outcomes(name, stage):
                checks.append(check)
                show(check)
    cause = next((check.cause for check in checks if check.cause), None)
    inexact = why_inexact(generator.bundle.manifest.target) if generator.backend == "cuda" else None
    return Verdict(str(folder), generator.backend, cause is None, cause, None if quick else margin, checks, inexact)


def _stages(generator: InstrumentedGenerator, threads: int | None, margin: float) -> dict[str, _Stage]:
    questions = tasks_in_turn(built_in_questions(), 1)
    cases = [encode_case(generator, question) for question in questions if question.task in _TASKS]
    length = min(mask_and_cache.LENGTH, generator.target.limits.context)
    sample = [token for case in cases for token in case.ids][:length]
    return {
        "passes": mask_and_cache.PassChecks(generator.target, sample, margin).run,
        "reference": partial(_reference, generator),
        **{mode: partial(check_answers, generator, cases, mode, margin) for mode in MODES},
        "distribution": partial(check_distributions, generator),
        "batch": partial(check_batch, generator, sample, threads, margin),  # last, as it closes the generator
    }


def _reference(generator: InstrumentedGenerator) -> list[Check]:
    return [check_reference(generator), *([check_encoder(encoder)] if (encoder := generator.pipeline.encoder) else [])]


def _outcomes(name: str, stage: _Stage) -> Iterator[Check]:
    try:
        yield from stage()
    except ForedraftError as error:  # such as logits that are not finite
        yield Check(name, "failed", "it ended in an error", str(error))


def _check_files(folder: Path) -> Check:
    try:
        bundle = open_bundle(folder)
        bundle.check_weights()
        store = EngineStore(bundle)
        store.check_all()
    except ForedraftError as error:
        if listed_files(folder) is None:
            raise
        return Check("checksums", "failed", "the bundle is not as it was written, so nothing was run", str(error))
    return Check("checksums", "passed", f"{len(bundle.manifest.files) + len(store.records)} files are intact")
