"""`/v1/responses` and `/v1/responses/input_tokens`: reading a request as a conversation."""

from functools import partial
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from ....request_builder import Call
from ....text.truncation import truncated
from ...errors import ApiError
from .. import transcripts
from ..answers import AnswerReader
from ..body import Body, GeneratingBody, Unsupported, read_body, schema_of, unsupported_type
from ..framing import Conversation, ToolChoice
from ..messages import Message
from ..reply import Json
from ..service import Job, Service
from .items import as_messages, read_items
from .reply import ResponseReply, response_with
from .store import Owner, ResponseStore, size_of
from .toolbox import Toolbox, is_left_out

NO_CONVERSATIONS = "Name the last response in previous_response_id, or send the whole conversation in `input`."

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"),
    *("temperature", "tool_choice", "top_p", "truncation"),
)


class _Choice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list["_Choice"] = []


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _ResponseBody(GeneratingBody, kw_only=True):
    # Only hosted tools count toward `max_tool_calls`.
    ignored: ClassVar = Body.ignored - {"metadata"} | {"max_tool_calls"}
    unsupported: ClassVar = {
        **{name: field for name, field in Body.unsupported.items() if name != "store"},
        "conversation": Unsupported((), NO_CONVERSATIONS),
        "prompt": Unsupported((), "Send the prompt's text in `instructions` and `input`."),
        "context_management": Unsupported(([],), 'Ask for `"truncation": "auto"`.'),
        "background": Unsupported((False,), "Wait for the answer, or stream it."),
        "top_logprobs": Unsupported((0,), "Ask /v1/chat/completions for log probabilities."),
    }

    input: str | tuple[Json, ...] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    max_output_tokens: int | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    include: tuple[str, ...] = ()
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def read_response(store: ResponseStore, data: bytes, service: Service) -> Job:
    body = read_body(data, _ResponseBody)
    if "message.output_text.logprobs" in body.include:
        raise ApiError(400, "include can't have message.output_text.logprobs. Ask /v1/chat/completions.", "include")
    form = (body.text and body.text.format) or _Format("text")
    options: Json = body.options(schema_of(form.type, form.schema, "text.format")) | {
        "max_tokens": body.max_tokens if body.max_output_tokens is None else body.max_output_tokens,
        "separate_reasoning": True,
    }
    owner = Owner(service.api_key, body.cache_salt, body.names)
    encoded = _whole_input(body, store, owner)
    items = read_items([*map(msgspec.json.decode, encoded)])
    toolbox = Toolbox([*body.tools, *(tool for item in items for tool in item.tools)])
    effort = body.reasoning.effort if body.reasoning else None
    conversation = Conversation(
        as_messages(body.instructions, items, toolbox),
        toolbox.functions,
        _choice(body, toolbox),
        body.chat_template_kwargs or {},
        effort,
        schema=options["json_schema"],
    )

    def call_with(messages: list[Message]) -> Call:
        return service.framer.frame(conversation._replace(messages=messages), options)

    messages = list(conversation.messages)
    if body.truncation == "auto":
        context = service.pipeline.limits.context
        messages = truncated(
            messages, lambda kept: len(service.tokenize(call_with(kept), body)), context, options["max_tokens"]
        )

    is_stored = body.store and store.has_room_for(size_of(encoded))
    head = {name: getattr(body, name) for name in _ECHOED} | {
        "model": service.name,
        "tools": [tool for tool in body.tools if not is_left_out(tool)],
        "text": {"format": form},
        "reasoning": {"effort": effort, "summary": None},
        "store": is_stored,
    }
    keep = partial(store.add, owner, encoded) if is_stored else None
    return Job(
        call_with(messages),
        lambda calls: ResponseReply(head, AnswerReader(calls[0], 0, toolbox.needs_whole_call), toolbox, keep),
        body,
        lambda: [transcripts.of_conversation(conversation)],
    )


def _whole_input(body: _ResponseBody, store: ResponseStore, owner: Owner) -> list[bytes]:
    """Return the request's whole input, with each item as JSON.

    The input and output of the earlier responses come first. The request's own items follow, with each reference
    replaced by the item that it names.
    """
    items: list[bytes] = []
    if body.previous_response_id is not None:
        previous = store.get_earlier(owner, body.previous_response_id, "previous_response_id")
        items += [*previous.items, *map(msgspec.json.encode, previous.output)]
    referred = 0  # bytes
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
        is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
        items.append(msgspec.json.encode(_referred(str(item.get("id")), store, owner) if is_reference else item))
        referred += is_reference * len(items[-1])
        if not store.has_room_for(referred):
            raise ApiError(400, "The items that input refers to are too large together. Refer to fewer.", "input")
    return items


def _referred(item_id: str, store: ResponseStore, owner: Owner) -> Json:
    for item in store.get_earlier(owner, response_with(item_id), "item_reference").output:
        if item["id"] == item_id:
            return item
    raise ApiError(400, "An item_reference names no output item. Send the item itself.", "input")


def _choice(body: _ResponseBody, toolbox: Toolbox) -> ToolChoice:
    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type not in ("function", "custom", "allowed_tools"):
        raise unsupported_type("A tool_choice", choice.type, "Choose among function and custom tools.", "tool_choice")
    mode, tools = (choice.mode or "auto", choice.tools) if choice.type == "allowed_tools" else ("required", [choice])
    return ToolChoice(mode, [toolbox.function_name(tool.name or "", tool.namespace) for tool in tools], parallel)
