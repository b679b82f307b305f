"""Requests that share passes get what they get alone, within the cache budget and the queue."""

import asyncio
import dataclasses
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest

from families import SETTINGS
from foredraft import ForedraftError, Generator, QueueFullError
from foredraft.engines.registry import BACKENDS
from foredraft.runtime.scheduling import dispatcher
from heads import VARIANTS
from support import (
    VOCABULARY,
    byte_tokenizer,
    make_bundle,
    overflowing_model,
    pipeline,
    save_checkpoint,
    target_of,
    tiny_model,
    together,
)


def mixed_calls(seed, count=12, sources=("auto", "off", "model", "lookup", "recycle"), longest=150):
    """Prompts of any length, some of which start alike."""
    random = np.random.default_rng(seed)
    opening = random.integers(3, VOCABULARY, 70).tolist()
    return [
        (
            opening[: random.choice([0, 9, 70])] + random.integers(8, 20, random.integers(1, longest)).tolist(),
            {
                "max_tokens": int(random.integers(1, 40)),
                "temperature": float(random.choice([0, 0.9])),
                "seed": index,
                "repetition_penalty": float(random.choice([1, 1.2])),
                "speculate": str(random.choice(sources)),
                "logprobs": 2,
            },
        )
        for index in range(count)
    ]


def alone(bundle, calls, backend=None):
    with Generator(bundle, backend, threads=1, max_batch=1) as generator:
        results = []
        for prompt, options in calls:
            pipeline(generator).forget()
            results.append(generator.generate(prompt, **options | {"speculate": "off"}))
        return results


def watch(generator):
    """Records each pass of the target."""
    target, passes = target_of(generator), []
    forward = target.forward
    target.forward = lambda parts: passes.append(dict(parts)) or forward(parts)
    return passes


def assert_as_alone(bundle, calls, every_bit, backend=None, **settings):
    solo = alone(bundle, calls, backend)
    with Generator(bundle, backend, threads=1, **settings) as generator:
        passes = watch(generator)
        for found, expected in zip(together(generator, calls), solo, strict=True):
            assert (found.token_ids, found.text) == (expected.token_ids, expected.text)
            assert not every_bit or found.logprobs == expected.logprobs
    return passes


@pytest.mark.matrix(quick="0-int6")
@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
@pytest.mark.parametrize("seed", range(2))
def test_each_request_gets_its_solo_tokens(bundles, precision, seed):
    passes = assert_as_alone(bundles[precision], mixed_calls(seed), True, cache_tokens=8 * 384)
    assert max(map(len, passes)) >= 5
    assert any(sum(part.num_logits > 1 for part in parts.values()) > 1 for parts in passes)  # a batch carries drafts


@pytest.mark.matrix(quick="llama-int6")
@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "int6"), ("gemma4_text", "int8"), ("qwen3_5_moe_text", "int4")]
)
def test_standard_operators_keep_every_bit_for_requests_that_take_turns(
    family_bundles, standard_operators, family, precision
):
    calls = mixed_calls(0, 5, ("auto", "lookup"))
    passes = assert_as_alone(family_bundles(family, "cpu", precision), calls, True, cache_tokens=2000)
    assert len({seq_id for parts in passes[:20] for seq_id in parts}) > 2


@pytest.mark.matrix(quick="qwen3|gpt2")
@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_keeps_every_bit_in_a_batch(family_bundles, family):
    calls = mixed_calls(0, 5, ("auto", "lookup"))
    assert max(map(len, assert_as_alone(family_bundles(family, precision="int6"), calls, True, cache_tokens=2000))) > 2


def test_one_pass_takes_any_number_of_requests(bundles):
    calls = [([5 + index], {"max_tokens": 30}) for index in range(22)]
    passes = assert_as_alone(bundles["int6"], calls, False, max_batch=20, cache_tokens=2000)
    assert max(map(len, passes)) == 20


@pytest.mark.matrix(quick="model|eagle3")
@pytest.mark.parametrize("draft", ["model", "eagle3", "dflash"])
def test_requests_share_their_drafter_s_passes_and_get_the_guesses_that_they_get_alone(
    checkpoints, model, tmp_path, draft
):
    source = checkpoints[1] if draft == "model" else tmp_path / "head"
    if draft != "model":
        VARIANTS[draft](source, model)
    bundle = make_bundle(tmp_path / "out", checkpoints[0], source, "int8")
    options = {"max_tokens": 20, "draft_tokens": 3}
    # A tree's shape follows from what its scope has learned, so each call has its own.
    calls = [([5 + index] * (3 + 30 * index), options | {"cache_salt": str(index)}) for index in range(4)]

    def guesses(max_batch):
        """The draft's likeliest tokens after each of its rows that ends a pass, and its widest batch."""
        with Generator(bundle, threads=1, max_batch=max_batch) as generator:
            backend, found, widths = pipeline(generator).models["draft"], set(), []
            forward = backend.forward

            def watched(passes):
                scores = forward(passes)
                widths.append(len(passes))
                found.update(
                    (part.start + len(part.tokens), scores[seq_id].top_logits[-1].tobytes())
                    for seq_id, part in passes.items()
                )
                return scores

            backend.forward = watched
            results = together(generator, calls)
            return [(each.token_ids, each.stats.drafted, each.stats.accepted) for each in results], found, max(widths)

    alone, shared = guesses(1), guesses(4)
    assert (alone[2], shared[2]) == (1, 4) and shared[0] == alone[0]
    assert draft == "dflash" or shared[1] == alone[1]  # whose norms are onnxruntime's reductions


def test_fp32_takes_turns(bundle):
    passes = assert_as_alone(bundle, mixed_calls(3), False, cache_tokens=2000)
    assert max(map(len, passes)) == 1 and len({seq_id for parts in passes[:20] for seq_id in parts}) > 3


def test_a_translated_draft_has_a_cache_for_each_request(checkpoints, tmp_path):
    draft = save_checkpoint(tmp_path / "draft", tiny_model(seed=1), byte_tokenizer(reverse=True))
    bundle = make_bundle(tmp_path / "out", checkpoints[0], draft, "int6")
    assert_as_alone(bundle, mixed_calls(4, 6, ("model",)), True, cache_tokens=2000)


def test_threads_share_passes(bundles):
    calls = [([5 + index], {"max_tokens": 200}) for index in range(6)]
    with Generator(bundles["int6"], threads=1, cache_tokens=2000) as generator, ThreadPoolExecutor(6) as pool:
        passes, start = watch(generator), threading.Barrier(6)

        def answer(call):
            start.wait()
            return [token for chunk in generator.stream(call[0], **call[1]) for token in chunk.token_ids]

        assert list(pool.map(answer, calls)) == [result.token_ids for result in alone(bundles["int6"], calls)]
    assert max(map(len, passes)) > 1


def test_the_caches_stay_within_their_budget_and_the_latest_request_gives_way(bundles):
    calls = [([5 + index] * 20, {"max_tokens": 200, "logprobs": 0}) for index in range(5)]
    with Generator(bundles["int6"], threads=1, cache_tokens=384) as generator:
        scheduler, held = pipeline(generator).dispatcher.scheduler, []
        forward = scheduler.target.forward

        def measured(parts):
            held.append(64 * scheduler.target.cache.whole.pages_in_use)
            return forward(parts)

        scheduler.target.forward = measured
        finished = together(generator, calls)
    assert [r.logprobs for r in finished] == [r.logprobs for r in alone(bundles["int6"], calls)]
    assert 300 < max(held) <= 384 + 2 * 64  # a draft may reach into a further page
    assert finished[0].stats.decode_seconds < finished[-1].stats.prefill_seconds + finished[-1].stats.decode_seconds


@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
def test_an_overflow_fails_its_own_request_alone(tmp_path, request, unchecked_export, backend):
    model = overflowing_model()
    if backend == "cpu":
        model.model.layers[0].input_layernorm.weight.data[0] = 3e38
    else:
        request.getfixturevalue("software_webgpu")
    precision = "int8" if backend == "cpu" else "fp16"
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, precision, backend=backend)
    calls = [([5, 6], {"max_tokens": 6}), ([9, 7, 8], {"max_tokens": 6}), ([10, 6], {"max_tokens": 6})]
    with Generator(bundle, max_batch=3, threads=1) as generator:
        expected = [result.token_ids for result in together(generator, calls[::2])]
        first, failed, last = together(generator, calls)
        assert isinstance(failed, ForedraftError) and "not finite" in str(failed)
        assert [first.token_ids, last.token_ids] == expected
        later = together(generator, [([11 + index], {"max_tokens": 2}) for index in range(3)])
        assert [len(result.token_ids) for result in later] == [2, 2, 2]  # no KV cache is left poisoned


def test_a_pass_that_fails_is_run_again_for_each_request(bundles):
    calls = [([token] * 3, {"max_tokens": 8, "speculate": "off"}) for token in (5, 6, 9)]
    with Generator(bundles["int6"], threads=1) as generator:
        target = target_of(generator)
        forward = target.forward
        target.forward = lambda parts: 1 / 0 if any([*p.tokens] == [6] * 3 for p in parts.values()) else forward(parts)
        first, failed, last = together(generator, calls)
    assert isinstance(failed, ZeroDivisionError)
    assert [first.token_ids, last.token_ids] == [result.token_ids for result in alone(bundles["int6"], calls[::2])]


def test_the_worker_outlives_a_panic(bundles, monkeypatch):
    with Generator(bundles["int6"], threads=1) as generator:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="SystemExit"):
            patch.setattr(target_of(generator), "forward", sys.exit)
            asyncio.run(generator.agenerate([5]))
        assert asyncio.run(generator.agenerate([5], max_tokens=3)).stats.new_tokens == 3


def test_a_full_queue_refuses_and_cancelling_frees_a_place(bundles):
    async def scenario(generator):
        with pipeline(generator).dispatcher.between_passes():  # no pass runs meanwhile
            streams = [generator.astream([5 + index], max_tokens=20) for index in range(3)]
            tasks = [asyncio.ensure_future(anext(stream)) for stream in streams]
            await asyncio.sleep(0)
            with pytest.raises(QueueFullError, match="max_queue"):
                await generator.agenerate([9], max_tokens=1)
            tasks[0].cancel()
            await asyncio.sleep(0)
            admitted = asyncio.ensure_future(anext(generator.astream([9], max_tokens=1)))
            await asyncio.sleep(0)
        assert (await admitted).finish_reason == "length"
        for task, stream in zip(tasks[1:], streams[1:], strict=True):
            assert len([*(await task).token_ids, *[t async for chunk in stream for t in chunk.token_ids]]) == 20

    with Generator(bundles["int6"], threads=1, max_batch=2, max_queue=1) as generator:
        asyncio.run(scenario(generator))
        assert pipeline(generator).dispatcher.counts() == (0, 0)


def test_the_async_calls_mirror_the_plain_ones(generator):
    async def scenario():
        async with aclosing(generator.astream("abc", max_tokens=20, logprobs=1)) as stream:
            chunks = [chunk async for chunk in stream]
        return chunks, await generator.agenerate("abc", max_tokens=20), await generator.agenerate("a", max_tokens=0)

    chunks, result, empty = asyncio.run(scenario())
    assert "".join(chunk.text for chunk in chunks) == result.text == generator.generate("abc", max_tokens=20).text
    assert chunks[-1].stats.new_tokens == 20 and (empty.token_ids, empty.finish_reason) == ([], "length")
    with pytest.raises(ForedraftError, match="top_p"):
        generator.astream("a", top_p=2)


def test_a_stream_that_nobody_reads_gives_up_its_lane_and_resumes(bundles, monkeypatch):
    monkeypatch.setattr(dispatcher, "PATIENCE", 0)
    calls = [([5, 6], {"max_tokens": 60}), ([9], {"max_tokens": 5})]
    with Generator(bundles["int6"], threads=1, max_batch=1, max_queue=0) as generator:
        paused = generator.stream(calls[0][0], **calls[0][1])
        tokens = next(paused).token_ids
        other = generator.generate(calls[1][0], **calls[1][1])
        tokens += [token for chunk in paused for token in chunk.token_ids]
    assert [tokens, other.token_ids] == [result.token_ids for result in alone(bundles["int6"], calls)]


def test_closing_ends_waiting_calls_and_the_worker(bundles):
    async def scenario(generator):
        with pipeline(generator).dispatcher.between_passes():
            waiting = asyncio.ensure_future(anext(generator.astream([5])))
            await asyncio.sleep(0)
            worker = pipeline(generator).dispatcher._worker
            generator.close()
        with pytest.raises(ForedraftError, match="closed"):
            await waiting
        worker.join(30)
        assert not worker.is_alive()

    asyncio.run(scenario(Generator(bundles["int6"], threads=1)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_batch": 0}, "max_batch=0"),
        ({"max_queue": -1}, "max_queue=-1"),
        ({"cache_tokens": 100}, "cache_tokens=100 .* 384 or more"),
        ({"cache_tokens": 90_000, "max_batch": 256}, r"room for \d+ tokens. Lower `cache_tokens`"),
    ],
)
def test_bad_limits(bundles, monkeypatch, settings, message):
    monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], free_memory=lambda: 20_000_000))
    with pytest.raises(ForedraftError, match=message):
        Generator(bundles["fp32"], **settings)
