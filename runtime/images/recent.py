"""Keeping what was computed lately, within a budget of memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """A thread-safe cache of computed values, within a budget of size.

    The least recently used value is evicted first. The latest always stays, however large it is.
    """

    def __init__(self, most_bytes: int, size_of: Callable[[_Value], int]) -> None:
        self._most_bytes = most_bytes
        self._size_of = size_of
        self.clear()

    def get(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
        value = compute()
        with self._lock:
            self._values[key] = value, self._size_of(value)
            excess = sum(size for _, size in self._values.values()) - self._most_bytes
            while excess > 0 and len(self._values) > 1:
                excess -= self._values.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        """Drop every value. This replaces the lock instead of waiting for it, so it also works after a fork."""
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
