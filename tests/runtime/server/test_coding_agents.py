"""The requests of Codex CLI 0.177 and Claude Code 2.1, in their shapes and with our own words, over three turns."""

import json

import pytest

from servers import client_of

RULES = "Work with care, and say what you did. " * 60
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TURNS = "{% for m in messages %}CHECK{{ m.role }}:{{ m.content }}{{ m.tool_calls | default('') }}<eot>{% endfor %}§"


def refusing(check):
    return TURNS.replace("CHECK", "{% if " + check + " %}{{ raise_exception('No') }}{% endif %}")


TEMPLATES = {
    "one system message, first": "{{ tools | tojson }}" + refusing("m.role == 'system' and not loop.first"),
    "alternating, with no tools": refusing("(m.role == 'user') != (loop.index0 % 2 == (messages[0].role == 'system'))"),
}


def answer(prompt):
    call = '<tool_call>{"name": "read", "arguments": {"path": "a.txt"}}</tool_call>'
    return "<think>Hm.</think>" + ("It says heron." if "word is heron" in prompt else call)


def codex():
    """Yields each request, and is sent its events. Then it yields the prompt's tokens, and those that were cached."""

    def message(role, *texts):
        return {
            "type": "message",
            "id": "msg_1",
            "role": role,
            "content": [{"type": "input_text", "text": text} for text in texts],
        }

    read = {"type": "function", "name": "read", "description": "Reads.", "strict": False, "parameters": SCHEMA}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
    tools = [
        read,
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [read | {"name": "get_goal"}]},
        {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA},
        {"type": "web_search", "external_web_access": False, "search_content_types": ["text", "image"]},
    ]
    items = [message("developer", RULES), message("developer", "Skills.", "Permissions.")]
    items += [message("user", "The environment."), message("user", "What is in a.txt?")]
    fields = {"tools": tools, "tool_choice": "auto", "parallel_tool_calls": True, "store": False, "stream": True}
    fields |= {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}, "model": "local"}
    fields |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a session"}
    for turn in range(3):
        events = yield "responses", fields | {"input": items, "client_metadata": {"turn_id": str(turn)}}
        output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        items += [item | {"encrypted_content": None} if item["type"] == "reasoning" else item for item in output]
        if turn == 0:
            items.append(
                {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "The word is heron."}
            )
        else:
            items += [message("developer", "The sandbox has changed."), message("user", "Again?")]
        usage = events[-1]["response"]["usage"]
        yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def claude_code():
    """As `codex`."""
    marked = {"cache_control": {"type": "ephemeral"}}
    tools = [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}]
    tools.append({"name": "Later", "description": "Unused.", "input_schema": {"type": "object"}, "defer_loading": True})
    fields = {"model": "claude", "tools": tools, "max_tokens": 128_000, "stream": True}
    fields |= {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "medium"}}
    fields |= {"metadata": {"user_id": '{"session_id": "a"}'}, "a_new_beta": True}
    fields["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    earlier = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in ("A reminder.", "What is in it?")]}
    ]
    role, latest = "system", {"type": "text", "text": "The environment."}
    for turn in range(3):
        label = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={turn};"}
        messages = [*earlier, {"role": role, "content": [latest | marked], "output_config": {"effort": "medium"}}]
        system = [label, {"type": "text", "text": RULES} | marked]
        events = yield "messages?beta=true", fields | {"system": system, "messages": messages}
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
        for event in (event for event in events if event["type"] == "content_block_delta"):
            ((name, value),) = (field for field in event["delta"].items() if field[0] != "type")
            block = blocks[event["index"]]
            block |= {"input": json.loads(value)} if name == "partial_json" else {name: block[name] + value}
        earlier += [{"role": role, "content": latest.get("text", [latest])}, {"role": "assistant", "content": blocks}]
        role, latest = "user", {"type": "text", "text": "Again?"}
        if turn == 0:
            latest = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "The word is heron."}
        usage = events[-2]["usage"]
        yield usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


@pytest.mark.parametrize("api_key", [None, "none"], ids=["anonymous", "with a key"])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("agent", [codex, claude_code])
def test_each_turn_is_answered_and_reuses_nine_tenths_of_its_prompt(speaking, agent, template, api_key):
    requests, counts = agent(), []
    with client_of(speaking(answer, TEMPLATES[template], context=6000), api_key=api_key) as client:
        for route, body in requests:
            reply = client._client.post(f"{client.base_url}{route}", json=body, headers={"x-api-key": "none"})
            assert reply.status_code == 200, reply.text
            counts.append(requests.send([json.loads(line[5:]) for line in reply.iter_lines() if line[:5] == "data:"]))
    assert [cached > 0.9 * tokens for tokens, cached in counts] == [False, True, True], counts
