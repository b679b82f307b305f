"""Running a little text through a model as it is exported, so that each layer is quantized for real inputs."""

from dataclasses import replace
from importlib.resources import files

import numpy as np

from ..engines.contract import Geometry
from ..engines.manifest import Activations
from ..errors import ForedraftError
from ..runtime.chat_template import ChatTemplate
from .dialect import Dialect, Linear, Norm, Shape
from .float_pass import FloatPass, normalize, project
from .graph import Array, Value
from .rope import Rope
from .text_files import TextFiles

_LONGEST = 160  # tokens of one conversation


def calibration_tokens(text: TextFiles, shape: Shape) -> list[list[int]]:
    """The conversations of calibration.txt, as the model would see them. `====` ends one, and `--` a turn."""
    settings = text.settings
    sources = {name: text.contents[file] for name, file in settings.chat_templates.items()}
    template = ChatTemplate(sources, settings.special_tokens)
    sequences = []
    for conversation in files(__package__).joinpath("calibration.txt").read_text("utf-8").split("\n====\n"):
        turns = conversation.split("\n--\n")
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        try:
            ids = text.tokenizer.encode(template.render(messages, None, None), add_special_tokens=False)
        except ForedraftError:  # there is no template, or it wants something else
            ids = text.tokenizer.encode("\n\n".join(turns), add_special_tokens=True)
        sequences.append([token for token in ids if token < shape.vocabulary][: min(_LONGEST, shape.max_positions)])
    return [ids or [0] for ids in sequences]


class Calibrated:
    """A dialect that computes each layer before `inner` writes it, and gives each linear layer its `input_power`."""

    def __init__(self, inner: Dialect, shape: Shape, sequences: list[list[int]]) -> None:
        self._inner = inner
        self._tokens = np.concatenate(sequences)
        self._pass = FloatPass(shape, [len(ids) for ids in sequences])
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

    def embed(self, table: Array) -> Value:
        return self._holding(self._inner.embed(table), table[self._tokens].astype(np.float32))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._holding(self._inner.norm(x, norm), normalize(self._arrays[x], norm))

    def add_norm(self, residual: Value, x: Value, norm: Norm) -> tuple[Value, Value]:
        array = self._arrays.pop(residual) + self._arrays.pop(x)
        total, normed = self._inner.add_norm(residual, x, norm)
        return self._holding(total, array), self._holding(normed, normalize(array, norm))

    def attention(
        self, x: Value, layer: int, rope: Rope, *, query: Linear, key: Linear, value: Linear, output: Linear
    ) -> Value:
        inputs = self._arrays.pop(x)
        attended = self._pass.attend(inputs, rope, query, key, value)
        (query, key, value), (output,) = _fed(inputs, query, key, value), _fed(attended, output)
        x = self._inner.attention(x, layer, rope, query=query, key=key, value=value, output=output)
        return self._holding(x, project(attended, output))

    def swiglu(self, x: Value, *, gate: Linear, up: Linear, down: Linear) -> Value:
        inputs = self._arrays.pop(x)
        hidden = self._pass.gate(inputs, gate, up)
        (gate, up), (down,) = _fed(inputs, gate, up), _fed(hidden, down)
        return self._holding(self._inner.swiglu(x, gate=gate, up=up, down=down), project(hidden, down))

    def head(self, x: Value, linear: Linear) -> None:
        self._inner.head(x, *_fed(self._arrays.pop(x), linear))

    def _holding(self, value: Value, array: Array) -> Value:
        self._arrays[value] = array
        return value


def _fed(inputs: Array, *layers: Linear) -> list[Linear]:
    """A model that overflows here is still exported, and says so if it does in use."""
    power = np.einsum("tc,tc->c", inputs, inputs) / len(inputs)
    return [replace(layer, input_power=power if np.isfinite(power).all() else None) for layer in layers]
