"""Speculation gives plain decoding's tokens."""

import itertools

import numpy as np
import pytest

from foredraft import Generator
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.diagnostics.trace import CORRECTION, origins
from foredraft.runtime.diagnostics.verify.memoized import MemoizedBackend
from foredraft.runtime.sampling.whole_row import edge_of
from support import VOCABULARY, SimulatedClock, make_bundle, pipeline, reference_tokens, save_checkpoint, tiny_model

PROMPT = "the rain in the plain"
MODES = {
    "greedy": {},
    "penalized": {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3},
    "seeded": {"temperature": 0.8, "seed": 7},
    "filtered": {"temperature": 1.2, "seed": 8, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "frequency_penalty": 0.5},
}


@pytest.mark.matrix(quick="penalized-int6|filtered-fp32", ci="int6|greedy-fp32")
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
@pytest.mark.parametrize("mode", MODES)
def test_every_draft_length_gives_the_plain_tokens_and_logprobs(bundles, precision, mode):
    options = MODES[mode] | {"max_tokens": 70, "logprobs": 2}
    with Generator(bundles[precision], threads=2) as generator:
        # Most of the passes are the draft's, and repeat from one length to the next. The target's are all run.
        models = pipeline(generator).models
        pipeline(generator).decode_with(models | {"draft": MemoizedBackend(models["draft"], "draft")})
        plain = generator.generate(PROMPT, speculate="off", **options)
        assert (plain.stats.drafted, plain.stats.target_steps) == (0, 69)
        for length in [None, *range(1, 64 if mode in ("greedy", "seeded") else 9)]:
            drafted = generator.generate(PROMPT, speculate="model", draft_tokens=length, **options)
            assert (drafted.token_ids, drafted.text, drafted.logprobs) == (plain.token_ids, plain.text, plain.logprobs)
            assert 0 < drafted.stats.accepted < drafted.stats.drafted
            assert drafted.stats.accepted + drafted.stats.target_steps == 69
        assert generator.generate(PROMPT, **options).token_ids == plain.token_ids


@pytest.mark.matrix(quick="greedy-fp32|seeded-int6", ci="int6|seeded")
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
@pytest.mark.parametrize("mode", MODES)
def test_every_source_gives_the_plain_tokens_and_trees_are_verified(bundles, precision, mode):
    options = MODES[mode] | {"max_tokens": 120, "logprobs": 0}
    prompt = list(range(3, 253))  # so that lookup has a match, whatever the penalties
    with Generator(bundles[precision], threads=2) as generator:
        clock = SimulatedClock(generator, lambda rows: 1 + 0.01 * rows, lambda rows: 0.02)
        plain = generator.generate(prompt, speculate="off", **options)
        for speculate in ("auto", "model", "lookup", "recycle"):
            for length in (None, 7):
                drafted = generator.generate(prompt, speculate=speculate, draft_tokens=length, **options)
                assert drafted.token_ids == plain.token_ids and drafted.stats.drafted > 0
                assert drafted.stats.accepted + drafted.stats.target_steps == 119
                ours, expected = ([entry.logprob for entry in result.logprobs] for result in (drafted, plain))
                assert ours == (pytest.approx(expected, abs=1e-4) if precision == "fp32" else expected)
    assert clock.trees > 20


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("accept", ["exact", "rejection"])
def test_a_perfect_draft_is_always_accepted_and_earns_a_bonus(checkpoints, tmp_path, mode, accept):
    """Also shows that the draft gets the target's noise, penalties and filters."""
    options = {"top_k": 10} | MODES[mode]  # a draft guesses among its top logits
    with Generator(make_bundle(tmp_path / "out", checkpoints[0], checkpoints[0])) as generator:
        stats = generator.generate(PROMPT, max_tokens=41, draft_tokens=4, accept=accept, **options).stats
    assert (stats.target_steps, stats.drafted, stats.accepted) == (8, 32, 32)


def test_without_a_filter_a_perfect_draft_misses_only_tokens_beyond_its_likeliest(checkpoints, tmp_path):
    with InstrumentedGenerator(make_bundle(tmp_path / "out", checkpoints[0], checkpoints[0])) as bench:
        answer = bench.record(PROMPT, max_tokens=200, draft_tokens=4, **MODES["seeded"])
        tokens = answer.result.token_ids
        logits = list(bench.logits(answer.prompt + tokens))[len(answer.prompt) - 1 :]
    found = [origin for step in answer.steps for origin in origins(step)]
    missed = [(logits[place], tokens[place]) for place, origin in enumerate(found) if origin == CORRECTION]
    assert 0 < len(missed) < len(found) / 4
    for row, token in missed:
        assert row[token] <= edge_of(row) or (row[token] - row.max()) / MODES["seeded"]["temperature"] < -5


def test_repetition_penalty_with_drafts_is_that_of_transformers(generator, model):
    prompt = [5, 6, 7, 5, 6]
    result = generator.generate(prompt, max_tokens=60, repetition_penalty=1.8, draft_tokens=4)
    assert result.token_ids == reference_tokens(model, prompt, 60, repetition_penalty=1.8)
    assert result.token_ids != reference_tokens(model, prompt, 60)


@pytest.mark.parametrize("speculate", ["model", "lookup", "recycle"])
def test_a_prompt_of_one_repeated_token(generator, model, speculate):
    result = generator.generate([1, 1, 1], max_tokens=20, speculate=speculate, draft_tokens=1)
    assert result.token_ids == reference_tokens(model, [1, 1, 1], 20)


@pytest.mark.matrix(quick="^(2|64)-int6")
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6"])
@pytest.mark.parametrize("context", [2, 63, 64, 65, 130])
def test_drafts_shorten_at_the_end_of_the_context(checkpoints, tmp_path, precision, context):
    with Generator(make_bundle(tmp_path / "out", *checkpoints, precision=precision, context=context)) as generator:
        plain = generator.generate([5], speculate="off")
        assert (len(plain.token_ids), plain.finish_reason) == (context - 1, "length")
        for speculate, length in itertools.product(("auto", "lookup", "recycle"), (None, 1, 5, 63)):
            drafted = generator.generate([5], speculate=speculate, draft_tokens=length, max_tokens=1000)
            assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, "length")


@pytest.mark.parametrize("length", [None, 3])
def test_generation_goes_on_past_the_draft_models_context(checkpoints, tmp_path, length):
    short = save_checkpoint(tmp_path / "short", tiny_model(noise=0.015, max_position_embeddings=24))
    with Generator(make_bundle(tmp_path / "out", checkpoints[0], short)) as generator:
        for prompt, drafts in (([5] * 4, True), ([5] * 23, True), ([5] * 24, False), ([5] * 100, False)):
            result = generator.generate(prompt, max_tokens=50, speculate="model", draft_tokens=length)
            assert result.token_ids == generator.generate(prompt, max_tokens=50, speculate="off").token_ids
            assert (result.stats.drafted > 0) == drafts


@pytest.mark.parametrize(("target_size", "draft_size"), [(400, VOCABULARY), (VOCABULARY, 400)])
def test_one_tokenizer_with_differently_padded_vocabularies(tmp_path, target_size, draft_size):
    target = save_checkpoint(tmp_path / "target", tiny_model(vocab_size=target_size))
    draft = save_checkpoint(tmp_path / "draft", tiny_model(vocab_size=draft_size))
    with Generator(make_bundle(tmp_path / "out", target, draft)) as generator:
        for options in MODES.values():
            plain = generator.generate(PROMPT, max_tokens=40, speculate="off", **options).token_ids
            assert generator.generate(PROMPT, max_tokens=40, draft_tokens=3, **options).token_ids == plain
            assert (max(plain) >= VOCABULARY) == (target_size > VOCABULARY)
        sampled = generator.generate(PROMPT, max_tokens=40, draft_tokens=3, temperature=1, accept="rejection")
        assert len(sampled.token_ids) == 40 and max(sampled.token_ids) < target_size


@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
def test_what_earlier_calls_left_in_the_cache_changes_nothing(bundles, precision):
    random = np.random.default_rng(0)
    history = [5]
    with Generator(bundles[precision]) as warm:
        for seed in range(15):
            shared = history[: random.integers(1, len(history) + 1)]
            prompt = shared + random.integers(VOCABULARY, size=random.integers(0, 70)).tolist()
            options = {"max_tokens": 12, "temperature": 0.9, "seed": seed, "logprobs": 1}
            result = warm.generate(prompt, draft_tokens=3, **options)
            with Generator(bundles[precision]) as cold:
                expected = cold.generate(prompt, speculate="off", **options)
            assert result.logprobs == expected.logprobs
            assert expected.stats.reused_tokens == 0
            assert result.stats.reused_tokens >= len(shared) - 1
            history = prompt + result.token_ids
