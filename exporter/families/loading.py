"""What every family uses to read its config and its weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from ...engines.bundle.geometry import Recurrence
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..layers.basic import Array, Linear
from ..layers.convolution import Convolution
from ..layers.layer import Activation
from ..layers.lazy_matrix import LazyMatrix

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 40)]
Epsilon = Annotated[float, msgspec.Meta(ge=0)]

_ALIGNED = 64  # floats: TensorRT takes a lane of a tensor only at a multiple of 256 bytes
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}


def read_activation(setting: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"{setting}={name!r} is not implemented, only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def refuse_settings(config: dict[str, Any], names: Iterable[str]) -> None:
    """Raises UnsupportedError if `config` turns on any of `names`, each of which would change the arithmetic.

    It also refuses two settings that any config may have: `per_layer_config`, and `is_causal: false`.
    """
    found = [name for name in (*names, "per_layer_config") if config.get(name)]
    if config.get("is_causal") is False:
        found.append("is_causal")
    if found:
        raise UnsupportedError(f"{found[0]}={config[found[0]]!r} is not implemented")


def plan_recurrence(layers: int, taps: int, width: int, state: tuple[int, int, int] | None) -> Recurrence | None:
    """Returns the layout of `layers` recurrent layers, whose convolution reads `taps` rows of `width` inputs.

    Returns None if there are no such layers.
    """
    if not layers:
        return None
    if taps < 2:
        raise UnsupportedError("a convolution of one row is not implemented")
    if state and math.prod(state) % _ALIGNED:
        raise UnsupportedError(f"a recurrent state of {list(state)} is not implemented, only multiples of {_ALIGNED}")
    return Recurrence(layers, taps - 1, width + -width % _ALIGNED, state)


@dataclass(frozen=True)
class Weights:
    """The tensors whose names start with `prefix`."""

    tensors: Tensors
    prefix: str

    @classmethod
    def of_model(cls, tensors: Tensors, table: str, usual_prefix: str, tied: bool) -> "Weights":
        """Finds the weights of the model whose embedding's name ends in `table`, and ties or requires its `lm_head`.

        As in transformers, a stored `lm_head` is used even if `tied` is set.
        """
        model = cls(tensors, tensors.prefix_of(table, usual_prefix))
        if tied:
            tensors.tie(model.prefix + table, f"{model._head}.weight")
        else:
            tensors.require_head(f"{model._head}.weight")
        return model

    def under(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> Array:
        return self.tensors.read(self.prefix + name, *shape)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def read_part(self, name: str, index: int, *shape: int) -> Array:
        return self.tensors.read_part(self.prefix + name, index, *shape)

    def lazy(self, name: str, rows: int, columns: int) -> LazyMatrix:
        return self.tensors.lazy(self.prefix + name, rows, columns)

    def pass_over(self, *names: str) -> None:
        for name in names:
            self.tensors.pass_over(self.prefix + name)

    def linear(self, name: str, outputs: int, inputs: int, biased: bool = False, transposed: bool = False) -> Linear:
        return self.tensors.linear(self.prefix + name, outputs, inputs, biased, transposed)

    def convolution(self, name: str, channels: int, taps: int, biased: bool = False) -> Convolution:
        bias = self.read(f"{name}.bias", channels) if biased else None
        return Convolution(self.read(f"{name}.weight", channels, 1, taps)[:, 0].T, bias)

    def lm_head(self, vocabulary: int, width: int) -> Linear:
        return self.tensors.linear(self._head, vocabulary, width)

    @property
    def _head(self) -> str:
        return self.tensors.prefix_of("lm_head.weight", usual="") + "lm_head"
