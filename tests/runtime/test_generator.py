"""The Python API under bad input, interruption and sharing."""

import itertools
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.runtime.text.tokenizer import Tokenizer
from support import (
    BOS,
    HELLO,
    ON_WINDOWS,
    VOCABULARY,
    SimulatedClock,
    encode,
    interrupted,
    make_bundle,
    pipeline,
    reference_tokens,
    save_checkpoint,
    tiny_model,
)


def assert_works(generator, model):
    assert generator.generate([5, 6], max_tokens=8, draft_tokens=2).token_ids == reference_tokens(model, [5, 6], 8)


def test_the_three_kinds_of_prompt(generator):
    def answer(prompt):
        result = generator.generate(prompt, max_tokens=10)
        return result.token_ids, result.stats.prompt_tokens

    ids = [BOS, *encode("user: Hello<eot>assistant: ")]
    assert answer(HELLO) == answer(ids) == answer(np.array(ids)) == answer(tuple(ids))
    assert answer("user: Hello<eot>assistant: ") == answer("<s>user: Hello<eot>assistant: ") == answer(ids)
    assert answer(HELLO)[1] == len(ids)


def test_stats(generator):
    stats = generator.generate([5, 6, 7], max_tokens=9, speculate="off").stats
    assert (stats.prompt_tokens, stats.reused_tokens, stats.new_tokens, stats.target_steps) == (3, 0, 9, 8)
    assert stats.prefill_seconds > 0 and stats.decode_seconds > 0 and stats.lossless is True
    again = generator.generate([5, 6, 8], max_tokens=1).stats
    assert (again.reused_tokens, again.target_steps, again.decode_seconds) == (2, 0, 0)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "0 tokens"),
        ([], "0 tokens"),
        ([5] * 384, "384 tokens.*context of 384"),
        ("a" * 500, "501 tokens.*context of 384"),
        ([5, VOCABULARY], "272 at position 1.*vocabulary of 272"),
        ([-1], "-1 at position 0"),
        ([2**80], "outside"),
        ([5, 1.5], "Item 1"),
        ([True], "Item 0"),
        ([[5, 6]], "one prompt a call"),
        (["Hello"], "text as a string"),
        (None, "expected a string"),
        (b"Hello", "expected a string"),
        (HELLO[0], "list of chat messages"),
        ([{"role": "user"}], "Message 0"),
        ([{"content": "Hello"}], "Message 0"),
        ([{"role": "user", "content": 5}], "Message 0"),
        ([*HELLO, "Hello"], "Message 1"),
        ("a\udce9", "UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_prompt_is_explained_and_the_generator_still_works(generator, model, prompt, message):
    for call in (generator.generate, generator.stream):
        with pytest.raises(ForedraftError, match=message):
            call(prompt)
    assert_works(generator, model)


BAD_OPTIONS = {
    "max_tokens": [-1, 1.5, "3", True],
    "temperature": [-0.1, math.nan, math.inf, "hot", 10**400],
    "top_k": [-1, 0.5],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, -1, math.inf],
    "presence_penalty": [math.nan, "1"],
    "frequency_penalty": [-math.inf],
    "seed": [1.5, "7"],
    "stop": ["", ["a", ""], [1], 5, b"a"],
    "speculate": ["oracle", True],
    "draft_tokens": [-1, 64, 2.5],
    "accept": ["lenient", "top-k", "top-k:0", "top-k:-1", "top-k:2.5", "top-k:3\n", "top-k:٣", 3],
    "logprobs": [-1, True],
    "tools": [{"name": "f"}, ["f"], [{"name": "f"}]],  # the last, since the prompt is raw
    "template_variables": [["a"], {1: 2}],
    "json_schema": ["object", {"type": "thing"}],
    "regex": ["", 5, "(a", r"(?<=a)b", "\ud800", "a" * 100_001],
    "choices": ["yes", [], ["a", ""], [1], ["\ud800"], ["abc"] * 20_000],
    "logit_bias": [[5], {5: 101}, {5: math.nan}, {-1: 1}, {"a": 1}, {1.5: 1}, {VOCABULARY: 1}],
    "min_tokens": [-1, 1.5],
    "ignore_eos": [1, "yes"],
    "stop_token_ids": [5, ["5"], [-1], [VOCABULARY]],
    "prediction": [5, ["a"], b"a", "\ud800", "a" * 1_000_001],
    "prompt_logprobs": [-1, True],
    "continue_final_message": [True, "yes"],  # the first, since the prompt is raw
    "separate_reasoning": [1],
    "max_new_tokens": [3],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(n, v) for n, values in BAD_OPTIONS.items() for v in values],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_option_is_named(generator, name, value):
    with pytest.raises(ForedraftError, match=name):
        generator.stream("a", **{name: value})


def test_none_means_the_default_and_numpy_numbers_are_numbers(generator):
    plain = generator.generate("a", max_tokens=5, temperature=0.5, seed=2)
    assert plain.text == (
        generator.generate("a", max_tokens=np.int64(5), temperature=np.float32(0.5), seed=2, top_p=None, stop=None).text
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "metal"}, "no backend 'metal'.*cpu"),
        ({"backend": ["cpu"]}, "no backend"),
        ({"threads": 0}, "threads=0"),
        ({"threads": "2"}, "threads='2'"),
        ({"context": 385}, "context=385 is more than the bundle's 384"),
        ({"context": 1}, "context=1"),
        ({"context": 100, "cache_tokens": 99}, "cache_tokens=99"),
        ({"bundle": None}, "path of a bundle"),
        ({"bundle": "nowhere"}, "nowhere does not exist.*foredraft export"),
        ({"bundle": "a\0b"}, "does not exist"),
        ({"bundle": "x" * 5000}, "does not exist" if ON_WINDOWS else "too long"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_constructor_arguments(bundles, arguments, message):
    with pytest.raises(ForedraftError, match=message):
        Generator(**{"bundle": bundles["fp32"]} | arguments)


def test_an_application_can_count_tokens_even_of_a_history_that_no_longer_fits(generator):
    assert (generator.name, generator.context) == ("target", 384)
    for prompt in ("Hello", HELLO, [5, 6], [{"role": "user", "content": "<eot>"}]):
        assert generator.tokenize(prompt) == pipeline(generator).request(prompt, {}).tokens
    history = [{"role": "user", "content": "x" * 30_000}]
    assert len(generator.tokenize(history)) == 30_000 + len(generator.tokenize([{"role": "user", "content": ""}]))
    with pytest.raises(ForedraftError, match="limit is 1000000"):
        generator.tokenize("x" * 1_000_001)


def test_a_smaller_context_at_load(bundles, generator):
    with Generator(bundles["fp32"], threads=1, context=40) as small:
        result = small.generate([5] * 30)
        assert (small.context, result.finish_reason) == (40, "length")
        assert result.token_ids == generator.generate([5] * 30, max_tokens=10).token_ids
        for call in (small.generate, small.logits):
            with pytest.raises(ForedraftError, match=r"41 tokens.*context of 40"):
                call([5] * 41)


def test_a_checkpoint_is_not_a_bundle(checkpoints):
    with pytest.raises(ForedraftError, match=r"is a checkpoint.*foredraft export"):
        Generator(checkpoints[0])


@pytest.mark.parametrize(("ids", "message"), [([], "0 tokens"), ([5] * 385, "385.*384"), ([999], "999"), ("a", "list")])
def test_bad_input_to_logits(generator, ids, message):
    with pytest.raises(ForedraftError, match=message):
        generator.logits(ids)
    assert generator.logits([5] * 384).shape == (384, VOCABULARY)


def test_a_bundle_without_a_draft(checkpoints, tmp_path, model):
    with Generator(make_bundle(tmp_path / "out", checkpoints[0])) as generator:
        with pytest.raises(ForedraftError, match="--draft"):
            generator.generate("a", speculate="model")
        assert_works(generator, model)


def test_a_missing_onnxruntime_names_the_extra(bundles, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ForedraftError, match=r'pip install "\.\[cpu\]"'):
        Generator(bundles["fp32"])


def test_a_closed_generator_says_so(generator):
    stream = generator.stream("a")
    next(stream)
    generator.close()
    for call in (lambda: next(stream), lambda: generator.generate("a"), lambda: generator.logits([1])):
        with pytest.raises(ForedraftError, match="closed"):
            call()


def test_streams_can_be_abandoned_paused_and_interleaved(generator, model):
    prompts = [[5, 6, 7], [5, 6, 8], [9] * 80]
    next(generator.stream([5, 6, 7, 8], draft_tokens=3))
    streams = [generator.stream(prompt, max_tokens=25, draft_tokens=3) for prompt in prompts]
    outputs = [[], [], []]
    for chunks in itertools.zip_longest(*streams):
        generator.logits([1, 2, 3])
        for output, chunk in zip(outputs, chunks, strict=True):
            output += chunk.token_ids if chunk else []
    assert outputs == [reference_tokens(model, prompt, 25) for prompt in prompts]


def test_threads_take_turns(generator, model):
    def answer(token):
        if token % 2:
            return generator.generate([token], max_tokens=30).token_ids
        return [new for chunk in generator.stream([token], max_tokens=30) for new in chunk.token_ids]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(5, 13))) == [reference_tokens(model, [t], 30) for t in range(5, 13)]


def test_ctrl_c_is_not_aimed_at_a_file_that_is_gone():
    with pytest.raises(AssertionError, match=r"runtime/renamed\.py matches no file"):
        interrupted(list, ("runtime/generator.py", "runtime/renamed.py"), 1)


@pytest.mark.slow
def test_ctrl_c_at_any_line_leaves_the_next_call_correct(generator):
    stateful = (
        "engines/ort/cpu_backend.py",
        "engines/ort/host_buffers.py",
        "engines/inputs.py",
        "runtime/decoding/model_runner.py",
        "runtime/scheduling/step.py",
        "runtime/drafters/draft_model.py",
        "runtime/speculation/proposer.py",
        "runtime/speculation/estimators.py",
        "runtime/scheduling/dispatcher.py",
        "runtime/scheduling/scheduler.py",
        "runtime/scheduling/sequence_slot.py",
        "runtime/speculation/verify_cost.py",
    )
    prompts = [[5] * 70, [5] * 66 + [6, 7]]
    expected = [generator.generate(prompt, max_tokens=5, speculate="off", logprobs=0).logprobs for prompt in prompts]
    for nth in itertools.count(1, 3):
        if not interrupted(lambda: generator.generate([5] * 60 + [8] * 9, max_tokens=6, draft_tokens=2), stateful, nth):
            break
        result = generator.generate(prompts[nth % 2], max_tokens=5, speculate="model", logprobs=0)
        assert result.logprobs == expected[nth % 2]
    assert nth > 1000  # the interrupts did land, until one fell past the end of the call


def test_ctrl_c_at_any_line_of_drafting_leaves_the_next_call_correct(scripted):
    stateful = (
        "runtime/drafters/lookup.py",
        "runtime/drafters/recycle.py",
        "runtime/drafters/draft_model.py",
        "runtime/speculation/draft_cost.py",
        "runtime/speculation/ensemble.py",
        "runtime/speculation/expander.py",
        "runtime/speculation/acceptance_model.py",
        "runtime/speculation/proposer.py",
    )
    generator = scripted(lambda tokens: 5 + (tokens[-1] + tokens[-2]) % 3)
    SimulatedClock(generator, lambda rows: 1 + 0.02 * rows, lambda rows: 0.05)
    prompt = [5, 6, 6, 5, 7, 6, 5, 6]
    expected = generator.generate(prompt, max_tokens=12, speculate="off").token_ids
    for nth in itertools.count(1, 2):
        if not interrupted(lambda: generator.generate(prompt[:7], max_tokens=5), stateful, nth):
            break
        assert generator.generate(prompt, max_tokens=12).token_ids == expected
    assert nth > 300


@pytest.mark.draft_faults
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
@pytest.mark.parametrize("role", ["target", "draft"])
def test_overflow_suggests_bf16_and_poisons_nothing(tmp_path, checkpoints, unchecked_export, caplog, precision, role):
    model = tiny_model()
    # Only token 7 has anything in channel 0, and the first layer's values multiply that beyond float32.
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[7, 0] = 100
    model.model.layers[0].input_layernorm.weight.data[0] = 3e38
    pair = {"target": checkpoints[0], "draft": checkpoints[1], role: save_checkpoint(tmp_path / "wild", model)}
    with Generator(make_bundle(tmp_path / "out", **pair, precision=precision)) as generator:
        expected = generator.generate([5, 6], max_tokens=5, draft_tokens=2).token_ids
        overflowing = partial(generator.generate, [5, 6, 7, 8], max_tokens=5)
        if role == "target":
            with pytest.raises(ForedraftError, match=r"target model's logits are not finite.*bf16"):
                overflowing(draft_tokens=2)
        else:
            assert overflowing(draft_tokens=2).token_ids == overflowing(speculate="off").token_ids
            assert re.search("draft model's logits are not finite.*bf16", caplog.text)
        assert generator.generate([5, 6], max_tokens=5, draft_tokens=2).token_ids == expected


def test_a_request_does_not_go_through_the_whole_vocabulary(bundles, monkeypatch):
    with Generator(bundles["int6"]) as generator:
        monkeypatch.delattr(Tokenizer, "_tokens")
        assert generator.generate("Hello", max_tokens=3, logprobs=1).token_ids
