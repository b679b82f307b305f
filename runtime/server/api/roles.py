"""Ways to restate a chat, for a chat template that would refuse or drop its order of roles.

Each message keeps its place, so that the chat's next turn starts with the same prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from .messages import Message, joined

Restatement = Callable[[Sequence[Message]], Iterator[Message]]

_BLANK = " "  # some templates refuse an empty message


class Remedy(NamedTuple):
    restate: Restatement
    samples: Sequence[str]  # orders of roles. A template needs the remedy unless it shows every message of each


def _one_system(messages: Sequence[Message]) -> Iterator[Message]:
    return _with_runs_joined(messages, "system")


def _later_system_from_user(messages: Sequence[Message]) -> Iterator[Message]:
    opening = _count_opening(messages)
    yield from messages[:opening]
    yield from map(_from_user, messages[opening:])


def _system_from_user(messages: Sequence[Message]) -> Iterator[Message]:
    opening = _count_opening(messages)
    end = opening + [message["role"] for message in messages[opening : opening + 1]].count("user")
    yield from _one_user([*map(_from_user, messages[:end])])
    yield from messages[end:]


def _user_first(messages: Sequence[Message]) -> Iterator[Message]:
    opening = _count_opening(messages)
    yield from messages[:opening]
    if opening == len(messages) or messages[opening]["role"] != "user":
        yield {"role": "user", "content": _BLANK}
    yield from messages[opening:]


def _some_user(messages: Sequence[Message]) -> Iterator[Message]:
    return iter(messages) if any(message["role"] == "user" for message in messages) else _user_first(messages)


def _one_user(messages: Sequence[Message]) -> Iterator[Message]:
    return _with_runs_joined(messages, "user")


def _one_answer(messages: Sequence[Message]) -> Iterator[Message]:
    return _with_runs_joined(messages, "assistant")


def answer_after_results(messages: Sequence[Message]) -> Iterator[Message]:
    """Insert a blank assistant message wherever a user's message comes straight after a tool's result.

    Mistral's templates refuse that order.
    """
    yield from messages[:1]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": _BLANK}
        yield message


# In the order in which they are applied.
REMEDIES = (
    Remedy(_one_system, ["system system user"]),
    Remedy(_later_system_from_user, ["user assistant system user", "system user system"]),
    Remedy(_system_from_user, ["system user"]),
    Remedy(_user_first, ["assistant user", "system assistant user"]),
    Remedy(_some_user, ["system", "assistant"]),
    Remedy(_one_user, ["user user"]),
    Remedy(_one_answer, ["user assistant assistant user"]),
)


def _count_opening(messages: Sequence[Message]) -> int:
    """Count the system messages at the start of a chat."""
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _from_user(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _with_runs_joined(messages: Sequence[Message], role: str) -> Iterator[Message]:
    for own_role, neighbours in groupby(messages, lambda message: message["role"]):
        run = list(neighbours)
        if own_role != role or len(run) == 1:
            yield from run
            continue
        contents = [each for message in run if message.get("content") for each in ("\n\n", message["content"])]
        calls = [call for message in run for call in message.get("tool_calls", ())]
        fields = {name: value for message in run for name, value in message.items()}
        yield fields | {"content": joined(*contents[1:])} | ({"tool_calls": calls} if calls else {})
