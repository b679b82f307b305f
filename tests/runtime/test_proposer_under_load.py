"""Drafting under load, on simulated costs. Nothing here depends on real time."""

import dataclasses
from contextlib import nullcontext
from random import Random

import pytest

from foredraft import Generator
from foredraft.engines.registry import BACKENDS
from foredraft.runtime.speculation import proposer
from support import ScriptedBackend, pipeline, together

TOKENS = 120


def following(tokens):
    """Only the draft model can guess it."""
    return Random(f"{tokens[0]} {len(tokens)} {tokens[-1]}").randrange(100, 270)


def mostly_right(tokens):
    return following(tokens) if Random(f"{tokens[0]} {len(tokens)}").random() < 0.75 else 99, 7


class TimedBackend(ScriptedBackend):
    def __init__(self, script, cost, clock, per_pass):
        super().__init__(script, 384, sequences=8)
        self.per_pass, self._cost, self._clock = per_pass, cost, clock

    def forward(self, passes):
        self._clock[0] += self._cost(len(passes), sum(len(part.tokens) for part in passes.values()))
        return super().forward(passes)


@pytest.fixture
def gain(bundles, monkeypatch):
    """`auto`'s throughput against `off`'s, and its drafted tokens for each new one."""

    def measure(clients, target_cost, draft_cost, first_burst=False):
        clock = [0.0]
        models = {
            "target": TimedBackend(following, target_cost, clock, 8),
            "draft": TimedBackend(mostly_right, lambda _, rows: draft_cost * (1 + rows / 8), clock, 1),
        }
        kind = dataclasses.replace(BACKENDS["cpu"], open=lambda *_: nullcontext(models))
        monkeypatch.setitem(BACKENDS, "cpu", kind)
        generator, seconds = Generator(bundles["fp32"], cache_tokens=2000), {}
        pipeline(generator).decode_with(models, clock=lambda: clock[0])
        for first, speculate in ((10, "auto"), (20, "off"), (30, "auto"))[: 2 if first_burst else 3]:
            started, options = clock[0], {"max_tokens": TOKENS, "speculate": speculate}
            results = together(generator, [([first + client, *range(40, 80)], options) for client in range(clients)])
            seconds[speculate] = clock[0] - started
        return seconds["off"] / seconds["auto"], sum(r.stats.drafted for r in results) / (clients * TOKENS)

    return measure


def like_a_cpu(requests, rows):
    return 50 + 4 * requests + 5 * rows


def test_drafting_helps_a_lone_user_and_yields_as_the_batch_fills(gain):
    gains, drafted = zip(*(gain(clients, like_a_cpu, 7) for clients in (1, 2, 4, 8)), strict=True)
    assert gains[0] > 1.4 and gains[1] > 1.15 and min(gains) > 0.97
    assert drafted[3] < drafted[0] / 3


@pytest.mark.matrix(quick="-3$")
@pytest.mark.parametrize("clients", [3, 4, 6])
@pytest.mark.parametrize("row", [4, 8, 11])
def test_a_burst_is_not_slowed_where_drafting_about_breaks_even(gain, clients, row):
    assert gain(clients, lambda requests, rows: 50 + 4 * requests + row * rows, 7)[0] > 0.97


@pytest.mark.parametrize("clients", [2, 4, 8])
def test_where_every_row_costs_in_full_a_batch_hardly_drafts(gain, clients):
    ratio, drafted = gain(clients, lambda requests, rows: 2 + 10 * rows, 2)
    assert ratio > 0.97 and drafted < 0.1


def test_a_new_generator_s_first_burst_learns_from_its_prompts_that_rows_are_dear(gain):
    assert gain(8, lambda requests, rows: max(28, 4 * rows), 3, first_burst=True)[0] > 0.99


def test_where_rows_are_free_a_full_batch_still_drafts(gain):
    assert gain(8, lambda requests, rows: 10 + 0.02 * rows, 0.05)[0] > 1.5


def test_a_lone_request_drafts_at_once_after_a_burst_in_which_choosing_drafts_cost_too_much(bundles, monkeypatch):
    """As on a fast GPU, where Python's time for eight drafts is more than a pass's."""
    clock = [0.0]
    models = {"target": TimedBackend(lambda tokens: 100 + len(tokens) % 7, lambda requests, rows: 1, clock, 8)}
    kind = dataclasses.replace(BACKENDS["cpu"], open=lambda *_: nullcontext(models))
    monkeypatch.setitem(BACKENDS, "cpu", kind)

    def dear(*arguments, grow=proposer.likeliest_nodes):
        clock[0] += 0.15
        return grow(*arguments)

    monkeypatch.setattr(proposer, "likeliest_nodes", dear)
    with Generator(bundles["fp32"], cache_tokens=2000) as generator:
        pipeline(generator).decode_with(models, clock=lambda: clock[0])
        together(generator, [([10 + client], {"max_tokens": 12}) for client in range(8)])
        assert generator.generate([5], max_tokens=TOKENS).stats.target_steps < TOKENS / 2
