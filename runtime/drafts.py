"""What a drafter offers, and the protocol that every drafter implements."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import msgspec

from .sampling import Guess, Sampler


class Draft(msgspec.Struct, frozen=True):
    """A tree of guessed tokens. A chain is a tree, and plain decoding verifies the empty one."""

    guesses: Sequence[Guess] = ()
    parents: Sequence[int] = ()  # the earlier node that each node continues; -1 is the last committed token

    @classmethod
    def chain(cls, guesses: Sequence[Guess]) -> "Draft":
        return cls(guesses, range(-1, len(guesses) - 1))

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]


class Drafter(Protocol):
    @property
    def cold_passes(self) -> int:
        """A count that rises with work that is done once, such as compiling, which must not be timed."""

    def prepare(self, tokens: list[int]) -> None:
        """Do any bulk work that drafting after `tokens` needs, such as reading a prompt."""

    def guesses(self, tokens: list[int], sampler: Sampler) -> Iterator[Guess]:
        """Tokens to follow `tokens`, each after the one before. Work is done only as they are asked for."""

    def forget(self) -> None:
        """Drop what earlier calls left behind."""
