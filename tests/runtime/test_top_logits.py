"""Sampling from a graph's top logits gives what the whole row gives, and seldom needs that row."""

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import chisquare, gumbel_r, kstest

from foredraft.engines.backend import PassScores
from foredraft.engines.bundle.manifest import SamplingDefaults
from foredraft.runtime.options import parse_options
from foredraft.runtime.sampling import whole_row
from foredraft.runtime.sampling.logprobs import token_logprob
from foredraft.runtime.sampling.noise import NoiseByIndex
from foredraft.runtime.sampling.sampler import Sampler, largest

LARGE = 152_000


class Row(PassScores):
    """One row as a graph returns it, with ties in any order and a rounded log-sum-exp. Counts its fetches."""

    def __init__(self, logits, k, with_total=True, random=None):
        shuffled = (random or np.random.default_rng(0)).permutation(len(logits))
        ids = shuffled[np.argsort(-logits[shuffled], kind="stable")[:k]]
        one_by_one = np.exp(logits - logits.max()).cumsum(dtype=np.float32)[-1:]  # the order that rounds the most
        total = np.log(one_by_one) + logits.max() if with_total else None
        super().__init__(ids[None], logits[ids][None], True, False, None, total)
        self.whole, self.fetches = logits, 0

    def logits(self, row):
        self.fetches += 1
        return self.whole


class FixedGrammar:
    def __init__(self, mask):
        self.allowed = lambda path: mask
        self.commit = lambda token: None


def sampler_for(vocabulary, prompt=(0,), grammar=None, **options):
    return Sampler(parse_options(options, SamplingDefaults()), prompt, vocabulary, grammar)


def text_like(random, size=LARGE, slope=2.5):
    """Zipf's law."""
    return random.permutation(20 - slope * np.log(np.arange(1, size + 1))).astype(np.float32)


def random_case(random, **fixed):
    """A row, a sampler that has some output, and a path."""

    def pick(*values):
        return values[random.integers(len(values))]

    size = pick(5, 64, 65, 70, 300, 3000)
    logits = pick(random.normal(0, pick(0.3, 2, 6), size), text_like(random, size, pick(0.7, 1.5, 3)))
    step = pick(1e-6, 1e-6, 0.1, 1)  # a coarse one makes ties at every edge
    logits = (np.round(logits / step) * step + pick(0, -20, 300)).astype(np.float32)
    options = {
        "temperature": pick(0, 0.1, 0.7, 1, 1, 1.5, 5),
        "top_k": pick(0, 0, 0, 1, 7, 8, 9, 20, 63, 64, 65, 100),
        "top_p": pick(1, 1, 0.3, 0.5, 0.8, 0.95, 0.999),
        "min_p": pick(0, 0, 0, 0.001, 0.1, 1),
        "repetition_penalty": pick(1, 1, 1, 1, 1.05, 2, 0.7),
        "presence_penalty": pick(0, 0, 0, 0, 1.5, -2),
        "frequency_penalty": pick(0, 0, 0, 0, 0.3, -0.5),
        "seed": int(random.integers(2**62)),
    }
    mask = random.random(size) < pick(0.05, 0.7)
    mask[random.integers(size)] = True
    prompt, output, path = (random.choice(np.argsort(-logits)[:90], count).tolist() for count in (30, 30, 3))
    sampler = sampler_for(size, prompt, pick(None, None, None, FixedGrammar(mask)), **options | fixed)
    for token in output:
        sampler.commit(token)
    return logits, sampler, path


def views_of(logits, random):
    return [Row(logits, k, with_total, random) for k in (8, 64) for with_total in (False, True)]


@pytest.mark.matrix(quick="^[0-2]$")
@pytest.mark.parametrize("seed", range(10))
def test_the_top_logits_never_change_a_token(seed):
    random, draws, fetches = np.random.default_rng(seed), 0, 0
    for _ in range(100):
        logits, sampler, path = random_case(random)
        rows = views_of(logits, random)
        for _ in range(8):  # each index has other noise
            preferences = sampler.preferences(logits, path)
            chosen = {sampler.choose(row, 0, path) for row in rows}
            # Plain greedy decoding leaves a tie for the best to the graph.
            assert chosen == {preferences.argmax()} or (sampler._by_top and set(logits[[*chosen]]) == {logits.max()})
            sampler.commit(int(random.integers(len(logits))))
        draws += 8 * len(rows)
        fetches += sum(row.fetches for row in rows)
    assert 0.2 < fetches / draws < 0.7


@pytest.mark.matrix(quick="rejection")
@pytest.mark.parametrize("accept", ["rejection", "typical", "top-k:3", "top-k:70"])
def test_the_top_logits_change_nothing_under_the_other_rules(accept):
    random, settled = np.random.default_rng(0), 0
    for _ in range(250):
        logits, sampler, path = random_case(random, accept=accept)
        if sampler._by_top and (logits == logits.max()).sum() > 1:
            continue
        judge = sampler.probs if accept == "rejection" else sampler.tolerated
        expected = judge(Row(logits, 1), 0, path)  # one top logit settles nothing
        for row in views_of(logits, random):
            np.testing.assert_array_equal(judge(row, 0, path), expected)
            settled += not row.fetches
    assert settled > 200


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_the_bounds_hold_the_tails_mass_where_float32_loses_its_terms(temperature):
    for gap in (3, 10, 16.7, 25, 80):  # at 16.7, each of the tail's terms is just too small to add
        logits = np.random.default_rng(0).uniform(-0.01, 0, LARGE).astype(np.float32)
        logits[0] = gap
        candidates = sampler_for(LARGE, temperature=temperature)._top_logits(Row(logits, 64), 0, ())
        least, most = candidates.tail_mass(temperature)
        assert (
            least <= np.exp((np.delete(logits, candidates.ids).astype(float) - logits[0]) / temperature).sum() <= most
        )


@pytest.mark.parametrize(
    ("options", "with_total", "most"),
    [
        ({"temperature": 0.7, "top_k": 20, "top_p": 0.8}, False, 0),
        ({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}, False, 0),
        ({"temperature": 1, "top_k": 64, "top_p": 0.95}, True, 0.03),
        ({"temperature": 0.6, "top_p": 0.9}, True, 0.01),
        ({"temperature": 1.1, "top_p": 0.8}, True, 0.1),
        ({"temperature": 1.5, "min_p": 0.05}, False, 0),
        ({"temperature": 1}, True, 0.03),
        ({"temperature": 0, "presence_penalty": 1.5}, False, 0),
    ],
    ids=str,
)
def test_usual_settings_seldom_fetch_a_row(options, with_total, most):
    logits = text_like(np.random.default_rng(0))
    row, draft, sampler = Row(logits, 64, with_total), Row(logits, 64), sampler_for(LARGE, seed=1, **options)
    agreed = 0
    for _ in range(300):
        candidates, _ = sampler.candidates(draft, 0, ())
        token = sampler.choose(row, 0, ())
        agreed += token == candidates[0][0]
        sampler.commit(token)
    assert row.fetches <= 300 * most and not draft.fetches
    assert agreed > 280


@pytest.mark.matrix(quick="top_p")
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 150}, {"min_p": 0.2}], ids=str)
def test_draws_fit_where_most_of_the_mass_is_outside_the_top_logits(options):
    logits = np.random.default_rng(0).normal(0, 0.5, 300).astype(np.float32)
    row, sampler = Row(logits, 64), sampler_for(300, temperature=1.2, seed=5, **options)
    probs, counts = sampler.probs(row, 0, ()), np.zeros(300)
    for _ in range(4000):
        token = sampler.choose(row, 0, ())
        counts[token] += 1
        sampler.commit(token)
    assert probs[row.top_ids[0]].sum() < 0.55 and not counts[probs == 0].any()
    assert chisquare(counts[probs > 0], 4000 * probs[probs > 0]).pvalue > 1e-3


@pytest.mark.parametrize("spread", [0, 0.01, 1, 5])
@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.9999])
def test_a_large_rows_nucleus_is_the_one_that_sorting_finds(spread, top_p):
    logits = np.random.default_rng(0).normal(0, spread, 30_000).astype(np.float32)
    descending = np.sort(logits)[::-1]
    floor = descending[np.searchsorted(softmax(descending.astype(float)).cumsum(), top_p)]
    found = whole_row.survivors(logits, parse_options({"temperature": 1, "top_p": top_p}, SamplingDefaults()))
    np.testing.assert_array_equal(found.ids, np.flatnonzero(logits >= floor))
    np.testing.assert_array_equal(largest(logits, 64), np.argsort(-logits, kind="stable")[:64])


def test_noise_is_gumbel_and_independent_across_seeds_indices_and_tokens():
    tokens = np.arange(40)
    noise = np.array([[NoiseByIndex(seed)[index].of_many(tokens) for index in range(40)] for seed in range(40)])
    assert [NoiseByIndex(3)[7][token] for token in range(40)] == pytest.approx(noise[3, 7], rel=1e-12)
    assert len(np.unique(noise)) == noise.size and kstest(noise.ravel(), gumbel_r.cdf).pvalue > 1e-3
    for axis in range(3):
        neighbours = np.histogram2d(*(gumbel_r.cdf(each.ravel()) for each in (noise, np.roll(noise, 1, axis))), 16)
        assert chisquare(neighbours[0].ravel()).pvalue > 1e-3


@pytest.mark.parametrize(("rank", "alternatives", "fetched"), [(3, 5, False), (3, 65, True), (100, 0, True)])
def test_logprobs_need_no_row_where_the_top_logits_hold_them(rank, alternatives, fetched):
    logits = text_like(np.random.default_rng(0), 1000)
    row, order, expected = Row(logits, 64), np.argsort(-logits), log_softmax(logits.astype(float))
    row.logsumexp = np.array([logsumexp(logits)], np.float32)
    entry = token_logprob(row, 0, int(order[rank]), alternatives)
    assert entry.logprob == pytest.approx(expected[order[rank]], abs=1e-5) and bool(row.fetches) == fetched
    assert entry.top == [(token, pytest.approx(expected[token], abs=1e-5)) for token in order[:alternatives]]


def test_a_draft_fetches_its_row_only_if_a_grammar_allows_none_of_its_top_logits():
    logits = text_like(np.random.default_rng(0), 1000)
    for rank in (10, 500):
        row, token = Row(logits, 64), np.argsort(-logits)[rank]
        sampler = sampler_for(1024, grammar=FixedGrammar(np.arange(1024) == token), temperature=1)
        assert [offer for offer, _ in sampler.candidates(row, 0, ())[0]] == [token] and row.fetches == (rank == 500)
