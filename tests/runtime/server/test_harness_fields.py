"""What evaluation harnesses and load testers send."""

import openai
import pytest

from foredraft import Generator
from servers import client_of, valid, wait_until
from support import BOS, EOS, HELLO, encode, pipeline, target_of

CHAT = {"model": "any", "messages": HELLO, "max_tokens": 12}


def post(client, path, **body):
    return client.post(f"..{path}", body=body, cast_to=object)


@pytest.mark.parametrize("max_batch", [1, 3])
def test_n_choices_are_the_calls_of_successive_seeds_and_prefill_their_prompt_once(bundles, max_batch):
    messages = [{"role": "user", "content": "x" * 200}]
    with (
        Generator(bundles["int6"], threads=1, max_batch=max_batch, max_queue=0) as generator,
        client_of(generator) as client,
    ):
        forward, early_rows = target_of(generator).forward, []
        target_of(generator).forward = lambda parts: (
            early_rows.extend(len(p.tokens) for p in parts.values() if p.start < 200) or forward(parts)
        )
        asked = CHAT | {"messages": messages, "n": 5, "seed": 7, "temperature": 1, "extra_body": {"regex": "[a-z]+"}}
        whole = valid(client.chat.completions.create(**asked))
        assert sum(early_rows) <= whole.usage.prompt_tokens == len(generator.tokenize(messages))
        expected = [
            generator.generate(messages, max_tokens=12, temperature=1, seed=7 + n, regex="[a-z]+").text
            for n in range(5)
        ]
        assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(expected))
        assert len(set(expected)) == 5 and whole.usage.completion_tokens == 60

        with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            stream.until_done()
            streamed = stream.current_completion_snapshot
        assert [choice.message.content for choice in streamed.choices] == expected
        assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_choices_end_when_their_client_leaves(shared_client, shared_generator, monkeypatch):
    builder, started = pipeline(shared_generator).builder, []
    request = builder.request
    monkeypatch.setattr(builder, "request", lambda *arguments: started.append(1) or request(*arguments))
    with shared_client.chat.completions.create(**CHAT | {"max_tokens": 350}, n=128, stream=True) as events:
        next(events)
    wait_until(lambda: pipeline(shared_generator).dispatcher.counts() == (0, 0))
    assert 0 < len(started) < 128


@pytest.mark.parametrize("prompts", [["abc", "Why?"], [[5, 6], [7]]], ids=["texts", "ids"])
def test_several_prompts_each_get_their_choices_in_order(shared_client, shared_generator, prompts):
    expected = [shared_generator.generate(prompt, max_tokens=16) for prompt in prompts]
    reply = valid(shared_client.completions.create(model="any", prompt=prompts, n=2, best_of=2))
    assert [choice.text for choice in reply.choices] == [result.text for result in expected for _ in range(2)]
    assert reply.usage.prompt_tokens == sum(result.stats.prompt_tokens for result in expected)
    with pytest.raises(openai.BadRequestError, match="1152 answers, and the limit is 1024"):
        shared_client.completions.create(model="any", prompt=["a"] * 9, n=128)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_the_prompt_with_its_logprobs(shared_client, shared_generator, max_tokens):
    prompts = ["ř in the sea", "x"]
    asked = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    choices = shared_client.completions.create(**asked).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        result = shared_generator.generate(prompt, max_tokens=max_tokens, logprobs=2, prompt_logprobs=2)
        entries = [*result.prompt_logprobs, *result.logprobs]
        assert choice.text == prompt + result.text and choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs == [entry and entry.logprob for entry in entries]
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == [e.top[0][1] for e in entries[1:]]
    logprobs = choices[0].logprobs
    assert logprobs.text_offset[logprobs.tokens.index(" the")] == prompts[0].index(" the")

    parts = [event.choices[0] for event in shared_client.completions.create(**asked, n=2, stream=True)]
    parts = [part for part in parts if part.index == 1]
    assert "".join(part.text for part in parts) == choices[0].text
    assert [value for part in parts for value in part.logprobs.token_logprobs] == logprobs.token_logprobs
    assert [offset for part in parts for offset in part.logprobs.text_offset] == logprobs.text_offset
    assert (
        shared_client.completions.create(model="any", prompt=encode("ab"), echo=True, max_tokens=0).choices[0].text
        == "ab"
    )


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_p": 0, "temperature": 5}, {}),
        ({"top_k": -1, "temperature": 1, "seed": 1}, {"top_k": 0, "temperature": 1, "seed": 1}),
        ({"logit_bias": {"70": 5}, "min_tokens": 4, "stop_token_ids": [70], "ignore_eos": True}, None),
        ({"guided_regex": "[ab]{9}"}, {"regex": "[ab]{9}"}),
        ({"structured_outputs": {"choice": ["no", "yes"]}}, {"choices": ["no", "yes"]}),
        ({"guided_json": {"type": "null"}}, {"json_schema": {"type": "null"}}),
        ({"continue_final_message": True, "add_generation_prompt": False}, {"continue_final_message": True}),
        ({"audio": None, "tools": None, "stream": None, "n": None, "unheard_of": None, "response_format": None}, {}),
        ({"modalities": ["text"], "store": False, "verbosity": "low", "prompt_cache_retention": "24h"}, {}),
    ],
    ids=lambda fields: next(iter(fields or [""])),
)
def test_fields_mean_their_options(shared_client, shared_generator, fields, options):
    expected = shared_generator.generate(HELLO, max_tokens=12, **fields if options is None else options)
    reply = shared_client.chat.completions.create(**CHAT, extra_body=fields)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (expected.text, len(expected.token_ids))


def test_usage_counts_the_prediction(speaking):
    parts = [{"type": "text", "text": "one two "}, {"type": "text", "text": "SIX four five"}]
    with client_of(speaking("one two four five")) as client:
        for content in (parts, "one two SIX four five"):
            prediction = {"type": "content", "content": content}
            reply = valid(client.chat.completions.create(model="any", messages=HELLO, prediction=prediction))
            details = reply.usage.completion_tokens_details
            assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (17, 4)


def test_tokenize_and_detokenize(shared_client, shared_generator):
    assert post(shared_client, "/tokenize", prompt="ř") == {
        "count": 3,
        "max_model_len": 384,
        "tokens": [BOS, *encode("ř")],
    }
    assert post(shared_client, "/tokenize", prompt="x" * 999, add_special_tokens=False)["count"] == 999
    assert post(shared_client, "/tokenize", **CHAT)["tokens"] == shared_generator.tokenize(HELLO)
    assert post(shared_client, "/detokenize", tokens=[*encode("ř"), EOS]) == {"prompt": "ř</s>"}
    for path, body, message in (
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"messages": [{"role": "user"}]}, "Message 0"),
        ("/detokenize", {"tokens": [272]}, "outside the model's vocabulary"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            post(shared_client, path, **body)


@pytest.mark.parametrize("prompt", ["x" * 384, "x" * 40_000, [5] * 1000], ids=["just", "far", "ids"])
def test_a_prompt_beyond_the_context_has_openais_code(shared_client, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        shared_client.completions.create(model="any", prompt=prompt)
    assert refusal.value.code == "context_length_exceeded"


def test_a_completions_alternatives_include_the_token_that_was_drawn(shared_client):
    asked = {"model": "any", "prompt": "Hi", "logprobs": 1, "temperature": 2, "seed": 1}
    found = shared_client.completions.create(**asked).choices[0].logprobs
    pairs = zip(found.tokens, found.token_logprobs, strict=True)
    assert all(top[token] >= logprob for (token, logprob), top in zip(pairs, found.top_logprobs, strict=True))
    assert max(map(len, found.top_logprobs)) == 2
