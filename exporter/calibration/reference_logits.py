"""Computing the reference values that `foredraft verify` holds a backend to, as the target is exported."""

from collections.abc import Iterable

import numpy as np

from ...engines.bundle.reference import Reference
from ..graph.dialect import Net
from ..graph.writer import Value
from ..layers.basic import Array, Linear, Shape
from .numpy_dialect import NumpyDialect

REFERENCE_LENGTH = 288  # tokens: past a GPU's first bucket of 256 slots, and the CPU kernel's first block
_KEPT = 32  # of each row's likeliest tokens
_HEAD_ROWS = 2048  # at a time, so that neither the head nor the logits are ever whole in float32


class ReferenceLogits(NumpyDialect):
    """Has `reference` once the graph has ended."""

    def __init__(self, inner: Net, shape: Shape, tokens: list[int]) -> None:
        super().__init__(inner, shape, [tokens])
        self.reference: Reference | None = None

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        """`common` shifts whole rows, which changes no probability."""
        starts = range(0, len(linear.weight), _HEAD_ROWS)
        blocks = (linear.rows(slice(start, start + _HEAD_ROWS)).compute(self._normed) for start in starts)
        if cap := self._sample.shape.logit_cap:
            blocks = (cap * np.tanh(block / cap) for block in blocks)
        self.reference = summarize(self._tokens.tolist(), blocks)
        super().lm_head(x, linear, common)


def summarize(tokens: list[int], blocks: Iterable[Array]) -> Reference | None:
    """From the logits [tokens, vocabulary], given in blocks of columns. None if they overflowed."""
    best = np.empty((len(tokens), 0), np.float32)
    best_ids = np.empty((len(tokens), 0), np.int64)
    log_total = np.full((len(tokens), 1), -np.inf)
    seen = 0
    for block in blocks:
        if not np.isfinite(block).all():
            return None
        peak = block.max(axis=1, keepdims=True)
        log_total = np.logaddexp(log_total, peak + np.log(np.exp(block - peak).sum(1, np.float64, keepdims=True)))
        logits = np.hstack([best, block])
        ids = np.hstack([best_ids, np.broadcast_to(np.arange(seen, seen + block.shape[1]), block.shape)])
        places = np.argsort(-logits, axis=1)[:, :_KEPT]
        best = np.take_along_axis(logits, places, 1)
        best_ids = np.take_along_axis(ids, places, 1)
        seen += block.shape[1]
    return Reference(tokens, best_ids.tolist(), (best - log_total).round(6).tolist())
