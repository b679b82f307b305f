"""Putting a conversation and its tools to a model, in a way that its chat template takes.

Templates differ in what they refuse or silently drop. So a sample conversation is rendered with ever more of the
`REWRITES`, until all of it is in the prompt.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any, Literal, NamedTuple

import msgspec

from ....errors import TemplateError
from ...parsing.markers import CALL_FORMATS, HERMES, LLAMA, MARKED_FORMATS, PYTHON_TAG, CallFormat
from ...parsing.tools import Function, ToolUse
from ...request_builder import Call
from ...text.chat_template import Chat, ChatTemplate
from ...text.tokenizer import Tokenizer
from ..errors import ApiError
from .messages import Message, normalized, text_of
from .rewrites import IN_PLAIN_WORDS, OF_ROLES, REWRITES, Rewrite

_TAUGHT = HERMES._replace(padding="")  # to a model whose template knows no tools
_INSTRUCTIONS = (
    "You have these tools:\n{tools}\nTo use one, answer with nothing but "
    f'{_TAUGHT.opener}{{{{"name": ..., "arguments": {{{{...}}}}}}}}{_TAUGHT.closer}'
)
_MOST_REWRITES = 4
_SAMPLE_TOOL = Function(
    "f", "A tool.", {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
)


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    names: Sequence[str] | None  # of the functions that may be called. None for all
    parallel: bool


class Conversation(NamedTuple):
    """As a client gave it."""

    messages: Sequence[Message]
    functions: Sequence[Function]
    choice: ToolChoice
    variables: Mapping[str, Any]  # for the template
    effort: str | None  # of reasoning
    continues: object = False  # its last message


class Framer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer

    def frame(self, conversation: Conversation, options: Mapping[str, Any]) -> Call:
        """The call for it, with these further options."""
        messages = normalized(conversation.messages)
        functions = _offered(conversation)
        if functions or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages = self._restated(messages, functions, self._rewrites)
        if any(map(_is_empty_answer, messages)) and not self._takes_empty_answers:
            messages = [message | {"content": " "} if _is_empty_answer(message) else message for message in messages]

        variables = dict(conversation.variables)
        if effort := conversation.effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
        framing = {
            "tools": self._for_template(functions),
            "template_variables": variables,
            "continue_final_message": conversation.continues,
        }
        choice = conversation.choice
        tools = ToolUse(functions, self._formats, choice.mode == "required", choice.parallel) if functions else None
        return Call([messages], {**options, **framing}, tools, for_chat_api=True)

    @cached_property
    def _formats(self) -> Sequence[CallFormat]:
        """Those that the model may write calls in, likeliest first: by its template, or else by its added tokens."""
        if not self._template.reads_tools:
            return [_TAUGHT]
        for has in (self._template.spells, set(self._tokenizer.added_tokens().values()).__contains__):
            by_opener: dict[str, CallFormat] = {}
            for each in MARKED_FORMATS:
                if has(each.opener) and has(each.sign or each.opener):
                    by_opener.setdefault(each.opener, each)
            if formats := [*by_opener.values(), *(LLAMA if has(PYTHON_TAG) else ())]:
                return formats
        return [HERMES, *CALL_FORMATS]

    @cached_property
    def _rewrites(self) -> Sequence[Rewrite]:
        """The fewest that get the samples into the prompt."""
        needed, optional = ((), REWRITES) if self._template.reads_tools else (IN_PLAIN_WORDS, OF_ROLES)
        for count in range(_MOST_REWRITES + 1):
            for chosen in combinations(optional, count):
                if all(self._shows_sample(calls, needed + chosen) for calls in (2, 1)):
                    return needed + chosen
        return needed

    @cached_property
    def _takes_empty_answers(self) -> bool:
        question = {"role": "user", "content": "Hi"}
        return self._rendered([question, {"role": "assistant", "content": ""}, question]) is not None

    def _restated(
        self, messages: list[Message], functions: Sequence[Function], how: Sequence[Rewrite]
    ) -> list[Message]:
        if functions and not self._template.reads_tools:
            tools = "\n".join(json.dumps(_described(function), ensure_ascii=False) for function in functions)
            own = [text_of(messages[0])] if messages[0]["role"] == "system" else []
            system = {"role": "system", "content": "\n\n".join([*own, _INSTRUCTIONS.format(tools=tools)])}
            messages = [system, *messages[len(own) :]]
        for rewrite in how:
            messages = list(rewrite(messages, self._formats[0]))
        return messages

    def _for_template(self, functions: Sequence[Function]) -> list[dict[str, Any]] | None:
        return [*map(_described, functions)] if functions and self._template.reads_tools else None

    def _shows_sample(self, num_calls: int, rewrites: Sequence[Rewrite]) -> bool:
        """True if the prompt has all but the text beside the calls, and none of that after the last result."""
        calls = [
            {"id": f"call_{n}", "type": "function", "function": {"name": "f", "arguments": {"a": f"sample value {n}"}}}
            for n in range(num_calls)
        ]
        results = [
            {"role": "tool", "tool_call_id": f"call_{n}", "content": f"sample result {n}"} for n in range(num_calls)
        ]
        opening = [{"role": "system", "content": "sample rule"}, {"role": "user", "content": "sample question"}]
        sample: list[Message] = [
            *opening,
            {"role": "assistant", "content": "sample remark", "tool_calls": calls},
            *results,
        ]
        messages = self._restated(normalized(sample), [_SAMPLE_TOOL], rewrites)
        text = self._rendered(messages, self._for_template([_SAMPLE_TOOL])) or ""
        wanted = [*(f"sample value {n}" for n in range(num_calls)), *(each["content"] for each in (*opening, *results))]
        return all(part in text for part in wanted) and text.find("sample remark") < text.find(wanted[-1])

    def _rendered(self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None) -> str | None:
        try:
            return self._template.render(Chat(messages, tools))
        except TemplateError:
            return None


def _offered(conversation: Conversation) -> list[Function]:
    """The functions that the answer may call."""
    mode, names, _ = conversation.choice
    wanted = None if names is None else set(names)
    functions = [function for function in conversation.functions if wanted is None or function.name in wanted]
    if not functions and mode == "required":
        raise ApiError(400, "tool_choice asks for a tool that is not in `tools`. Add it there.", "tool_choice")
    return [] if mode == "none" else functions


def _described(function: Function) -> dict[str, Any]:
    shown = msgspec.structs.replace(function, strict=None)
    fields = {key: value for key, value in msgspec.structs.asdict(shown).items() if value is not None}
    return {"type": "function", "function": fields}


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
