"""An answer of the Messages API: its content blocks, and the events by which a stream builds them."""

import uuid
from collections.abc import Sequence
from typing import Literal

import msgspec

from ....decoding.call import CheckedCall
from ....results import Chunk, Stats
from ...errors import ApiError
from ..answers import AnswerReader
from ..reply import Json, NamedEventsReply
from .blocks import signature_holding

_Kind = Literal["text", "thinking"]


class MessageReply(NamedEventsReply):
    """Builds an answer of the Messages API, whole or as stream events.

    Its `AnswerReader` must give tool calls whole, since a client can do nothing with input that is not valid JSON.
    """

    def __init__(
        self, model: str, call: CheckedCall, reader: AnswerReader, thinking: Literal["summarized", "omitted"] | None
    ) -> None:
        """`thinking` is how the client wants thinking displayed. With None, the answer has no thinking block."""
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._reader = reader
        self._thinking = thinking
        self._max_tokens = call.options.max_tokens
        self._blocks: list[Json] = []
        self._open: _Kind | None = None
        self._omitted = ""  # the open block's thinking that the client is not shown
        self._called = ""  # the name of the latest call
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": len(call.prompt.ids), "output_tokens": 0}  # what was cached is known at the end
        start = {**self._head, "content": [], **self._ending, "usage": usage}
        self._unsent: list[Json] = [{"type": "message_start", "message": start}]

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        (chunk,) = chunks
        assert chunk.stats
        self._add(chunk)
        return {**self._head, "content": self._blocks, **self._ending, "usage": _usage(chunk.stats)}

    def events(self, index: int, chunk: Chunk) -> list[Json]:
        """Return the stream events that `chunk` adds, or a ping if it adds none.

        Pings show the client that the answer goes on while a tool call or thinking is held back.
        """
        self._add(chunk)
        events, self._unsent = self._unsent, []
        return events or [{"type": "ping"}]

    def last_events(self, stats: Sequence[Stats]) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending, "usage": _usage(stats[0])}, {"type": "message_stop"}]

    def failure_events(self, failure: ApiError) -> list[Json]:
        return [failure.anthropic_body]

    def _add(self, chunk: Chunk) -> None:
        if self._thinking:
            self._add_text("thinking", chunk.reasoning)
        for kind, text in self._reader.events(chunk):
            if kind == "text":
                self._add_text("text", text)
            elif kind == "name":
                self._called = text
            elif kind == "arguments":
                self._add_call(text)
        if chunk.stats:
            self._close()
            self._ending = {"stop_reason": self._stop_reason(chunk, chunk.stats), "stop_sequence": chunk.stop_string}

    def _stop_reason(self, chunk: Chunk, stats: Stats) -> str:
        if chunk.finish_reason == "length":
            is_full = self._max_tokens is not None and stats.new_tokens < self._max_tokens and not chunk.stop_string
            return "model_context_window_exceeded" if is_full else "max_tokens"
        return "tool_use" if self._reader.has_called else "stop_sequence" if chunk.stop_string else "end_turn"

    def _add_text(self, kind: _Kind, text: str) -> None:
        if not text:
            return
        if self._open != kind:
            self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open = kind
        if kind == "thinking" and self._thinking == "omitted":
            self._omitted += text
        else:
            self._blocks[-1][kind] += text
            self._emit("delta", delta={"type": f"{kind}_delta", kind: text})

    def _add_call(self, arguments: str) -> None:
        self._begin({"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": self._called, "input": {}})
        self._blocks[-1]["input"] = msgspec.Raw(arguments)
        self._emit("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        self._emit("stop")

    def _begin(self, block: Json) -> None:
        self._close()
        self._blocks.append(dict(block))
        self._emit("start", content_block=block)

    def _close(self) -> None:
        if self._open == "thinking":
            signature = self._blocks[-1]["signature"] = signature_holding(self._omitted)
            self._emit("delta", delta={"type": "signature_delta", "signature": signature})
        if self._open:
            self._emit("stop")
        self._open, self._omitted = None, ""

    def _emit(self, stage: str, **fields: object) -> None:
        self._unsent.append({"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields})


def _usage(stats: Stats) -> Json:
    """Return the `usage` object of an answer. In Anthropic's API, `input_tokens` leaves out cached tokens."""
    return {
        "input_tokens": stats.prompt_tokens - stats.reused_tokens,
        "cache_read_input_tokens": stats.reused_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.new_tokens,
        "output_tokens_details": {"thinking_tokens": stats.reasoning_tokens},
    }
