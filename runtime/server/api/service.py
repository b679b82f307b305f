"""What a route is given to read a request with, and what it makes of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...constraints.constraint import Constraint
from ...decoding.call import CheckedCall
from ...parsing.call_finder import CallFinder
from ...parsing.tools import ToolUse
from ...request_builder import Call
from .framing import Framer
from .reply import BytesOf, Reply


class Service(NamedTuple):
    name: str  # the model's
    framer: Framer
    bytes_of: BytesOf
    spell: Callable[[Sequence[int]], str]
    separates_reasoning: bool  # in every chat


class Job(NamedTuple):
    call: Call
    reply: Callable[[Sequence[CheckedCall]], Reply]  # given the call by prompt, once that is checked
    streamed: bool
    n: int = 1


def finder_for(call: CheckedCall, tools: ToolUse | None) -> CallFinder | None:
    """For one choice. None if it can call nothing."""
    if tools is None:
        return None
    is_constrained = Constraint.applies(call.options, tools)
    has_reasoning = not (is_constrained or call.options.separate_reasoning)
    return CallFinder(tools, call.opened if has_reasoning else None, is_constrained)
