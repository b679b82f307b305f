"""The delta rule in standard operators and without a loop: its chunked form, with the whole pass as one chunk.

Each token adds the outer product of its key and a correction to the state. A correction depends on those before it,
which makes a triangular system. Once that is solved, results and state are matrix products.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import MOST_UNSETTLED
from ..graph.writer import Value
from ..layers.basic import Array
from ..layers.delta_net import UNIT_EPSILON, DeltaNet
from .recurrent import OnDevice

_HEADS_FIRST = [0, 2, 1, 3]
_TRANSPOSED = [0, 1, 3, 2]


class _Masks(NamedTuple):
    """The chunked delta rule's masks, of ones and zeros. All but `settled` are [1, 1, Q, Q]."""

    diagonal: Value
    earlier: Value  # below the diagonal
    later: Value  # above it
    seen: Value  # on or below it
    blocks: list[Value]  # the lower left quarter of each diagonal block of 2, of 4, of 8, ...
    settled: Value  # [B, 1, Q, 1]


class ChunkedRecurrent(OnDevice):
    """Writes recurrent layers with the delta rule in chunked form. Its tensors are [B, value heads, Q, size]."""

    def _recur(self, heads: Value, decays: Value, rates: Value, block: DeltaNet, layer: int) -> Value:
        graph = self._graph
        op = graph.op
        masks = self._masks
        past, present = graph_io.recurrent_names(layer)
        queries, keys, values = self._split_heads(op("Mul", heads, op("Sigmoid", heads)), block)
        decays = op("Softplus", op("Add", decays, graph.floats(block.decay_bias, "float32")))
        decays = self._by_head(op("Mul", decays, graph.floats(block.decay_scale, "float32")), 1)
        rates = self._by_head(op("Sigmoid", rates), 1)

        # The decay from the past state to each row, and from each row to each later one. The second is summed afresh
        # for each pair, since a difference of long sums would lose its digits.
        from_past = op("Exp", op("MatMul", masks.seen, decays))
        between = op("Exp", op("MatMul", masks.seen, op("Mul", decays, masks.earlier)))
        keys_across = op("Transpose", keys, perm=_TRANSPOSED)
        # One product reads the past state for both, so the present one may share its buffer.
        both = op("MatMul", op("Concat", queries, keys, axis=2), past)
        rows = op("Shape", graph_io.FOLDS, start=1)
        answered = op("Mul", self._slice(both, 0, rows, axis=2), from_past)
        recalled = op("Mul", self._slice(both, rows, op("Add", rows, rows), axis=2), from_past)

        overlaps = op("Mul", op("Mul", op("MatMul", keys, keys_across), between), rates)
        corrections = op("MatMul", self._inverse(overlaps), op("Mul", op("Sub", values, recalled), rates))
        attention = op("Mul", op("Mul", op("MatMul", queries, keys_across), between), masks.seen)
        results = op("Add", answered, op("MatMul", attention, corrections))

        decays = op("Mul", decays, masks.settled)
        remaining = op("Mul", op("Exp", op("MatMul", masks.later, decays)), masks.settled)
        decayed = op("Mul", past, op("Exp", op("ReduceSum", decays, graph.constant([2]))))
        graph.node("Add", [decayed, op("MatMul", keys_across, op("Mul", corrections, remaining))], [present])

        results = op(
            "Mul", op("Transpose", results, perm=_HEADS_FIRST), graph.constant(block.key_size**-0.5, "float32")
        )
        return op("Reshape", results, graph.constant([0, 0, block.widths[1]]))

    def _inverse(self, overlaps: Value) -> Value:
        """Inverts the identity plus the part of `overlaps` below the diagonal, by blocks that double in size.

        A power series would overflow.
        """
        op = self._graph.op
        pairs, *larger = self._masks.blocks
        inverse = op("Sub", self._masks.diagonal, op("Mul", overlaps, pairs))
        for quarters in larger:
            inverse = op("Sub", inverse, op("MatMul", op("MatMul", inverse, op("Mul", overlaps, quarters)), inverse))
        return inverse

    def _split_heads(self, x: Value, block: DeltaNet) -> list[Value]:
        """Splits `x` into queries, keys and values by head.

        Queries and keys are normalized to length 1, and repeated for each value head that shares them.
        """
        graph = self._graph
        op = graph.op
        key_width, value_width = block.widths
        paired = self._by_head(self._slice(x, 0, 2 * key_width, axis=2), block.key_size, 2 * block.key_heads)
        squares = op("ReduceSum", op("Mul", paired, paired), graph.constant([3]))
        paired = op("Div", paired, op("Sqrt", op("Add", squares, graph.constant(UNIT_EPSILON, "float32"))))
        shared = np.arange(block.value_heads) // (block.value_heads // block.key_heads)
        values = self._slice(x, 2 * key_width, 2 * key_width + value_width, axis=2)
        return [
            *(op("Gather", paired, graph.constant(first + shared), axis=1) for first in (0, block.key_heads)),
            self._by_head(values, value_width // block.value_heads),
        ]

    def _by_head(self, x: Value, size: int, heads: int = 0) -> Value:
        """Reshapes [B, Q, heads * size] to [B, heads, Q, size]. `heads` defaults to the state's number of heads."""
        assert self._recurrence.state
        x = self._graph.op("Reshape", x, self._graph.constant([0, 0, heads or self._recurrence.state[0], size]))
        return self._graph.op("Transpose", x, perm=_HEADS_FIRST)

    @cached_property
    def _masks(self) -> _Masks:
        graph = self._graph
        most = self._geometry.widest_prefill + MOST_UNSETTLED
        rows = graph.op("Shape", graph_io.FOLDS, start=1)
        corner = [graph.constant([0, 0]), graph.op("Concat", rows, rows, axis=0), graph.constant([2, 3])]

        def mask(ones: Array) -> Value:
            return graph.op("Slice", graph.weight(ones[None, None].astype(np.float32)), *corner)

        row, column = np.indices((most, most))
        # Two indices first share a block at the highest bit in which they differ.
        blocks = [mask((row > column) & ((row ^ column) >> bit == 1)) for bit in range((most - 1).bit_length())]
        settled = graph.op("Unsqueeze", graph_io.FOLDS, graph.constant([1, 3]))
        return _Masks(mask(row == column), mask(row > column), mask(row < column), mask(row >= column), blocks, settled)
