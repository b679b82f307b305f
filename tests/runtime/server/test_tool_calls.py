"""Tool calls, as models write them and as OpenAI's client expects them."""

import json

import numpy as np
import pytest

from foredraft import create_app
from foredraft.runtime.server.protocol import ChatBody, Function, read_body
from foredraft.runtime.server.tool_calls import CallFinder, frame
from foredraft.runtime.text.chat_template import ChatTemplate
from servers import client_for, running
from support import EOS, HELLO, TEMPLATE, encode

CALL = '{"name": "clock", "arguments": {"zone": "Č"}}'
FOUND = ("clock", {"zone": "Č"})
PARAMETERS = {
    "type": "object",
    "properties": {"zone": {"$ref": "#/$defs/z"}},
    "required": ["zone"],
    "additionalProperties": False,
    "$defs": {"z": {"enum": ["Č"]}},
}
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": PARAMETERS}}]


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        (f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me look.", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f" [{CALL}]", "", 1),
        (f"<tool_call>{CALL}", "", 1),
        ("1 < 2 <tool and { so } on \n", None, 0),
        ('{"name": "unknown", "arguments": {}}', None, 0),
        ('<tool_call>{"name": "clock", "argu', None, 0),
        ('{"name": "clock", "arguments": 3}', None, 0),
        ("[" * 5000, None, 0),
    ],
    ids=range(10),
)
def test_calls_are_found_however_the_text_is_cut_and_nothing_else_is_lost(written, content, calls):
    for seed in range(20):
        cuts, finder = (
            sorted(np.random.default_rng(seed).integers(len(written), size=seed)),
            CallFinder([Function("clock")]),
        )
        text = "".join(finder.push(written[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        rest, found = finder.finish()
        assert text + rest == (written if content is None else content)
        assert [(call.name, json.loads(call.arguments)) for call in found] == [FOUND] * calls


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_a_call_and_its_result_go_round(scripted):
    def script(tokens):
        if 2 not in tokens:  # a chunk of the prompt
            return EOS
        start = len(tokens) - tokens[::-1].index(2) + len(encode("assistant: "))
        answer = encode("Noon." if tokens.count(2) > 2 else f"<tool_call>{CALL}</tool_call>")
        return [*answer, EOS][min(max(len(tokens) - start, 0), len(answer))]

    with running(create_app(scripted(script, context=2000))) as url, client_for(f"{url}/v1") as client:
        asked = {"model": "any", "messages": HELLO, "tools": TOOLS}
        (choice,) = client.chat.completions.create(**asked).choices
        assert (calls_of(choice.message), choice.message.content, choice.finish_reason) == ([FOUND], None, "tool_calls")
        with client.chat.completions.stream(**asked) as stream:
            assert calls_of(stream.get_final_completion().choices[0].message) == [FOUND]
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "12:00"}
        (last,) = client.chat.completions.create(**asked | {"messages": [*HELLO, choice.message, result]}).choices
        assert (last.message.content, last.message.tool_calls, last.finish_reason) == ("Noon.", None, "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "clock"}}], ids=str)
def test_a_required_call_is_made_whatever_the_model_would_say(scripted, choice):
    with running(create_app(scripted(lambda tokens: 70, context=2000))) as url, client_for(f"{url}/v1") as client:
        answer = client.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, tool_choice=choice)
        assert calls_of(answer.choices[0].message) == [FOUND]


def test_a_template_that_reads_tools_gets_them_and_arguments_as_objects():
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": '{"a": 1}'}}]}
    body = {"messages": [{"role": "developer", "content": "Hi"}, called], "tools": TOOLS}
    messages, options = frame(read_body(json.dumps(body).encode(), ChatBody), template_reads_tools=True)
    assert options == {"tools": TOOLS} and messages[0] == {"role": "system", "content": "Hi"}
    assert messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert frame(read_body(json.dumps(body | {"tool_choice": "none"}).encode(), ChatBody), True)[1] == {"tools": None}


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        (TEMPLATE, False),
        ("Use no tools. {{ x.tools }}", False),
        ("{%- if tools %}", True),
        ("{{ tools | tojson }}", True),
    ],
)
def test_which_templates_read_tools(source, reads):
    assert ChatTemplate({"default": source}, {}).reads_tools == reads
