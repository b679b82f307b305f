"""`/v1/messages` and `/v1/messages/count_tokens`: reading a request as a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from ....parsing.tools import Function, Name
from ...errors import ApiError
from .. import transcripts
from ..answers import AnswerReader
from ..body import Body, GeneratingBody, Stops, Unsupported, digest_of, invalid, read_body, unsupported_type
from ..framing import Conversation, ToolChoice
from ..reply import Json
from ..service import Job, Service
from .blocks import Content, Turn, as_messages
from .reply import MessageReply

_NOTHING_STORED = Unsupported((), "Send the whole conversation in `messages`.")


class _Tool(Struct):
    name: Name
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: str
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


class _MessagesBody(GeneratingBody, kw_only=True, forbid_unknown_fields=False):
    """The body of a Messages request.

    Unknown fields are ignored, since most releases of Claude Code send fields of new betas.
    """

    ignored: ClassVar = Body.ignored - {"metadata"}
    unsupported: ClassVar = {
        "container": Unsupported(),
        "mcp_servers": Unsupported(([],), "Call those servers from the client, and offer their tools in `tools`."),
        "compaction": _NOTHING_STORED,
        "thread": _NOTHING_STORED,
    }

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Content = ""
    stop_sequences: Stops | None = None
    tools: tuple[Json, ...] = ()
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the beta's name for `output_config.format`
    metadata: _Metadata | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def names(self) -> bytes:
        return digest_of([super().names, self.metadata and self.metadata.user_id])


def read_messages(data: bytes, service: Service) -> Job:
    body = read_body(data, _MessagesBody)
    config = body.output_config or _OutputConfig()
    form = config.format or body.output_format
    options: Json = body.options(form.schema if form else None) | {"separate_reasoning": True}
    if body.stop_sequences is not None:
        options["stop"] = body.stop_sequences
    thinking = body.thinking if body.thinking and body.thinking.type != "disabled" else None
    messages = as_messages(body.system, body.messages)
    last = messages[-1]
    conversation = Conversation(
        messages,
        _functions(body),
        _choice(body.tool_choice or _Choice("auto")),
        {"enable_thinking": bool(thinking)} | (body.chat_template_kwargs or {}),
        config.effort if thinking else None,
        continues=last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last,
        schema=options["json_schema"],
    )
    shown: Literal["summarized", "omitted"] | None = None
    if thinking:
        shown = "omitted" if thinking.display == "omitted" else "summarized"
    return Job(
        service.framer.frame(conversation, options)._replace(asks_for_reasoning=bool(thinking)),
        lambda calls: MessageReply(service.name, calls[0], AnswerReader(calls[0], 0, lambda name: True), shown),
        body,
        lambda: [transcripts.of_conversation(conversation)],
    )


def _functions(body: _MessagesBody) -> list[Function]:
    """Return the request's tools as functions, after the conversation's `tool_addition` and `tool_removal` blocks."""
    known = {function.name: function for function in _read_tools(body.tools)}
    removed = set()
    for turn in body.messages:
        for block in turn.content if isinstance(turn.content, list) else ():
            if block.type == "tool_removal":
                removed.add(str(block.tool.get("name")))
            elif block.type == "tool_addition":
                defined = _read_tools([block.tool["definition"]] if "definition" in block.tool else [])
                known |= {function.name: function for function in defined}
                removed -= {str(block.tool.get("name")), *(function.name for function in defined)}
    return [function for name, function in known.items() if name not in removed]


def _read_tools(given: Sequence[Json]) -> list[Function]:
    """Convert Anthropic's tool definitions to functions.

    The hosted tool search is left out. It could find nothing new, since every tool is offered to the model.
    """
    functions = []
    for index, fields in enumerate(given):
        try:
            kind = msgspec.convert(fields, dict[str, Any]).get("type") or "custom"
            if kind == "custom":
                tool = msgspec.convert(fields, _Tool)
                functions.append(Function(tool.name, tool.description, tool.input_schema, tool.strict))
            elif not str(kind).startswith("tool_search_tool"):
                raise unsupported_type("A tool", kind, "Offer tools that have an input_schema.", "tools")
        except msgspec.ValidationError as error:
            raise invalid(error, f"$.tools[{index}]") from None
    return functions


def _choice(choice: _Choice) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool" and not choice.name:
        raise ApiError(400, "A tool_choice of type tool needs that tool's name.", "tool_choice")
    if choice.type == "auto" or choice.type == "none":
        return ToolChoice(choice.type, None, parallel)
    return ToolChoice("required", [choice.name] if choice.type == "tool" else None, parallel)
