"""`foredraft.Attention`, and `foredraft.Heads` before it. attention.h explains runs, shares, splits and tiles."""

from functools import cached_property

from ..bundle import cuda_nodes
from ..bundle.paging import LINE, MOST_SHARED_ROWS, lines_for
from .compiler import Kernel
from .operator import Inputs, Launch, Operator, Shapes, blocks_for, pages_each

_QUERIES = 16  # in a tile
_SHARES = 8
_WIDE_WARPS = 4
_MOST_VALUE_LINES = 4  # as many as a thread has registers for
_TREE_ROWS = 8  # the most rows of a tree in one tile
_RESIDENT = 2  # blocks of the narrow kernel that run on one processor at once
_WIDE_RESIDENT = 4
_FLOAT_BYTES = 4


class Heads(Operator[cuda_nodes.Heads]):
    _WARPS = 4

    @cached_property
    def kernels(self) -> list[Kernel]:
        node = self.node
        heads = {"HEADS": node.heads, "KV_HEADS": node.kv_heads, "HEAD_SIZE": node.head_size}
        norms = {"NORMED_HEADS": node.normed_heads, "IS_WHOLE": node.is_whole}
        return [self.kernel("heads.cu", 32 * self._WARPS, **heads, **norms)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        node = self.node
        projected = given["projected"]
        blocks = projected.rows, blocks_for(node.heads + 2 * node.kv_heads, self._WARPS)
        shapes: Shapes = {"narrow": (*projected.shape[:-1], node.heads * node.head_size)}
        return shapes, Launch(self.kernels[0], blocks, pages_each(given))


class Attention(Operator[cuda_nodes.Attention]):
    """Runs an attention node, with one kernel for a few rows and one for a prompt.

    Its `memory` holds the counters by which a tile's blocks learn which of them is the last.
    """

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The narrow kernel, for up to MOST_SHARED_ROWS rows, and the wide kernel, for more."""
        node = self.node
        width = self._value_lines * LINE
        is_small = node.head_size <= 64
        macros = {"HEADS": node.heads, "KV_HEADS": node.kv_heads, "HEAD_SIZE": node.head_size}
        macros |= {"WINDOW": node.window, "IS_CAUSAL": node.is_causal, "FIRST_SEEN": node.first_seen}
        macros |= {"WHOLE_IMAGES": node.whole_images}
        macros |= {"RUN": 32 if is_small else 16, "SPLITS": self._splits}  # only these two decide the order of sums
        macros |= {"TOGETHER": self._together, "VALUE_LINES": self._value_lines}
        lines = lines_for(node.head_size)
        macros |= {"AT_ONCE": lines if lines <= _MOST_VALUE_LINES else 2}
        narrow_bytes = _FLOAT_BYTES * _SHARES * _QUERIES * (width + 6)
        wide_bytes = _FLOAT_BYTES * 32 * _WIDE_WARPS * (width // 2 + 4)
        resident = _RESIDENT if is_small else 1
        return [
            self.kernel(
                "attention_narrow.cu", 32 * _SHARES, narrow_bytes, **macros, TREE_ROWS=_TREE_ROWS, RESIDENT=resident
            ),
            self.kernel("attention_wide.cu", 32 * _WIDE_WARPS, wide_bytes, **macros, RESIDENT=_WIDE_RESIDENT),
        ]

    @property
    def memory_bytes(self) -> int:
        return 4 * MOST_SHARED_ROWS * self._columns

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        queries = given["queries"]
        rows = queries.rows
        narrow, wide = self.kernels
        arguments = {"rows": rows, "arrivals": self.memory} | pages_each(given)
        if rows > MOST_SHARED_ROWS:
            blocks = self._columns, blocks_for(rows, _WIDE_WARPS * (_QUERIES // self._together))
            return {"results": queries.shape, "partials": (1,)}, Launch(wide, blocks, arguments)
        partials = rows, self._columns * self._together, self._splits, 2 + self._value_lines * LINE
        each = min(blocks_for(_RESIDENT * self.target.chip.processors, self._columns * rows), self._splits)
        launch = Launch(narrow, (self._columns, rows, each), arguments)
        return {"results": queries.shape, "partials": partials}, launch

    @property
    def _splits(self) -> int:
        """How many splits the positions are dealt out to.

        Fewer key heads get more splits, so that a long sequence still has many blocks.
        """
        return 8 if self.node.kv_heads >= 8 else 16 if self.node.kv_heads >= 3 else 32

    @property
    def _together(self) -> int:
        sharing = self.node.heads // self.node.kv_heads
        return max(count for count in range(1, _QUERIES + 1) if sharing % count == 0)

    @property
    def _value_lines(self) -> int:
        return min(lines_for(self.node.head_size), _MOST_VALUE_LINES)

    @property
    def _columns(self) -> int:
        return self.node.heads // self._together * blocks_for(lines_for(self.node.head_size), self._value_lines)
