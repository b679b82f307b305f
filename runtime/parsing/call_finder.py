"""Finding tool calls in an answer, in any of the formats in `markers.py`, while the answer is written."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from .cursor import Cursor, Mismatch, Reading
from .events import Event, merged
from .literals import has_more, parse_value, read_members, read_value, read_whole_value
from .markers import (
    ARGUMENTS,
    CALL_FORMATS,
    CALL_ID,
    CALL_OPENERS,
    END_OF_FUNCTION,
    FUNCTION,
    MARKS,
    ReasoningFormat,
    unmarked,
)
from .reasoning import read_reasoning
from .tools import Conforms, Function, ToolUse
from .xml_arguments import read_parameters

_ANY_OPENER = re.compile("|".join(re.escape(each) for opener in CALL_OPENERS for each in (opener, MARKS[opener])))
_MOST_LAST_CALLS = 16  # call openers that are tried in reasoning. Each costs a reading of the rest
_BARE_STARTS = ("{", "[", FUNCTION)
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)
_BETWEEN_CALLS = re.compile(r"[\s;,]*")
_CALL_ID = re.compile(r"\w*")


def find_last_calls(tools: ToolUse, text: str) -> int:
    """Return the index at which the complete tool calls that end `text` start, or its length if there are none."""
    for opener in list(_ANY_OPENER.finditer(text))[-_MOST_LAST_CALLS:]:
        kinds = {event.kind for event in CallFinder(tools).push(text[opener.start() :], is_last=True)}
        if "end" in kinds and kinds.isdisjoint(("text", "broken")):
            return opener.start()
    return len(text)


class CallFinder:
    """Splits a streamed answer into text and tool calls.

    Text is held back only while it may be the start of a call. Whatever is not a call of a known tool stays text.
    """

    def __init__(
        self,
        tools: ToolUse,
        opened: ReasoningFormat | None = None,
        is_constrained: bool = False,
        conforms: Conforms | None = None,
    ) -> None:
        """`opened` is the reasoning that the text starts within, if any.

        With `is_constrained`, a call is found only if the answer starts with one. With `conforms`, a strict tool's call
        is held back until it is whole, and stays text unless it passes.
        """
        self.num_calls = 0
        self.text_spans: list[range] = []  # the parts of the whole text that the last `push` gave as text
        self._conforms = conforms
        self._held: tuple[Function, list[str]] | None = None  # a strict call, and its arguments so far
        self._functions = {function.name: function for function in tools.functions}
        self._tools = tools
        self._is_constrained = is_constrained
        # A call with no marker is read at the start of any model's answer. Later in the text, it is read only for
        # models whose format has no marker.
        writes_bare = any(not each.opener for each in tools.formats)
        self._starts = (*CALL_OPENERS, *_BARE_STARTS) if writes_bare else CALL_OPENERS
        self._cursor = Cursor()
        self._parser = self._read(opened)
        self._events: list[Event] = []
        self._given = 0  # the text before this place has become events
        self._in_call = False
        self._needs_arguments = False  # where a JSON object with nothing but a name may well be no call
        self._has_spoken = False
        self._call_is_last = False
        self._space = ""  # held back, since white space around calls is dropped

    def push(self, text: str, is_last: bool) -> list[Event]:
        """Read the answer's next `text`, which may have marks (see `markers.py`), and return the events it settles."""
        self.text_spans = []
        self._cursor.feed(self._parser, text, is_last)
        events = merged(self._events)
        self._events = []
        return events

    def _read(self, opened: ReasoningFormat | None) -> Reading[None]:
        cursor = self._cursor
        yield from read_reasoning(cursor, opened, self._give_passed, partial(find_last_calls, self._tools))
        yield from cursor.skip_space()
        while True:
            self._give_text(cursor.at)
            start = cursor.at
            try:
                yield from self._read_calls()
            except Mismatch:
                if self._in_call:
                    self._end_call("broken")
                else:
                    cursor.at = min(start + 1, len(cursor.text))
                self._give_text(cursor.at)
            starts = () if self._is_constrained and not self.num_calls else self._starts
            if not (yield from cursor.pass_until(self._give_passed, *starts)):
                break
        if self._space and not self._call_is_last:
            self._events.append(Event("text", self._space))
            self.text_spans.append(range(self._given - len(self._space), self._given))

    def _read_calls(self) -> Reading[None]:
        """Read one or more calls, with the markers and brackets around them."""
        cursor = self._cursor
        opener = yield from cursor.take(*CALL_OPENERS)
        yield from cursor.skip_space()
        listed = yield from cursor.take("[")
        self._needs_arguments = self._is_constrained or (self._has_spoken and not opener)
        is_framed = bool(opener or listed)
        yield from self._read_call(is_framed)
        with suppress(Mismatch):
            while True:
                yield from cursor.run(_BETWEEN_CALLS)
                yield from self._read_call(is_framed)
        if self._in_call:
            raise Mismatch
        cursor.at = self._given
        if listed:
            yield from self._drop("]")
        yield from self._drop(*(each.closer for each in CALL_FORMATS if each.opener == opener))

    def _read_call(self, is_framed: bool) -> Reading[None]:
        """Read one call in any syntax. A bare name starts one only if `is_framed`: after a marker or a bracket."""
        cursor = self._cursor
        start = yield from cursor.expect("{", FUNCTION, *(("call:", *self._functions) if is_framed else ()))
        if start == "{":
            yield from self._read_json_call()
        elif start == FUNCTION:
            yield from self._read_xml_call()
        elif start == "call:":
            function = yield from self._read_name()
            yield from self._read_object(function)
        else:
            yield from self._read_named_call(self._functions[start])
        self._release_held()
        self._end_call("end")
        self._given = cursor.at

    def _read_json_call(self) -> Reading[None]:
        cursor = self._cursor
        fields: dict[str, Any] = {}
        while (yield from has_more(cursor, "}", is_first=not fields)):
            quote = yield from cursor.expect('"', "'")
            key = yield from cursor.expect(*_CALL_KEYS)
            yield from cursor.expect(quote)
            yield from cursor.expect(":")
            yield from cursor.skip_space()
            if key in _ARGUMENT_KEYS and "name" in fields and (yield from cursor.peek()) == "{":
                yield from self._read_object(self._function(fields["name"]))
                yield from self._skip_other_members()
                return
            fields[key] = yield from read_whole_value(cursor)
            if key == "name":
                self._function(fields[key])

        function = self._function(fields.get("name"))
        default: Any = None if self._needs_arguments else {}
        arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), default)
        if isinstance(arguments, str):
            arguments = parse_value(arguments)
        if not isinstance(arguments, dict):
            raise Mismatch
        self._begin_call(function)
        self._add_arguments(json.dumps(arguments))

    def _skip_other_members(self) -> Reading[None]:
        """Skip the rest of a JSON call's object, after its arguments. The call stands even if that is never closed."""
        cursor = self._cursor
        end = cursor.at
        try:
            if (yield from cursor.expect(",", "}")) == ",":
                yield from read_members(cursor, lambda _: None, ":", "}")
        except Mismatch:
            cursor.at = end

    def _read_xml_call(self) -> Reading[None]:
        cursor = self._cursor
        function = yield from self._read_name()
        yield from cursor.expect(">")
        yield from cursor.skip_space()
        if (yield from cursor.peek()) == "{":  # as Llama 3.1 writes it
            yield from self._read_object(function)
            yield from self._drop(END_OF_FUNCTION)
        else:
            self._begin_call(function)
            follows_grammar = self._is_constrained or self._conforms is not None
            yield from read_parameters(cursor, self._add_arguments, function, follows_grammar)

    def _read_named_call(self, function: Function) -> Reading[None]:
        """Read the rest of a call in Mistral's or Python's syntax, after the function's name."""
        cursor = self._cursor
        if (yield from cursor.take(CALL_ID)):
            yield from cursor.run(_CALL_ID)
        if not (yield from cursor.take("(", ".call(")):
            yield from cursor.take(ARGUMENTS)
            yield from self._read_object(function)
        elif (yield from cursor.take("**")):
            yield from self._read_object(function)
            yield from self._drop(")")
        else:
            self._begin_call(function)
            yield from read_members(cursor, self._add_arguments, "=", ")")

    def _read_name(self) -> Reading[Function]:
        return self._functions[(yield from self._cursor.expect(*self._functions))]

    def _read_object(self, function: Function) -> Reading[None]:
        """Begin a call of `function`, and read the object of arguments that comes next."""
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek()) != "{":
            raise Mismatch
        self._begin_call(function)
        yield from read_value(self._cursor, self._add_arguments)

    def _drop(self, *closers: str) -> Reading[None]:
        """Skip one of `closers`, which end a call, if it comes next."""
        cursor = self._cursor
        start = cursor.at
        yield from cursor.run(_BETWEEN_CALLS)
        if (yield from cursor.take(*closers)):
            self._given = cursor.at
        else:
            cursor.at = start

    def _function(self, name: object) -> Function:
        if not isinstance(name, str) or name not in self._functions:
            raise Mismatch
        return self._functions[name]

    def _begin_call(self, function: Function) -> None:
        self._in_call = True
        if function.strict and self._conforms:
            self._held = function, []
        else:
            self._add_to_call(Event("name", function.name))

    def _add_arguments(self, text: str) -> None:
        if self._held:
            self._held[1].append(text)
        else:
            self._add_to_call(Event("arguments", text))

    def _release_held(self) -> None:
        """Emit the strict call that was held back, if any. Raises `Mismatch` if its arguments don't meet the schema."""
        if self._held and self._conforms:
            function, arguments = self._held[0], "".join(self._held[1])
            if not self._conforms(function, arguments):
                raise Mismatch
            self._held = None
            self._add_to_call(Event("name", function.name))
            self._add_arguments(arguments)

    def _end_call(self, kind: Literal["end", "broken"]) -> None:
        if not self._held:
            self._add_to_call(Event(kind))
        self._held = None
        self._in_call = False
        if kind == "end":
            self.num_calls += 1
            self._call_is_last = True
            self._space = ""

    def _add_to_call(self, event: Event) -> None:
        if self._tools.parallel or not self.num_calls:
            self._events.append(event)

    def _give_passed(self, text: str) -> None:
        """Emit as text everything up to the end of `text`, which the cursor is about to pass."""
        self._give_text(self._cursor.at + len(text))

    def _give_text(self, end: int) -> None:
        start = self._given - len(self._space)
        text = self._space + unmarked(self._cursor.text[self._given : end])
        self._given = end
        words = text.rstrip()
        self._space = text[len(words) :]
        if not words:
            return
        if self._call_is_last and not self._has_spoken:
            start += len(words) - len(words.lstrip())
            words = words.lstrip()
        elif self._call_is_last and not words[0].isspace():  # or it would run on from the text before the call
            words = f"\n{words}"
        self._events.append(Event("text", words))
        self.text_spans.append(range(start, end - len(self._space)))
        self._has_spoken = True
        self._call_is_last = False
