"""Sampled sequences follow the target's exact joint distribution, as transformers computes it."""

import itertools
import secrets
from collections import Counter

import msgspec
import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax
from scipy.stats import chisquare, kstest
from tokenizers import Tokenizer, decoders, models

from foredraft import Generator
from foredraft.runtime.decoding import acceptance
from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.scheduling import step
from foredraft.runtime.speculation.proposer import Proposer
from heads import KINDS
from support import SimulatedClock, make_bundle, reference_logits, save_checkpoint, tiny_model

LETTERS, LENGTH, SAMPLES = 4, 4, 4000
PROMPT = [0, 1]
SIZES = {"vocab_size": LETTERS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
FITS, REFUTED = 1e-3, 1e-9  # p-values


@pytest.fixture(scope="module")
def target():
    return tiny_model(seed=1, **SIZES)


@pytest.fixture(scope="module")
def pair(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("letters")
    tokenizer = Tokenizer(models.WordLevel({letter: index for index, letter in enumerate("abcd")}, unk_token="a"))
    poor = tiny_model(seed=2, initializer_range=0.3, **SIZES)
    saved = [save_checkpoint(folder / name, model, tokenizer) for name, model in (("target", target), ("draft", poor))]
    return make_bundle(folder / "bundle", *saved)


@pytest.fixture(scope="module")
def translated_pair(tmp_path_factory, target):
    """The draft numbers the letters in another order, lacks one, and has tokens for pairs."""
    folder = tmp_path_factory.mktemp("translated")
    poor = tiny_model(seed=2, initializer_range=0.3, **SIZES | {"vocab_size": 6})
    saved = []
    for model, pieces in ((target, "abcd"), (poor, ["c", "b", "a", "ab", "cc", "x"])):
        merges = [tuple(piece) for piece in pieces if len(piece) == 2]
        tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
        tokenizer.decoder = decoders.Fuse()
        saved.append(save_checkpoint(folder / str(len(saved)), model, tokenizer))
    return make_bundle(folder / "bundle", *saved)


@pytest.fixture(scope="module", params=KINDS)
def headed(request, pair, target):
    folder = pair.parent
    KINDS[request.param](folder / request.param, target)
    return make_bundle(folder / f"{request.param} bundle", folder / "target", folder / request.param)


def exact_joint(model, prompt, temperature, top_k=0, repetition_penalty=1.0):
    steps = [transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)]
    steps += [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or LETTERS)]
    process = transformers.LogitsProcessorList(steps)
    joint = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for start, probability in joint.items():
            ids = [*prompt, *start]
            logits = process(torch.tensor([ids]), torch.tensor(reference_logits(model, ids)[-1:]).double())
            longer |= {(*start, token): probability * p for token, p in enumerate(logits[0].softmax(-1).tolist())}
        joint = longer
    return joint


@pytest.fixture
def fit(pair, target, monkeypatch):
    """The p-value of a chi-square test over all 256 sequences.

    The calls are unseeded, so that the proposer is free, but their seeds and the clock are repeatable.
    """
    seeds = itertools.count()
    monkeypatch.setattr(secrets, "randbits", lambda bits: next(seeds))

    def p_value(sampling, speculate="model", prompt=PROMPT, bundle=pair, **options):
        with Generator(bundle, threads=1) as generator:
            clock = SimulatedClock(generator, lambda rows: 1 + 0.15 * rows, lambda rows: 0.03, memoized=True)
            options |= sampling | {"max_tokens": LENGTH, "speculate": speculate}
            results = [generator.generate(prompt, **options) for _ in range(SAMPLES)]
        accepted, drafted = (sum(getattr(r.stats, count) for r in results) for count in ("accepted", "drafted"))
        most = 0.8 if speculate in ("model", "head") else 0.95  # recycle soon knows four letters
        assert 0.1 < accepted / drafted < most
        assert {2, 3} <= set(clock.widths)
        assert clock.trees > 50 or speculate == "model" or options["accept"] == "rejection"

        counts = Counter(tuple(result.token_ids) for result in results)
        joint = exact_joint(target, prompt, **sampling)
        observed, expected = np.array([(counts[sequence], SAMPLES * p) for sequence, p in joint.items()]).T
        if observed[expected == 0].any():
            return 0.0
        rare = expected < 5  # pooled, as the test's approximation needs
        return chisquare([*observed[~rare], observed[rare].sum()], [*expected[~rare], expected[rare].sum()]).pvalue

    return p_value


@pytest.mark.matrix(quick="1.0}-None-rejection", ci="1.0}-2-exact|1.5}-None-exact|1.5}-2-rejection")
@pytest.mark.parametrize("accept", ["exact", "rejection"])
@pytest.mark.parametrize("draft_tokens", [2, None])
@pytest.mark.parametrize(
    "sampling", [{"temperature": 1.0}, {"temperature": 0.7, "top_k": 3, "repetition_penalty": 1.5}], ids=str
)
def test_both_rules_fit(fit, accept, draft_tokens, sampling):
    assert fit(sampling, accept=accept, draft_tokens=draft_tokens) > FITS


@pytest.mark.matrix(quick="recycle")
@pytest.mark.parametrize(("speculate", "accept"), [("auto", "exact"), ("auto", "rejection"), ("recycle", "exact")])
def test_trees_and_mixed_sources_fit(fit, speculate, accept):
    assert fit({"temperature": 1.0}, speculate, [0, 1, 2, 0, 3, 3, 1, 0, 1], accept=accept) > FITS


@pytest.mark.slow
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_a_draft_with_another_tokenizer_fits(fit, translated_pair, accept):
    assert fit({"temperature": 1.0}, bundle=translated_pair, accept=accept, draft_tokens=2) > FITS


@pytest.mark.slow
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_every_kind_of_head_fits(fit, headed, accept):
    assert fit({"temperature": 1.0}, "head", bundle=headed, accept=accept) > FITS


@pytest.mark.matrix(quick="0.8-rejection")
@pytest.mark.parametrize("accept", ["exact", "rejection"])
@pytest.mark.parametrize("top_p", [1, 0.8])
def test_a_flat_distribution_fits_though_most_of_it_is_outside_the_top_logits(generator, model, accept, top_p):
    """A token's place in the cumulative distribution that it should come from is uniform."""
    random, places, outside, accepted = np.random.default_rng(0), [], [], 0
    for seed in range(4):
        options = {"temperature": 3, "top_p": top_p, "seed": seed, "accept": accept, "draft_tokens": 2}
        result = generator.generate(PROMPT, max_tokens=300, **options)
        accepted += result.stats.accepted
        rows = reference_logits(model, PROMPT + result.token_ids)[len(PROMPT) - 1 :]
        for token, row in zip(result.token_ids, rows, strict=False):
            probs = np.sort(softmax(row.astype(float) / 3))[::-1]
            probs = probs[: np.searchsorted(probs.cumsum(), top_p) + 1]
            rank = (row > row[token]).sum()
            places.append((probs[:rank].sum() + random.random() * probs[rank]) / probs.sum())
            outside.append(rank >= 64)
    assert np.mean(outside) > 0.5 and accepted > 100
    assert kstest(places, "uniform").pvalue > FITS


@pytest.mark.slow
def test_redrawing_from_the_target_in_place_of_the_residual_is_caught(fit, monkeypatch):
    def wrong(chain, probs_at, random):
        nodes, _ = acceptance.accept_rejection(chain, probs_at, random)
        return nodes, int(random.choice(LETTERS, p=probs_at(len(nodes), chain.tokens[: len(nodes)])))

    monkeypatch.setattr(step, "accept_rejection", wrong)
    assert fit({"temperature": 1.0}, accept="rejection", draft_tokens=2) < REFUTED


@pytest.mark.slow
def test_dropping_an_unlikely_drawn_token_is_caught(fit, monkeypatch):
    propose = Proposer.propose

    def pruning(self, request, cost):
        proposal = yield from propose(self, request, cost)
        draft = proposal.draft
        likely = itertools.takewhile(lambda node: draft.drawn_from[node][draft.tokens[node]] > 0.3, draft.drawn_from)
        length = len(list(likely))
        pruned = Draft(draft.tokens[:length], draft.parents[:length], draft.drawn_from)
        return msgspec.structs.replace(proposal, draft=pruned)

    monkeypatch.setattr(Proposer, "propose", pruning)
    assert fit({"temperature": 1.0}, accept="rejection", draft_tokens=2) < REFUTED


@pytest.mark.slow
def test_an_exact_rule_that_favours_the_draft_is_caught(fit, monkeypatch):
    random = np.random.default_rng(0)

    def wrong(draft, choose):
        def lenient(row, path):
            return draft.tokens[row] if row < len(draft.tokens) and random.random() < 0.2 else choose(row, path)

        return acceptance.accept_exact(draft, lenient)

    monkeypatch.setattr(step, "accept_exact", wrong)
    assert fit({"temperature": 1.0}, accept="exact", draft_tokens=2) < REFUTED
