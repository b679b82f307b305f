"""Putting a conversation and its tools to a model, in a way that its chat template takes.

Templates differ in what they refuse or silently drop. So sample conversations are rendered, to find the `REMEDIES` for
their order of roles and the fewest `REWRITES` of their calls that get all of them into the prompt.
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
from ...parsing.typed_schemas import with_plain_types
from ...request_builder import Call
from ...text.chat_template import Chat, ChatTemplate
from ...text.tokenizer import Tokenizer
from ..errors import ApiError
from .messages import Message, normalized, text_of
from .rewrites import IN_PLAIN_WORDS, REWRITES, Rewrite
from .roles import REMEDIES, Restatement, answer_after_results

_TAUGHT = HERMES._replace(padding="")  # the call format taught to a model whose template knows no tools
_INSTRUCTIONS = (
    "You have these tools:\n{tools}\nTo use one, answer with nothing but "
    f'{_TAUGHT.opener}{{{{"name": ..., "arguments": {{{{...}}}}}}}}{_TAUGHT.closer}'
)
# Without these instructions only the grammar knows of the schema, and the model would go on calling tools.
_SCHEMA_INSTRUCTIONS = "When you need no further tool, answer with nothing but JSON that meets this schema:\n{schema}"
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_MOST_REWRITES = 4
_SAMPLE_TOOL = Function(
    "f", "A tool.", {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
)


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    names: Sequence[str] | None  # of the functions that may be called. None for all
    parallel: bool


class Conversation(NamedTuple):
    """A conversation and its tools as the client gave them, before they are fitted to the chat template."""

    messages: Sequence[Message]
    functions: Sequence[Function]
    choice: ToolChoice
    variables: Mapping[str, Any]  # for the template
    effort: str | None  # of reasoning
    continues: object = False  # whether the answer continues the last message
    schema: Mapping[str, Any] | None = None  # of the answer

    @property
    def shown_schema(self) -> Mapping[str, Any] | None:
        """The answer's schema if the prompt must state it, which is when tools are offered in `auto` mode."""
        return self.schema if self.functions and self.choice.mode == "auto" else None


class Framer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer

    def frame(self, conversation: Conversation, options: Mapping[str, Any]) -> Call:
        """Return the `Call` that puts `conversation` to the model in a form that its template takes, with `options`."""
        messages = normalized(conversation.messages)
        functions = _offered(conversation)
        if schema := conversation.shown_schema:
            messages = _instructed(messages, _SCHEMA_INSTRUCTIONS.format(schema=json.dumps(schema, ensure_ascii=False)))
        has_tools = functions or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        messages = self._restated(messages, functions, self._rewrites if has_tools else ())
        if has_tools and not self._takes_user_after_results:
            messages = list(answer_after_results(messages))
        if any(map(_is_empty_answer, messages)) and not self._takes_empty_answers:
            messages = [message | {"content": " "} if _is_empty_answer(message) else message for message in messages]

        variables = dict(conversation.variables)
        if effort := conversation.effort:
            variables = {
                "reasoning_effort": self._efforts.get(effort, effort),
                "enable_thinking": effort != "none",
            } | variables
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
        """The formats that the model may write tool calls in, likeliest first.

        They are found from the markers in its chat template, or else from those among its added tokens.
        """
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
        """The fewest rewrites with which the template gets the sample tool calls and results into the prompt."""
        if not self._template.reads_tools:
            return IN_PLAIN_WORDS
        for count in range(_MOST_REWRITES + 1):
            for chosen in combinations(REWRITES, count):
                if all(self._shows_sample(calls, chosen) for calls in (2, 1)):
                    return chosen
        return ()

    @cached_property
    def _restatements(self) -> Sequence[Restatement]:
        return [remedy.restate for remedy in REMEDIES if not all(map(self._shows_roles, remedy.samples))]

    @cached_property
    def _takes_user_after_results(self) -> bool:
        return self._shows_sample(1, self._rewrites, [{"role": "user", "content": "sample sequel"}])

    @cached_property
    def _efforts(self) -> Mapping[str, str]:
        """Maps each reasoning effort to the nearest one that the template takes.

        Qwen's templates have no `high`, and Mistral's have only `high`.
        """
        question = [{"role": "user", "content": "Hi"}]
        taken = [
            rank
            for rank, effort in enumerate(_EFFORTS)
            if self._rendered(question, None, {"reasoning_effort": effort, "enable_thinking": True}) is not None
        ]
        return {
            effort: _EFFORTS[min(reversed(taken), key=lambda other: abs(other - rank), default=rank)]
            for rank, effort in enumerate(_EFFORTS)
        }

    @cached_property
    def _reads_references(self) -> bool:
        """Whether the template shows what a tool's schema has under `$ref` and `anyOf`.

        Gemma's templates do not: they write each parameter's `type`, and nothing of those.
        """
        defined = {"b": {"type": "string", "description": "sample definition"}}
        one_of = {"anyOf": [{"type": "string", "description": "sample alternative"}]}
        schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/b"}, "c": one_of}, "$defs": defined}
        text = self._rendered([{"role": "user", "content": "Hi"}], [_described(Function("f", "A tool.", schema))]) or ""
        return "sample definition" in text and "sample alternative" in text

    @cached_property
    def _takes_empty_answers(self) -> bool:
        question = {"role": "user", "content": "Hi"}
        return self._rendered([question, {"role": "assistant", "content": ""}, question]) is not None

    def _restated(
        self, messages: list[Message], functions: Sequence[Function], how: Sequence[Rewrite]
    ) -> list[Message]:
        if functions and not self._template.reads_tools:
            tools = "\n".join(json.dumps(_described(function), ensure_ascii=False) for function in functions)
            messages = _instructed(messages, _INSTRUCTIONS.format(tools=tools))
        for rewrite in how:
            messages = list(rewrite(messages, self._formats[0]))
        for restate in self._restatements:
            messages = list(restate(messages))
        return messages

    def _for_template(self, functions: Sequence[Function]) -> list[dict[str, Any]] | None:
        if not (functions and self._template.reads_tools):
            return None
        if not self._reads_references:
            functions = [msgspec.structs.replace(each, parameters=with_plain_types(each)) for each in functions]
        return [*map(_described, functions)]

    def _shows_roles(self, order: str) -> bool:
        """Whether the template renders a sample chat with the roles in `order`, such as "system user user".

        Every message must be in the prompt and in order, except that an opening system message may be anywhere.
        """
        sample = [{"role": role, "content": f"sample text {index}"} for index, role in enumerate(order.split())]
        text = self._rendered(sample) or ""
        places = [text.find(message["content"]) for message in sample]
        ordered = places[order.startswith("system") :]
        return min(places) >= 0 and ordered == sorted(ordered)

    def _shows_sample(self, num_calls: int, rewrites: Sequence[Rewrite], sequel: Sequence[Message] = ()) -> bool:
        """Whether the template renders a sample chat with `num_calls` tool calls, after `rewrites`.

        The prompt must have the opening messages, the arguments and the results. The text beside the calls may be
        dropped, but may not come after the last result. The messages of `sequel` follow the results, and must be
        shown too.
        """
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
            *sequel,
        ]
        messages = self._restated(normalized(sample), [_SAMPLE_TOOL], rewrites)
        text = self._rendered(messages, self._for_template([_SAMPLE_TOOL])) or ""
        wanted = [
            *(f"sample value {n}" for n in range(num_calls)),
            *(each["content"] for each in (*opening, *sequel, *results)),
        ]
        return all(part in text for part in wanted) and text.find("sample remark") < text.find(wanted[-1])

    def _rendered(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None, variables: Mapping[str, Any] = {}
    ) -> str | None:
        try:
            return self._template.render(Chat(messages, tools, variables))
        except TemplateError:
            return None


def _instructed(messages: list[Message], text: str) -> list[Message]:
    """Return `messages` with `text` appended to the opening system message, which is added if there is none."""
    own = [text_of(messages[0])] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]]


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
