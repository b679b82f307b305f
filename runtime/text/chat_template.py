"""Rendering a checkpoint's chat template to the same text as transformers, in a sandbox."""

import json
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import OptionError, TemplateError

Message = Mapping[str, Any]

IMAGE_PART = {"type": "image"}  # as templates take an image

_READS_PARTS = re.compile(r"""\.text\b|\[['"]text['"]\]""")
_READS_TOOLS = re.compile(r"\{[{%][^}]*(?<![\w.'\"])tools\b")
# The names that APIs give a message's reasoning. Templates read the first two.
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MOST_SECONDS = 5  # of CPU time to render one chat. Some templates take time in the square of the messages

# Stand-ins that no caller can know, and that a template leaves as they are.
_END_OF_CONTENT = secrets.token_hex(16)
_AROUND_TOKEN = secrets.token_hex(16)
_OWN_TOKEN = re.compile(f"{_AROUND_TOKEN}((?:[0-9a-f]{{2}})*?){_AROUND_TOKEN}")


class Chat(NamedTuple):
    """All that a caller gives a template."""

    messages: Sequence[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` are by name: `default`, and for some models `tool_use`."""
        self._sources = sources
        self._special_tokens = special_tokens
        self._compiled: dict[str, jinja2.Template] = {}

    @cached_property
    def reads_tools(self) -> bool:
        return any(_READS_TOOLS.search(source) for source in self._sources.values())

    def spells(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    @property
    def sought(self) -> set[str]:
        """The strings that the templates may look for in content: those that they compare, or pass to a method."""
        found = set()
        for source in self._sources.values():
            with suppress(jinja2.TemplateSyntaxError, RecursionError):
                for user in _environment().parse(source).find_all((nodes.Compare, nodes.Call, nodes.Filter)):
                    found |= {node.value for node in user.find_all(nodes.Const) if isinstance(node.value, str)}
        return found

    def render(self, chat: Chat, watch: Callable[[int], None] = lambda length: None) -> str:
        """Render `chat` to the text of a prompt. `watch` is given the length as the text grows, and may raise."""
        deadline = time.thread_time() + _MOST_SECONDS
        pieces = []
        length = 0
        for piece in self._pieces(chat):
            pieces.append(piece)
            length += len(piece)
            watch(length)
            if time.thread_time() > deadline:
                raise TemplateError(
                    f"The model's chat template passed its limit of {_MOST_SECONDS} seconds on these "
                    f"{len(chat.messages)} messages. Send fewer."
                )
        return _OWN_TOKEN.sub(lambda found: bytes.fromhex(found[1]).decode(), "".join(pieces))

    def render_open(self, chat: Chat, watch: Callable[[int], None] = lambda length: None) -> str:
        """Render `chat` only up to the end of its last message's content, so that the model continues that message."""
        *earlier, last = chat.messages
        content = last.get("content")
        ending = f"{_END_OF_CONTENT} "  # the space shows whether the template trims
        if isinstance(content, list) and content and is_text_part(content[-1]):
            content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + ending}]
        elif isinstance(content, str):
            content += ending
        variables = {**chat.variables, "add_generation_prompt": False}
        text = self.render(Chat([*earlier, {**last, "content": content}], chat.tools, variables), watch)
        before, found, after = text.rpartition(_END_OF_CONTENT)
        if not found:
            raise OptionError(
                "continue_final_message",
                "continue_final_message needs a last message with text that the chat template writes. End the "
                "messages with the start of the assistant's answer, or leave the option out.",
            )
        return before if after.startswith(" ") else before.rstrip()

    @cached_property
    def _drops_strings(self) -> bool:
        """Whether the template drops content that is a plain string.

        Some multimodal models' templates take every content for a list of parts.
        """
        with suppress(TemplateError):
            return _END_OF_CONTENT not in "".join(
                self._pieces(Chat([{"role": "user", "content": _END_OF_CONTENT}]), False)
            )
        return False

    def _pieces(self, chat: Chat, probes: bool = True) -> Iterator[str]:
        name = "tool_use" if chat.tools is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise TemplateError(
                "This model has no chat template, so it can't take messages. Give the prompt as raw text (a "
                "string in Python, `run --raw` on the command line), or export an instruction-tuned model."
            )
        if clash := {"messages", "tools"} & chat.variables.keys():
            raise TemplateError(
                f"template_variables can't set {min(clash)!r}. Pass messages as the prompt, and tools as `tools`."
            )
        reads_parts = _READS_PARTS.search(self._sources[name]) is not None
        needs_parts = reads_parts and probes and self._drops_strings
        messages = [_as_templates_expect(message, reads_parts, needs_parts) for message in chat.messages]
        usual = {**self._special_tokens, "add_generation_prompt": True, "documents": None}
        with _explaining():
            if name not in self._compiled:
                self._compiled[name] = _environment().from_string(self._sources[name])
            given = {**usual, **chat.variables, "messages": messages, "tools": chat.tools}
            yield from self._compiled[name].generate(given)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(
            f"The model's chat template is malformed at line {error.lineno}: {error.message} Correct it in "
            "the checkpoint and export again, or give the prompt as raw text."
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way on unexpected input
        raise TemplateError(
            f"The model's chat template refused these messages: {str(error)[:500].rstrip('.')}. Check their roles "
            "and content, or give the prompt as raw text."
        ) from None


def as_token(spelling: str) -> str:
    """Return a stand-in for the token `spelling`, to put in a message's content.

    Rendering turns it into that token, as if the template had written it.
    """
    return f"{_AROUND_TOKEN}{spelling.encode().hex()}{_AROUND_TOKEN}"


def is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def _as_templates_expect(message: Message, reads_parts: bool, needs_parts: bool) -> Message:
    """Return a copy of `message` with its content and reasoning in the form that the template reads.

    A template would otherwise print the Python repr of a content that is None, or of parts where it expects a string.
    """
    fields = dict(message)
    content = message.get("content")
    if content is None:
        fields.pop("content", None)
    elif isinstance(content, list) and not reads_parts and all(map(is_text_part, content)):
        fields["content"] = "".join(part["text"] for part in content)
    elif isinstance(content, str) and needs_parts:
        fields["content"] = [{"type": "text", "text": content}]
    if given := [message[name] for name in _REASONING if message.get(name) is not None]:
        fields = {"thinking": given[0], **fields, "reasoning_content": given[0]}
    return fields


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only yields its body."""

    tags = {"generation"}  # noqa: RUF012  (jinja2's declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # jinja2's own sorts keys and escapes HTML
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
