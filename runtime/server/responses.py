"""An answer's chunks as OpenAI's objects, streamed or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from ..results import Chunk, Stats, TokenLogprob
from .tool_calls import CallFinder

Json = dict[str, Any]
BytesOf = Callable[[int], bytes]


class Reply(ABC):
    _prefix: ClassVar[str]
    _objects: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, model: str, bytes_of: BytesOf) -> None:
        self._head = {"id": f"{self._prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._bytes_of = bytes_of

    def event(self, chunk: Chunk) -> Json:
        return self._head | {"object": self._objects[1], "choices": [{"index": 0} | self._choice(chunk, True)]}

    def usage_event(self, stats: Stats) -> Json:
        return self._head | {"object": self._objects[1], "choices": [], "usage": _usage(stats)}

    def whole(self, chunk: Chunk, stats: Stats) -> Json:
        choice = {"index": 0} | self._choice(chunk, False)
        return self._head | {"object": self._objects[0], "choices": [choice], "usage": _usage(stats)}

    @abstractmethod
    def _choice(self, chunk: Chunk, streamed: bool) -> Json: ...

    def _text(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")


class TextReply(Reply):
    _prefix = "cmpl"
    _objects = ("text_completion", "text_completion")
    _offset = 0

    def _choice(self, chunk: Chunk, streamed: bool) -> Json:
        logprobs = None if chunk.logprobs is None else self._logprobs(chunk.logprobs)
        return {"text": chunk.text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(entry.token_id))  # characters begun
        return {
            "tokens": [self._text(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._text(token): logprob for token, logprob in entry.top} for entry in entries],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    _prefix = "chatcmpl"
    _objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: str, bytes_of: BytesOf, finder: CallFinder, most_calls: int | None) -> None:
        super().__init__(model, bytes_of)
        self._finder = finder
        self._most_calls = most_calls
        self._role: Json = {"role": "assistant"}  # said once

    def _choice(self, chunk: Chunk, streamed: bool) -> Json:
        text = self._finder.push(chunk.text)
        rest, calls = self._finder.finish() if chunk.finish_reason else ("", [])
        message = self._role | {"content": text + rest or (None if calls else "")}
        self._role = {}
        if calls:
            message["tool_calls"] = [
                # Mistral's template insists on nine letters and digits.
                {"id": uuid.uuid4().hex[:9], "type": "function", "function": call} | ({"index": n} if streamed else {})
                for n, call in enumerate(calls[: self._most_calls])
            ]
        return {
            "delta" if streamed else "message": message,
            "logprobs": None if chunk.logprobs is None else {"content": [*map(self._logprob, chunk.logprobs)]},
            "finish_reason": "tool_calls" if calls and chunk.finish_reason == "stop" else chunk.finish_reason,
        }

    def _logprob(self, entry: TokenLogprob) -> msgspec.Raw:
        """Encoded now, since encoding a long answer's all at once would hold the GIL."""

        def described(token: int, logprob: float) -> Json:
            return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        whole = described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}
        return msgspec.Raw(msgspec.json.encode(whole))


def _usage(stats: Stats) -> Json:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.new_tokens,
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.reused_tokens},
    }
