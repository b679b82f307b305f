"""What every route's answer can do, and what chat and text completions share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from ...results import Chunk, Stats
from ..errors import ApiError

Json = dict[str, Any]
BytesOf = Callable[[int], bytes]


class Reply(ABC):
    """Formats one request's answer for its API. An instance gives either the `whole` answer or stream events."""

    end_of_stream: ClassVar[bytes] = b""

    @abstractmethod
    def whole(self, chunks: Sequence[Chunk]) -> Json:
        """Return the body of an answer that is not streamed, given one chunk for each choice."""

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> list[Json]:
        """Return the stream events for the next chunk of choice `index`."""

    @abstractmethod
    def last_events(self, stats: Sequence[Stats]) -> list[Json]:
        """Return the events that end a successful stream. `stats` has an entry for each choice."""

    def failure_events(self, failure: ApiError) -> list[Json]:
        return [failure.body]

    def encode_event(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)


class NamedEventsReply(Reply):
    """A reply whose server-sent events each have an `event:` line, which names the event's type."""

    def encode_event(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().encode_event(event))


class ChoicesReply(Reply):
    end_of_stream = b"data: [DONE]\n\n"
    _prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # the `object` field of a whole answer, and of a streamed chunk

    def __init__(self, model: str, bytes_of: BytesOf, n: int, wants_usage: bool) -> None:
        """`n` is the number of choices for each prompt."""
        self._head = {"id": f"{self._prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._bytes_of = bytes_of
        self._n = n
        self._wants_usage = wants_usage

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        choices = [{"index": index} | self._choice(index, chunk, False) for index, chunk in enumerate(chunks)]
        usage = self._usage([chunk.stats for chunk in chunks if chunk.stats])
        return self._head | {"object": self._objects[0], "choices": choices, "usage": usage}

    def events(self, index: int, chunk: Chunk) -> list[Json]:
        choice = {"index": index} | self._choice(index, chunk, True)
        return [self._head | {"object": self._objects[1], "choices": [choice]}]

    def last_events(self, stats: Sequence[Stats]) -> list[Json]:
        if not self._wants_usage:
            return []
        return [self._head | {"object": self._objects[1], "choices": [], "usage": self._usage(stats)}]

    @abstractmethod
    def _choice(self, index: int, chunk: Chunk, streamed: bool) -> Json: ...

    def _text(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    def _usage(self, stats: Sequence[Stats]) -> Json:
        """Return the `usage` object, given each choice's stats. A prompt counts once, however many choices it has."""
        prompt_tokens = sum(each.prompt_tokens for each in stats[:: self._n])
        new_tokens = sum(each.new_tokens for each in stats)
        details = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in stats[:: self._n])},
            "completion_tokens_details": {name: sum(getattr(each, name) for each in stats) for name in details},
        }


def new_call_id() -> str:
    """Return a random id for a tool call. It has nine letters and digits, as Mistral's template requires."""
    return uuid.uuid4().hex[:9]
