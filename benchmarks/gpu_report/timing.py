"""Timing one backend: its load and first answer, single passes, and then whole answers in turn with the peer's."""

import itertools
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import numpy as np

from foredraft.engines.backend import Backend, ForwardInput
from foredraft.runtime.diagnostics.bench.forward_latency import time_passes
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.diagnostics.workload import Case, built_in_questions, encode_case, tasks_in_turn
from foredraft.runtime.options import NEURAL_SOURCES

from .bandwidth import measure_bandwidth, weight_bytes
from .findings import Findings
from .peer import Peer, PeerError, chosen_options
from .settings import Settings

MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
}
STANDARD = ", on standard operators"  # after a role
_CACHED = (128, 1024, 1792)
_PROMPT_TOKENS = (128, 1792)
_PROMPT_REPEATS = 5
_WIDEST = 16  # of `time_passes`
_PASS_REPEATS = 9
_FIRST_ROUNDS = 6  # one for each task
_FIRST_TOKENS = 30
_RANDOM_PROMPT_TOKENS = 64


def time_backend(settings: Settings, backend: str, simulated: bool, findings: Findings) -> None:
    try:
        findings.add(bandwidth={"bytes_a_second": measure_bandwidth(backend, simulated)})
    except Exception as error:  # onnxruntime's share no base class, and the times are worth having without a floor
        findings.add(bandwidth={"message": str(error)})
    started = time.perf_counter()
    with InstrumentedGenerator(settings.folder_of(backend)) as bench, ExitStack() as others:
        findings.add(load_seconds=time.perf_counter() - started)
        slowest = SlowestPass(bench.lend_backends())
        findings.add(first_answer=_first_answer(bench, settings))
        room = min(model.limits.context for model in bench.lend_backends().values()) - _WIDEST
        shortest, *longer = sorted({min(count, room) for count in _CACHED})
        repeats = 1 if simulated else _PASS_REPEATS
        executions = _executions(bench.lend_backends())
        benches = {"": bench}
        if bench.bundle.manifest.target.geometry.paging:
            with mock.patch.dict(os.environ, FOREDRAFT_KERNELS="off"):
                benches[STANDARD] = others.enter_context(InstrumentedGenerator(settings.folder_of(backend)))

        # What the goals need comes first, since the time may run out.
        passes = _time_passes(benches, shortest, repeats)
        findings.add(passes=passes, executions=executions)
        with closing(_Answers(bench, settings, findings)) as answers:
            answers.warm_up()
            answers.play_until(min(settings.rounds, _FIRST_ROUNDS))
            findings.add(slowest_pass=slowest.seconds)
            for cached in longer:
                passes += _time_passes(benches, cached, repeats)
                findings.add(passes=passes)
            answers.time_prompts(sorted({min(count, room) for count in _PROMPT_TOKENS}), min(repeats, _PROMPT_REPEATS))
            answers.play_until(settings.rounds)
            findings.add(slowest_pass=slowest.seconds)


class SlowestPass:
    """Watches every pass of these models. The slowest is the longest that a request waited for a new shape."""

    def __init__(self, models: Mapping[str, Backend]) -> None:
        self.seconds = 0.0
        for model in models.values():
            model.forward = partial(self._timed, model.forward)

    def _timed(self, forward: Callable[[Any], Any], passes: Any) -> Any:
        started = time.perf_counter()
        scores = forward(passes)
        self.seconds = max(self.seconds, time.perf_counter() - started)
        return scores


def _first_answer(bench: InstrumentedGenerator, settings: Settings) -> dict[str, float]:
    """Tokens a second of a new generator's first answer, and of the same one when all its shapes have run."""
    (case,) = cases_for(bench, settings, 1)
    rates = []
    for _ in range(3):
        bench.forget()
        stats = bench.generate(
            case.ids, max_tokens=min(_FIRST_TOKENS, settings.tokens), ignore_eos=True, temperature=0
        ).stats
        rates.append((stats.new_tokens - 1) / stats.decode_seconds)
    return {"first": rates[0], "warm": rates[-1]}


def _time_passes(benches: Mapping[str, InstrumentedGenerator], cached: int, repeats: int) -> list[dict[str, Any]]:
    """For each model of each, interleaved: seconds by rows, and the bytes that one pass must read."""
    models = {role + kind: model for kind, bench in benches.items() for role, model in bench.lend_backends().items()}
    (costs,) = time_passes(models, [cached], repeats)
    return [
        {
            "role": role + kind,
            "cached": cached,
            "bytes": weight_bytes(bench.bundle.folder / graph.graph) + cached * graph.geometry.slot_bytes,
            "seconds": costs[role + kind],
        }
        for kind, bench in benches.items()
        for role, graph in bench.bundle.manifest.graphs.items()
    ]


def _executions(models: Mapping[str, Backend]) -> list[dict[str, Any]]:
    """How each model runs a pass of one row and a wide one, once their shapes are warm."""
    found = []
    for (role, model), rows in itertools.product(models.items(), (1, _WIDEST)):
        for _ in range(3):
            model.forward({0: ForwardInput.chain(0, [0] * rows, rows)})
        found.append({"role": role, "rows": rows, **asdict(model.last_pass())})
        model.commit(0, 0, range(rows))
    return found


class _Answers:
    """A round is one prompt, answered in every way in turn, so that all meet the same state of the machine."""

    def __init__(self, bench: InstrumentedGenerator, settings: Settings, findings: Findings) -> None:
        self._bench = bench
        self._settings = settings
        self._findings = findings
        self._ways = ["off", "auto", *(source for source in bench.sources if source in NEURAL_SOURCES)]
        self._cases = cases_for(bench, settings, _FIRST_ROUNDS)
        self._played: list[dict[str, Any]] = []
        self._peer = None
        if (options := chosen_options(settings)) is not None:
            self._peer = Peer(settings, options)
            self._ways.append("peer")

    def warm_up(self) -> None:
        """Answer the shortest prompt and the longest, since the first passes of a shape allocate and compile."""
        by_length = {len(case.ids): case for case in self._cases}
        for length in {min(by_length), max(by_length)}:
            self._round(by_length[length], 0)

    def play_until(self, rounds: int) -> None:
        for number in range(len(self._played) // len(MODES), rounds):
            self._played += self._round(self._cases[number % len(self._cases)], number)
            self._findings.add(rounds=self._played)

    def time_prompts(self, lengths: list[int], repeats: int) -> None:
        """Median seconds to the first token, with nothing cached."""
        ids = list(itertools.islice(itertools.cycle(self._cases[0].ids), max(lengths)))
        found = []
        for length in lengths:
            seconds: dict[str, list[float]] = {"off": [], "peer": []}
            for _, way in itertools.product(range(repeats), seconds):
                if answer := self._answer(way, Case("prompt", ids[:length]), MODES["greedy"], 0, tokens=2):
                    seconds[way].append(answer["prefill"])
            found.append({"tokens": length, "seconds": {way: median(each) for way, each in seconds.items() if each}})
        self._findings.add(prompts=found)

    def close(self) -> None:
        if self._peer:
            self._peer.close()

    def _round(self, case: Case, number: int) -> list[dict[str, Any]]:
        """One entry for each of `MODES`."""
        first = number % len(self._ways)
        played = []
        for mode, options in MODES.items():
            answers = {way: self._answer(way, case, options, number) for way in self._ways[first:] + self._ways[:first]}
            answers = {way: answer for way, answer in answers.items() if answer}
            plain = answers["off"]["ids"]
            for answer in answers.values():
                ids = answer.pop("ids")
                if ids[-1] == -1:  # the peer doesn't say which end token it chose
                    ids[-1] = plain[-1]
                answer.update(tokens=len(ids) - 1, same=ids == plain)  # the first token comes from the prefill
            played.append({"task": case.task, "mode": mode, "answers": answers})
        return played

    def _answer(
        self, way: str, case: Case, options: dict[str, Any], seed: int, tokens: int = 0
    ) -> dict[str, Any] | None:
        """None if the peer has failed."""
        tokens = min(tokens or self._settings.tokens, self._bench.target.limits.context - len(case.ids))
        if way != "peer":
            self._bench.forget()
            result = self._bench.generate(case.ids, speculate=way, max_tokens=tokens, seed=seed, **options)
            stats = result.stats
            times = {"prefill": stats.prefill_seconds, "decode": stats.decode_seconds}
            return {"ids": result.token_ids, "steps": stats.target_steps} | times
        try:
            return self._peer and self._peer.answer(case.ids, tokens, options)
        except PeerError as error:
            self._findings.add(peer={"message": str(error)})
            self._peer = None
            return None


def cases_for(bench: InstrumentedGenerator, settings: Settings, count: int) -> list[Case]:
    """Built-in prompts, the tasks in turn. Random weights read no text, and get random tokens."""
    if settings.checkpoint:
        return [encode_case(bench, question) for question in tasks_in_turn(built_in_questions())[:count]]
    size = (count, _RANDOM_PROMPT_TOKENS)
    prompts = np.random.default_rng(0).integers(bench.target.limits.vocabulary, size=size).tolist()
    return [Case(f"prompt {number}", ids) for number, ids in enumerate(prompts, 1)]
