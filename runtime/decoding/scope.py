"""Whom a request belongs to, which decides what it may reuse of earlier ones. See docs/api.md#scopes."""

import itertools
from collections.abc import Hashable

import msgspec

_calls = itertools.count(1)


class Scope(msgspec.Struct, frozen=True):
    """Identifies a request's owner. Only requests with equal scopes share cached prefixes and recycled tokens."""

    client: Hashable = None  # what a server knows of the caller. None for the generator's owner
    salt: str | None = None
    call: int = 0  # for an anonymous caller, a number that no other call has

    def for_one_call(self) -> "Scope":
        return Scope(self.client, self.salt, next(_calls))

    @property
    def group(self) -> "Scope":
        """This scope without its call number, which is common to the anonymous callers that can't be told apart."""
        return Scope(self.client, self.salt)


class Turn:
    """An anonymous call's prompt and answers, as text.

    A later call that repeats the prompt and an answer knows all that their tokens could tell it, and so may reuse them.
    """

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt
        self.answers: dict[int, str] = {}  # by choice, once it is whole

    def repeats(self, earlier: "Turn", choice: int) -> bool:
        answer = earlier.answers.get(choice)
        return bool(
            answer and self.prompt.startswith(earlier.prompt) and self.prompt.startswith(answer, len(earlier.prompt))
        )
