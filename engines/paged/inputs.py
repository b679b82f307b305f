"""The inputs of a pass whose rows lie end to end: see `bundle/paging.py`."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..backend import ForwardInput
from ..bundle import graph_io
from ..bundle.geometry import WIDEST_PASS
from ..bundle.held_file import TokenTable
from ..bundle.paging import Row
from ..gpu.contexts import Arrays
from ..inputs import ImageInputs
from ..states.saved import Resumed

_PADDING = (0,) * len(Row._fields)


class PagedInputs:
    """Fills the arrays of `graph_io.step_inputs` for a paged graph.

    It packs lists with `struct`, which takes a fraction of the time of a call to numpy.
    """

    def __init__(self, arrays: Arrays, table: TokenTable | None) -> None:
        """`arrays` are the inputs to fill, by name. `table` is the graph's token table, if it has one."""
        self._arrays = arrays
        self._table = table if graph_io.LOOKED_UP in arrays else None
        self._rows = arrays[graph_io.TOKENS].size
        self._scored = arrays[graph_io.LOGIT_ROWS].size
        self._has_flags = graph_io.IS_GUESS in arrays or graph_io.LONG_ROPE in arrays
        self._images = ImageInputs.of(arrays)
        self._packers = [
            (struct.Struct(f"{arrays[name].size}{arrays[name].dtype.char}").pack_into, arrays[name].data.cast("B"))
            for name in (graph_io.TOKENS, graph_io.POSITIONS, graph_io.ROW_TABLE, graph_io.LOGIT_ROWS)
        ]

    def write(self, parts: Sequence[tuple[int, int, ForwardInput]]) -> None:
        """Writes one pass's inputs. Each of `parts` is (first row, sequence, its part), in ascending order of rows.

        All other rows are padding. They repeat a token that is in the pass, so they overflow only if it does.
        """
        tokens: list[int] = []
        positions: list[int] = []
        row_table: list[int] = []
        scored: list[int] = []
        for first, seq_id, part in parts:
            if gap := first - len(tokens):
                tokens += [part.tokens[0]] * gap
                positions += [0] * gap
                row_table += _PADDING * gap
            start, count = part.start, len(part.tokens)
            depths, is_tree = _depths(tuple(part.parents))
            if is_tree and count > WIDEST_PASS:
                raise ValueError(f"a tree has {count} rows")
            tokens += part.tokens
            positions += [start + depth for depth in depths]
            for number, parent in enumerate(part.parents):
                row_table += (seq_id, start, number, count, parent, is_tree)
            scored += range(first + count - part.num_logits, first + count)
        gap = self._rows - len(tokens)
        tokens += (tokens[:1] or [0]) * gap
        positions += [0] * gap
        row_table += _PADDING * gap
        scored += (scored[-1:] or [0]) * (self._scored - len(scored))
        for (pack, memory), values in zip(self._packers, (tokens, positions, row_table, scored), strict=True):
            pack(memory, 0, *values)
        if self._table:
            self._arrays[graph_io.LOOKED_UP].reshape(self._rows, -1)[:] = self._table.rows(tokens)
        if self._has_flags:
            self._write_flags(parts)
        if self._images:
            self._images.write((first, len(part.tokens), part.images) for first, _, part in parts)

    def write_resumed(self, by_lane: Mapping[int, Resumed]) -> None:
        """Writes the rows that each lane's recurrent layers replay and fold. Lanes count from the bucket's first."""
        for lane, resumed in by_lane.items():
            self._arrays[graph_io.REPLAYED][lane] = resumed.replayed
            self._arrays[graph_io.FOLDS][lane, : resumed.folded] = 1
            self._arrays[graph_io.FOLDS][lane, resumed.folded :] = 0

    def _write_flags(self, parts: Sequence[tuple[int, int, ForwardInput]]) -> None:
        for name in self._arrays.keys() & {graph_io.IS_GUESS, graph_io.LONG_ROPE}:
            flags = self._arrays[name].reshape(-1)
            flags[:] = 0
            for first, _, part in parts:
                end = first + len(part.tokens)
                flagged = part.num_guesses if name == graph_io.IS_GUESS else len(part.tokens) * part.long_rope
                flags[max(end - flagged, first) : end] = 1


@lru_cache(maxsize=256)
def _depths(parents: tuple[int, ...]) -> tuple[list[int], bool]:
    """Returns each row's depth, and whether the rows are a tree and not a chain."""
    depths: list[int] = []
    for parent in parents:
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    return depths, depths[-1] != len(depths) - 1
