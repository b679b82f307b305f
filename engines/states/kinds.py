"""Which kind of state a graph has."""

from contextlib import AbstractContextManager

from ..bundle.geometry import Geometry
from .recurrent import RecurrentStates
from .saved import SavedStates, StateBuffers
from .sliding import SlidingWindows


def states_of(
    geometry: Geometry, buffers: StateBuffers, turn: AbstractContextManager[object] | None = None
) -> SavedStates | None:
    if geometry.recurrence:
        return RecurrentStates(geometry, buffers, turn)
    return SlidingWindows(geometry, buffers, turn) if geometry.sliding else None


def sliding_offset(states: SavedStates | None, seq_id: int) -> int:
    """How much lower a token's slot is in a sliding layer than in the others."""
    return states.offset(seq_id) if isinstance(states, SlidingWindows) else 0
