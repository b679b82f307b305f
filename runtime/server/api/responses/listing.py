"""`/v1/responses/ID/input_items`: a stored response's input, a page at a time."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ...errors import ApiError
from ..body import invalid
from ..reply import Json
from .store import Stored


class _Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def list_input(stored: Stored, query: Mapping[str, str]) -> Json:
    try:
        page = msgspec.convert(dict(query), _Page, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    items = [_in_full(msgspec.json.decode(item), index) for index, item in enumerate(stored.items)]
    seen = set()
    for index, item in enumerate(items):  # an id that came twice would send a pager in circles
        item["id"] = f"item_{index}" if str(item["id"]) in seen else str(item["id"])
        seen.add(item["id"])
    items = items[:: 1 if page.order == "asc" else -1]
    if page.after is not None:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise ApiError(400, "after names no item of this response. Give the last_id of a page.", "after")
        items = items[ids.index(page.after) + 1 :]
    data = items[: page.limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": "", "last_id": ""}
    return {"object": "list", "data": data, "has_more": len(items) > len(data), **ends}


def _in_full(item: Json, index: int) -> Json:
    """Return an input item with defaults for the fields that a request may leave out but a listing must have."""
    given = {name: value for name, value in item.items() if value is not None}
    item = {"id": f"item_{index}", "type": "message", "status": "completed"} | given
    if item["type"] == "message":
        kind = "output_text" if item["role"] == "assistant" else "input_text"
        content = item.get("content", "")
        parts = [{"type": kind, "text": content}] if isinstance(content, str) else content
        defaults: dict[str, Json] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
        item["content"] = [defaults.get(part["type"], {}) | part for part in parts]
    return item
