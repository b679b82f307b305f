"""Reading one choice of a chat as it is written: its content, its calls, and the log probabilities of that content."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ...decoding.call import CheckedCall
from ...decoding.output_text import LocatedLogprob
from ...parsing.call_finder import CallFinder
from ...parsing.events import Event, merged
from ...parsing.markers import unmarked
from ...results import Chunk, TokenLogprob
from . import transcripts


class AnswerReader:
    def __init__(self, call: CheckedCall, choice: int, needs_whole: Callable[[str], bool]) -> None:
        """Prepare to read choice number `choice` of `call`.

        If `needs_whole` is true for a function's name, calls of that function are held back until they are complete,
        and dropped if they are broken.
        """
        self._needs_whole = needs_whole
        self._held: list[Event] = []
        self._turn = call.turn
        self._choice = choice
        self._finder = None
        if call.tools:
            has_reasoning = not (call.is_constrained or call.options.separate_reasoning)
            self._finder = CallFinder(
                call.tools, call.opened if has_reasoning else None, call.is_constrained, call.conforms
            )
        self._events: list[Event] = []
        self._length = 0  # of the text so far
        self._spans: list[range] = []  # the ranges of the text that the last chunk added to the content
        self._logprobs: deque[TokenLogprob] = deque()  # of tokens whose text has yet to be placed

    @property
    def has_called(self) -> bool:
        return bool(self._finder and self._finder.num_calls)

    def events(self, chunk: Chunk) -> list[Event]:
        """Read the answer's next chunk, and return the text and tool-call events that it adds."""
        if self._finder:
            events = self._finder.push(chunk.text, bool(chunk.finish_reason))
            self._spans = self._finder.text_spans
        else:
            events = [Event("text", unmarked(chunk.text))]
            self._spans = [range(self._length, self._length + len(chunk.text))] if chunk.text else []
        self._length += len(chunk.text)
        if self._turn:
            self._events += events
            if chunk.finish_reason:
                self._turn.answers[self._choice] = transcripts.of_answer(self._events)
        return merged(self._released(events))

    def _released(self, events: Sequence[Event]) -> Iterator[Event]:
        for event in events:
            if not (self._held or (event.kind == "name" and self._needs_whole(event.text))):
                yield event
                continue
            self._held.append(event)
            if event.kind in ("end", "broken"):
                yield from self._held if event.kind == "end" else ()
                self._held = []

    def logprobs(self, chunk: Chunk) -> list[TokenLogprob]:
        """Return the log probabilities of the tokens whose text `chunk` added to the content, and of an end token.

        Call this after `events` for the same chunk.
        """
        waiting = self._logprobs
        waiting += chunk.logprobs or ()
        found: list[TokenLogprob] = []
        for span in self._spans:
            while waiting and isinstance(entry := waiting[0], LocatedLogprob) and entry.span.start < span.stop:
                waiting.popleft()
                if entry.span.stop > span.start:
                    found.append(entry)
        if waiting and not isinstance(waiting[-1], LocatedLogprob):
            found.append(waiting.pop())
        return found
