"""Positions and attention masks for a tree of tokens."""

from collections.abc import Sequence

from .backend import Floats, Ids
from .contract import HIDDEN


def write_tree(start: int, parents: Sequence[int], positions: Ids, mask: Floats) -> None:
    """Fill `positions` [T] and `mask` [T, S] so that each row sees the cache, its ancestors and itself."""
    mask[:, :start] = 0
    new = mask[:, start:]
    new[:] = HIDDEN
    for row, parent in enumerate(parents):
        if parent < 0:
            positions[row] = start
        else:
            positions[row] = positions[parent] + 1
            new[row] = new[parent]
        new[row, row] = 0
