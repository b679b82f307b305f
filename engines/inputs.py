"""The inputs of a pass over a tree of tokens: positions, attention mask and all."""

import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .backend import IDLE, Floats, ForwardInput, ImageInput
from .bundle import graph_io
from .bundle.held_file import TokenTable
from .states.saved import Resumed

_MARGIN = 64  # columns on either side of a pass's own, within which one assignment brings the mask up to date
_LONE_ROW = memoryview(array("f", [0] * (_MARGIN + 1) + [graph_io.HIDDEN] * _MARGIN))


class ImageInputs:
    """Fills those arrays of `graph_io.step_inputs` that a target with an image encoder has."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._index = arrays[graph_io.IMAGE_INDEX].reshape(-1)
        self._rows = arrays[graph_io.IMAGE_ROWS]
        self._positions = arrays[graph_io.POSITIONS].reshape(-1, 1)
        self._axes = arrays[graph_io.AXIS_POSITIONS].reshape(-1, 3) if graph_io.AXIS_POSITIONS in arrays else None
        self._rows[0] = 0

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> "ImageInputs | None":
        return cls(arrays) if graph_io.IMAGE_INDEX in arrays else None

    def write(self, parts: Iterable[tuple[int, int, ImageInput | None]]) -> None:
        """Writes the image inputs of a pass. Call it once the positions are written.

        Each of `parts` is a sequence's first row in the pass, its number of rows, and its images.
        """
        self._index.fill(0)
        if self._axes is not None:
            self._axes[:] = self._positions
        for first, count, images in parts:
            if images is None:
                continue
            if self._axes is not None and images.axis_offsets is not None:
                self._axes[first : first + count] += images.axis_offsets
            for number, features in images.features:
                start, end = first + number, first + number + len(features)
                self._index[start:end] = np.arange(start + 1, end + 1)
                self._rows[start + 1 : end + 1] = features


class PassInputs:
    """Fills the arrays of `graph_io.step_inputs` for one request. Nothing else may write to them.

    Rows beyond the tokens given are padding. They repeat row 0, so they overflow only if it does, and no other
    row sees them. Only the columns of the mask that change are written, so the cost doesn't grow with the KV cache.
    Small writes go through memory views, which take a fraction of the time of a call to numpy.
    """

    def __init__(self, arrays: Mapping[str, NDArray[Any]], table: TokenTable | None = None) -> None:
        """`arrays` are the inputs to fill, by name. `table` is the graph's token table, if it has one."""
        self._table = table if graph_io.LOOKED_UP in arrays else None
        self._looked_up = arrays.get(graph_io.LOOKED_UP)
        self._sliding_index = arrays.get(graph_io.SLIDING_INDEX)
        self._is_tree_mask = graph_io.TREE_MASK in arrays
        self._mask = arrays[graph_io.TREE_MASK if self._is_tree_mask else graph_io.MASK][0, 0]  # [T, T or S]
        self._rows, self._span = self._mask.shape
        self._scored_rows = len(arrays[graph_io.LOGIT_ROWS])
        names = (graph_io.TOKENS, graph_io.POSITIONS, graph_io.WRITE_INDEX, graph_io.LOGIT_ROWS)
        self._tokens, self._positions, self._write_index, self._logit_rows = (
            arrays[name].data.cast("B").cast("q") for name in names
        )
        self._is_guess = arrays.get(graph_io.IS_GUESS)
        self._long_rope = arrays.get(graph_io.LONG_ROPE)
        self._images = ImageInputs.of(arrays)
        self._replayed = arrays.get(graph_io.REPLAYED)
        self._folds = arrays.get(graph_io.FOLDS)
        self._pack = struct.Struct(f"{self._rows}q").pack_into
        self._first_row = self._mask[0].data.cast("B").cast("f")
        self._logit_rows[0] = 0  # all that a lone row ever needs
        # Mask columns before the first number are visible to every row, and those from the second on to none.
        self._unsettled = (0, self._span)

    def write(
        self,
        start: int,
        tokens: Sequence[int],
        parents: Sequence[int],
        num_logits: int,
        num_guesses: int = 0,
        long_rope: bool = False,
        images: ImageInput | None = None,
    ) -> None:
        """Writes one pass's inputs, from the fields of a `ForwardInput`.

        Each row sees the first `start` slots, its ancestors and itself.
        """
        rows = self._rows
        if self._is_guess is not None:
            first_guess = len(tokens) - num_guesses
            self._is_guess[:] = first_guess == 0
            self._is_guess[0, first_guess : len(tokens)] = 1
        if self._long_rope is not None:
            self._long_rope[:] = long_rope
        if self._table is not None and self._looked_up is not None:
            self._looked_up[0] = self._table.rows([*tokens, *[tokens[0]] * (rows - len(tokens))])
        self._write_index[0] = start
        if self._is_tree_mask:
            low = 0
            high = rows
            shift = _MARGIN
        else:
            low, high = self._columns_to_write(start)
            shift = _MARGIN - start
        if rows == 1:  # most passes: plain decoding, and every guess of a draft model
            self._tokens[0] = tokens[0]
            self._positions[0] = start
            self._first_row[low:high] = _LONE_ROW[low + shift : high + shift]
        else:
            depths, block, logit_rows = _shape_of_tree(tuple(parents), rows, num_logits, self._scored_rows)
            self._pack(self._tokens, 0, *tokens, *[tokens[0]] * (rows - len(tokens)))
            self._pack(self._positions, 0, *[start + depth for depth in depths])
            self._logit_rows[:] = logit_rows
            self._mask[:, low:high] = block[:, low + shift : high + shift]
        self._unsettled = (start, start + rows)
        if self._images:
            self._images.write([(0, len(tokens), images)])

    def write_resumed(self, resumed: Resumed) -> None:
        if self._sliding_index is not None:
            self._sliding_index[0] = resumed.sliding_index
        if self._replayed is not None and self._folds is not None:
            self._replayed[0] = resumed.replayed
            self._folds[0, : resumed.folded] = 1
            self._folds[0, resumed.folded :] = 0

    def _columns_to_write(self, start: int) -> tuple[int, int]:
        """Returns the range of mask columns that the caller must write, within _MARGIN of the pass's own.

        Stale columns outside that range are brought up to date here.
        """
        end = start + self._rows
        low, high = self._unsettled
        self._unsettled = (0, self._span)  # true wherever an interrupt lands
        if start - low <= _MARGIN and high - end <= _MARGIN:
            return min(low, start), max(high, end)
        self._mask[:, low:start] = 0
        self._mask[:, end:high] = graph_io.HIDDEN
        return start, end


class BatchInputs:
    """Fills the arrays of `graph_io.step_inputs` for these `lanes` of a KV cache, which lie along the batch axis."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]], lanes: range, table: TokenTable | None = None) -> None:
        self._lanes = lanes
        self._rows = arrays[graph_io.TOKENS].shape[1]
        self._write_index = arrays[graph_io.WRITE_INDEX]
        self._logit_rows = arrays[graph_io.LOGIT_ROWS]
        self._images = ImageInputs.of(arrays)
        self._inputs = {}
        for place, lane in enumerate(lanes):
            own = {name: array[place : place + 1] for name, array in arrays.items() if name != graph_io.IMAGE_INDEX}
            self._inputs[lane] = PassInputs(own | {graph_io.LOGIT_ROWS: np.zeros(1, np.int64)}, table)

    def write(self, passes: Mapping[int, ForwardInput], idle: Mapping[int, int]) -> None:
        """Writes the inputs of every lane. `passes` and `idle` are both by lane.

        A lane that has no part in the pass gets dummy rows, which go to its cache from the slot that `idle` gives.
        """
        logit_rows: list[int] = []
        for lane, part in passes.items():
            self._inputs[lane].write(part.start, part.tokens, part.parents, 1, part.num_guesses, part.long_rope)
            end = self._lanes.index(lane) * self._rows + len(part.tokens)
            logit_rows += range(end - part.num_logits, end)
        for lane, slot in idle.items():
            self._inputs[lane].write(*IDLE)
            self._write_index[self._lanes.index(lane)] = slot
        if self._images:
            self._images.write(
                (self._lanes.index(lane) * self._rows, len(part.tokens), part.images) for lane, part in passes.items()
            )
        padding = len(self._logit_rows) - len(logit_rows)
        self._logit_rows[:] = logit_rows + logit_rows[-1:] * padding

    def write_resumed(self, resumed: Mapping[int, Resumed]) -> None:
        """Writes the inputs that say how each lane goes on from its recurrent or sliding state.

        `resumed` is by lane.
        """
        for lane, own in resumed.items():
            self._inputs[lane].write_resumed(own)


@lru_cache(maxsize=64)
def _shape_of_tree(
    parents: tuple[int, ...], rows: int, num_logits: int, scored_rows: int
) -> tuple[list[int], Floats, memoryview]:
    """Returns what a tree's shape decides of a pass's inputs.

    That is the depths [T], the mask around the pass's own columns [T, margin + T + margin], and the rows to score [R].
    """
    depths = [0] * rows
    block = np.full((rows, rows + 2 * _MARGIN), graph_io.HIDDEN, np.float32)
    block[:, :_MARGIN] = 0
    for row, parent in enumerate(parents):
        if parent >= 0:
            depths[row] = depths[parent] + 1
            block[row] = block[parent]
        block[row, _MARGIN + row] = 0
    block[len(parents) :] = block[0]
    logit_rows = np.minimum(np.arange(scored_rows, dtype=np.int64) + len(parents) - num_logits, len(parents) - 1)
    return depths, block, logit_rows.data.cast("B").cast("q")
