"""The architectures that are exported natively: one file each, and one row in `FAMILIES`."""

from collections.abc import Callable
from typing import Any, Protocol

from ..checkpoint.weights import Tensors
from ..graph.dialect import Dialect
from ..graph.layers import Shape
from .gemma3_text import Gemma3
from .gpt2 import Gpt2
from .llama import Llama
from .mistral import Mistral
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .smollm3 import SmolLm3


class Family(Protocol):
    """A model as its config describes it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def table(self) -> str:
        """How the name of its embedding ends."""

    def build(self, net: Dialect, tensors: Tensors) -> None: ...


# By `model_type`. A constructor raises `msgspec.ValidationError` for a malformed config, and
# `UnsupportedError` for a setting that it doesn't implement.
FAMILIES: dict[str, Callable[[dict[str, Any]], Family]] = {
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLm3,
}
