"""The architectures that can be exported: one file each, and one row in `FAMILIES`."""

from collections.abc import Callable
from typing import Any, Protocol

from ..dialect import Dialect, Shape
from ..tensors import Tensors
from .llama import Llama


class Family(Protocol):
    """A model as its config describes it."""

    @property
    def shape(self) -> Shape: ...

    def build(self, net: Dialect, tensors: Tensors) -> None: ...


# By `model_type`. A constructor raises `msgspec.ValidationError` for a malformed config, and
# `ForedraftError` for a setting that it doesn't implement.
FAMILIES: dict[str, Callable[[dict[str, Any]], Family]] = {"llama": Llama}
