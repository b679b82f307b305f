"""The Responses API and reasoning, through OpenAI's client and the frameworks that are built on it."""

import asyncio
import json

import openai
import pydantic
import pytest

from calls import PARAMETERS
from servers import client_of, valid
from support import HELLO, MARKED_TEMPLATE, fail_after

TOOLS = [{"type": "function", "name": "tide", "parameters": PARAMETERS, "strict": False}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
SHOWS_ALL = (
    "{{ tools | length if tools }}|{{ reasoning_effort }}|{{ enable_thinking }}|{% for m in messages %}"
    "{{ m.role }}({{ m.reasoning_content }}){{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments }}"
    "{% endfor %}<eot>{% endfor %}§"
)


@pytest.fixture
def prompts():
    return []


@pytest.fixture
def agent_client(speaking, prompts):
    """Its model reasons, and calls the tool if it has one and no result yet."""

    def answer(prompt):
        prompts.append(prompt)
        if prompt.startswith("1|") and "12:04" not in prompt:
            return f"<think>\nI need the table.\n</think>\n\nLooking.\n{CALL}"
        return '<think>Easy.</think>{"high": true}' if "JSON" in prompt else "<think>Easy.</think>At noon, ř."

    with client_of(speaking(answer, SHOWS_ALL)) as client:
        yield client


def summary(response):
    """Each output item's type and text."""
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def both_ways(client, **fields):
    """The whole response. A stream must build the same, in events that follow each other as OpenAI's do."""
    whole = valid(client.responses.create(model="any", **fields))
    events = [valid(event) for event in client.responses.create(model="any", **fields, stream=True)]
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (kinds[:2], kinds[-1]) == (["created", "in_progress"], whole.status)
    last = events[-1].response
    assert summary(last) == summary(whole) and last.usage.output_tokens == whole.usage.output_tokens
    for index, (item, (_, text)) in enumerate(zip(last.output, summary(last), strict=True)):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].item.id, own[0].item.status, own[-1].item) == (item.id, "in_progress", item)
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return whole


def test_an_answer_with_its_reasoning_and_usage(agent_client, prompts):
    response = both_ways(
        agent_client, input="When?", instructions="Be brief.", reasoning={"effort": "high"}, metadata={"a": "b"}
    )
    assert summary(response) == [("reasoning", "Easy."), ("message", "At noon, ř.")]
    assert (response.output_text, response.status, response.metadata) == ("At noon, ř.", "completed", {"a": "b"})
    assert prompts == ["|high|True|system()Be brief.<eot>user()When?<eot>§"]
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (29, 16)  # "th" and "in" are tokens
    assert usage.total_tokens == usage.input_tokens + 29
    with agent_client.responses.stream(model="any", input="When?") as stream:
        assert stream.get_final_response().output_text == "At noon, ř."


def test_a_tool_loop(agent_client, prompts):
    asked = [
        {"role": "developer", "content": "Help."},
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
    ]
    first = both_ways(agent_client, input=asked, tools=TOOLS, instructions="Be brief.")
    assert summary(first) == [
        ("reasoning", "I need the table."),
        ("message", "Looking."),
        ("function_call", '{"port": "Brest"}'),
    ]
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "12:04"}
    assert both_ways(agent_client, input=[*asked, *first.output, result], tools=TOOLS).output_text == "At noon, ř."
    assert prompts[0].startswith("1|||system()Be brief.\n\nHelp.<eot>")
    assert prompts[1].endswith("When?<eot>assistant(I need the table.)Looking.{'port': 'Brest'}<eot>tool()12:04<eot>§")


def test_structured_output_holds_after_the_reasoning(agent_client):
    class Tide(pydantic.BaseModel):
        high: bool

    assert agent_client.responses.parse(model="any", input="In JSON", text_format=Tide).output_parsed == Tide(high=True)
    response = both_ways(agent_client, input="When?", text={"format": {"type": "json_object"}}, max_output_tokens=22)
    assert summary(response)[0] == ("reasoning", "Easy.") and response.output_text[0] == "{"


@pytest.mark.parametrize(("most", "items"), [(0, [("message", "")]), (8, [("reasoning", "Eas")])])
def test_the_length_limit_makes_it_incomplete_and_that_can_be_sent_back(agent_client, most, items):
    response = both_ways(agent_client, input="When?", max_output_tokens=most)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert summary(response) == items and response.output[0].status == "incomplete"
    assert both_ways(agent_client, input=[*HELLO, *response.output, *HELLO]).status == "completed"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "x"}]}]}, "input_file"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "web_search_call"),
        ({"input": [{"content": "x"}]}, "needs its role"),
        ({"input": []}, "input is empty"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "function"}]}, r"`name` - at `\$.tools\[0\]`"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not in `tools`"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format lacks its schema"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_stored_state_or_a_hosted_tool_is_refused_by_name(shared_client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        shared_client.responses.create(**{"model": "any", "input": "Hi"} | fields)


def test_fields_that_ask_for_nothing_are_taken_and_nothing_is_stored(shared_client):
    idle = {
        "store": False,
        "previous_response_id": None,
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
    }
    response = shared_client.responses.create(
        model="any", input="Hi", max_output_tokens=3, text={"verbosity": "low"}, **idle
    )
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        shared_client.responses.retrieve(response.id)


def test_a_failure_under_way_ends_the_stream_in_its_events(speaking):
    generator = speaking("A long answer")
    fail_after(generator, 3)
    asked = {"model": "any", "input": "Hi", "stream": True, "extra_body": {"speculate": "off"}}
    with client_of(generator) as client:
        with client.responses.with_streaming_response.create(**asked) as raw:
            *_, error, failed = [json.loads(line[5:]) for line in raw.iter_lines() if line.startswith("data:")]
        openai.types.responses.ResponseErrorEvent.model_validate(error)
        assert openai.types.responses.ResponseFailedEvent.model_validate(failed).response.error.code == "server_error"
        fail_after(generator, 3)
        with pytest.raises(openai.APIError, match="failed inside the server"):
            list(client.responses.create(**asked))


def test_a_chat_gets_its_reasoning_apart_unless_the_server_is_told_not_to(agent_client, speaking, prompts):
    def said(client, **fields):
        whole = (
            valid(client.chat.completions.create(model="any", messages=HELLO, **fields)).choices[0].message.to_dict()
        )
        events = client.chat.completions.create(model="any", messages=HELLO, stream=True, **fields)
        deltas = [event.choices[0].delta.to_dict() for event in events]
        assert {name: "".join(delta.get(name, "") for delta in deltas) for name in whole} == whole
        return whole.get("reasoning_content"), whole["content"]

    assert said(agent_client) == ("Easy.", "At noon, ř.")
    assert said(agent_client, reasoning_effort="low") == ("Easy.", "At noon, ř.")
    said(agent_client, reasoning_effort="none")
    said(agent_client, reasoning_effort="high", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert [prompt.split("user")[0] for prompt in prompts] == ["|||", "|low|True|", "|none|False|", "|high|False|"]
    with client_of(speaking("<think>a</think>b", MARKED_TEMPLATE), separate_reasoning=False) as client:
        assert said(client) == (None, "<think>a</think>b")
        assert said(client, reasoning_effort="low") == ("a", "b")


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatModel"])
def test_pydantic_ai_runs_a_tool_loop(agent_client, prompts, api, streamed):
    import pydantic_ai.models.openai
    from pydantic_ai.providers.openai import OpenAIProvider

    ports, seen = [], []

    def tide(port: str) -> str:
        """The time of high water."""
        ports.append(port)
        return "12:04"

    async def read_all(context, events):
        seen.extend([event async for event in events])

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=agent_client.base_url, api_key="none", http_client=direct) as client:
            model = getattr(pydantic_ai.models.openai, api)("any", provider=OpenAIProvider(openai_client=client))
            agent = pydantic_ai.Agent(model, tools=[tide], instructions="Be brief.")
            return await agent.run("When?", event_stream_handler=read_all if streamed else None)

    pydantic_ai.Agent.instrument_all(False)
    assert asyncio.run(run()).output.endswith("At noon, ř.") and ports == ["Brest"]
    assert bool(seen) == streamed and len(prompts) == 2 and "{'port': 'Brest'}<eot>tool()12:04" in prompts[1]


@pytest.mark.slow
@pytest.mark.parametrize("responses", [False, True])
def test_langchain_knows_a_prompt_that_overflows_the_context(shared_client, monkeypatch, responses):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        model="any", base_url=str(shared_client.base_url), api_key="none", max_tokens=5, use_responses_api=responses
    )
    assert chat.invoke("Hi").usage_metadata["output_tokens"] == 5
    with pytest.raises(ContextOverflowError):
        chat.invoke("x" * 400)
