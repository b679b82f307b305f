"""A mixture of experts: a feed-forward block that routes each token to a few of many gated MLPs.

An expert is read from the checkpoint when it is asked for, so that export holds one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .basic import Array, Linear, Norm
from .layer import Activation, Sample
from .mlp import Mlp, activate, sigmoid


@dataclass(frozen=True)
class Experts:
    router: Linear  # it is never quantized. Its `input_power` is that of every expert's input
    chosen: int  # for each token
    inner: int  # the width of an expert's hidden layer
    gate_and_up: Callable[[int], Linear]  # of that expert, side by side
    down: Callable[[int], Linear]
    activation: Activation
    renormalizes: bool = True  # the chosen experts' shares add up to 1
    input_scales: Array | None = None  # [width], of the experts' input and not the router's

    @property
    def count(self) -> int:
        return len(self.router.weight)

    @property
    def width(self) -> int:
        return int(self.router.weight.shape[1])

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "Experts"]:
        shares = self._shares(x)
        x = x if self.input_scales is None else x * self.input_scales
        result = np.zeros_like(x)
        for expert in np.flatnonzero(shares.any(axis=0)).tolist():
            rows = np.flatnonzero(shares[:, expert])
            gate, up = np.split(self.gate_and_up(expert).compute(x[rows]), 2, axis=1)
            result[rows] += self.down(expert).compute(activate(gate, self.activation) * up) * shares[rows, expert, None]
        return result, replace(self, router=sample.calibrator(x)(self.router))

    def _shares(self, x: Array) -> Array:
        """[tokens, experts], and 0 for those that are not chosen."""
        logits = self.router.compute(x)
        shares: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
        total = shares.sum(axis=1, keepdims=True)
        np.put_along_axis(shares, np.argsort(-logits, axis=1, kind="stable")[:, self.chosen :], 0, axis=1)
        shares /= shares.sum(axis=1, keepdims=True) if self.renormalizes else total
        return shares


@dataclass(frozen=True)
class WithSharedExpert:
    """routed(x) + shared(x) * sigmoid(gate(x))"""

    routed: Experts
    shared: Mlp
    gate: Linear  # of one output. It is never quantized

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "WithSharedExpert"]:
        mixed, routed = self.routed.compute(x, sample)
        common, shared = self.shared.compute(x, sample)
        return mixed + common * sigmoid(self.gate.compute(x)), replace(self, routed=routed, shared=shared)


@dataclass(frozen=True)
class BesideExperts:
    """dense_norm(dense(x * dense_scales)) + routed_norm(routed(x))"""

    dense_scales: Array
    dense: Mlp
    dense_norm: Norm
    routed: Experts
    routed_norm: Norm

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "BesideExperts"]:
        common, dense = self.dense.compute(x * self.dense_scales, sample)
        mixed, routed = self.routed.compute(x, sample)
        total = self.dense_norm.compute(common) + self.routed_norm.compute(mixed)
        return total, replace(self, dense=dense, routed=routed)
