"""Anthropic's Messages API, through its own client, and held to that client's types."""

import anthropic
import pydantic
import pytest

from calls import PARAMETERS
from servers import SHOWS_ALL, TIDE_CALL, anthropic_client, client_of, valid
from support import HELLO, fail_after, pipeline

TOOLS = [{"name": "tide", "description": "Gives the tides.", "input_schema": PARAMETERS}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def prompts():
    return []


@pytest.fixture
def client(speaking, prompts):
    """Its model reasons, and calls the tool if it has one and no result yet."""

    def answer(prompt):
        prompts.append(prompt)
        if prompt.startswith("1|") and "12:04" not in prompt:
            return f"<think>\nI need the table.\n</think>\n\nLooking.\n{TIDE_CALL}"
        return '{"high": true}' if "JSON" in prompt else "<think>Easy.</think>At noon, ř."

    with client_of(speaking(answer, SHOWS_ALL, context=500)) as served:
        yield anthropic_client(served)


def summary(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


def both_ways(client, **fields):
    """The whole message. A stream must build the same, in events that follow each other as Anthropic's do."""
    fields = {"model": "any", "max_tokens": 200, "messages": HELLO} | fields
    whole = valid(client.messages.create(**fields))
    events = [valid(event) for event in client.messages.create(**fields, stream=True)]
    kinds = [event.type for event in events]
    assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
    edges = [(event.type, event.index) for event in events[1:-2] if event.type != "content_block_delta"]
    assert edges == [(f"content_block_{edge}", n) for n in range(len(whole.content)) for edge in ("start", "stop")]
    with client.messages.stream(**fields) as stream:
        built = stream.get_final_message()
    assert (summary(built), built.stop_reason, built.stop_sequence) == (
        summary(whole),
        whole.stop_reason,
        whole.stop_sequence,
    )
    assert [getattr(block, "signature", 0) for block in built.content] == [
        getattr(block, "signature", 0) for block in whole.content
    ]
    assert (prompt_tokens(built), built.usage.output_tokens) == (prompt_tokens(whole), whole.usage.output_tokens)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_thinking(client, prompts, display):
    asked = {"tools": TOOLS, "thinking": THINKING | {"display": display}, "output_config": {"effort": "low"}}
    asked["system"] = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Help."}]
    first = both_ways(client, **asked)
    thought = "I need the table." if display == "summarized" else ""
    assert summary(first) == [("thinking", thought), ("text", "Looking."), ("tool_use", {"port": "Brest"})]
    assert (first.stop_reason, first.usage.output_tokens_details.thinking_tokens > 0) == ("tool_use", True)

    result = {
        "type": "tool_result",
        "tool_use_id": first.content[-1].id,
        "content": [{"type": "text", "text": "12:04"}],
    }
    answered = {"role": "user", "content": [result, {"type": "text", "text": "So?"}]}
    asked["messages"] = [*HELLO, {"role": "assistant", "content": first.content}, answered]
    second = both_ways(client, **asked)
    assert (summary(second)[-1], second.stop_reason) == (("text", "At noon, ř."), "end_turn")
    assert prompts[1] == (
        "1|low|True|system()Be brief.\n\nHelp.<eot>user()Hello<eot>"
        "assistant(I need the table.)Looking.{'port': 'Brest'}<eot>tool()12:04<eot>user()So?<eot>§"
    )
    assert valid(client.messages.count_tokens(model="any", **asked)).input_tokens == prompt_tokens(second)


def test_without_thinking_the_first_block_is_the_text(client, prompts):
    for fields in ({}, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}):
        assert summary(both_ways(client, **fields)) == [("text", "At noon, ř.")]
    assert prompts == ["||False|user()Hello<eot>§"]


def test_each_reason_to_stop(client):
    stopped = both_ways(client, stop_sequences=["never", "noon"])
    assert (summary(stopped), stopped.stop_reason, stopped.stop_sequence) == (
        [("text", "At ")],
        "stop_sequence",
        "noon",
    )
    assert both_ways(client, max_tokens=3).stop_reason == "max_tokens"
    full = both_ways(client, messages=[{"role": "user", "content": "x" * 475}])
    assert full.stop_reason == "model_context_window_exceeded"
    cut = both_ways(client, tools=TOOLS, max_tokens=both_ways(client, tools=TOOLS).usage.output_tokens - 20)
    assert cut.stop_reason == "max_tokens" and [block.type for block in cut.content] == ["text"]


def test_tool_choice_and_a_format_for_the_answer(client):
    class Tide(pydantic.BaseModel):
        high: bool

    asked = {"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "In JSON"}]}
    assert client.messages.parse(**asked, output_format=Tide).parsed_output == Tide(high=True)
    assert both_ways(client, tools=TOOLS, tool_choice={"type": "none"}).stop_reason == "end_turn"
    clock = {"name": "clock", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}}
    alone = {"disable_parallel_tool_use": True}
    for tools, choice in (([*TOOLS, clock], {"type": "tool", "name": "clock"}), ([clock], {"type": "any"})):
        assert both_ways(client, tools=tools, tool_choice=choice | alone).content[-1].name == "clock"


def test_a_last_message_from_the_assistant_is_continued(shared_generator):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    expected = shared_generator.generate(messages, max_tokens=5, continue_final_message=True)
    with client_of(shared_generator) as served:
        message = both_ways(anthropic_client(served), messages=messages, max_tokens=5)
    assert (summary(message), prompt_tokens(message)) == ([("text", expected.text)], expected.stats.prompt_tokens)


def test_documents_failed_results_and_tools_that_come_and_go(client, prompts):
    document = {
        "type": "document",
        "title": "Log",
        "source": {"type": "text", "media_type": "text/plain", "data": "Wet."},
    }
    failed = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": "No port."}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {**TOOLS[0], "name": "fees"}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    for changes, count in (([added], 2), ([added, removed], 1)):
        messages = [{"role": "user", "content": [failed, document]}, {"role": "system", "content": changes}]
        client.messages.create(model="any", max_tokens=1, messages=messages, tools=TOOLS)
        assert prompts[-1] == f"{count}||False|tool()Error: No port.<eot>user()Log\n\nWet.<eot>§"


def assert_refused(call, kind, message):
    with pytest.raises(anthropic.APIStatusError, match=message) as refused:
        call()
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", kind)
    if kind != "request_too_large":  # which Anthropic documents, and its client's types lack
        anthropic.types.ErrorResponse.model_validate(refused.value.body)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "role"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "PDF"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "with its source"),
        ({"messages": [{"role": "user", "content": [{"type": "server_tool_use"}]}]}, "server_tool_use"),
        ({"messages": [{"role": "user", "content": "x" * 400}]}, r"prompt is too long: 4\d\d tokens > 383 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "tide"}]}, "input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "not in `tools`"),
        ({"extra_body": {"mcp_servers": [{"name": "a"}]}}, "mcp_servers"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(shared_client, fields, message):
    asked = {"model": "any", "max_tokens": 5, "messages": HELLO} | fields
    assert_refused(lambda: anthropic_client(shared_client).messages.create(**asked), "invalid_request_error", message)


def test_keys_and_the_other_errors(speaking):
    generator = speaking("A long answer")
    with client_of(generator, api_key=["none", "other"], max_body=2000) as served:
        client = anthropic_client(served)

        def ask(asker=client, **fields):
            return asker.messages.create(**{"model": "any", "max_tokens": 20, "messages": HELLO} | fields)

        bearer = anthropic_client(served, api_key=None, auth_token="other")
        cached = [ask(asker).usage.cache_read_input_tokens for asker in (client, client, bearer)]
        assert cached[0] == cached[2] == ask(metadata={"user_id": "ann"}).usage.cache_read_input_tokens == 0 < cached[1]
        assert [valid(model).id for model in client.models.list()] == [generator.name]
        assert_refused(lambda: ask(anthropic_client(served, api_key="wrong")), "authentication_error", "x-api-key")
        assert_refused(lambda: client.models.retrieve("another"), "not_found_error", "one model")
        assert_refused(lambda: ask(system="x" * 2000), "request_too_large", "2000 bytes")
        for streamed in (False, True):
            fail_after(generator, 3)
            failing = {"stream": streamed, "extra_body": {"speculate": "off"}}
            assert_refused(lambda failing=failing: list(ask(**failing)), "api_error", "failed inside")
        pipeline(generator).dispatcher._max_queue = -pipeline(generator).limits.sequences
        assert_refused(ask, "rate_limit_error", "queue is full")
        generator.close()
        assert_refused(ask, "overloaded_error", "shutting down")
