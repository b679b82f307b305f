"""Short heats for every candidate, and a longer final for the best two drafts and for none.

Candidates are loaded one at a time, since they may not fit together. Each is timed against plain decoding in
interleaved rounds, so that the machine's drift between them cancels.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...engines.bundle.memory_plan import check_fits, format_bytes
from ...engines.bundle.reader import Bundle
from ...engines.progress import Announce, Progress, no_progress
from ...engines.registry import check_runs, find_backend
from ...errors import ForedraftError
from ...runtime.diagnostics.bench.metrics import Spread, Tally, summarize
from ...runtime.diagnostics.bench.rounds import OFF, Setting, play_rounds
from ...runtime.diagnostics.bundle_report import needed_memory
from ...runtime.diagnostics.instrumented import InstrumentedGenerator
from ...runtime.diagnostics.workload import encode_case, tasks_in_turn
from ...runtime.options import NEURAL_SOURCES
from ...runtime.text.questions import Question
from .. import trained_prompts
from ..atomic_folder import staged
from ..settings import ExportSettings
from .candidates import plan_candidates, write_candidates
from .ranking import Candidate, Ranking, choose, ranked

_AUTO = Setting("auto")
_HEAT_ROUNDS = 6
_HEAT_TOKENS = 32
_FINALISTS = 2  # drafts
_FINAL_SECONDS = 270  # the finals' time in all, unless that allows fewer rounds than a heat has
_MOST_FINAL_ROUNDS = 36


@dataclass(frozen=True)
class Trial:
    """What to try, and on what."""

    drafts: Sequence[str]
    precisions: Sequence[str]  # of the drafts. Empty for all that may pay
    memory: int | None  # bytes; without it, what is free
    questions: Sequence[Question]
    max_tokens: int
    threads: int | None


def tune(
    target: ExportSettings,
    trial: Trial,
    destination: Path,
    force: bool = False,
    progress: Progress = no_progress,
    announce: Announce = lambda message: None,
) -> Ranking:
    find_backend(target.backend).require()
    with staged(destination, force) as folder:
        planned = plan_candidates(target, trial.drafts, trial.precisions)
        trial, overlap = _without_training_prompts(trial)
        scratch = folder / "candidates"
        entries = []
        for settings, bundle in zip(planned, write_candidates(planned, scratch, progress, announce), strict=True):
            entries.append(entry := _Entry(settings, bundle, trial, progress))
            if not entry.candidate.left_out:
                entry.run_heat()

        alone, *drafts = entries
        measured = [entry for entry in drafts if entry.candidate.heat]
        finalists = sorted(measured, key=lambda entry: -entry.candidate.speedup)[:_FINALISTS]
        rounds = int(_FINAL_SECONDS / sum(entry.round_seconds for entry in [alone, *finalists]))
        for entry in [alone, *finalists] if finalists else ():
            entry.run_final(min(max(rounds, _HEAT_ROUNDS), _MOST_FINAL_ROUNDS))

        winner, verdict = choose(alone.candidate, [entry.candidate for entry in drafts])
        for path in next(entry for entry in entries if entry.candidate is winner).bundle.folder.iterdir():
            path.rename(folder / path.name)
        shutil.rmtree(scratch)
    return Ranking(str(destination), winner, verdict + overlap, ranked(entry.candidate for entry in entries))


def _without_training_prompts(trial: Trial) -> tuple[Trial, str]:
    """Returns the trial without the prompts that a head was trained on, and a note to add to the verdict.

    A head guesses the answers to those better than any others. If no other prompt is left, all are kept.
    """
    records = {draft: trained_prompts.read(draft) for draft in trial.drafts}
    fingerprints = [trained_prompts.fingerprint(question) for question in trial.questions]
    heads = [draft for draft, record in records.items() if not record.isdisjoint(fingerprints)]
    if not heads:
        return trial, ""
    seen = set().union(*records.values())
    unseen = [question for question, each in zip(trial.questions, fingerprints, strict=True) if each not in seen]
    trained = f" {' or '.join(heads)} was trained on"
    if not unseen:
        return trial, f"{trained} all {len(fingerprints)} prompts, so expect less of it. Tune again on other prompts."
    left_out = f"{trained} {len(fingerprints) - len(unseen)} of the {len(fingerprints)} prompts, which were left out."
    return replace(trial, questions=unseen), left_out


class _Entry:
    def __init__(self, settings: ExportSettings, bundle: Bundle, trial: Trial, progress: Progress) -> None:
        self.bundle = bundle
        self._trial = trial
        self._progress = progress
        self._questions = tasks_in_turn(trial.questions)
        self.round_seconds = 0.0  # expected of the final
        manifest = bundle.manifest
        precision = manifest.draft.precision if manifest.draft else None
        self.candidate = Candidate(settings.draft if manifest.draft else None, precision, needed_memory(bundle))
        if not manifest.draft:  # if the target alone doesn't fit, nothing does
            kind = find_backend(manifest.backend)
            check_fits(
                kind.as_run(manifest),
                trial.memory,
                kind.counted_memory(bundle),
                shared=kind.compiled,
                allowed_by="tune",
            )
            check_runs(manifest.backend, bundle)
        elif trial.memory is not None and self.candidate.memory > trial.memory:
            self.candidate.left_out = f"more than {format_bytes(trial.memory)}"
        else:
            try:
                check_runs(manifest.backend, bundle)
            except ForedraftError:
                self.candidate.left_out = "more than is free here"

    def run_heat(self) -> None:
        self.candidate.heat = self._run("Heat", _HEAT_ROUNDS, min(_HEAT_TOKENS, self._trial.max_tokens))

    def run_final(self, rounds: int) -> None:
        self.candidate.final = self._run("Final", rounds, self._trial.max_tokens)

    def _run(self, stage: str, count: int, max_tokens: int) -> Spread:
        """Times the candidate against plain decoding for about `count` rounds, and returns its speedup.

        The prompts are repeated if there are fewer than that.
        """
        with (
            InstrumentedGenerator(self.bundle.folder, threads=self._trial.threads) as generator,
            self._progress(f"{stage}: {self.candidate.name}") as report,
        ):
            cases = [encode_case(generator, question) for question in self._questions][
                :count
            ]  # a bad one shows at once
            rounds = play_rounds(
                generator, cases, [OFF, _AUTO], count // len(cases), {"max_tokens": max_tokens}, report
            )
        figures = summarize(rounds, _AUTO)
        accepted = sum(figures.by_source.get(source, Tally()).accepted for source in NEURAL_SOURCES)
        self.candidate.from_model = accepted / figures.new_tokens
        stats = [answer.result.stats for played in rounds for answer in played.answers.values()]
        longer = self._trial.max_tokens / max_tokens
        self.round_seconds = sum(each.prefill_seconds + longer * each.decode_seconds for each in stats) / len(rounds)
        return figures.speedup
