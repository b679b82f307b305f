"""The options that harnesses and load testers use, which stay exact under speculation."""

import itertools
import re

import numpy as np
import pytest
import torch
import transformers

from families import tiny_family
from foredraft import ForedraftError, Generator
from foredraft.runtime.scheduling.step import step
from support import (
    BOS,
    END_OF_TURN,
    EOS,
    HELLO,
    TEMPLATE,
    encode,
    pipeline,
    reciting,
    reference_logits,
    reference_tokens,
    sequence_of,
    together,
)

PROMPT = np.random.default_rng(0).integers(3, 260, 150).tolist()


@pytest.fixture(scope="module")
def ending(bundle_with_end_tokens):
    with Generator(bundle_with_end_tokens, threads=1) as generator:
        yield generator


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_k": 8}, {"temperature": 1, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {9: 3.5, "40": 2, EOS: -100, END_OF_TURN: -100}, "repetition_penalty": 1.2},
        {"logit_bias": {EOS: 100}, "min_tokens": 17},
        {"logit_bias": {EOS: 4}, "ignore_eos": True},
        {"stop_token_ids": list(range(60, 120)), "min_tokens": 9},
        {"regex": "([a-f]{2,4} )+", "min_tokens": 20},
        {"choices": ["alpha", "alphabet", "漢字", 'a "b"\n']},
    ],
    ids=["logit_bias", "min_tokens", "ignore_eos", "stop_token_ids", "regex", "choices"],
)
def test_speculation_changes_nothing(ending, options, sampling):
    options = options | sampling | {"max_tokens": 40, "seed": 3}
    plain = ending.generate(PROMPT[:9], speculate="off", **options)
    assert len(plain.token_ids) > options.get("min_tokens", 0)
    for way in ({}, {"speculate": "model", "draft_tokens": 4}, {"speculate": "recycle", "draft_tokens": 6}):
        assert ending.generate(PROMPT[:9], **way, **options).token_ids == plain.token_ids


def test_a_bias_is_transformers_and_reaches_tokens_outside_the_top_logits(generator, model):
    logits = reference_logits(model, PROMPT[:9])[-1]
    worst, best = int(logits.argmin()), int(logits.argmax())
    for bias in ({worst: float(np.ptp(logits)) + 0.1}, {best: -100.0, 9: 2.0}):
        options = {"repetition_penalty": 1.3}
        expected = reference_tokens(model, PROMPT[:9], 20, sequence_bias=[[[k], v] for k, v in bias.items()], **options)
        result = generator.generate(PROMPT[:9], max_tokens=20, logit_bias=bias, **options)
        assert result.token_ids == expected and expected[0] != best
    assert generator.generate([5], max_tokens=9, temperature=1, logit_bias={np.int64(7): 100}).token_ids == [7] * 9


def test_min_tokens_defers_every_kind_of_stop(scripted):
    generator = scripted(lambda tokens: {EOS: 9, encode("a")[0]: 8, encode("b")[0]: 7})
    assert generator.generate([BOS], min_tokens=3).token_ids == [*encode("aaa"), EOS]
    assert generator.generate([BOS], min_tokens=3, stop_token_ids=encode("a")).text == "bbb"
    assert generator.generate([BOS], min_tokens=3, stop="a", logit_bias={EOS: -5}).text == "aaa"
    assert generator.generate([BOS], min_tokens=3, regex="b+").text == "bbb"
    assert generator.generate([BOS], min_tokens=9, regex="bb").text == "bb"  # the constraint comes first
    with pytest.raises(ForedraftError, match="min_tokens=3 is more than max_tokens=2"):
        generator.generate([BOS], min_tokens=3, max_tokens=2)


def test_ignore_eos_and_stop_token_ids(scripted):
    generator = scripted(reciting("abcdef"))
    endless = generator.generate([BOS], ignore_eos=True, max_tokens=9)
    assert (endless.text, endless.token_ids[6:], endless.finish_reason) == ("abcdef", [EOS] * 3, "length")
    stopped = generator.generate([BOS], ignore_eos=True, stop_token_ids=encode("d"), draft_tokens=5)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("abc", encode("abcd"), "stop")
    assert generator.generate([BOS], ignore_eos=True, regex="abc").finish_reason == "stop"


@pytest.mark.parametrize("regex", [r"^\d{2}/\d{2}$", '"[ř漢]{3}"\n', r"(yes|no)\\\.", "#|//"])
def test_the_output_matches_a_regex(ending, regex):
    for seed in range(5):
        assert re.fullmatch(regex, ending.generate("x", regex=regex, temperature=2, seed=seed).text, re.ASCII)


def test_every_choice_can_be_chosen_and_is_taken_as_text(ending):
    choices = ["a.*", 'b"\\\n', "漢😀", "<eot>"]
    assert {ending.generate("x", choices=choices, temperature=9, seed=seed).text for seed in range(40)} == {*choices}


def assert_scored(model, prompt, entries):
    expected = torch.tensor(reference_logits(model, prompt)).log_softmax(1).numpy()[:-1]
    assert entries[0] is None and [entry.token_id for entry in entries[1:]] == prompt[1:]
    assert [entry.logprob for entry in entries[1:]] == pytest.approx(
        expected[range(len(prompt) - 1), prompt[1:]], abs=1e-3
    )
    assert [entry.top[0][0] for entry in entries[1:]] == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize("length", [1, 2, 65, 66, 150])
def test_prompt_logprobs_are_transformers_even_if_the_prompt_is_cached(generator, model, length):
    prompt = PROMPT[:length]
    plain = generator.generate(prompt, max_tokens=5)
    scored = generator.generate(prompt, max_tokens=5, prompt_logprobs=1)
    assert_scored(model, prompt, scored.prompt_logprobs)
    assert (scored.token_ids, plain.prompt_logprobs) == (plain.token_ids, None)
    alone = generator.generate(prompt, max_tokens=0, prompt_logprobs=1)
    assert (alone.token_ids, alone.finish_reason, alone.prompt_logprobs) == ([], "length", scored.prompt_logprobs)
    first, *later = generator.stream(prompt, max_tokens=5, prompt_logprobs=1, speculate="off")
    assert first.prompt_logprobs == scored.prompt_logprobs and {chunk.prompt_logprobs for chunk in later} == {None}


@pytest.mark.matrix(quick="llama-cpu|qwen3_5")
@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "cpu"), ("qwen3_5_text", "cpu"), ("gemma3_text", "cpu"), ("llama", "cuda")]
)
def test_prompts_are_scored_in_a_batch_beside_requests_that_decode(family_bundles, request, family, backend):
    if backend == "cuda":
        request.getfixturevalue("stand_in_cuda")
    prompts = [PROMPT[:140], PROMPT[:70], PROMPT[5:40]]
    with Generator(family_bundles(family, backend), threads=1, max_batch=4) as generator:
        answers = [generator.generate(prompt, max_tokens=6).token_ids for prompt in prompts]
        calls = [([5], {"max_tokens": 20}), *((prompt, {"max_tokens": 6, "prompt_logprobs": 1}) for prompt in prompts)]
        _, *results = together(generator, calls)
    assert [result.token_ids for result in results] == answers
    for prompt, result in zip(prompts, results, strict=True):
        assert_scored(tiny_family(family), prompt, result.prompt_logprobs)


@pytest.mark.slow
def test_tensorrt_scores_prompts_and_verifies_long_predictions_in_one_batch(stand_in, built_bundles, model):
    stand_in()
    options = {"max_tokens": 90, "regex": "[b-gj-m ]*"}
    with Generator(built_bundles(), max_batch=3) as generator:
        pipeline(generator).decode_with(pipeline(generator).models, itertools.count().__next__)  # rows are free
        text = generator.generate("x", speculate="off", **options).text
        scoring = (PROMPT, {"max_tokens": 1, "prompt_logprobs": 1})
        predicted, *scored = together(generator, [("x", options | {"prediction": text}), scoring, scoring])
    assert predicted.text == text and predicted.stats.target_steps < 30
    for result in scored:
        assert_scored(model, PROMPT, result.prompt_logprobs)


def test_scoring_goes_on_after_its_cache_was_taken(generator, model):
    dispatcher = pipeline(generator).dispatcher
    request = pipeline(generator).request(PROMPT, {"max_tokens": 0, "prompt_logprobs": 1})
    dispatcher.scheduler.admit(request)
    step(dispatcher.scheduler.next_batch(), dispatcher.scheduler.target, dispatcher.verify_cost)
    assert 0 < request.unscored < 100
    sequence_of(generator).empty()
    assert_scored(model, PROMPT, pipeline(generator).finish(request).prompt_logprobs)


@pytest.mark.parametrize("content", ["It is at", "It is at ", "", [{"type": "text", "text": "It is\n"}]], ids=repr)
@pytest.mark.parametrize("written", ["m.content", "(m.content if m.content is string else m.content[0].text) | trim"])
def test_a_final_message_is_continued_as_in_transformers(chat_bundles, content, written):
    bundle, _ = chat_bundles(TEMPLATE.replace("m.content", written), ())
    messages = [*HELLO, {"role": "assistant", "content": content}]
    as_read = (
        messages
        if "trim" in written or isinstance(content, str)
        else [*HELLO, {"role": "assistant", "content": content[0]["text"]}]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(bundle.parent / "checkpoint")
    expected = tokenizer.apply_chat_template(as_read, continue_final_message=True, return_dict=True)["input_ids"]
    with Generator(bundle, threads=1) as generator:
        assert generator.tokenize(messages, continue_final_message=True) == expected


def test_a_continued_message_stays_text_and_needs_some(generator):
    ids = generator.tokenize([*HELLO, {"role": "assistant", "content": "a<eot>"}], continue_final_message=True)
    assert ids.count(END_OF_TURN) == 1
    with pytest.raises(ForedraftError, match="needs a last message with text"):
        generator.tokenize([*HELLO, {"role": "assistant", "tool_calls": [{}]}], continue_final_message=True)
