"""The acceptance rules that trade the target's own text for speed."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from foredraft import Generator
from foredraft.runtime.decoding.acceptance import accept_relaxed
from foredraft.runtime.decoding.draft import Draft
from support import BOS, EOS, SimulatedClock, encode, make_bundle, reference_logits

PROMPT = encode("the cat in the hat and the rat in the vat")
SOURCES = ["auto", "model", "lookup", "recycle"]


@pytest.mark.parametrize("speculate", SOURCES)
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}, {"temperature": 0.8, "seed": 3}], ids=str)
def test_top_1_equals_plain_decoding(generator, speculate, options):
    SimulatedClock(generator, lambda rows: 1 + 0.05 * rows, lambda rows: 0.05)
    plain = generator.generate(PROMPT, max_tokens=80, speculate="off", **options)
    relaxed = generator.generate(PROMPT, max_tokens=80, speculate=speculate, accept="top-k:1", **options)
    assert relaxed.token_ids == plain.token_ids and relaxed.stats.drafted
    assert plain.stats.lossless and not relaxed.stats.lossless


@pytest.mark.parametrize("count", [2, 4, 12])  # the last is more than the graph's own top k
def test_top_k_accepts_more_and_nothing_below_its_rank(generator, model, count):
    options = {"max_tokens": 120, "speculate": "model", "draft_tokens": 3}
    exact, relaxed = (generator.generate(PROMPT, accept=rule, **options) for rule in ("exact", f"top-k:{count}"))
    logits = reference_logits(model, PROMPT + relaxed.token_ids)[len(PROMPT) - 1 : -1]
    ranks = [(row > row[token]).sum() + 1 for row, token in zip(logits, relaxed.token_ids, strict=True)]
    assert count // 2 < max(ranks) <= count
    assert relaxed.stats.target_steps < exact.stats.target_steps


@pytest.mark.parametrize("temperature", [0, 0.5, 2])
def test_typical_accepts_a_guess_just_if_it_passes_the_threshold(scripted, temperature):
    outcomes = set()
    for lag in np.arange(0.25, 12, 0.5):
        logits = np.zeros(272)
        logits[[5, 6]] = 14, 14 - lag
        probs = softmax(logits / (temperature or 1))
        passes = probs[6] > min(0.09, 0.3 * np.exp(-entropy(probs)))
        with scripted(lambda tokens, lag=lag: {5: 14, 6: 14 - lag}, lambda tokens: (6, 200)) as generator:
            ids = generator.generate([BOS], max_tokens=20, accept="typical", temperature=temperature, seed=0).token_ids
        assert (ids.count(6) >= 14) == passes
        outcomes.add(passes)
    assert outcomes == {True, False}


@pytest.mark.parametrize("accept", ["top-k:200", "typical"])
def test_a_filtered_token_is_never_tolerated(scripted, accept):
    with scripted(lambda tokens: {5: 10, 6: 9.9, 7: 9.8}, lambda tokens: (7, 200)) as generator:
        result = generator.generate([BOS], max_tokens=40, accept=accept, temperature=1, top_k=2, seed=0)
    assert set(result.token_ids) == {5, 6} and result.stats.drafted


@pytest.mark.parametrize("accept", ["top-k:3", "typical"])
def test_the_target_alone_decides_where_the_output_ends(scripted, accept):
    def target(tokens):
        return {5: 10, EOS: 9.9} if len(tokens) < 10 else {EOS: 10, 5: 9.9}

    for guess in (EOS, 5):
        with scripted(target, lambda tokens, guess=guess: guess) as generator:
            assert generator.generate([BOS], max_tokens=30, accept=accept).token_ids == [5] * 9 + [EOS]


def test_in_a_tree_the_targets_own_token_comes_first_and_then_the_best():
    draft = Draft([7, 8, 9, 3, 4], [-1, -1, -1, 1, 1])
    tolerated = {0: [8, 7, 9], 2: [1, 4, 3], 5: [2, 7]}
    assert accept_relaxed(draft, lambda row, path: tolerated[row], ()) == ([1, 4], 2)


@pytest.mark.matrix(quick="options0")
@pytest.mark.parametrize("with_model", [True, False])
@pytest.mark.parametrize(
    "options", [{"accept": "top-k:30", "seed": 1}, {"accept": "typical", "temperature": 1.5, "seed": 1}]
)
def test_seeded_calls_repeat_whatever_came_between(bundles, checkpoints, tmp_path, with_model, options):
    bundle = bundles["fp32"] if with_model else make_bundle(tmp_path / "alone", checkpoints[0])
    with Generator(bundle, threads=1) as generator:
        for speculate in ("auto", "lookup", "recycle"):
            first = generator.generate(PROMPT, max_tokens=90, speculate=speculate, **options)
            for other in ("a", "an ant and", "in the"):
                generator.generate(other, max_tokens=90, **options | {"seed": None, "temperature": 1})
            chunks = list(generator.stream(PROMPT, max_tokens=90, speculate=speculate, **options))
            assert [token for chunk in chunks for token in chunk.token_ids] == first.token_ids
            assert not chunks[-1].stats.lossless
            plain = generator.generate(PROMPT, max_tokens=90, speculate="off", **options)
            assert first.token_ids != plain.token_ids
