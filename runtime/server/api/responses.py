"""`/v1/responses`, without stored state: reading a request as a conversation."""

from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from ...parsing.tools import Function
from ..errors import ApiError
from . import transcripts
from .answers import AnswerReader
from .body import Body, GeneratingBody, Unsupported, invalid, read_body, schema_of
from .framing import Conversation, ToolChoice
from .messages import Message, joined
from .reply import Json
from .response_items import ResponseReply
from .service import Job, Service

STATELESS = "This server stores nothing, so send the whole conversation in `input`."

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class _Item(Struct):
    """The fields of all the kinds of item that are read."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _Choice(Struct):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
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
    # Only hosted tools count toward `max_tool_calls`. Whatever `truncation` says, a prompt that is too long is refused.
    ignored: ClassVar = Body.ignored - {"metadata"} | {"max_tool_calls", "truncation"}
    unsupported: ClassVar = {
        **Body.unsupported,
        "previous_response_id": Unsupported((), STATELESS),
        "conversation": Unsupported((), STATELESS),
        "prompt": Unsupported((), STATELESS),
        "context_management": Unsupported(([],), STATELESS),
        "background": Unsupported((False,), "This server stores nothing, so wait for the answer or stream it."),
        "top_logprobs": Unsupported((0,), "Ask /v1/chat/completions for log probabilities."),
    }

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    include: tuple[str, ...] = ()
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def read_response(data: bytes, service: Service) -> Job:
    body = read_body(data, _ResponseBody)
    if "message.output_text.logprobs" in body.include:
        raise ApiError(400, "include can't have message.output_text.logprobs. Ask /v1/chat/completions.", "include")
    form = (body.text and body.text.format) or _Format("text")
    options = body.options(schema_of(form.type, form.schema, "text.format")) | {
        "max_tokens": body.max_tokens if body.max_output_tokens is None else body.max_output_tokens,
        "separate_reasoning": True,
    }
    effort = body.reasoning.effort if body.reasoning else None
    functions = [_function(index, tool) for index, tool in enumerate(body.tools)]
    conversation = Conversation(_messages(body), functions, _choice(body), body.chat_template_kwargs or {}, effort)
    call = service.framer.frame(conversation, options)

    echoed = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools")
    head = {name: getattr(body, name) for name in echoed} | {
        "model": service.name,
        "tool_choice": body.tool_choice,
        "text": {"format": form},
        "reasoning": {"effort": effort, "summary": None},
    }
    return Job(
        call,
        lambda calls: ResponseReply(head, AnswerReader(calls[0])),
        body,
        lambda: [transcripts.of_conversation(conversation)],
    )


def _function(index: int, tool: Json) -> Function:
    if tool.get("type") != "function":
        raise _refused(f"A tool of type {str(tool.get('type'))[:50]}", "Offer function tools only.", "tools")
    try:
        return msgspec.convert(tool, Function)
    except msgspec.ValidationError as error:
        raise invalid(error, f"$.tools[{index}]") from None


def _choice(body: _ResponseBody) -> ToolChoice:
    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type == "function":
        return ToolChoice("required", [choice.name or ""], parallel)
    if choice.type == "allowed_tools":
        return ToolChoice(choice.mode, [tool.name or "" for tool in choice.tools], parallel)
    raise _refused(f"A tool_choice of type {choice.type[:50]}", "Choose among function tools.", "tool_choice")


def _messages(body: _ResponseBody) -> list[Message]:
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    messages: list[Message] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in items:
        if item.type == "message" and item.role == "user":
            messages.append({"role": "user", "content": _with_images(item.content)})
        elif item.type == "message" and item.role:
            _add_message(messages, item.role, _text_of(item.content))
        elif item.type == "reasoning":
            if reasoning := _text_of(item.content or item.summary):
                messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
        elif item.type == "function_call" and item.name:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _with_images(item.output)})
        elif item.type in ("message", "function_call"):
            raise ApiError(400, "In input, a message needs its role, and a function_call its name.", "input")
        else:
            remedy = STATELESS if item.type == "item_reference" else "Send messages, reasoning and function calls only."
            raise _refused(f"An item of type {item.type[:50]}", remedy, "input")
    if not messages:
        raise ApiError(400, "input is empty. Give a text, or a list of messages.", "input")
    return messages


def _add_message(messages: list[Message], role: str, text: str) -> None:
    """The items of one answer are one message, as are all the instructions at the start."""
    last: Message = messages[-1] if messages else {"role": None}
    role = "system" if role == "developer" else role
    if role == last["role"] == "assistant" and (last.get("tool_calls") or not last["content"]):
        last["content"] += text
    elif role == last["role"] == "system" and len(messages) == 1:
        last["content"] += f"\n\n{text}"
    else:
        messages.append({"role": role, "content": text})


def _with_images(content: str | list[_Part] | None) -> str | list[Json]:
    """As a chat's content."""

    def in_chat(part: _Part) -> str | list[Json]:
        if part.type != "input_image":
            return _text_of([part])
        if part.image_url is None:
            raise _refused("An image by its file_id", "Send it as a `data:` URL in image_url.", "input")
        return [{"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}]

    return joined(*map(in_chat, content)) if isinstance(content, list) else content or ""


def _text_of(content: str | list[_Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in _TEXT_PARTS:
            raise _refused(
                f"A part of type {part.type[:50]}", "Send text, and images from the user or a tool.", "input"
            )
    return "".join(part.text or part.refusal or "" for part in content)


def _refused(what: str, remedy: str, param: str) -> ApiError:
    cause = f"{param} has a type that is not supported."
    return ApiError(400, f"{what} is not supported. {remedy}", param, cause=cause)
