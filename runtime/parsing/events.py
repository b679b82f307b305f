"""What is found in an answer: text and tool calls, in the order in which they were written."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple


class Event(NamedTuple):
    """A call is its `name`, pieces of its `arguments` as JSON, and then `end`.

    If it is malformed or cut short, `broken` stands in place of `end`. Its arguments are then no whole JSON, and what
    was written of it follows as `text`.
    """

    kind: Literal["text", "name", "arguments", "end", "broken"]
    text: str = ""


def merged(events: Iterable[Event]) -> list[Event]:
    """With each run of text or of arguments as one event."""
    found: list[Event] = []
    for kind, run in groupby(events, lambda event: event.kind):
        if kind in ("text", "arguments"):
            found.append(Event(kind, "".join(event.text for event in run)))
        else:
            found += run
    return found


def without_broken(events: Iterable[Event]) -> list[Event]:
    """The merged events of a whole answer, less its broken calls."""
    found: list[Event] = []
    start = 0
    for event in events:
        if event.kind == "name":
            start = len(found)
        found.append(event)
        if event.kind == "broken":
            del found[start:]
    return merged(found)
