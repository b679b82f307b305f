"""Continuous batching for the teacher: every pass is full, and a text that ends makes room for the next at once.

This is a loop of its own, and no `Generator`, because that spends more Python time on a token than a GPU spends on
computing it. Here one draw serves the whole pass, and nothing is drafted, decoded or streamed.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...engines.backend import Scores
from .teacher import Teacher

_CHOICES = 40  # of the likeliest tokens, which are all that is sampled from
_BANNED = -1e9


class Job(NamedTuple):
    """Tokens for the target to continue."""

    number: int  # which seeds its draws, so that they don't depend on the other jobs
    ids: list[int]
    max_tokens: int
    temperature: float
    held_out: bool = False
    min_tokens: int = 0  # before which it draws no end token, and none of `stop_tokens`
    stop_tokens: Collection[int] = ()
    # For a job that writes a prompt: takes the new tokens, and returns the job that answers them.
    then: Callable[[list[int]], "Job | None"] | None = None


class Finished(NamedTuple):
    job: Job
    tokens: list[int]  # prompt and answer
    # The teacher's sequence, which has the states of all tokens but the last until the next text is asked for.
    seq_id: int


@dataclass(slots=True)
class _Running:
    job: Job
    tokens: list[int]
    cached: int
    draws: list[float]  # uniform, one for each new token


def answer(
    teacher: Teacher, jobs: Iterator[Job], end_tokens: Collection[int], go_on: Callable[[], bool]
) -> Iterator[Finished]:
    """Has the teacher run the `jobs`, and yields each answer as it ends.

    Once `go_on()` is false, the answers that have begun are yielded as they are.
    """
    running: dict[int, _Running] = {}  # by sequence

    def start(seq_id: int, job: Job | None) -> None:
        running.pop(seq_id, None)
        if job := job or next(jobs, None):
            draws = np.random.default_rng([job.number, job.then is None]).random(job.max_tokens).tolist()
            running[seq_id] = _Running(job, list(job.ids), teacher.roll_back(seq_id, job.ids), draws)

    for seq_id in range(teacher.sequences):
        start(seq_id, None)
    while running and go_on():
        chunks = _plan_pass(running, teacher.rows, teacher.limits.widest_prefill)
        scores = teacher.extend(chunks)
        for seq_id, chunk in chunks.items():
            running[seq_id].cached += len(chunk)
        ready = {seq_id: text for seq_id in chunks if (text := running[seq_id]).cached == len(text.tokens)}
        drawn = _draw([*ready.values()], [scores[seq_id] for seq_id in ready], end_tokens) if ready else []
        for (seq_id, text), token in zip(ready.items(), drawn, strict=True):
            job = text.job
            text.tokens.append(token)
            if token in end_tokens or token in job.stop_tokens or len(text.tokens) == len(job.ids) + job.max_tokens:
                if not job.then:
                    yield Finished(job, text.tokens, seq_id)
                start(seq_id, job.then and job.then(text.tokens[len(job.ids) :]))
    for seq_id, text in running.items():
        if not text.job.then and len(text.tokens) > len(text.job.ids):
            yield Finished(text.job, text.tokens, seq_id)


def _plan_pass(running: dict[int, _Running], rows: int, widest_prefill: int) -> dict[int, list[int]]:
    """Chooses each sequence's tokens for the next pass, up to `rows` in all: prompts first, then the oldest answers.

    A prompt's chunk that is wider than `rows` gets a pass to itself.
    """
    chunks: dict[int, list[int]] = {}
    room = rows
    for seq_id, text in sorted(running.items(), key=lambda pair: pair[1].cached == len(pair[1].tokens) - 1):
        chunk = text.tokens[text.cached : text.cached + widest_prefill]
        if len(chunk) > rows:
            return {seq_id: chunk}
        chunks[seq_id] = chunk[:room]
        if (room := room - len(chunk)) <= 0:
            break
    return chunks


def _draw(texts: Sequence[_Running], scores: Sequence[Scores], end_tokens: Collection[int]) -> list[int]:
    ids = np.concatenate([each.top_ids for each in scores])[:, :_CHOICES]
    logits = np.concatenate([each.top_logits for each in scores])[:, :_CHOICES]
    settings = []
    for row, text in enumerate(texts):
        job = text.job
        written = len(text.tokens) - len(job.ids)
        settings.append((job.temperature, text.draws[written]))
        if written < job.min_tokens:
            logits[row, [token in end_tokens or token in job.stop_tokens for token in ids[row].tolist()]] = _BANNED
    temperatures, draws = np.array(settings).T[..., None]
    totals = np.exp((logits - logits.max(1, keepdims=True)) / np.maximum(temperatures, 1e-9)).cumsum(1)
    places = (totals <= draws * (temperatures > 0) * totals[:, -1:]).sum(1)
    tokens: list[int] = ids[np.arange(len(ids)), places].tolist()
    return tokens
