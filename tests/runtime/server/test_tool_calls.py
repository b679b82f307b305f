"""Tool calls through the server: as OpenAI's client expects them, and back into any template."""

import enum
import json
import re

import numpy as np
import pydantic
import pytest

from calls import ARGUMENTS, TOOLS, WRITERS
from foredraft.runtime.parsing.tools import Function
from foredraft.runtime.parsing.typed_schemas import with_plain_types
from foredraft.runtime.server.api.framing import Conversation, Framer, ToolChoice
from foredraft.runtime.text.chat_template import Chat, ChatTemplate
from servers import client_of, valid
from support import HELLO, MARKED_TEMPLATE, TEMPLATE, pipeline

CALL = '{"name": "tide", "arguments": {"port": "Č"}}'
FOUND = ("tide", {"port": "Č"})
ASKED = {"model": "any", "messages": HELLO, "tools": TOOLS}
READS_TOOLS = "{{ tools | tojson }}" + MARKED_TEMPLATE
SCHEMA = {"type": "object", "properties": {"high": {"type": "boolean"}}, "additionalProperties": False}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def both_ways(client, **fields):
    """The text, the calls and the finish reason, which must be the same whole and streamed."""
    (whole,) = valid(client.chat.completions.create(**ASKED | fields)).choices
    stream = client.chat.completions.create(**ASKED | fields, stream=True)
    text, calls = "", {}
    for (choice,) in (valid(event).choices for event in stream):
        text += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    found = whole.message.content or "", calls_of(whole.message), whole.finish_reason
    assert (text, [(name, json.loads(given)) for name, given in calls.values()], choice.finish_reason) == found
    return found


@pytest.mark.matrix(quick="qwen3.5|ministral3|gemma4")
@pytest.mark.parametrize("family", WRITERS)
def test_a_familys_calls_come_as_calls_with_or_without_a_format_for_the_answer(speaking, family):
    write, special = WRITERS[family]
    calls = [("tide", ARGUMENTS), ("tide", {"port": "[ARGS "})]

    def answer(prompt):
        return write(calls) if "quietly" in prompt else f"Looking.\n{write(calls)} Wait."

    quietly = {"messages": [{"role": "user", "content": "quietly"}]}
    with client_of(speaking(answer, READS_TOOLS, special)) as client:
        assert both_ways(client) == ("Looking. Wait.", calls, "tool_calls")
        assert both_ways(client, parallel_tool_calls=False)[1] == calls[:1]
        assert both_ways(client, **quietly, **FORMAT) == ("", calls, "tool_calls")


def test_with_a_format_the_answer_conforms_unless_it_is_a_call(speaking):
    with client_of(speaking('{"high": true} or so')) as client:
        assert both_ways(client, **FORMAT) == ('{"high": true}', [], "stop")


def test_arguments_are_streamed_as_they_form_and_a_call_that_was_cut_short_can_be_sent_back(speaking):
    with client_of(speaking(f"<tool_call>{CALL}</tool_call>")) as client:
        cut = ASKED | {"max_tokens": len(CALL) + 8, "extra_body": {"speculate": "off"}}
        choices = [event.choices[0] for event in client.chat.completions.create(**cut, stream=True)]
        first, *later = [call for choice in choices for call in choice.delta.tool_calls or ()]
        arguments = "".join(call.function.arguments for call in (first, *later))
        assert (first.function.name, choices[-1].finish_reason) == ("tide", "length") and len(later) > 1
        assert arguments.startswith('{"port": "') and not arguments.endswith("}")

        (whole,) = client.chat.completions.create(**cut).choices
        assert whole.message.tool_calls is None and whole.message.content == choices[-1].delta.content
        said = {
            "role": "assistant",
            "tool_calls": [first.to_dict() | {"function": {"name": "tide", "arguments": arguments}}],
        }
        assert both_ways(client, messages=[*HELLO, said])[1] == [FOUND]


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "clock"}},
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]},
        },
    ],
    ids=["required", "named", "allowed"],
)
def test_a_required_call_is_made_whatever_the_model_would_say(speaking, choice):
    parameters = {"properties": {"zone": {"$ref": "#/$defs/z"}}, "required": ["zone"], "additionalProperties": False}
    clock = {
        "type": "function",
        "function": {"name": "clock", "parameters": parameters | {"$defs": {"z": {"enum": ["Č"]}}}},
    }
    tools = [clock] if choice == "required" else [*TOOLS, clock]
    with client_of(speaking("No" * 99)) as client:
        assert both_ways(client, tools=tools, tool_choice=choice) == ("", [("clock", {"zone": "Č"})], "tool_calls")
        assert both_ways(client, tools=tools, tool_choice="none", max_tokens=2) == ("No", [], "length")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_follows_the_reasoning(speaking, choice):
    generator = speaking(f"<think>Not <tool_call>{CALL}.</think>\n<tool_call>{CALL}</tool_call>")
    with client_of(generator, separate_reasoning=False) as client:
        assert both_ways(client, tool_choice=choice, reasoning_effort="low") == ("", [FOUND], "tool_calls")
        said = client.chat.completions.create(**ASKED, tool_choice=choice, reasoning_effort="low").choices[0].message
        assert said.reasoning_content == f"Not <tool_call>{CALL}."
        assert both_ways(client) == (f"<think>Not <tool_call>{CALL}.</think>", [FOUND], "tool_calls")


def template(check="", message="{{ m.role + ':' + m.content }}", calls="{{ call.function | tojson }}", tools=True):
    """`check` sees each message as `m`, and may `refuse`."""
    refusing = "{% if " + check + " %}{{ raise_exception('No') }}{% endif %}" if check else ""
    each_call = "{% for call in m.tool_calls %}" + calls + "{% endfor %}"
    turns = "{% for m in messages %}" + refusing + message + each_call + "<eot>{% endfor %}§"
    return "{{ tools | tojson }}" * tools + turns


ALTERNATES = "(m.role == 'user') != (loop.index0 % 2 == (messages[0].role == 'system'))"
# Each has a habit of the family that it is named for.
TEMPLATES = {
    "qwen": template(
        calls="{{ call.function.name }}{% for k, v in call.function.arguments.items() %}{{ v }}{% endfor %}"
    ),
    "smollm3": template(calls=""),
    "llama": template("m.tool_calls | length > 1"),
    "mistral": template("(m.role == 'tool' and m.tool_call_id | length != 9) or not (m.content or m.tool_calls)"),
    "devstral": template("m.tool_calls and (m.content or loop.previtem.role != 'user')"),
    "deepseek": template(calls="{{ call.function.name + call.function.arguments }}"),
    "functiongemma": template("m.role == 'tool' and m.name != 'tide'"),
    "gemma3": template(ALTERNATES, tools=False),
    "gemma2": template(f"m.role == 'system' or {ALTERNATES}", tools=False),
    "phi3": template(message="{% if m.role != 'tool' %}{{ m.content }}{% endif %}", calls="", tools=False),
}


@pytest.mark.matrix(quick="smollm3|llama|mistral|gemma2")
@pytest.mark.parametrize("family", TEMPLATES)
def test_whatever_the_server_returns_can_be_sent_back_with_its_results(speaking, family):
    ports, prompts = ["Brest", "Cork", "Hull"], []

    def answer(prompt):
        prompts.append(prompt)
        calls = [("tide", {"port": port}) for port in ports[: int(prompt.split("calls=")[1][0])]]
        return "" if "12:0" in prompt else "Looking." + WRITERS["qwen3"][0](calls)

    with client_of(speaking(answer, TEMPLATES[family])) as client:
        for count in (1, 3):
            messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": f"calls={count}"}]
            said = client.chat.completions.create(**ASKED | {"messages": messages}).choices[0].message
            said.tool_calls[0].id = "call_from_another_server"
            results = [
                {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": f"12:0{n}"}]}
                for n, call in enumerate(said.tool_calls)
            ]
            messages += [said, *reversed(results)]
            empty = client.chat.completions.create(**ASKED | {"messages": messages}).choices[0].message
            assert empty.content == ""
            client.chat.completions.create(**ASKED | {"messages": [*messages, empty, *HELLO]})
            for prompt in prompts[-2:]:
                assert all(
                    part in prompt for part in ["Be brief.", *ports[:count], *(f"12:0{n}" for n in range(count))]
                )


STRICT_ABOUT_ROLES = TEMPLATES | {
    "qwen3.5": template("(m.role == 'system' and not loop.first) or 'user' not in messages | map(attribute='role')"),
    "silent": template(message="{% if m.role != 'system' or loop.first %}{{ m.content }}{% endif %}"),
    "hoisting": "{{ messages | selectattr('role', 'eq', 'system') | list }}"
    + template(message="{% if m.role != 'system' %}{{ m.content }}{% endif %}"),
    "ministral": template("m.role == 'user' and loop.index0 and loop.previtem.role in ('tool', 'user')"),
}


@pytest.mark.parametrize("family", sorted(STRICT_ABOUT_ROLES.keys() - {"devstral"}))  # whose calls need a question
def test_any_order_of_roles_reaches_the_prompt_in_that_order(shared_generator, family):
    written = ChatTemplate({"default": STRICT_ABOUT_ROLES[family]}, {})
    framer, random = Framer(written, pipeline(shared_generator).tokenizer), np.random.default_rng(0)
    for _ in range(60):
        messages = []
        roles = random.choice(["system", "developer", "user", "assistant", "tool"], random.integers(1, 7)).tolist()
        for index, role in enumerate(roles):
            if role == "tool":
                messages.append({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "tide"}}]})
            messages.append({"role": role, "content": f"text {index}", "tool_call_id": "1"})
        call = framer.frame(Conversation(messages, [], ToolChoice("auto", None, True), {}, None), {})
        assert re.findall(r"text (\d)", written.render(Chat(call.prompts[0]))) == [*map(str, range(len(roles)))], roles


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(speaking):
    prompts = []
    picky = "{{ raise_exception('No') if reasoning_effort not in ('low', 'medium', 'xhigh') else reasoning_effort }}§"
    with client_of(speaking(lambda prompt: prompts.append(prompt) or "", picky)) as client:
        for effort in ("minimal", "medium", "high"):
            client.chat.completions.create(model="any", messages=HELLO, reasoning_effort=effort)
    assert prompts == ["low§", "medium§", "xhigh§"]


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
@pytest.mark.parametrize("separate", [True, False])
def test_whole_calls_that_end_reasoning_which_never_closes_are_calls(speaking, family, separate):
    write, special = WRITERS[family]
    drafted, calls = write([("tide", {"port": "Hull"})]), [("tide", {"port": "Brest"}), ("tide", {"port": "Cork"})]
    answers = {
        "open": f"<think>Maybe {drafted} or rather\n{write(calls)}",
        "musing": f"<think>Maybe {drafted} or not.",
        "closed": f"<think>Maybe {drafted}</think>No.",
        "cut": f"<think>Maybe {drafted[:-25]}",
    }

    def answer(prompt):
        return next(text for name, text in answers.items() if f"case {name}" in prompt)

    with client_of(speaking(answer, READS_TOOLS, special), separate_reasoning=separate) as client:
        for name in answers:
            asked = {"messages": [{"role": "user", "content": f"case {name}"}]}
            assert both_ways(client, **asked)[1:] == ((calls, "tool_calls") if name == "open" else ([], "stop"))
            message = client.chat.completions.create(**ASKED | asked).choices[0].message
            thought = message.reasoning_content if separate else message.content
            assert "Maybe" in thought and "Brest" not in thought and ("Hull" in thought or name == "cut")


def test_beside_tools_the_model_is_shown_the_schema_of_its_answer(speaking):
    prompts = []
    with client_of(speaking(lambda prompt: prompts.append(prompt) or '{"high": true}', template())) as client:
        client.chat.completions.create(**ASKED | FORMAT)
        client.chat.completions.create(model="any", messages=HELLO, **FORMAT)
    shown = json.dumps(FORMAT["response_format"]["json_schema"]["schema"])
    assert [shown in prompt for prompt in prompts] == [True, False]


def test_a_template_that_reads_only_types_gets_them_for_references_and_unions(speaking):
    class Port(pydantic.BaseModel):
        name: str
        near: "Port | None" = None

    class Asked(pydantic.BaseModel):
        port: Port
        unit: enum.Enum("Unit", {"m": "m", "ft": "ft"})
        days: int | None = pydantic.Field(description="Ahead.")
        when: str | float
        stops: list[Port]

    prompts = []
    gemma = (
        "{% for tool in tools %}{% for name, p in tool.function.parameters.properties.items() %}"
        "{{ name }}:{{ p.type | upper }}{{ '?' if p.nullable }}{{ p.enum }}{{ p.description }}"
        "{{ (p.properties or p.get('items', {}).properties or {}) | join(',') }} {% endfor %}{% endfor %}§"
    )
    tools = [{"type": "function", "function": {"name": "tide", "parameters": Asked.model_json_schema()}}]
    with client_of(speaking(lambda prompt: prompts.append(prompt) or "", gemma)) as client:
        client.chat.completions.create(model="any", messages=HELLO, tools=tools)
    assert prompts == [
        "port:OBJECTname,near unit:STRING['m', 'ft'] days:INTEGER?Ahead. when:STRING|NUMBER stops:ARRAYname,near §"
    ]


def test_references_that_multiply_are_written_out_within_a_bound():
    defined = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 9} for n in range(30)}
    nested = {"type": "object", "properties": {name: {"$ref": "#/$defs/nested"} for name in "abcdefghi"}}
    for start in ("0", "nested"):
        schema = {"properties": {"a": {"$ref": f"#/$defs/{start}"}}, "$defs": defined | {"nested": nested}}
        assert len(json.dumps(with_plain_types(Function("f", None, schema)))) < 100_000


def test_a_chats_custom_tool_and_a_refusal_can_be_sent_back(speaking):
    prompts = []
    said = '<tool_call>{"name": "shell", "arguments": {"input": "ls \\"a\\""}}</tool_call>'
    asked = {"model": "any", "messages": HELLO, "tools": [{"type": "custom", "custom": {"name": "shell"}}]}
    with client_of(speaking(lambda prompt: prompts.append(prompt) or said, template())) as client:
        message = valid(client.chat.completions.create(**asked)).choices[0].message
        assert [(call.type, call.custom.input) for call in message.tool_calls] == [("custom", 'ls "a"')]
        deltas = [
            event.to_dict()["choices"][0]["delta"] for event in client.chat.completions.create(**asked, stream=True)
        ]
        assert [call["custom"] for delta in deltas for call in delta.get("tool_calls", ())] == [
            message.tool_calls[0].custom.to_dict()
        ]
        refusals = [{"content": [{"type": "refusal", "refusal": "Never."}]}, {"content": None, "refusal": "Nor that."}]
        earlier = [each for refusal in refusals for each in (*HELLO, {"role": "assistant", **refusal})]
        client.chat.completions.create(**asked | {"messages": [*earlier, *HELLO, message]})
    assert all(part in prompts[-1] for part in ("assistant:Never.", "assistant:Nor that.", said[11:-12]))


def test_a_call_that_the_template_drops_is_written_in_the_models_format_and_its_arguments_stay_text(speaking):
    prompts, (write, special) = [], WRITERS["lfm2"]
    generator = speaking(lambda prompt: prompts.append(prompt) or "", TEMPLATES["smollm3"], special)
    call = {"id": "1", "function": {"name": "tide", "arguments": '{"port": "<|tool_call_end|>"}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    with client_of(generator) as client:
        client.chat.completions.create(**ASKED | {"messages": messages})
        ids = client.post("../tokenize", body=ASKED | {"messages": messages}, cast_to=object)["tokens"]
    assert write([("tide", {"port": "<|tool_call_end|>"})]).replace("'", '"') in prompts[0]
    assert [ids.count(pipeline(generator).tokenizer.id_of(marker)) for marker in special] == [1, 1]


def test_text_goes_before_calls_where_the_template_would_put_it_after_their_results(generator):
    late = (
        "{{ tools }}{% for m in messages if m.role != 'tool' %}{% for call in m.tool_calls %}{{ call }}"
        "{{ messages | selectattr('tool_call_id', 'eq', call.id) | list }}{% endfor %}{{ m.content }}{% endfor %}"
    )
    said = {"role": "assistant", "content": "Looking.", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    conversation = Conversation([*HELLO, said], [], ToolChoice("auto", None, True), {}, None)
    (messages,) = (
        Framer(ChatTemplate({"default": late}, {}), pipeline(generator).tokenizer).frame(conversation, {}).prompts
    )
    assert [(each["content"], "tool_calls" in each) for each in messages[1:]] == [("Looking.", False), ("", True)]


def test_a_template_that_reads_tools_gets_them_and_arguments_as_objects(speaking):
    prompts = []
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "tide", "arguments": '{"a": 1}'}}]}
    with client_of(speaking(lambda prompt: prompts.append(prompt) or "", template())) as client:
        for choice in ("auto", "none"):
            messages = [{"role": "developer", "content": "Hi"}, called]
            client.chat.completions.create(**ASKED | {"messages": messages}, tool_choice=choice)
    turns = 'system:Hi<eot>assistant:{"name": "tide", "arguments": {"a": 1}}<eot>§'
    assert prompts == [json.dumps(TOOLS) + turns, "null" + turns]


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
