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
    """It gives either the `whole` answer or its events."""

    end_of_stream: ClassVar[bytes] = b""

    @abstractmethod
    def whole(self, chunks: Sequence[Chunk]) -> Json:
        """From one chunk for each choice."""

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> list[Json]:
        """For the next chunk of choice `index`."""

    @abstractmethod
    def last_events(self, stats: Sequence[Stats]) -> list[Json]:
        """`stats` are by choice."""

    def failure_events(self, failure: ApiError) -> list[Json]:
        return [failure.body]

    def encode_event(self, event: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(event)


class NamedEventsReply(Reply):
    """Each of its events is sent under the name of its type."""

    def encode_event(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().encode_event(event))


class ChoicesReply(Reply):
    end_of_stream = b"data: [DONE]\n\n"
    _prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, model: str, bytes_of: BytesOf, n: int, wants_usage: bool) -> None:
        """Each prompt has `n` choices."""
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
        """Each prompt counts once."""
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
    """Mistral's template insists on nine letters and digits."""
    return uuid.uuid4().hex[:9]
