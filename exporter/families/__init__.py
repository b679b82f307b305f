"""The architectures that are exported natively: one file each, and one row in `FAMILIES`."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..graph.dialect import Net
from ..layers.basic import Shape
from .gemma3_text import Gemma3
from .gemma4_text import Gemma4
from .gemma4_unified_text import Gemma4Unified
from .gpt2 import Gpt2
from .granite import Granite
from .granitemoe import GraniteMoe
from .granitemoehybrid import GraniteMoeHybrid
from .lfm2 import Lfm2
from .llama import Llama
from .ministral3 import Ministral3
from .mistral import Mistral
from .olmo2 import Olmo2
from .olmo3 import Olmo3
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3_5_moe_text import Qwen35Moe
from .qwen3_5_text import Qwen35
from .qwen3_moe import Qwen3Moe
from .qwen3_vl_text import Qwen3Vl
from .smollm3 import SmolLm3


class Family(Protocol):
    """A model as its config describes it."""

    @property
    def shape(self) -> Shape: ...

    @property
    def table(self) -> str:
        """The end of the name of the model's embedding tensor, such as `embed_tokens.weight`."""

    def build(self, net: Net, tensors: Tensors) -> None: ...


# By `model_type`. A constructor raises `msgspec.ValidationError` for a malformed config, and
# `UnsupportedError` for a setting that it doesn't implement.
FAMILIES: dict[str, Callable[[dict[str, Any]], Family]] = {
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gpt2": Gpt2,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "lfm2": Lfm2,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl_text": Qwen3Vl,
    "smollm3": SmolLm3,
}


def read_family(config: dict[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        reason = f"its architecture {model_type!r} is not supported natively, only {', '.join(FAMILIES)}"
        raise UnsupportedError(f"{reason}, and its remote code is never run" if config.get("auto_map") else reason)
    family = FAMILIES[model_type](config)
    for is_sliding in (False, True):
        _check_heads(family.shape.of_layer(is_sliding))
    return family


def _check_heads(shape: Shape) -> None:
    if shape.heads % shape.kv_heads or shape.head_size % 2 or not shape.head_size:
        raise msgspec.ValidationError(
            f"{shape.heads} heads of size {shape.head_size} can't share {shape.kv_heads} key-value heads: "
            "the one count must divide the other, and the size must be even"
        )
