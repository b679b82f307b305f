"""Draft lengths, on simulated costs. Nothing here depends on real time."""

import math
import zlib
from collections import Counter

import numpy as np
import pytest

from foredraft.runtime.speculation.estimators import CostCurve
from support import BOS, EOS, SimulatedClock, backends_of, sequence_of

TOKENS = 300
STEPPED = [73, 80, 89, 95, 140, 146, 152, 158, 205, 211, 217, 223]  # a kernel that takes four rows at a time


def counting(tokens):
    """Follows from the length, and leads nowhere after a wrong guess. So only the draft model can guess it."""
    before, own = (100 + zlib.crc32(b"%d" % n) * 2654435761 // 2**20 % 170 for n in (len(tokens) - 1, len(tokens)))
    return own if tokens[-1] < 98 or tokens[-1] == before else 98


def useless(tokens):
    return 99


def unsure_when_wrong(tokens):
    return (99, 0.5) if np.random.default_rng(len(tokens)).random() < 0.3 else counting(tokens)


def stepped(rows):
    return STEPPED[min(rows, len(STEPPED)) - 1]


def timed(generator, clock, **options):
    started = clock.now
    clock.widths.clear()
    sequence_of(generator).proposer.forget()  # or it would know the answer from the last call
    result = generator.generate([BOS], max_tokens=TOKENS, **options)
    assert result.token_ids == [counting([0] * (1 + index)) for index in range(TOKENS)]
    return clock.now - started


@pytest.mark.parametrize(
    ("draft", "target_cost", "draft_cost"),
    [
        (counting, stepped, lambda rows: 80 + rows),  # always right, but dearer than the target
        (counting, lambda rows: 73 * rows, lambda rows: 10),  # always right, but rows are not cheap
        (useless, stepped, lambda rows: 10 + rows),
    ],
    ids=["slow draft", "steep curve", "useless draft"],
)
def test_auto_stops_drafting_where_it_does_not_pay(scripted, draft, target_cost, draft_cost):
    generator = scripted(counting, draft)
    clock = SimulatedClock(generator, target_cost, draft_cost)
    first, second = timed(generator, clock), timed(generator, clock)
    assert clock.widths.count(1) > 0.9 * TOKENS
    plain = timed(generator, clock, speculate="off")
    assert plain / first > 0.95 and plain / second > 0.97


def test_compiling_for_a_new_width_does_not_count_against_drafting(scripted):
    generator = scripted(counting)
    clock = SimulatedClock(generator, lambda rows: 10 + 0.1 * rows, lambda rows: 1)
    for backend in backends_of(generator):

        def forward(passes, forward=backend.forward, compiled=set()):  # noqa: B006
            scores, tokens = forward(passes)[0], passes[0].tokens
            scores.cold = len(tokens) not in compiled
            compiled.add(len(tokens))
            clock.now += 5000 * scores.cold
            return {0: scores}

        backend.forward = forward
    timed(generator, clock)
    assert len(clock.widths) < TOKENS / 4


@pytest.mark.parametrize("stalled", [{"guess": 1}, {"guess": 2}, {"prefill": 1}], ids=str)
def test_a_drafters_slow_first_passes_do_not_keep_it_from_being_used(scripted, stalled):
    left = Counter(stalled)

    def draft_cost(rows):
        kind = "prefill" if rows > 40 else "guess" if rows < 10 else None
        left[kind] -= 1
        return 6 + rows + 9000 * (left[kind] >= 0)

    generator = scripted(counting)
    SimulatedClock(generator, stepped, draft_cost)
    for first in (5, 6):
        sequence_of(generator).proposer.forget()
        assert generator.generate([first, *[BOS] * 150], max_tokens=100).stats.target_steps < 50
    assert not +left


@pytest.mark.parametrize("fault", ["wrong", "slow"])
def test_auto_takes_drafting_up_again_when_it_pays(scripted, fault):
    cured = False
    generator = scripted(
        counting, lambda tokens: useless(tokens) if fault == "wrong" and not cured else counting(tokens)
    )
    clock = SimulatedClock(generator, stepped, lambda rows: 100 if fault == "slow" and not cured else 8)
    timed(generator, clock)
    assert clock.widths[-100:].count(1) > 90
    cured = True
    for _ in range(3):  # the last probe of a slow draft is still being paid off
        timed(generator, clock)
    assert timed(generator, clock, speculate="off") / timed(generator, clock) > 2


def test_a_repeated_answer_does_not_keep_the_draft_model_from_the_next_prompt(scripted):
    generator = scripted(counting)
    clock = SimulatedClock(generator, stepped, lambda rows: 6 + 2 * rows)
    generator.generate(
        [BOS], max_tokens=24, temperature=0.1
    )  # which teaches `recycle`, but not the greedy acceptance model
    generator.generate([BOS], max_tokens=24)
    seconds = {}
    for first, speculate in enumerate(("off", "auto"), 5):
        started = clock.now
        generator.generate([first, *[BOS] * 150], max_tokens=200, speculate=speculate)
        seconds[speculate] = clock.now - started
    assert seconds["off"] / seconds["auto"] > 1.4
    assert min(clock.widths[-5:]) > 1  # it ends with the model drafting


def test_a_named_source_drafts_at_every_step_even_at_a_loss(scripted):
    generator = scripted(counting, useless)
    clock = SimulatedClock(generator, stepped, lambda rows: 100)
    timed(generator, clock, speculate="model")
    assert min(clock.widths[1:-1]) == 2  # the first pass is the prefill, and the last has room for one token
    assert set(clock.widths[50:-1]) == {2}


def test_a_fixed_length_is_used_at_every_step(scripted):
    generator = scripted(counting, unsure_when_wrong)
    clock = SimulatedClock(generator, stepped, lambda rows: 100)
    timed(generator, clock, draft_tokens=4)
    assert set(clock.widths[1:-4]) == {5}


@pytest.mark.matrix(quick="0.15-auto")
@pytest.mark.parametrize("speculate", ["model", "auto"])
@pytest.mark.parametrize("noise", [0, 0.15])
def test_choosing_the_length_beats_every_fixed_length(scripted, speculate, noise):
    random = np.random.default_rng(0)
    generator = scripted(counting, unsure_when_wrong)
    clock = SimulatedClock(generator, lambda rows: stepped(rows) * random.lognormal(0, noise), lambda rows: 11)
    chosen = timed(generator, clock, speculate=speculate)
    assert len(set(clock.widths)) > 3
    assert chosen < min(timed(generator, clock, draft_tokens=length) for length in range(9))


def test_drafts_are_shorter_where_a_wide_pass_reads_more_experts(scripted):
    def with_experts(rows):  # 8 of 64 for each row, which are 70% of a plain step
        return 30 + 70 * 8 * (1 - (7 / 8) ** rows)

    widths = []
    for target_cost in (lambda rows: 100 + rows, with_experts):
        generator = scripted(counting, unsure_when_wrong)
        clock = SimulatedClock(generator, target_cost, lambda rows: 2)
        timed(generator, clock)
        auto = timed(generator, clock)
        widths.append(np.mean(clock.widths))
    assert widths[1] < 0.8 * widths[0]
    assert auto < min(timed(generator, clock, draft_tokens=length) for length in (0, 1, 3, 15))


@pytest.mark.matrix(quick="^[01]$")
@pytest.mark.parametrize("seed", range(30))
def test_on_any_device_auto_is_near_the_best_of_plain_and_fixed_lengths(scripted, seed):
    random = np.random.default_rng(seed)
    slope, group, free_rows = random.choice([0.01, 0.1, 0.3, 0.6, 1]), random.choice([1, 2, 4]), random.choice([1, 2])
    draft_cost, accuracy = random.choice([0.03, 0.15, 0.4, 1]), random.choice([0.1, 0.5, 0.8, 1])
    right = random.random(TOKENS + 1) < accuracy
    generator = scripted(counting, lambda tokens: (counting(tokens) if right[len(tokens)] else 99, 7))

    def target_cost(rows):
        return (1 + slope * group * math.ceil(max(rows - free_rows, 0) / group)) * random.lognormal(0, 0.05)

    clock = SimulatedClock(generator, target_cost, lambda rows: draft_cost * (1 + 0.1 * rows))
    timed(generator, clock)
    auto = np.mean([timed(generator, clock) for _ in range(4)])  # probes are paid for over time
    plain, *fixed = (timed(generator, clock, draft_tokens=length) for length in (0, 1, 2, 3, 5, 8))
    assert plain / auto > 0.96 and min(fixed) / auto > 0.85


@pytest.mark.parametrize(("accept", "trims"), [("exact", True), ("rejection", False)])
def test_only_the_exact_rule_leaves_a_drawn_guess_unverified(scripted, accept, trims):
    generator = scripted(counting, unsure_when_wrong)
    draft_passes = []
    SimulatedClock(generator, stepped, lambda rows: draft_passes.append(rows) or 5)
    stats = generator.generate([BOS], max_tokens=TOKENS, speculate="model", temperature=1, accept=accept).stats
    assert (stats.drafted < len(draft_passes)) == trims


def test_the_draft_reads_the_prompt_after_the_first_token_and_makes_one_pass_a_guess(scripted):
    generator = scripted(counting)
    draft_passes = []
    SimulatedClock(generator, stepped, lambda rows: draft_passes.append(rows) or 1)
    stream = generator.stream([BOS] * 100, max_tokens=17, draft_tokens=3)
    next(stream)
    assert draft_passes == []
    list(stream)
    assert draft_passes == [64, 36, 1, 1, 1] + [2, 1, 1] * 3


def test_a_draft_model_reads_a_prompt_only_if_it_will_be_used(scripted):
    def reads_prompt(generator, first, **options):
        draft_rows.clear()
        sequence_of(generator).proposer.forget()  # or it would know the answer from the last call
        generator.generate([first, *[BOS] * 150], **options)
        return sum(draft_rows) > 100

    draft_rows, good, bad = [], scripted(counting), scripted(counting, useless)
    for generator in (good, bad):
        SimulatedClock(generator, stepped, lambda rows: draft_rows.append(rows) or 6 + 2 * rows)
        assert reads_prompt(generator, 5, max_tokens=100)
    assert reads_prompt(good, 6, max_tokens=100)
    assert not reads_prompt(good, 7, max_tokens=4) and not reads_prompt(good, 8, max_tokens=100, speculate="lookup")
    assert sum(reads_prompt(bad, first, max_tokens=100) for first in range(6, 12)) == 0
    assert sum(reads_prompt(bad, first, max_tokens=100) for first in range(12, 32)) in (1, 2)  # probes, saved up for


def test_where_answers_are_short_a_draft_model_reads_a_long_prompt_only_once_one_goes_on(scripted):
    generator = scripted(lambda tokens: EOS if len(tokens) == 205 and tokens[0] < 30 else counting(tokens))
    draft_rows, read_after = [], []
    SimulatedClock(generator, stepped, lambda rows: draft_rows.append(rows) or 6 + 2 * rows)
    for first in range(5, 31):
        draft_rows.clear()
        chunks = generator.stream([first, *[BOS] * 200], max_tokens=150)
        read_after.append(next((step for step, _ in enumerate(chunks) if sum(draft_rows) > 100), None))
        list(chunks)
    assert read_after[0] < 5 and read_after[-4:-1].count(None) >= 2 and 5 < read_after[-1] < 60


def test_a_draft_model_goes_several_tokens_deep_in_a_pass_where_the_model_free_guesses_hold(scripted):
    def phrases(tokens):
        """Four tokens each. Only the draft model knows which comes next, and the end of each is unsure."""
        last = tokens[-1]
        if last < 100 or last % 4 == 3:
            return 100 + 4 * (zlib.crc32(b"%d" % len(tokens)) % 9)
        return {last + 1: 5.0, 97: 4.5, 96: 4.0}

    def seconds_and_passes(in_trees):
        generator, passes = scripted(phrases), []
        clock = SimulatedClock(generator, lambda rows: 10 + 0.1 * rows, lambda rows: passes.append(rows) or 1)
        if not in_trees:
            sequence_of(generator).proposer.neural.tree = None
        generator.generate([BOS], max_tokens=TOKENS)
        return clock.now, len(passes)

    (seconds, passes), (one_by_one, _) = seconds_and_passes(True), seconds_and_passes(False)
    assert seconds < one_by_one and passes < TOKENS / 2


def test_the_draft_model_skips_what_a_long_match_gives_and_has_no_pass_for_catching_up(scripted):
    passage = [counting([0] * length) for length in range(1, 121)]
    generator = scripted(lambda tokens: passage[len(tokens) % 120], lambda tokens: (passage[len(tokens) % 120], 5))
    draft_rows = []
    SimulatedClock(generator, stepped, lambda rows: draft_rows.append(rows) or 20 + rows)
    stats = generator.generate(passage + passage[:30], max_tokens=200).stats
    assert stats.accepted > 160 and len(draft_rows) < stats.drafted / 4


def test_where_rows_are_cheap_a_tree_with_the_models_second_choice_beats_its_chain(scripted):
    def torn(tokens):
        right, wrong = (8, 7.9) if zlib.crc32(b"coin %d" % len(tokens)) % 2 else (7.9, 8)
        return {counting(tokens): right, 99: wrong}

    generator = scripted(counting, torn)
    clock = SimulatedClock(generator, lambda rows: 10 + 0.05 * rows, lambda rows: 0.2)
    assert timed(generator, clock, speculate="model") / timed(generator, clock) > 1.3 and clock.trees > 50


def test_a_tree_is_smaller_where_choosing_its_nodes_takes_longer(scripted):
    def mean_width(seconds):
        generator = scripted(counting, unsure_when_wrong)
        clock = SimulatedClock(generator, lambda rows: 10, lambda rows: 0.5)
        lookup = sequence_of(generator).proposer.drafters["lookup"]

        def slow(*arguments, candidates=lookup.candidates):
            clock.now += seconds
            return candidates(*arguments)

        lookup.candidates = slow
        timed(generator, clock)  # whose first passes try each width, whatever a node costs
        timed(generator, clock)
        return np.mean(clock.widths)

    free, slow, slower = map(mean_width, (0, 0.3, 0.6))
    assert 2 < slower < 0.85 * slow and slow < 0.7 * free, (free, slow, slower)


def test_auto_rests_where_even_choosing_a_draft_takes_too_long(scripted):
    generator = scripted(counting, draft=False)
    clock, lookup = SimulatedClock(generator, lambda rows: rows), sequence_of(generator).proposer.drafters["lookup"]

    def slow(*arguments, candidates=lookup.candidates):
        clock.now += 0.3
        return candidates(*arguments)

    lookup.candidates = slow
    assert timed(generator, clock, speculate="off") / timed(generator, clock) > 0.97


def test_matches_that_always_fail_cost_a_call_little(scripted):
    generator = scripted(lambda tokens: 3 + zlib.crc32(bytes(tokens[-9:])) % 200, draft=False)
    prompt = list(range(3, 203))  # every token is in it, with another after it than the target will write
    clock, seconds = SimulatedClock(generator, lambda rows: 0.88 + 0.12 * rows), {}
    generator.generate(prompt, max_tokens=1)  # both calls find it cached
    for speculate in ("auto", "off"):
        started = clock.now
        generator.generate(prompt, max_tokens=128, speculate=speculate)
        seconds[speculate] = clock.now - started
    assert 0.97 < seconds["off"] / seconds["auto"] < 1


@pytest.mark.parametrize("seed", range(5))
def test_the_cost_curve_is_learned_through_noise_stalls_and_a_growing_context(seed):
    random, curve = np.random.default_rng(seed), CostCurve(8)
    for step in range(600):
        width = int(random.integers(1, 9))
        stall = 5 if random.random() < 0.02 else 1
        curve.observe(width, stepped(width) * math.exp(step / 600) * random.lognormal(0, 0.05) * stall)
    np.testing.assert_allclose(curve.relative_costs(), np.array(STEPPED[:8]) / STEPPED[0], rtol=0.1)
    assert curve.plain_seconds == pytest.approx(STEPPED[0] * math.e, rel=0.2)


def test_a_width_that_was_cheap_is_still_hoped_for_after_wider_ones_were_dear():
    curve = CostCurve(8)
    for width, seconds in [(1, 1), (1, 1), (1, 1), (2, 1), (4, 3), (3, 3), (3, 3)]:
        curve.observe(width, seconds)
    assert curve.relative_costs()[1] > 1.2 and curve.relative_costs(exploring=True)[1] < 1.03


def test_plain_passes_that_met_a_bad_moment_do_not_make_rows_seem_free():
    curve = CostCurve(16)
    for width, seconds in [(1, 95)] * 3 + [(2, 55), (4, 55)] + [(8, 55), (12, 71)] * 10:
        curve.observe(width, seconds)
    costs = curve.relative_costs()
    assert costs[11] / costs[7] == pytest.approx(71 / 55, rel=0.07)
