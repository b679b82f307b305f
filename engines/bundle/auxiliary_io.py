"""The tensors of the small auxiliary graphs that copy within device memory, for `cuda` and `webgpu`.

They make copies for which the runtime has no addresses.
"""

from typing import NamedTuple

from .geometry import Geometry
from .graph_io import BATCH, MOVED, SCORED, SPAN, TARGET_LANE, Tensor, pasts, state_pasts, state_presents

FROM_SLOTS = "from_slots"
TO_SLOTS = "to_slots"

# A graph's auxiliaries are its variants, by provider, two `gatherers`, two `state_copiers`, and a second mover.
PICKER = "picker"
RESIZER = "resizer"
SAVER = "saver"
RESTORER = "restorer"
SLIDING_MOVER = "sliding.mover"


def mover_inputs(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the inputs of the mover, the graph that moves accepted rows. Its outputs are `graph_io.presents`."""
    return (Tensor(FROM_SLOTS, "int64", (BATCH, MOVED)), Tensor(TO_SLOTS, "int64", (BATCH, MOVED)), *pasts(geometry))


class Gatherer(NamedTuple):
    """A graph of one `Gather`, which copies a part of a buffer."""

    source: Tensor
    indices: Tensor
    result: Tensor
    axis: int


def gatherers(geometry: Geometry) -> dict[str, Gatherer]:
    """Describes the two gathering graphs, by name.

    The picker selects rows of logits. The resizer copies a layer's keys or values to a buffer of another length.
    """

    def gatherer(dtype: str, shape: tuple[int | str, ...], axis: int) -> Gatherer:
        taken = (*shape[:axis], MOVED, *shape[axis + 1 :])
        indices = Tensor("indices", "int32", (MOVED,))
        return Gatherer(Tensor("source", dtype, shape), indices, Tensor("result", dtype, taken), axis)

    return {
        PICKER: gatherer("float32", (SCORED, geometry.vocabulary), axis=0),
        RESIZER: gatherer(geometry.cache_type, (BATCH, geometry.kv_heads, SPAN, geometry.head_size), axis=2),
    }


class StateCopier(NamedTuple):
    """The tensors of a graph that saves or restores one lane of `state_pasts`. The input TARGET_LANE says which."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def saved_states(geometry: Geometry) -> tuple[Tensor, ...]:
    """Returns the tensors of a saved state: one lane of each of `state_pasts`."""
    return tuple(Tensor(f"saved.{past.name}", past.dtype, (1, *past.shape[1:])) for past in state_pasts(geometry))


def state_copiers(geometry: Geometry) -> dict[str, StateCopier]:
    if not state_pasts(geometry):
        return {}
    live = (Tensor(TARGET_LANE, "int32", (1,)), *state_pasts(geometry))
    saved = saved_states(geometry)
    return {SAVER: StateCopier(live, saved), RESTORER: StateCopier(live + saved, state_presents(geometry))}
