"""Dropping a chat's oldest turns, so that it fits the context and leaves room for an answer."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from ...errors import ContextError

_Message = TypeVar("_Message", bound=Mapping[str, Any])

_INSTRUCTING = ("system", "developer")
_ANSWER_SHARE = 4  # the room kept for an answer is at most the context divided by this
_CHARACTERS_A_STEP = 0.5  # for each token of context


def truncated(
    messages: Sequence[_Message], count: Callable[[list[_Message]], int], context: int, max_tokens: int | None
) -> list[_Message]:
    """Drop a chat's oldest turns until its tokens, by `count`, leave room in the context for an answer.

    The room is `max_tokens`, but at most a quarter of the context. If no version leaves that, the shortest is returned.
    Instructions at the start stay, and so does the user's last message. Once all earlier turns are gone, the rounds of
    tool calls after that message are dropped too, except the last.
    """
    room = max(min(context // _ANSWER_SHARE, context if max_tokens is None else max_tokens), 1)

    def fits(cut: int) -> bool:
        try:
            return count(_from(messages, cut)) + room <= context
        except ContextError:  # too long even to be counted
            return False

    if fits(0):
        return list(messages)
    cuts = _cuts(messages, max(int(_CHARACTERS_A_STEP * context), 1))
    return _from(messages, cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])


def _from(messages: Sequence[_Message], cut: int) -> list[_Message]:
    """Return the messages from index `cut` on, plus the opening instructions and the last user message."""
    roles = [message["role"] for message in messages]
    opening = next((index for index, role in enumerate(roles) if role not in _INSTRUCTING), len(roles))
    question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    return [message for index, message in enumerate(messages) if index < opening or index >= cut or index == question]


def _cuts(messages: Sequence[_Message], step: int) -> list[int]:
    """Return the indices at which the kept messages may start, in order. The last drops all that may go.

    The others are about `step` characters apart, counted from the chat's start. So the chat's next turns are cut at the
    same place, and can reuse its prefix.
    """
    roles = [message["role"] for message in messages]
    question = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    rounds = [
        index for index in range(question + 2, len(roles)) if roles[index - 1 : index + 1] == ["tool", "assistant"]
    ]
    starts = [index for index, role in enumerate(roles) if role == "user"] + rounds
    before = [0, *accumulate(_characters(message, step) for message in messages)]
    firsts = {before[index] // step: index for index in reversed(starts)}
    return sorted({*firsts.values(), max(question, 0), max(starts, default=0)})


def _characters(value: object, most: int) -> int:
    """Roughly count the characters in a nested value. An image, or any other long string, counts as `most`."""
    if isinstance(value, str | bytes):
        return min(len(value), most)
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return sum(_characters(each, most) for each in inside)
