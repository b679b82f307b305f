"""Gated DeltaNet: a mixer that keeps a matrix for each head, from keys to values, in place of a KV cache.

For each token, the matrix decays, is corrected at some rate so that it maps the token's key to its value, and is then
asked the token's query.
"""

from dataclasses import dataclass, replace

import numpy as np

from .basic import Array, Linear, Norm
from .convolution import Convolution
from .layer import Sample
from .mlp import activate, sigmoid

UNIT_EPSILON = 1e-6  # added to the squared length by which a query or a key is divided


@dataclass(frozen=True)
class DeltaNet:
    heads: Linear  # queries, keys and values
    rates: Linear  # each value head's decay, and then each one's rate of correction. It is never quantized
    convolution: Convolution  # of the heads
    decay_bias: Array  # log decay = decay_scale * softplus(the projected decay + decay_bias)
    decay_scale: Array
    norm: Norm  # of each head's result
    gate: Linear
    output: Linear
    key_heads: int  # several value heads may share each
    key_size: int

    @property
    def value_heads(self) -> int:
        return len(self.decay_bias)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the queries, which is also the keys', and of the values."""
        return self.key_heads * self.key_size, len(self.gate.weight)

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "DeltaNet"]:
        heads = activate(self.convolution.compute(self.heads.compute(x), sample), "silu")
        decays, rates = np.split(self.rates.compute(x), 2, axis=1)
        decays = np.exp(self.decay_scale * np.logaddexp(0, decays + self.decay_bias))
        mixed = activate(self.gate.compute(x), "silu")
        for rows in sample.sequences:
            results = self._recur(heads[rows], decays[rows], sigmoid(rates[rows]))
            mixed[rows] *= self.norm.compute(results).reshape(len(results), -1)

        reading_x = sample.calibrator(x)
        output = sample.calibrator(mixed)(self.output)
        calibrated = replace(self, heads=reading_x(self.heads), gate=reading_x(self.gate), output=output)
        return self.output.compute(mixed), calibrated

    def _recur(self, heads: Array, decays: Array, rates: Array) -> Array:
        """For one sequence. Returns [tokens, value heads, value size]."""
        length = len(heads)
        paired = heads[:, : 2 * self.widths[0]].reshape(length, -1, 1, self.key_size)
        paired = paired / np.sqrt(np.square(paired).sum(axis=3, keepdims=True) + UNIT_EPSILON)
        queries, keys = np.split(paired.repeat(self.value_heads // self.key_heads, axis=1), 2, axis=1)
        values = heads[:, 2 * self.widths[0] :].reshape(length, self.value_heads, 1, -1)
        state = np.zeros((self.value_heads, self.key_size, values.shape[3]), np.float32)
        results = np.empty_like(values)
        for token in range(length):
            state *= decays[token, :, None, None]
            correction = (values[token] - keys[token] @ state) * rates[token, :, None, None]
            state += keys[token].swapaxes(1, 2) * correction
            results[token] = queries[token] @ state
        scaled: Array = results[:, :, 0] * self.key_size**-0.5
        return scaled
