"""Stored responses: in memory, within a budget, and each for its own client alone."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ...errors import ApiError
from ..reply import Json

MOST_BYTES = 128_000_000

# What Python takes beyond their JSON:
_BYTES_A_RESPONSE = 1000
_BYTES_AN_ITEM = 50
_NOT_FOUND = (
    "No such response is stored for this client. One is kept in memory unless `store` was false, until newer ones need "
    "the room, and only for the same API key, cache_salt, user, safety_identifier and prompt_cache_key."
)
_SEND_WHOLE = "Send the whole conversation in `input`."


class Owner(NamedTuple):
    api_key: str | None
    salt: str | None
    names: bytes | None = None  # see `Body.names`. None on a route that has no body to give them in


class Stored(NamedTuple):
    owner: Owner
    # Its input items as JSON, including those of earlier responses, with which it shares these objects.
    items: Sequence[bytes]
    response: bytes

    @property
    def size(self) -> int:
        return size_of(self.items) + len(self.response) + _BYTES_A_RESPONSE

    @property
    def output(self) -> list[Json]:
        output: list[Json] = msgspec.json.decode(self.response)["output"]
        return output


def size_of(items: Sequence[bytes]) -> int:
    return sum(map(len, items)) + _BYTES_AN_ITEM * len(items)


class ResponseStore:
    """Keeps finished responses in memory, up to `MOST_BYTES` in all.

    When it is full, the API key that holds the most bytes loses its least recently used response.
    """

    def __init__(self) -> None:
        self._by_key: dict[str | None, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[str | None] = Counter()
        self._lock = threading.Lock()

    def has_room_for(self, size: int) -> bool:
        """Whether an input of `size` bytes, as `size_of` counts them, is small enough to be stored."""
        return size <= MOST_BYTES // 2

    def add(self, owner: Owner, items: Sequence[bytes], response: Json) -> None:
        stored = Stored(owner, items, msgspec.json.encode(response))
        with self._lock:
            self._by_key[owner.api_key][response["id"]] = stored
            self._sizes[owner.api_key] += stored.size
            while self._sizes.total() > MOST_BYTES:
                ((key, _),) = self._sizes.most_common(1)
                self._sizes[key] -= self._by_key[key].popitem(last=False)[1].size

    def get(self, owner: Owner, response_id: str) -> Stored:
        """Return a stored response of `owner` and mark it as recently used, or raise `ApiError` (404).

        Another client's response is refused in the same way as one that never existed.
        """
        with self._lock:
            own = self._by_key[owner.api_key]
            stored = own.get(response_id)
            if not stored or stored.owner != owner._replace(names=owner.names or stored.owner.names):
                raise ApiError(404, _NOT_FOUND)
            own.move_to_end(response_id)
            return stored

    def get_earlier(self, owner: Owner, response_id: str, param: str) -> Stored:
        """Return the stored response that a request names in its field `param`, or raise `ApiError` (400)."""
        try:
            return self.get(owner, response_id)
        except ApiError as error:
            raise ApiError(400, f"{param}: {error} {_SEND_WHOLE}", param, "previous_response_not_found") from None

    def delete(self, owner: Owner, response_id: str) -> Json:
        self.get(owner, response_id)
        with self._lock:
            if stored := self._by_key[owner.api_key].pop(response_id, None):
                self._sizes[owner.api_key] -= stored.size
        return {"id": response_id, "object": "response", "deleted": True}
