"""A request skips what a cache already holds, and its output is that of a cold call."""

import dataclasses

import numpy as np
import pytest

from families import from_config, tiny_config
from foredraft import Generator
from foredraft.engines.registry import BACKENDS
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import make_bundle, pipeline, save_checkpoint, target_of, together

SYSTEM = list(range(20, 110))
OPTIONS = {"max_tokens": 10, "logprobs": 1, "speculate": "model"}


@pytest.fixture
def warm(bundles):
    with Generator(bundles["int6"], threads=1, cache_tokens=1000) as generator:
        yield generator


@pytest.fixture
def cold(bundles):
    def answer(prompt):
        pipeline(generator).forget()
        return generator.generate(prompt, **OPTIONS | {"speculate": "off"}).logprobs

    with Generator(bundles["int6"], threads=1, max_batch=1) as generator:
        yield answer


def test_conversations_that_alternate_each_keep_their_history(warm, cold):
    histories = [[*SYSTEM, *[token] * 20] for token in (5, 6, 7)]
    for turn in range(3):
        for index, history in enumerate(histories):
            result = warm.generate(history, **OPTIONS)
            assert result.stats.reused_tokens == (len(history) - 4 if turn else len(SYSTEM) if index else 0)
            assert result.logprobs == cold(history)
            history += [*result.token_ids, 8, 9, 10]
    assert len(pipeline(warm).dispatcher.scheduler.sequences) == 3  # a later turn goes on in its own


@pytest.mark.parametrize(("spare", "kept"), [(10**9, True), (0, False), (None, True)])
def test_by_default_conversations_are_kept_as_far_as_memory_is_free(bundles, monkeypatch, spare, kept):
    free = None if spare is None else inspect_bundle(bundles["int6"]).memory_total + spare
    monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], free_memory=lambda: free))
    with Generator(bundles["int6"], threads=1) as generator:
        reused = [generator.generate([token] * 150, max_tokens=1).stats.reused_tokens for token in (5, 6, 7) * 2]
    assert reused == [0] * 3 + [149 * kept] * 3


def test_a_system_prompt_is_copied_in_target_and_draft(warm, cold):
    warm.generate([*SYSTEM, *[5] * 20], **OPTIONS)
    draft, read = pipeline(warm).models["draft"], []
    forward = draft.forward
    draft.forward = lambda passes: read.extend(part.start for part in passes.values()) or forward(passes)
    prompts = [[*SYSTEM, *[token] * 20] for token in (6, 7, 8)]
    for prompt, result in zip(prompts, together(warm, [(prompt, OPTIONS) for prompt in prompts]), strict=True):
        assert result.stats.reused_tokens == len(SYSTEM) and result.logprobs == cold(prompt)
    assert min(read) == len(SYSTEM)


def test_with_no_room_for_a_copy_the_cache_is_reused_in_place(bundles):
    with Generator(bundles["fp32"], threads=1, cache_tokens=384) as generator:
        generator.generate([*SYSTEM * 3, *[5] * 20], **OPTIONS)
        assert generator.generate([*SYSTEM * 3, *[6] * 20], **OPTIONS).stats.reused_tokens == 3 * len(SYSTEM)
        assert len(pipeline(generator).dispatcher.scheduler.sequences) == 1


def test_a_common_prefix_takes_its_pages_once(bundles, cold):
    with Generator(bundles["int6"], threads=1, max_batch=1) as generator:
        prompts = [[*SYSTEM * 3, *[token] * 20] for token in range(5, 25)]
        for expected in ([0] + [270] * 19, [289] * 20):  # far more conversations than requests that run
            results = [generator.generate(prompt, **OPTIONS) for prompt in prompts]
            assert [result.stats.reused_tokens for result in results] == expected
        assert results[7].logprobs == cold(prompts[7]) and target_of(generator).cache.whole.pages_in_use == 4 + 20


@pytest.mark.parametrize("precision", ["int6", "fp32"])
def test_a_document_outlasts_short_chats_until_losing_those_has_cost_as_much(bundles, precision):
    def is_kept(chats):
        with Generator(bundles[precision], threads=1, cache_tokens=600) as generator:
            generator.generate(SYSTEM * 3, max_tokens=1)
            for number in range(chats):
                generator.generate([120 + number % 150] * 20, max_tokens=1)
            return generator.generate(SYSTEM * 3, max_tokens=1).stats.reused_tokens > 0

    assert is_kept(30) and not is_kept(250)


def test_a_question_after_a_run_of_tool_calls_reuses_what_came_before_them(tmp_path):
    """A template drops the calls' reasoning then, and a recurrent state can't go back to where that began."""
    model = from_config(tiny_config("qwen3_5_text", max_position_embeddings=4096))
    history = SYSTEM * 2
    with Generator(make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "int8")) as generator:
        for question in range(3):
            reused = generator.generate([*history, 5], max_tokens=2).stats.reused_tokens
            assert question == 0 or 2 * reused >= len(history) - 12 * 30
            calls = []
            for call in range(12):
                calls += [6] * 10 + [120 + call] * 30
                generator.generate([*history, *calls, 5], max_tokens=2)
            history += [token for token in calls if token != 6]


@pytest.mark.matrix(quick="^0")
@pytest.mark.parametrize("seed", range(4))
def test_any_history_of_calls_gives_cold_output_within_the_budget(bundles, cold, seed):
    random, known, reused = np.random.default_rng(seed), [SYSTEM], 0
    with Generator(bundles["int6"], threads=1, max_batch=3, cache_tokens=500) as generator:
        for _ in range(12):
            starts = [known[random.integers(len(known))][: random.integers(300)] for _ in range(random.integers(1, 5))]
            prompts = [start + random.integers(5, 9, random.integers(1, 40)).tolist() for start in starts]
            for prompt, result in zip(prompts, together(generator, [(p, OPTIONS) for p in prompts]), strict=True):
                assert result.logprobs == cold(prompt)
                known.append(prompt + result.token_ids)
                reused += result.stats.reused_tokens
            if random.random() < 0.3:
                generator.logits(known[-1][:50])
            held = sum(model.cache.whole.pages_in_use for model in pipeline(generator).models.values())
            assert 64 * held <= 2 * (500 + 2 * 64)
    assert reused > 300


@pytest.mark.parametrize(("salts", "shares"), [("aaa", True), ("abc", False)])
def test_requests_that_arrive_together_read_their_common_prefix_once(bundles, salts, shares):
    common = np.random.default_rng(0).integers(5, 200, 200).tolist()
    calls = [([*common, 5 + number], {"max_tokens": 4, "cache_salt": salt}) for number, salt in enumerate(salts)]
    with Generator(bundles["int8"]) as generator:
        target, passes = target_of(generator), []
        forward = target.forward
        target.forward = lambda parts: passes.append([[*part.tokens] for part in parts.values()]) or forward(parts)
        _, *others, _ = together(generator, [*calls, ([9, 8], {"max_tokens": 1})])
        assert [each.stats.reused_tokens >= 192 for each in others] == [shares] * 2
        assert [9, 8] in passes[0] + passes[1]  # a short one passes those that wait
        pipeline(generator).forget()
        assert generator.generate(calls[2][0], **calls[2][1]).token_ids == others[1].token_ids
