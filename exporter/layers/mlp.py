"""The dense feed-forward block, with or without a gate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .basic import Array, Linear
from .layer import Activation, Sample


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Mlp"]:
        hidden = self._expand(x, sample)
        reading_x = sample.calibrator(x)
        calibrated = replace(
            self,
            gate=self.gate and reading_x(self.gate),
            up=reading_x(self.up),
            down=sample.calibrator(hidden)(self.down),
        )
        return self.down.compute(hidden), calibrated

    def _expand(self, x: Array, sample: Sample) -> Array:
        """All but the down projection. It goes a sequence at a time, to hold one wide array and not three."""
        hidden = self.up.compute(x)
        gate = self.gate and Linear(self.gate.weight.astype(np.float32), self.gate.bias)
        for rows in sample.sequences:
            if gate:
                hidden[rows] *= activate(gate.compute(x[rows]), self.activation)
            else:
                hidden[rows] = activate(hidden[rows], self.activation)
        return hidden


def activate(x: Array, activation: Activation) -> Array:
    """Both are x times a sigmoid, since (1 + tanh(y)) / 2 is the sigmoid of 2y."""
    logit = x if activation == "silu" else math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)
    activated: Array = x * sigmoid(logit)
    return activated


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):  # which gives 0
        squashed: Array = 1 / (1 + np.exp(-x))
    return squashed
