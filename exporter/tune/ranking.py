"""The candidates' figures, and which one wins. Importable without the `export` extra."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...engines.bundle.memory_plan import format_bytes
from ...runtime.diagnostics.bench.metrics import Spread

LEAST_GAIN = 0.05  # over no draft model. A smaller one is within the noise


@dataclass
class Candidate:
    draft: str | None
    precision: str | None  # the draft's
    memory: int  # bytes for the whole bundle, with the context full
    left_out: str | None = None  # why it was not measured
    # Decoding speed against plain decoding:
    heat: Spread | None = None
    final: Spread | None = None
    from_model: float = 0.0  # the share of the output that the draft model guessed

    @property
    def name(self) -> str:
        return "no draft model" if self.draft is None else f"{self.draft} in {self.precision}"

    @property
    def speedup(self) -> float:
        measured = self.final or self.heat
        return measured.value if measured else 0.0


@dataclass(frozen=True)
class Ranking:
    bundle: str
    winner: Candidate
    verdict: str
    candidates: list[Candidate]  # fastest first


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Figures of the final and of the heats don't compare, so the finalists come first."""
    return sorted(candidates, key=lambda candidate: (candidate.final is None, -candidate.speedup))


def choose(alone: Candidate, drafts: Iterable[Candidate]) -> tuple[Candidate, str]:
    """The winner, and why."""
    finalists = ranked(draft for draft in drafts if draft.final)
    if not finalists:
        return alone, "No draft fits beside the target, so the bundle has none. A shorter `--context` would make room."

    def gain(draft: Candidate) -> str:
        return (
            f"{draft.name} decodes at {draft.speedup / alone.speedup:.2f}x the speed of no draft model, for "
            f"{format_bytes(draft.memory - alone.memory)} more, and guessed {draft.from_model:.0%} of the text"
        )

    for draft in finalists:
        # One that guessed next to nothing can't have gained much, whatever the clock says.
        if draft.speedup >= alone.speedup * (1 + LEAST_GAIN) and draft.from_model >= LEAST_GAIN:
            return draft, f"The winner: {gain(draft)}."
    return alone, (
        f"No draft is worth its memory, so the bundle has none. A draft must gain {LEAST_GAIN:.0%} by its own guesses. "
        f"The best: {gain(finalists[0])}."
    )
