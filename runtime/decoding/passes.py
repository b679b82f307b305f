"""Work that needs passes of a model, written so that several requests can share them.

Such work is a Python generator. It yields each pass that it wants, and is sent the scores. `run` serves one piece of
work, and `run_together` joins what several want into one pass.
"""

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ...engines.backend import Backend, ForwardInput, Scores

Clock = Callable[[], float]

SHORT_PREFILL = 16  # uncached tokens that a guess's own pass can take along: about what one step can leave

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
    """A clock for the work that `run_together` is running. It counts that work's Python and its share of each pass."""

    def __init__(self, real: Clock) -> None:
        self.real = real
        self.behind = 0.0

    def __call__(self) -> float:
        return self.real() - self.behind


def run_together(work: Mapping[_Key, Passes[_Result]], clock: OwnClock) -> dict[_Key, _Result | Exception]:
    """Run several pieces of work with shared passes, and return each one's result or the exception that it raised.

    All must want passes of the same model, each for a sequence of its own.
    """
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
        """Run one pass for all of `asked`, and resume each with its scores. False if a pass of several failed.

        Scores are valid only until the next pass, so each piece of work is resumed before that.
        """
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
        if not serve(asked):  # run each alone, to find which one is at fault
            for key, own in asked.items():
                serve({key: own})
    return {key: results[key] for key in work}
