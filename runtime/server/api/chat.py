"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ...decoding.call import CheckedCall
from ...parsing.events import Event, without_broken
from ...parsing.tools import Function, Name
from ...results import Chunk, TokenLogprob
from ..errors import ApiError
from . import custom_tools, transcripts
from .answers import AnswerReader
from .body import Alternatives, ChoicesBody, read_body
from .framing import Conversation, ToolChoice
from .reply import ChoicesReply, Json, new_call_id
from .service import Job, Service


class _FunctionTool(Struct, tag="function"):
    function: Function


class _Grammar(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Format(Struct):
    grammar: _Grammar | None = None


class _Custom(Struct):
    name: Name
    description: str | None = None
    format: _Format | None = None


class _CustomTool(Struct, tag="custom"):
    custom: _Custom

    @property
    def function(self) -> Function:
        custom = self.custom
        grammar = (custom.format and custom.format.grammar) or _Grammar()
        return custom_tools.as_function(custom.name, custom.description, grammar.syntax, grammar.definition)


_Tool = _FunctionTool | _CustomTool


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[Sequence[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: tuple[_Tool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | _Tool | _SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    # Beyond OpenAI's:
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @property
    def conversation(self) -> Conversation:
        variables = dict(self.chat_template_kwargs or {})
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        continues = variables.pop("continue_final_message", self.continue_final_message)
        functions = [tool.function for tool in self.tools]
        schema = self.options(self.schema)["json_schema"]
        return Conversation(self.messages, functions, self._choice, variables, self.reasoning_effort, continues, schema)

    @property
    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        parallel = self.parallel_tool_calls
        if isinstance(choice, _Tool):
            return ToolChoice("required", [choice.function.name], parallel)
        if isinstance(choice, _SomeTools):
            allowed = choice.allowed_tools
            return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools], parallel)
        return ToolChoice(choice, None, parallel)


def read_chat(data: bytes, service: Service) -> Job:
    body = read_body(data, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, 'top_logprobs needs "logprobs": true.', "top_logprobs")
    options = body.options(body.schema) | {
        "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        "logprobs": body.top_logprobs if body.logprobs else None,
        "separate_reasoning": service.separates_reasoning or body.reasoning_effort is not None,
    }
    conversation = body.conversation
    return Job(
        service.framer.frame(conversation, options)._replace(asks_for_reasoning=body.reasoning_effort is not None),
        lambda calls: _ChatReply(service, body, calls[0]),
        body,
        lambda: [transcripts.of_conversation(conversation)],
        body.n,
    )


class _ChatReply(ChoicesReply):
    _prefix = "chatcmpl"
    _objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: ChatBody, call: CheckedCall) -> None:
        super().__init__(service.name, service.bytes_of, body.n, body.wants_usage)
        self._custom = {tool.custom.name for tool in body.tools if isinstance(tool, _CustomTool)}
        self._readers = [AnswerReader(call, choice, self._custom.__contains__) for choice in range(body.n)]
        self._calls_begun: dict[int, int] = {}  # the number of tool calls so far, for each choice that has begun

    def _choice(self, index: int, chunk: Chunk, streamed: bool) -> Json:
        message: Json = {} if index in self._calls_begun else {"role": "assistant"}
        self._calls_begun.setdefault(index, 0)
        reader = self._readers[index]
        events = reader.events(chunk)
        calls = self._calls(index, events if streamed else without_broken(events))
        message["content"] = "".join(event.text for event in events if event.kind == "text") or (None if calls else "")
        if chunk.reasoning:
            message["reasoning_content"] = chunk.reasoning
        if calls:
            message["tool_calls"] = [({"index": n} if streamed else {}) | call for n, call in calls.items()]
        has_called = reader.has_called and chunk.finish_reason == "stop"
        return {
            "delta" if streamed else "message": message,
            "logprobs": None if chunk.logprobs is None else {"content": [*map(self._logprob, reader.logprobs(chunk))]},
            "finish_reason": "tool_calls" if has_called else chunk.finish_reason,
        }

    def _calls(self, index: int, events: Sequence[Event]) -> dict[int, Json]:
        """Return what `events` add to the tool calls of choice `index`, keyed by each call's number."""
        calls: dict[int, Json] = {}
        for kind, text in events:
            if kind == "name":
                function = {"name": text, "arguments": ""}
                calls[self._calls_begun[index]] = {"id": new_call_id(), "type": "function", "function": function}
                self._calls_begun[index] += 1
            elif kind == "arguments":
                calls.setdefault(self._calls_begun[index] - 1, {"function": {}})["function"]["arguments"] = text
        for call in calls.values():
            if call["function"].get("name") in self._custom:
                name, arguments = call.pop("function").values()
                call |= {"type": "custom", "custom": {"name": name, "input": custom_tools.input_of(arguments)}}
        return calls

    def _logprob(self, entry: TokenLogprob) -> msgspec.Raw:
        """Return one token's `logprobs` entry as encoded JSON.

        Each entry is encoded here, since encoding all of a long answer's entries at once would hold the GIL.
        """

        def described(token: int, logprob: float) -> Json:
            return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        whole = described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}
        return msgspec.Raw(msgspec.json.encode(whole))
