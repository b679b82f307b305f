"""From rounds to the figures of one setting."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from ....errors import ForedraftError
from ...decoding.draft import Step
from ...results import Stats
from .rounds import OFF, Round, Setting

_Rate = Callable[[Sequence[Stats]], float]


@dataclass(frozen=True)
class Spread:
    value: float
    low: float
    high: float
    answers: int  # how many answers it rests on, each timed beside an answer of `off`


@dataclass
class Tally:
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Figures:
    """The measured figures of one setting. Ratios are against `off`, and docs/measuring.md defines each figure."""

    name: str
    speculate: str
    accept: str
    lossless: bool
    new_tokens: int
    tokens_per_second: float
    speedup: Spread
    end_to_end: Spread
    by_task: dict[str, Spread]
    first_token_seconds: float
    tokens_per_step: float
    by_position: list[Tally]
    by_source: dict[str, Tally]
    changed_answers: int
    log_likelihood: float | None = None


def summarize(rounds: Sequence[Round], setting: Setting) -> Figures:
    answers = [played.answers[setting] for played in rounds]
    stats = [answer.result.stats for answer in answers]
    steps = [step for answer in answers for step in answer.steps]
    # An answer of one token has no decoding to time.
    timed = [r for r in rounds if all(r.answers[each].result.stats.target_steps for each in (setting, OFF))]
    if not timed:
        raise ForedraftError(
            "No answer was longer than one token, so there was no decoding to time. Use other `--prompts`, or leave "
            "out `--stop`."
        )
    by_task = _by_task(timed, setting, _decode_rate)
    return Figures(
        name=setting.name,
        speculate=setting.speculate,
        accept=setting.accept,
        lossless=stats[0].lossless,
        new_tokens=sum(each.new_tokens for each in stats),
        tokens_per_second=_decode_rate(stats),
        speedup=over_tasks(by_task.values()),
        end_to_end=over_tasks(_by_task(timed, setting, _whole_rate).values()),
        by_task=by_task,
        first_token_seconds=median(each.prefill_seconds for each in stats),
        tokens_per_step=sum(each.new_tokens - 1 for each in stats) / sum(each.target_steps for each in stats),
        by_position=_by_position(steps),
        by_source=_by_source(steps),
        changed_answers=sum(r.answers[setting].result.token_ids != r.answers[OFF].result.token_ids for r in rounds),
    )


def over_tasks(tasks: Iterable[Spread]) -> Spread:
    """Return the geometric mean of the tasks' values, with their range. A lone task keeps its answers' range."""
    first, *others = tasks
    values = [first.value, *(task.value for task in others)]
    answers = first.answers + sum(task.answers for task in others)
    return Spread(geometric_mean(values), min(values), max(values), answers) if others else first


def _decode_rate(stats: Sequence[Stats]) -> float:
    return sum(each.new_tokens - 1 for each in stats) / sum(each.decode_seconds for each in stats)


def _whole_rate(stats: Sequence[Stats]) -> float:
    return sum(each.new_tokens for each in stats) / sum(each.prefill_seconds + each.decode_seconds for each in stats)


def _by_task(rounds: Sequence[Round], setting: Setting, rate: _Rate) -> dict[str, Spread]:
    """Return each task's ratio of `rate` to that of `off`: the median over repeats, with single answers' range."""

    def ratio(some: Sequence[Round]) -> float:
        ours, plain = (rate([played.answers[each].result.stats for played in some]) for each in (setting, OFF))
        return ours / plain

    tasks: dict[str, dict[int, list[Round]]] = defaultdict(lambda: defaultdict(list))
    for played in rounds:
        tasks[played.task][played.repeat].append(played)
    spreads = {}
    for task, repeats in tasks.items():
        singles = [ratio([played]) for some in repeats.values() for played in some]
        spreads[task] = Spread(median(map(ratio, repeats.values())), min(singles), max(singles), len(singles))
    return spreads


def _by_position(steps: Iterable[Step]) -> list[Tally]:
    """Count the drafted and accepted guesses at each depth of a draft.

    A step counts at a depth if it has a guess there, and all guesses before it were accepted.
    """
    tallies: list[Tally] = []
    for step in steps:
        for position, parent in enumerate([-1, *step.accepted][: len(step.tokens)]):
            if parent in step.draft.parents:
                tallies += [Tally()] * (position == len(tallies))
                tallies[position].drafted += 1
                tallies[position].accepted += position < len(step.accepted)
    return tallies


def _by_source(steps: Iterable[Step]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = defaultdict(Tally)
    for step in steps:
        for node, source in enumerate(step.sources):
            tallies[source].drafted += 1
            tallies[source].accepted += node in step.accepted
    return dict(sorted(tallies.items()))
