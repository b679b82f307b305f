"""Work that needs passes of a model, written so that several requests can share them.

Such work is a Python generator. It yields each pass that it wants, and is sent the scores. `run` serves one piece of
work, and `run_together` joins what several want into one pass.
"""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ...engines.backend import Backend, ForwardInput, Scores

Clock = Callable[[], float]

SHORT_PREFILL = 16  # tokens: about what one step can leave uncached. A guess's own pass takes so many

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")


class Wanted(NamedTuple):
    model: Backend
    seq_id: int
    part: ForwardInput


Passes = Generator[Wanted, Scores, _Result]


def run(work: Passes[_Result]) -> _Result:
    try:
        wanted = next(work)
        while True:
            try:
                scores = wanted.model.forward({wanted.seq_id: wanted.part})[wanted.seq_id]
            except Exception as error:
                wanted = work.throw(error)
            else:
                wanted = work.send(scores)
    except StopIteration as end:
        result: _Result = end.value
        return result


class OwnClock:
    """The time of whichever work `run_together` is running: its own Python, and its share of each pass."""

    def __init__(self, real: Clock) -> None:
        self.real = real
        self.behind = 0.0

    def __call__(self) -> float:
        return self.real() - self.behind


def run_together(work: Mapping[_Key, Passes[_Result]], clock: OwnClock) -> dict[_Key, _Result | Exception]:
    """Each one's result, or what it raised. All want passes of the same model, each for a sequence of its own."""
    if len(work) > 1:
        return _run_several(work, clock)
    try:
        return {key: run(alone) for key, alone in work.items()}
    except Exception as error:
        return dict.fromkeys(work, error)


def _run_several(work: Mapping[_Key, Passes[_Result]], clock: OwnClock) -> dict[_Key, _Result | Exception]:
    results: dict[_Key, _Result | Exception] = {}
    waiting: dict[_Key, tuple[Wanted, float]] = {}  # with its own time when it asked

    def resume(key: _Key, now: float, given: Any) -> None:
        clock.behind = clock.real() - now
        try:
            wanted = work[key].throw(given) if isinstance(given, Exception) else work[key].send(given)
            waiting[key] = wanted, clock()
        except StopIteration as end:
            results[key] = end.value
        except Exception as error:
            results[key] = error

    def serve(asked: dict[_Key, tuple[Wanted, float]]) -> bool:
        """False if a pass of several failed. Scores last only until the next pass, so each is used before that."""
        model = next(iter(asked.values()))[0].model
        started = clock.real()
        try:
            scores = model.forward({wanted.seq_id: wanted.part for wanted, _ in asked.values()})
        except Exception as error:
            if len(asked) > 1:
                return False
            ((key, (_, then)),) = asked.items()
            resume(key, then, error)
            return True
        share = (clock.real() - started) / len(asked)
        for key, (wanted, then) in asked.items():
            resume(key, then + share, scores[wanted.seq_id])
        return True

    for key in work:
        resume(key, 0.0, None)
    while waiting:
        # A prefill goes first and alone, since the others would wait for it and be charged for it.
        prefilling = [
            key
            for key, (wanted, _) in waiting.items()
            if len(wanted.part.tokens) - wanted.part.num_guesses > SHORT_PREFILL
        ]
        per_pass = next(iter(waiting.values()))[0].model.per_pass
        asked = {key: waiting.pop(key) for key in prefilling[:1] or list(waiting)[:per_pass]}
        if not serve(asked):  # whose fault that is shows when each runs alone
            for key, own in asked.items():
                serve({key: own})
    return {key: results[key] for key in work}
