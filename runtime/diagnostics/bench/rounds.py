"""A round is one prompt, answered in every setting in turn, so that all meet the same state of the machine."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..instrumented import Answer, InstrumentedGenerator
from ..workload import Case

_WARM_UP_TOKENS = 24


@dataclass(frozen=True)
class Setting:
    speculate: str
    accept: str = "exact"

    @property
    def name(self) -> str:
        return self.speculate if self.accept == "exact" else f"{self.speculate}, {self.accept}"

    def options(self, shared: Mapping[str, object]) -> dict[str, object]:
        """Under `exact` a seed gives every setting the same text. Under the others it would fix the drafts."""
        seed = 0 if shared.get("seed") is None and self.accept == "exact" else shared.get("seed")
        return {**shared, "speculate": self.speculate, "accept": self.accept, "seed": seed}


OFF = Setting("off")


@dataclass(frozen=True)
class Round:
    task: str
    repeat: int
    answers: dict[Setting, Answer]


def play_rounds(
    generator: InstrumentedGenerator,
    cases: Sequence[Case],
    settings: Sequence[Setting],
    repeats: int,
    options: Mapping[str, object],
    report: Callable[[float], None],
) -> list[Round]:
    """Each answer starts from empty caches, and from a `recycle` that has not seen it."""
    shortest = min((case.ids for case in cases), key=len)
    for setting in settings:  # the first passes allocate, compile, and touch the weights
        generator.forget()
        generator.generate(shortest, **setting.options(options) | {"max_tokens": _WARM_UP_TOKENS, "min_tokens": 0})
    rounds: list[Round] = []
    for repeat, (index, case) in itertools.product(range(repeats), enumerate(cases)):
        first = (repeat + index) % len(settings)
        answers = {}
        for setting in [*settings[first:], *settings[:first]]:
            generator.forget()
            answers[setting] = generator.record(case.ids, **setting.options(options))
            report((len(rounds) + len(answers) / len(settings)) / (repeats * len(cases)))
        rounds.append(Round(case.task, repeat, answers))
    return rounds
