"""Measuring one bundle in several settings."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import psutil

from ....engines.probabilities import log_softmax
from ....engines.progress import Progress, no_progress
from ....version import VERSION
from ..bundle_report import planned_memory
from ..instrumented import InstrumentedGenerator
from ..trace import Piece
from ..workload import Case
from .forward_latency import Costs, time_passes
from .metrics import Figures, summarize
from .rounds import OFF, Round, Setting, play_rounds

DEFAULT_TOKENS = 128
DEFAULT_REPEATS = 2
# For the cost of a pass:
_CACHED = 128
_TIMINGS = 7


@dataclass(frozen=True)
class Memory:
    """The memory that a benchmark was planned to take and did take, in bytes."""

    planned: dict[str, int]  # by role, with the context full
    process_peak: int
    device: int | None


@dataclass(frozen=True)
class Trace:
    setting: str
    task: str
    prompt: str
    steps: list[list[Piece]]


@dataclass(frozen=True)
class Measurement:
    bundle: str
    models: dict[str, str]  # by role
    backend: str
    machine: str
    created_by: str
    prompts: int
    repeats: int
    max_tokens: int | None
    temperature: float
    settings: list[Figures]  # `off` first
    pass_seconds: Costs
    memory: Memory
    trace: Trace


def measure(
    generator: InstrumentedGenerator,
    cases: Sequence[Case],
    settings: Sequence[Setting],
    repeats: int,
    options: Mapping[str, object],
    progress: Progress = no_progress,
) -> Measurement:
    """Run the benchmark's `cases` in each of `settings`, and in `off` as the baseline, and return the figures."""
    settings = list(dict.fromkeys([OFF, *settings]))
    shared, *_ = checked = [generator.options(setting.options(options)) for setting in settings]
    with progress("Answering") as report:
        rounds = play_rounds(generator, cases, settings, repeats, options, report)
    figures = [summarize(rounds, setting) for setting in settings]
    planned = {role: plan.total for role, plan in planned_memory(generator.bundle).items()}
    memory = Memory(planned, _peak_bytes(), generator.device_bytes())
    if not all(each.lossless for each in checked):
        likelihoods = _log_likelihoods(generator, rounds, settings, progress)
        figures = [replace(each, log_likelihood=value) for each, value in zip(figures, likelihoods, strict=True)]
    with progress("Timing passes") as report:
        (costs,) = time_passes(generator.lend_backends(), [_CACHED], _TIMINGS)
        report(1.0)
    traced = settings[:2][-1]
    answer = rounds[0].answers[traced]
    return Measurement(
        bundle=str(generator.bundle.folder),
        models={role: f"{g.source} in {g.precision}" for role, g in generator.bundle.manifest.graphs.items()},
        backend=generator.backend,
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} logical cores",
        created_by=f"foredraft {VERSION}",
        prompts=len(cases),
        repeats=repeats,
        max_tokens=shared.max_tokens,
        temperature=shared.temperature,
        settings=figures,
        pass_seconds=costs,
        memory=memory,
        trace=Trace(traced.name, rounds[0].task, generator.text_of(*answer.prompt), generator.spell(answer)),
    )


def _log_likelihoods(
    generator: InstrumentedGenerator, rounds: Sequence[Round], settings: Sequence[Setting], progress: Progress
) -> list[float]:
    """Return each setting's mean log likelihood of its output under the target's raw logits, in nats a token.

    The answers are scored in passes of their own, so that the scoring is not timed.
    """

    @cache
    def logprobs(prompt: tuple[int, ...], output: tuple[int, ...]) -> list[float]:
        rows = generator.target.score_each([*prompt, *output[:-1]], len(prompt) - 1)
        return [log_softmax(scores.logits(row))[token] for (scores, row), token in zip(rows, output, strict=True)]

    found: dict[Setting, list[float]] = {setting: [] for setting in settings}
    with progress("Scoring the answers") as report:
        for done, played in enumerate(rounds, 1):
            for setting, answer in played.answers.items():
                found[setting] += logprobs(tuple(answer.prompt), tuple(answer.result.token_ids))
            report(done / len(rounds))
    return [fmean(values) for values in found.values()]


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
