"""Sampling options, seeds, logprobs and the acceptance functions."""

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax, softmax
from scipy.stats import chisquare

from foredraft import Generator
from foredraft.engines.bundle.manifest import SamplingDefaults
from foredraft.runtime.decoding.acceptance import accept_exact, accept_rejection
from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.options import parse_options
from foredraft.runtime.sampling.sampler import Sampler
from support import VOCABULARY, ArrayScores, SimulatedClock, edit_json, make_bundle, path_to, reference_logits


def sampler_for(prompt, vocabulary, **options):
    return Sampler(parse_options(options, SamplingDefaults()), prompt, vocabulary)


@pytest.mark.parametrize("seed", range(40))
def test_penalty_temperature_and_filters_act_as_in_transformers(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (1, 50)).astype(np.float32)
    prompt, output, path = (random.integers(50, size=size).tolist() for size in (6, 4, 2))
    options = {
        "repetition_penalty": random.uniform(0.7, 2),
        "temperature": random.uniform(0.2, 2),
        "top_k": int(random.integers(1, 70)),
        "top_p": random.choice([1, random.uniform(0.05, 1)]),
        "min_p": random.choice([0, random.uniform(0, 0.4)]),
    }
    sampler = sampler_for(prompt, 50, **options)
    for token in output:
        sampler.commit(token)
    kinds = ["RepetitionPenaltyLogitsProcessor", *(f"{k}LogitsWarper" for k in ("Temperature", "TopK", "TopP", "MinP"))]
    process = transformers.LogitsProcessorList(
        getattr(transformers, kind)(value) for kind, value in zip(kinds, options.values(), strict=True)
    )
    expected = process(torch.tensor([prompt + output + path]), torch.tensor(logits).double()).softmax(-1)[0]
    np.testing.assert_allclose(sampler.probs(ArrayScores(logits), 0, path), expected, atol=1e-9)


def test_presence_and_frequency_count_the_output_and_the_drafts_but_not_the_prompt():
    sampler = sampler_for([0, 0], 4, temperature=1, presence_penalty=0.5, frequency_penalty=0.25)
    for token in (1, 1, 2):
        sampler.commit(token)
    probs = sampler.probs(ArrayScores(np.zeros((1, 4), np.float32)), 0, path=[1, 3])
    np.testing.assert_allclose(probs, softmax([0, -1.25, -0.75, -0.75]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"temperature": 1e-320}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str)
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_the_narrowest_sampling_is_greedy(generator, options, accept):
    sampled = generator.generate("the", max_tokens=20, accept=accept, draft_tokens=3, **{"temperature": 1} | options)
    assert sampled.token_ids == generator.generate("the", max_tokens=20).token_ids


@pytest.mark.parametrize("speculate", ["auto", "lookup", "recycle"])
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_unseeded_calls_differ_and_seeded_calls_repeat_whatever_the_timing(generator, accept, speculate):
    def sample(**options):
        options["speculate"] = speculate
        return tuple(generator.generate("the", max_tokens=30, temperature=1, accept=accept, **options).token_ids)

    clock = SimulatedClock(generator, lambda rows: 1, lambda rows: 0.001)
    first = sample(seed=3)
    clock.costs = [lambda rows: rows, lambda rows: 5]
    others = {sample(), sample(), sample(seed=4), sample(seed=-3), sample(seed=2**70), sample(top_k=1)}
    assert len(others - {first}) == 6
    assert sample(seed=3) == first


@pytest.mark.parametrize("alternatives", [0, 3, 1000])
def test_logprobs_come_from_the_raw_logits(generator, model, alternatives):
    options = {"temperature": 0.5, "top_k": 5, "repetition_penalty": 1.5, "seed": 1, "draft_tokens": 3}
    result = generator.generate([5, 6], max_tokens=12, logprobs=alternatives, **options)
    expected = log_softmax(reference_logits(model, [5, 6, *result.token_ids[:-1]])[1:], axis=1)
    assert [entry.token_id for entry in result.logprobs] == result.token_ids
    for entry, row in zip(result.logprobs, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-3)
        assert len(entry.top) == min(alternatives, VOCABULARY)
        assert [value for _, value in entry.top] == pytest.approx(np.sort(row)[::-1][:alternatives], abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx([row[token] for token, _ in entry.top], abs=1e-3)
    assert generator.generate([5, 6], max_tokens=2).logprobs is None


@pytest.mark.parametrize("do_sample", [True, False])
def test_defaults_come_from_the_generation_config_only_where_it_samples(checkpoint, tmp_path, generator, do_sample):
    stated = {"temperature": 0.6, "top_k": 20, "top_p": 0.8}
    edit_json(checkpoint / "generation_config.json", do_sample=do_sample, **stated)
    expected = generator.generate("the", max_tokens=20, seed=1, **(stated if do_sample else {}))
    with Generator(make_bundle(tmp_path / "out", checkpoint)) as configured:
        assert configured.generate("the", max_tokens=20, seed=1).text == expected.text
        greedy = configured.generate("the", max_tokens=20, temperature=0)
    assert greedy.text == generator.generate("the", max_tokens=20).text


@pytest.mark.parametrize("seed", range(50))
def test_the_exact_rule_keeps_the_longest_branch_that_the_target_would_write(seed):
    random = np.random.default_rng(seed)
    edges = []
    for _ in range(12):
        edge = (int(random.integers(-1, len(edges))), int(random.integers(2)))
        edges += [edge] if edge not in edges else []
    parents, tokens = zip(*edges, strict=True)
    truth = random.integers(2, size=13).tolist()

    def choose(row, path):
        assert path == [tokens[node] for node in path_to(row - 1, parents)]
        return truth[len(path)]

    nodes, own = accept_exact(Draft(tokens, parents), choose)
    branches = [path_to(node, parents) for node in range(-1, len(edges))]
    assert nodes == max((b for b in branches if [tokens[n] for n in b] == truth[: len(b)]), key=len)
    assert own == truth[len(nodes)]


def test_the_rejection_rule_treats_an_unsampled_draft_as_a_point_mass():
    target_probs, random = np.array([0.3, 0.5, 0.2]), np.random.default_rng(0)
    outcomes = [accept_rejection(Draft.chain([0]), lambda *_: target_probs, random) for _ in range(4000)]
    first_tokens = [0 if nodes else own for nodes, own in outcomes]
    assert chisquare(np.bincount(first_tokens), 4000 * target_probs).pvalue > 1e-3
