"""What a chat's answer holds by default: content without reasoning, matching log probabilities, and strict calls."""

import itertools
import json

import jsonschema
import openai
import pytest

from calls import ARGUMENTS, PARAMETERS, WRITERS
from foredraft import Generator
from foredraft.runtime.parsing.markers import REASONING_FORMATS
from servers import client_of
from support import HELLO, MARKED_TEMPLATE, edit_json, encode, make_bundle

READS_TOOLS = "{{ tools | tojson }}" + MARKED_TEMPLATE
STRICT = [{"type": "function", "function": {"name": "tide", "strict": True, "parameters": PARAMETERS}}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "x"}}</tool_call>'


def said(client, **fields):
    """Content, calls and the bytes of the log probabilities, which must be the same whole and streamed."""
    asked = {"model": "any", "messages": HELLO, "logprobs": True, "max_tokens": 400} | fields
    (whole,) = client.chat.completions.create(**asked).choices
    parts = [event.choices[0] for event in client.chat.completions.create(**asked, stream=True)]
    calls = [call.function.arguments for call in whole.message.tool_calls or ()]
    assert "".join(part.delta.content or "" for part in parts) == (whole.message.content or "")
    assert [entry for part in parts for entry in part.logprobs.content] == whole.logprobs.content
    assert "".join(call.function.arguments for part in parts for call in part.delta.tool_calls or ()) == "".join(calls)
    spelled = bytes(byte for entry in whole.logprobs.content for byte in entry.bytes).decode()
    return whole.message.content or "", list(map(json.loads, calls)), spelled.removesuffix("</s>")


@pytest.mark.parametrize(("is_special", "is_opened"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("form", REASONING_FORMATS, ids=lambda form: form.opener)
def test_reasoning_is_apart_or_between_both_its_markers(speaking, form, is_special, is_opened):
    opening = f"{form.opener}{form.label}\n"
    template = MARKED_TEMPLATE.replace("§", f"§{opening}") if is_opened else MARKED_TEMPLATE
    generator = speaking(f"{opening}Yes, ř.{form.closer}\n\nYes, ř.", template, (form.opener, form.closer) * is_special)
    assert generator.generate(HELLO).text == f"{opening}Yes, ř.{form.closer}\n\nYes, ř."
    with client_of(generator) as client:
        assert said(client) == ("Yes, ř.", [], "Yes, ř.")
        assert said(client, stop="ř") == ("", [], "")
    with client_of(generator, separate_reasoning=False) as client:
        assert said(client)[0] == said(client, tools=STRICT)[0] == generator.generate(HELLO).text


def test_log_probabilities_leave_out_all_that_the_content_does(speaking):
    with client_of(speaking(f"<think>a</think> So<eot> ř.\n{CALL}\n Done. STOP no", READS_TOOLS)) as client:
        tools = [{"type": "function", "function": {"name": "tide"}}]
        assert said(client, tools=tools, stop="STOP") == ("So ř.\n Done. ", [{"port": "x"}], "So ř.\n Done. ")
        assert said(client, stop="\n") == ("So ř.", [], "So ř.")


def test_a_model_that_knows_no_reasoning_is_not_led_into_it_by_a_schema(speaking):
    with client_of(speaking("[THINK]" + "x" * 500)) as client:
        assert said(client, extra_body={"choices": ["[a]"]})[0] == "[a]"


@pytest.mark.matrix(quick="qwen3|llama json|gemma4|ministral3")
@pytest.mark.parametrize("family", WRITERS)
def test_a_strict_tool_gets_only_arguments_that_meet_its_schema(speaking, family):
    write, special = WRITERS[family]
    loose = {
        "type": "function",
        "function": {"name": "any", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}},
    }
    answers = {
        "right": f"Looking.\n{write([('tide', ARGUMENTS)])}",
        "loose": write([("any", {"a": [1]})]),
        "words": 'No <call> {"name": "Bob"}, [1] `x`.',
        "wrong": write([("tide", {"days": 77, "port": "x"})]),
        "later": write([("tide", {"port": "x"}), ("tide", {"port": "x", "scale": "yards"})]),
    }
    with client_of(
        speaking(
            lambda prompt: next(text for key, text in answers.items() if f": {key}" in prompt), READS_TOOLS, special
        )
    ) as client:
        found = {
            key: said(
                client,
                tools=STRICT if key in ("wrong", "later") else [*STRICT, loose],
                messages=[{"role": "user", "content": key}],
                max_tokens=len(text) + 40,
            )[:2]
            for key, text in answers.items()
        }
    assert found["right"] == ("Looking.", [ARGUMENTS])
    assert found["loose"] == ("", [{"a": [1]}]) and found["words"] == (answers["words"], [])
    for arguments in found["wrong"][1] + found["later"][1]:
        jsonschema.validate(arguments, PARAMETERS)


def test_a_strict_call_is_steered_to_its_schema_and_one_that_was_not_stays_text(speaking):
    schema = {
        "type": "object",
        "properties": {"port": {"enum": ["Hull"]}, "at": {"type": "number", "minimum": 0}},
        "required": ["port"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "přliv", "strict": True, "parameters": schema}}]
    unusual = '{"arguments": {"at": 1e-7, "port": "%s"}, "name": "přliv"}'
    answers = {
        "a": '<tool_call>{"name": "přliv", "arguments": {"port": "Dull"}}</tool_call>',
        "b": '{"name": "přliv", "arguments": {"port": "Dull"}}',
        "c": unusual % "Hull",
        "d": unusual % "Dull",
    }
    with client_of(
        speaking(lambda prompt: next(text for key, text in answers.items() if f"user: {key}" in prompt))
    ) as client:
        found = [said(client, tools=tools, messages=[{"role": "user", "content": key}])[:2] for key in answers]
        assert found == [("", [{"port": "Hull"}])] * 2 + [("", [{"at": 1e-7, "port": "Hull"}]), (answers["d"], [])]
        output = client.responses.create(
            model="any", input="a", tools=[{"type": "function", **tools[0]["function"]}]
        ).output
        assert json.loads(output[0].arguments) == {"port": "Hull"}
        tools[0]["function"]["parameters"] = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
        with pytest.raises(openai.BadRequestError, match="can't be enforced"):
            said(client, tools=tools)


def test_a_checkpoints_rules_neither_cut_a_constrained_answer_nor_lapse_under_it(checkpoint, tmp_path):
    (a,), (b,) = encode("a"), encode("b")
    edit_json(checkpoint / "generation_config.json", stop_strings=["b"], bad_words_ids=[[a]], eos_token_id=1)
    with Generator(make_bundle(tmp_path / "out", checkpoint), threads=1) as generator:

        def answer(**options):
            result = generator.generate("x", **{"regex": "c[ab]{9}"} | options)
            return result.text, result.finish_reason

        assert answer(logit_bias={a: 50}) == ("c" + "b" * 9, "stop")
        assert answer(regex="ca") == ("ca", "stop")  # where nothing else is allowed
        assert answer(stop="bb") == answer(stop_token_ids=[b]) == ("c", "length")
        assert answer(regex="cb*", stop_token_ids=[b], logit_bias={b: 50}) == ("c", "stop")
