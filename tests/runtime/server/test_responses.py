"""The Responses API and reasoning, through OpenAI's client and the frameworks that are built on it."""

import asyncio
import json

import openai
import pydantic
import pytest

from calls import PARAMETERS
from foredraft.runtime.server.api.responses import store
from servers import SHOWS_ALL, TIDE_CALL, client_of, valid
from support import HELLO, MARKED_TEMPLATE, fail_after

TOOLS = [{"type": "function", "name": "tide", "parameters": PARAMETERS, "strict": False}]


@pytest.fixture
def prompts():
    return []


@pytest.fixture
def agent_client(speaking, prompts):
    """Its model reasons, and calls the tool if it has one and no result yet."""

    def answer(prompt):
        prompts.append(prompt)
        if prompt.startswith("1|") and "12:04" not in prompt:
            return f"<think>\nI need the table.\n</think>\n\nLooking.\n{TIDE_CALL}"
        return '<think>Easy.</think>{"high": true}' if "JSON" in prompt else "<think>Easy.</think>At noon, ř."

    with client_of(speaking(answer, SHOWS_ALL)) as client:
        yield client


def summary(response):
    """Each output item's type and text."""
    fields = {"function_call": "arguments", "custom_tool_call": "input"}
    return [
        (item.type, getattr(item, fields[item.type]) if item.type in fields else item.content[0].text)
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


def test_a_tool_loop_by_stored_responses(agent_client, prompts):
    first = both_ways(agent_client, input="When?", tools=TOOLS, instructions="Not carried on.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "12:04"}
    second = both_ways(agent_client, input=[result], previous_response_id=first.id, tools=TOOLS)
    assert (second.output_text, second.previous_response_id) == ("At noon, ř.", first.id)
    *_, last = agent_client.responses.create(model="any", input="Why?", previous_response_id=second.id, stream=True)
    assert valid(agent_client.responses.retrieve(last.response.id)) == last.response

    history = "user()When?<eot>assistant(I need the table.)Looking.{'port': 'Brest'}<eot>tool()12:04<eot>"
    assert prompts[1:] == [f"1|||{history}§", f"|||{history}assistant(Easy.)At noon, ř.<eot>user()Why?<eot>§"]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    again = agent_client.responses.create(
        input=[{"role": "user", "content": "When?"}, *references, result], tools=TOOLS
    )
    assert len(prompts) == 3 and again.usage.input_tokens == second.usage.input_tokens  # so it is the same prompt

    counted = agent_client.responses.input_tokens.count(input=[result], previous_response_id=first.id, tools=TOOLS)
    assert valid(counted).input_tokens == second.usage.input_tokens
    listed = [valid(item) for item in agent_client.responses.input_items.list(second.id, order="asc", limit=2)]
    assert [item.type for item in listed] == ["message", *(item.type for item in first.output), result["type"]]
    assert agent_client.responses.input_items.list(second.id).data == listed[::-1]

    twice = agent_client.responses.create(input=[*HELLO, *references[:2], *HELLO, *references[:2], *HELLO])
    assert len([*agent_client.responses.input_items.list(twice.id, limit=1)]) == 7

    agent_client.responses.delete(first.id)
    assert agent_client.responses.create(input="And?", previous_response_id=second.id).status == "completed"
    with pytest.raises(openai.BadRequestError, match="No such response") as refused:
        agent_client.responses.create(input="And?", previous_response_id=first.id)
    assert refused.value.code == "previous_response_not_found"


def test_a_stored_response_stays_within_its_scope(shared_generator):
    own = {"user": "ann", "extra_body": {"cache_salt": "s"}, "input": "Hi", "max_output_tokens": 2}
    with client_of(shared_generator, api_key=["none", "other"]) as client:
        stranger = client.with_options(api_key="other")
        stored = client.responses.create(**own)
        reference = {"input": [{"type": "item_reference", "id": stored.output[0].id}]}
        for how in ({"previous_response_id": stored.id}, reference):
            assert client.responses.create(**own | how).usage
            for asker, changes in ((stranger, {}), (client, {"user": "bob"}), (client, {"extra_body": {}})):
                with pytest.raises(openai.BadRequestError, match="No such response"):
                    asker.responses.create(**own | how | changes)
        salted = {"extra_query": {"cache_salt": "s"}}
        for asker, query in ((stranger, salted), (client, {})):
            for act in (asker.responses.retrieve, asker.responses.input_items.list, asker.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    act(stored.id, **query)
        assert client.responses.retrieve(stored.id, **salted) == stored


def test_the_store_is_bounded_and_a_flood_evicts_only_its_own_responses(shared_generator, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 12_000)
    with client_of(shared_generator, api_key=["none", "other"]) as client:
        flooder = client.with_options(api_key="other")
        quiet = client.responses.create(input="Hi", max_output_tokens=1)
        ids = [flooder.responses.create(input="Hi", max_output_tokens=1).id for _ in range(12)]
        assert client.responses.retrieve(quiet.id) == quiet and flooder.responses.retrieve(ids[-1])
        with pytest.raises(openai.NotFoundError):
            flooder.responses.retrieve(ids[0])
        large = client.responses.create(input=[{**HELLO[0], "id": "x" * 7000}], max_output_tokens=1)
        assert large.to_dict()["store"] is False and client.responses.retrieve(quiet.id)


def test_truncation_lets_a_conversation_outgrow_the_context(speaking, prompts):
    generator = speaking(lambda prompt: prompts.append(prompt) or "Noted.", SHOWS_ALL, context=600)
    with client_of(generator) as client:
        last = None
        for turn in range(30):
            asked = {"input": f"Fact {turn} is long enough.", "instructions": "Rule.", "previous_response_id": last}
            response = client.responses.create(**asked, truncation="auto")
            assert response.output_text == "Noted." and 0 < response.usage.input_tokens <= 450
            assert prompts[-1].startswith("|||system()Rule.<eot>user()Fact") and f"Fact {turn} " in prompts[-1]
            last = response.id
        assert "Fact 0 " not in prompts[-1] and sum(prompt.count("Fact") for prompt in prompts[-10:]) > 40
        with pytest.raises(openai.BadRequestError, match="too long"):
            client.responses.create(**asked)
        with pytest.raises(openai.BadRequestError, match="too long"):
            client.responses.create(input="x" * 700, previous_response_id=last, truncation="auto")


def test_namespaces_custom_tools_and_a_search_for_tools(speaking, prompts):
    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    patch = '*** Begin\n+"a"\n'
    said = call("tide", port="A") + call("harbour__tide", port="B") + call("fees") + call("patch", input=patch)
    template = "{{ tools | tojson }}{{ messages | tojson }}§"

    def answer(prompt):
        prompts.append(prompt)
        return call("tool_search", query="fees") if "Search" in prompt and "Tools found" not in prompt else said

    fees = {"type": "function", "name": "fees"}
    harbour = {"type": "namespace", "name": "harbour", "description": "The office.", "tools": [*TOOLS, fees]}
    custom = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"}}
    with client_of(speaking(answer, template, context=4000)) as client:
        tools = [harbour, *TOOLS, custom]
        response = both_ways(client, input="Go", tools=[*tools, {"type": "web_search"}])
        named = [(item.namespace, item.name) for item in response.output]
        assert named == [(None, "tide"), ("harbour", "tide"), ("harbour", "fees"), (None, "patch")]
        assert summary(response)[-1] == ("custom_tool_call", patch) and len(response.tools) == 3
        assert "The office." in prompts[0] and "a: B" in prompts[0] and "web_search" not in prompts[0]
        done = {"type": "custom_tool_call_output", "call_id": response.output[-1].call_id, "output": "Patched."}
        client.responses.create(input=[done], previous_response_id=response.id, tools=tools)
        sent_back = [
            {"name": "harbour__tide", "arguments": {"port": "B"}},
            {"name": "patch", "arguments": {"input": patch}},
        ]
        assert all(json.dumps(each) in prompts[-1] for each in sent_back) and "Patched." in prompts[-1]

        clock = {
            "type": "custom",
            "name": "clock",
            "format": {"type": "grammar", "syntax": "regex", "definition": "1|2"},
        }
        (forced,) = both_ways(
            client,
            input="Go",
            tools=[clock],
            tool_choice={"type": "custom", "name": "clock"},
            parallel_tool_calls=False,
        ).output
        assert forced.input in ("1", "2")

        search = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
        (looking,) = valid(client.responses.create(input="Search", tools=search)).output
        assert (looking.type, looking.arguments) == ("tool_search_call", {"query": "fees"})
        found = {"type": "tool_search_output", "call_id": looking.call_id, "tools": [harbour]}
        items = [{"type": "additional_tools", "role": "developer", "tools": [custom]}, *HELLO, looking, found]
        later = client.responses.create(input=items, tools=search).output
        assert [item.name for item in later if item.type != "message"] == ["tide", "fees", "patch"]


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
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "x"}]}]}, "input_file"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "web_search_call"),
        ({"input": [{"content": "x"}]}, "needs its role"),
        ({"input": []}, "input is empty"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [{"type": "function"}]}, r"`name` - at `\$.tools\[0\]`"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not in `tools`"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format lacks its schema"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_stored_or_needs_a_hosted_tool_is_refused_by_name(shared_client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        shared_client.responses.create(**{"model": "any", "input": "Hi"} | fields)


def test_fields_that_ask_for_nothing_are_taken_and_store_false_stores_nothing(shared_client):
    idle = {
        "store": False,
        "previous_response_id": None,
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
    }
    response = shared_client.responses.create(
        model="any", input="Hi", max_output_tokens=3, text={"verbosity": "low"}, **idle
    )
    with pytest.raises(openai.NotFoundError, match="No such response"):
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
