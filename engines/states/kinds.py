"""Which kind of state a graph has, and the memory that it takes."""

from contextlib import AbstractContextManager

from ..bundle.graph_io import Geometry
from .recurrent import RecurrentStates
from .saved import SavedStates, StateBuffers
from .sliding import SlidingWindows


def states_of(
    sizes: Geometry, buffers: StateBuffers, turn: AbstractContextManager[object] | None = None
) -> SavedStates | None:
    kind = _kind(sizes)
    return kind(sizes, buffers, turn) if kind else None


def sliding_offset(states: SavedStates | None, seq_id: int) -> int:
    """How much lower a token's slot is in a sliding layer than in the others."""
    return states.offset(seq_id) if isinstance(states, SlidingWindows) else 0


def state_bytes(sizes: Geometry, sequences: int) -> int:
    """The most that the states of so many sequences take, live and saved."""
    kind = _kind(sizes)
    if kind is None:
        return 0
    if sizes.sliding and sizes.sliding.kept == sizes.capacity:  # a copy is made only to share a prefix
        return (sequences + (sequences > 1)) * sizes.state_bytes
    return (2 * sequences + kind.spare_saves) * sizes.state_bytes


def _kind(sizes: Geometry) -> type[RecurrentStates | SlidingWindows] | None:
    if sizes.recurrence:
        return RecurrentStates
    return SlidingWindows if sizes.sliding else None
