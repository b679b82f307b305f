"""Running a little text through a model as it is exported, so that each layer is quantized for real inputs."""

from dataclasses import replace
from importlib.resources import files

import numpy as np

from ..engines.contract import Geometry
from ..engines.manifest import Activations
from ..errors import ForedraftError
from ..runtime.chat_template import ChatTemplate
from .dialect import Dialect
from .float_pass import FloatPass, normalize, project
from .graph import Array, Value
from .layers import Attention, Embedding, Linear, Mlp, Norm, Shape
from .text_files import TextFiles

_LONGEST = 160  # tokens of one conversation


def conversations() -> list[list[str]]:
    """The turns of each conversation in calibration.txt, where `====` ends a conversation and `--` a turn."""
    text = files(__package__).joinpath("calibration.txt").read_text("utf-8")
    return [conversation.split("\n--\n") for conversation in text.split("\n====\n")]


def calibration_tokens(text: TextFiles, vocabulary: int, context: int) -> list[list[int]]:
    """The conversations as the model would see them."""
    settings = text.settings
    sources = {name: text.contents[file] for name, file in settings.chat_templates.items()}
    template = ChatTemplate(sources, settings.special_tokens)
    sequences = []
    for turns in conversations():
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        try:
            ids = text.tokenizer.encode(template.render(messages, None, None), add_special_tokens=False)
        except ForedraftError:  # there is no template, or it wants something else
            ids = text.tokenizer.encode("\n\n".join(turns), add_special_tokens=True)
        sequences.append([token for token in ids if token < vocabulary][: min(_LONGEST, context)])
    return [ids or [0] for ids in sequences]


class Calibrated:
    """A dialect that computes each layer before `inner` writes it, and gives each linear layer its `input_power`."""

    def __init__(self, inner: Dialect, shape: Shape, sequences: list[list[int]]) -> None:
        self._inner = inner
        self._pass = FloatPass(shape, sequences)
        self._arrays: dict[Value, Array] = {}  # each is dropped at its last use

    @property
    def geometry(self) -> Geometry:
        return self._inner.geometry

    @property
    def opsets(self) -> dict[str, int]:
        return self._inner.opsets

    @property
    def activations(self) -> Activations:
        return self._inner.activations

    def embed(self, embedding: Embedding) -> Value:
        return self._holding(self._inner.embed(embedding), self._pass.embed(embedding))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._holding(self._inner.norm(x, norm), normalize(self._arrays[x], norm))

    def add_norm(self, residual: Value, x: Value, norm: Norm, first: Norm | None = None) -> tuple[Value, Value]:
        array = self._arrays.pop(x)
        array = self._arrays.pop(residual) + (normalize(array, first) if first else array)
        total, normed = self._inner.add_norm(residual, x, norm, first)
        return self._holding(total, array), self._holding(normed, normalize(array, norm))

    def attention(self, x: Value, index: int, layer: Attention) -> Value:
        inputs = self._arrays.pop(x)
        attended = self._pass.attend(inputs, layer)
        power = _power(inputs)
        query, key, value = (replace(linear, input_power=power) for linear in (layer.query, layer.key, layer.value))
        output = replace(layer.output, input_power=_power(attended))
        layer = replace(layer, query=query, key=key, value=value, output=output)
        return self._holding(self._inner.attention(x, index, layer), project(attended, layer.output))

    def mlp(self, x: Value, layer: Mlp) -> Value:
        inputs = self._arrays.pop(x)
        hidden = self._pass.expand(inputs, layer)
        up = replace(layer.up, input_power=_power(inputs))
        gate = layer.gate and replace(layer.gate, input_power=up.input_power)
        layer = replace(layer, gate=gate, up=up, down=replace(layer.down, input_power=_power(hidden)))
        return self._holding(self._inner.mlp(x, layer), project(hidden, layer.down))

    def head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self._inner.head(x, replace(linear, input_power=_power(self._arrays.pop(x))), common)

    def _holding(self, value: Value, array: Array) -> Value:
        self._arrays[value] = array
        return value


def _power(inputs: Array) -> Array | None:
    """A model that overflows here is still exported, and says so if it does in use."""
    power: Array = np.einsum("tc,tc->c", inputs, inputs) / len(inputs)
    return power if np.isfinite(power).all() else None
