"""What an application needs to replace a generator: draining, errors with numbers, and log records."""

import asyncio
import logging
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foredraft import ClosedError, ContextError, ForedraftError, Generator, QueueFullError
from servers import wait_until
from support import pipeline

PROMPT = "a secret question"
LONG = {"max_tokens": 60, "ignore_eos": True}


def is_draining(generator):
    return pipeline(generator).dispatcher._is_draining


def test_draining_finishes_every_kind_of_call_and_takes_no_new_one(generator):
    expected = generator.generate(PROMPT, **LONG).token_ids
    begun, unread = generator.stream(PROMPT, **LONG), generator.stream(PROMPT, **LONG)
    first = next(begun)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(generator.close, drain=math.inf)
        wait_until(lambda: is_draining(generator))
        for call in (generator.generate, generator.stream, generator.astream, lambda _: generator.logits([5])):
            with pytest.raises(ClosedError, match="is closing"):
                call(PROMPT)
        with pytest.raises(ClosedError, match="is closing"):
            asyncio.run(generator.agenerate(PROMPT))
        assert [token for chunk in (first, *begun) for token in chunk.token_ids] == expected
        assert not closing.done()
        assert [token for chunk in unread for token in chunk.token_ids] == expected
        closing.result(30)
    with pytest.raises(ClosedError, match="is closed"):
        generator.generate(PROMPT)


def test_a_call_that_outlasts_the_drain_ends_in_an_error(generator):
    stream = generator.stream(PROMPT, **LONG)
    next(stream)
    generator.close(drain=0.05)
    with pytest.raises(ClosedError):
        list(stream)


def test_draining_waits_for_no_stream_that_was_dropped_or_has_ended(generator):
    generator.stream(PROMPT, **LONG)
    left = generator.stream(PROMPT, **LONG)
    next(left)
    left.close()
    assert next(ended := generator.stream(PROMPT, max_tokens=1)).finish_reason
    with pytest.raises(ContextError):
        generator.generate([5] * 5000)
    closing = threading.Thread(target=generator.close, kwargs={"drain": math.inf}, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive() and not list(ended)


def test_aclose_lets_queued_calls_finish_on_the_same_event_loop(bundles):
    async def main():
        async with Generator(bundles["fp32"], threads=1, max_batch=1) as generator:
            calls = [asyncio.create_task(generator.agenerate(PROMPT, **LONG)) for _ in range(4)]
            await asyncio.sleep(0)
            await generator.aclose(drain=60)
            assert [len((await call).token_ids) for call in calls] == [60] * 4
        async with Generator(bundles["fp32"], threads=1) as generator:
            await generator.agenerate(PROMPT, max_tokens=1)
        with pytest.raises(ClosedError, match="is closed"):
            await generator.agenerate(PROMPT)

    asyncio.run(main())


@pytest.mark.parametrize("drain", [-1, math.nan, "5", None, True])
def test_a_bad_drain_closes_nothing(generator, drain):
    for close in (generator.close, lambda drain: asyncio.run(generator.aclose(drain))):
        with pytest.raises(ForedraftError, match="number of seconds"):
            close(drain)
    assert generator.generate(PROMPT, max_tokens=1).token_ids


def test_errors_carry_their_numbers_also_to_another_process(bundles):
    with Generator(bundles["fp32"], threads=1, max_batch=1, max_queue=0, context=50) as generator:
        for call in (generator.generate, generator.logits):
            with pytest.raises(ContextError) as long:
                call([5] * 60)
            copy = pickle.loads(pickle.dumps(long.value))
            assert (copy.prompt_tokens, copy.context, str(copy)) == (60, 50, str(long.value))
        with pytest.raises(ContextError) as huge:
            generator.generate("q" * 100_000)
        assert huge.value.prompt_tokens == pytest.approx(100_000, rel=0.01)
        with pipeline(generator).dispatcher.reserve(), pytest.raises(QueueFullError) as full:
            generator.generate(PROMPT)
        assert pickle.loads(pickle.dumps(full.value)).limit == 1


def test_loads_and_requests_are_logged_without_their_text(bundles, caplog):
    with caplog.at_level(logging.DEBUG, "foredraft"), Generator(bundles["fp32"], threads=1) as generator:
        result = generator.generate(PROMPT, choices=["a secret answer"])
        next(generator.stream(PROMPT, **LONG))
        cut = generator.stream(PROMPT, **LONG)
        generator.close()
        with pytest.raises(ClosedError):
            next(cut)
    (load,) = (record for record in caplog.records if record.name == "foredraft.loads")
    assert (load.model, load.backend, load.precision, load.context) == (
        generator.name,
        "cpu",
        "fp32",
        generator.context,
    )
    requests = [record for record in caplog.records if record.name == "foredraft.requests"]
    assert [record.outcome for record in requests] == ["stop", "abandoned", "ClosedError"]
    assert requests[0].stats == result.stats
    assert "secret" not in caplog.text + repr([vars(record) for record in caplog.records])
