"""An answer of the Responses API: its output items, and the events by which a stream builds them."""

import time
import uuid
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from ....parsing.events import Event, without_broken
from ....results import Chunk, Stats
from ...errors import ApiError
from .. import custom_tools
from ..answers import AnswerReader
from ..reply import Json, NamedEventsReply, new_call_id
from .toolbox import CallKind, Tool, Toolbox

_Kind = Literal["reasoning", "message"] | CallKind

_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PREFIXES |= {"tool_search_call": "ts"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
_TEXT_EVENTS |= {"custom_tool_call": "custom_tool_call_input"}
_KEY_LENGTH = 32  # of the random part of a response's id, with which its items' ids start too


def response_with(item_id: str) -> str:
    """Return the id of the response that holds the output item `item_id`."""
    return f"resp_{item_id.partition('_')[2][:_KEY_LENGTH]}"


class _Item:
    """One output item, while it grows."""

    def __init__(self, kind: _Kind, key: str, index: int, tool: Tool | None) -> None:
        self.kind = kind
        self.index = index
        self.text = ""
        self.status = "in_progress"
        self._id = f"{_PREFIXES[kind]}_{key}{index:x}"
        self._call_id = new_call_id()
        self._tool = tool

    @property
    def is_call(self) -> bool:
        return self._tool is not None

    @property
    def place(self) -> Json:
        """The fields by which a stream event refers to this item's text."""
        return {"item_id": self._id, "output_index": self.index} | ({} if self.is_call else {"content_index": 0})

    @property
    def part(self) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}

    def described(self, has_part: bool = True) -> Json:
        head: Json = {"id": self._id, "type": self.kind, "status": self.status}
        if tool := self._tool:
            head["call_id"] = self._call_id
            if self.kind == "tool_search_call":
                return head | {"execution": "client", "arguments": msgspec.Raw(self.text or "{}")}
            head |= {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
            return head | {"arguments" if self.kind == "function_call" else "input": self.text}
        own: Json = {"summary": []} if self.kind == "reasoning" else {"role": "assistant"}
        return {**head, **own, "content": [self.part] if has_part else []}


class ResponseReply(NamedEventsReply):
    def __init__(self, head: Json, reader: AnswerReader, toolbox: Toolbox, keep: Callable[[Json], None] | None) -> None:
        """`head` has the fields that a response repeats from its request. `keep` stores the finished response."""
        self._key = uuid.uuid4().hex
        self._head = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time())} | head
        self._reader = reader
        self._toolbox = toolbox
        self._keep = keep
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self._status = "in_progress"
        self._unsent: list[Json] = []
        self._sent = 0
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        (chunk,) = chunks
        self._add_chunk(chunk, without_broken(self._reader.events(chunk)))
        return self._finished(chunk.stats)

    def events(self, index: int, chunk: Chunk) -> list[Json]:
        self._add_chunk(chunk, self._reader.events(chunk))
        return self._take_events()

    def last_events(self, stats: Sequence[Stats]) -> list[Json]:
        self._emit(self._status, response=self._finished(stats[0]))
        return self._take_events()

    def failure_events(self, failure: ApiError) -> list[Json]:
        """Return the `error` and `response.failed` events that end a failed stream.

        The first also has an `error` field, since that is what makes OpenAI's client raise.
        """
        self._status = "failed"
        self._unsent.append(failure.details | failure.body | {"type": "error"})
        error = {"code": "invalid_prompt" if failure.status < 500 else "server_error", "message": str(failure)}
        self._emit("failed", response=self._response() | {"error": error})
        return self._take_events()

    def _add_chunk(self, chunk: Chunk, events: Sequence[Event]) -> None:
        self._add_text("reasoning", chunk.reasoning)
        for kind, text in events:
            if kind == "text":
                self._add_text("message", text)
            elif kind == "name":
                tool = self._toolbox.by_function[text]
                self._begin(tool.kind, tool)
            elif kind == "arguments":
                assert self._open
                is_custom = self._open.kind == "custom_tool_call"
                self._add_text(self._open.kind, custom_tools.input_of(text) if is_custom else text)
            else:
                self._close("completed" if kind == "end" else "incomplete")
        if chunk.finish_reason:
            self._status = "completed" if chunk.finish_reason == "stop" else "incomplete"
            if not self._items:
                self._begin("message")
            self._close(self._status)

    def _add_text(self, kind: _Kind, text: str) -> None:
        if text:
            item = self._open if self._open and self._open.kind == kind else self._begin(kind)
            item.text += text
            self._emit_text(item, "delta", delta=text)

    def _begin(self, kind: _Kind, tool: Tool | None = None) -> _Item:
        self._close("completed")
        item = self._open = _Item(kind, self._key, len(self._items), tool)
        self._items.append(item)
        self._emit("output_item.added", output_index=item.index, item=item.described(has_part=False))
        if not item.is_call:
            self._emit("content_part.added", **item.place, part=item.part)
        return item

    def _close(self, status: str) -> None:
        if not (item := self._open):
            return
        self._open = None
        item.status = status
        described = item.described()
        if item.kind == "function_call":
            self._emit_text(item, "done", arguments=item.text, name=described["name"])
        elif item.kind == "custom_tool_call":
            self._emit_text(item, "done", input=item.text)
        elif not item.is_call:
            self._emit_text(item, "done", text=item.text)
            self._emit("content_part.done", **item.place, part=item.part)
        self._emit("output_item.done", output_index=item.index, item=described)

    def _emit_text(self, item: _Item, stage: str, **fields: object) -> None:
        logprobs: Json = {"logprobs": []} if item.kind == "message" else {}
        if name := _TEXT_EVENTS.get(item.kind):
            self._emit(f"{name}.{stage}", **item.place, **fields, **logprobs)

    def _emit(self, kind: str, **fields: object) -> None:
        self._unsent.append({"type": f"response.{kind}", **fields})

    def _take_events(self) -> list[Json]:
        events = [event | {"sequence_number": number} for number, event in enumerate(self._unsent, self._sent)]
        self._sent += len(events)
        self._unsent = []
        return events

    def _finished(self, stats: Stats | None) -> Json:
        response = self._response(stats)
        if self._keep:
            self._keep(response)
        return response

    def _response(self, stats: Stats | None = None) -> Json:
        return self._head | {
            "status": self._status,
            "output": [item.described() for item in self._items],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "usage": stats and _usage(stats),
        }


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.reused_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.new_tokens,
        "output_tokens_details": {
            "reasoning_tokens": stats.reasoning_tokens,
            "accepted_prediction_tokens": stats.accepted_prediction_tokens,
            "rejected_prediction_tokens": stats.rejected_prediction_tokens,
        },
        "total_tokens": stats.prompt_tokens + stats.new_tokens,
    }
