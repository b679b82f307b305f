"""How much memory a bundle needs, and whether it is there."""

import sys
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from ...errors import ForedraftError
from .geometry import SPAN_BUCKET, Geometry
from .manifest import Graph, Manifest

SHARE_FOR_CACHES = 0.5  # of the memory that is left after loading. The application needs some too

_FLOAT_BYTES = 4
_KEPT_BLINDLY = 8192  # tokens, where there is no telling how much memory is free
_SHORTEST_DEFAULT_CONTEXT = 2048
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Counted(msgspec.Struct, frozen=True):
    """Bytes for one model as a compiler counted them, or 0 where it didn't say."""

    weights: int = 0  # more than the file's where it stores quantized weights as floats
    activations: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.activations


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes for one model, with its context full."""

    weights: int
    cache: int
    buffers: int  # inputs and outputs of the widest pass
    activations: int  # its intermediate results

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers + self.activations


def plan_memory(
    manifest: Manifest, context: int | None = None, compiled: Mapping[str, Counted] | None = None
) -> dict[str, MemoryPlan]:
    """The plan by role, as exported or as it would be with a shorter `context`.

    What is in `compiled` takes the place of the exporter's estimates. It is not reduced for a shorter context,
    since only compiling again tells by how much it would be.
    """

    def plan(role: str, graph: Graph) -> MemoryPlan:
        geometry = graph.geometry
        estimate = graph.activations
        counted = (compiled or {}).get(role, Counted())
        slots = geometry.capacity if context is None else min(geometry.capacity, geometry.capacity_for(context))
        new_rows = geometry.widest_prefill * geometry.slot_bytes * geometry.returned_tensors // max(geometry.tensors, 1)
        mask = geometry.widest_prefill * (
            0 if geometry.paging else geometry.widest_prefill if geometry.tree_mask else slots
        )
        spare_tensor = (
            slots * geometry.slot_bytes // max(geometry.tensors, 1) if geometry.cache_in_blocks else 0
        )  # for resizing
        new_state = geometry.state_bytes if geometry.tree_mask and geometry.recurrence else 0  # beside the old one
        new_rows += geometry.widest_prefill * geometry.sliding_geometry.slot_bytes if geometry.read_only_cache else 0
        looked_up = geometry.widest_prefill * geometry.lookup_width
        # A buffer for each of 1, 2, 4, ... rows, or one for the rows of a batch.
        logits = geometry.widest_pass * geometry.vocabulary * (2 if geometry.capturable or geometry.paging else 1)
        return MemoryPlan(
            weights=counted.weights or manifest.record(graph.weights).size,
            cache=slots * geometry.slot_bytes + state_bytes(geometry, 1),
            buffers=_FLOAT_BYTES * (logits + mask + looked_up) + new_rows + spare_tensor + new_state,
            activations=counted.activations or estimate.fixed + estimate.per_slot * slots,
        )

    return {role: plan(role, graph) for role, graph in manifest.graphs.items()}


def state_bytes(geometry: Geometry, sequences: int) -> int:
    """The most that the recurrent states or sliding windows of so many sequences take, live and saved."""
    if geometry.sliding and geometry.sliding.kept == geometry.capacity:  # a copy is made only to share a prefix
        return (sequences + (sequences > 1)) * geometry.state_bytes
    return (2 * sequences + geometry.spare_saves) * geometry.state_bytes


def total_memory(plans: Mapping[str, MemoryPlan], shared: bool) -> int:
    """With `shared`, the models take turns in one buffer of activations."""
    activations = [plan.activations for plan in plans.values()]
    return sum(plan.total for plan in plans.values()) - (sum(activations) - max(activations) if shared else 0)


def check_fits(
    manifest: Manifest,
    free: int | None,
    compiled: Mapping[str, Counted] | None = None,
    shared: bool = False,
    allowed_by: str | None = None,
    context: int | None = None,
) -> None:
    """`context` is given where loading can shorten it.

    Where `free` is what the user gave as `--memory`, `allowed_by` is the command that can make the bundle smaller.
    """

    def needed(tokens: int | None) -> int:
        return total_memory(plan_memory(manifest, tokens, compiled), shared)

    if free is None or needed(context) <= free:
        return
    parts = "; ".join(
        f"{role}: {format_bytes(plan.weights)} of weights, {format_bytes(plan.cache)} of cache, "
        f"{format_bytes(plan.activations + plan.buffers)} of activations"
        for role, plan in plan_memory(manifest, context, compiled).items()
    )
    shorter = range(SPAN_BUCKET, manifest.target.geometry.context, SPAN_BUCKET)
    fitting = next((tokens for tokens in reversed(shorter) if needed(tokens) <= free), None)
    remedy = f"`--context {fitting}`" if fitting else "a smaller `--precision` or model, since no context fits"
    limit = f"{format_bytes(free)} is free. Free some, or {'load or export' if context and fitting else 'export'}"
    if allowed_by:
        limit = f"`--memory` allows {format_bytes(free)}. Allow more, or {allowed_by}"
    raise ForedraftError(
        f"The bundle needs {format_bytes(needed(context))} of memory ({parts}), and {limit} again with {remedy}."
    )


def default_context(manifest: Manifest, free: int | None) -> int:
    """The target's. A paged one's is cut to what fits with a tenth of the memory to spare, within reason."""
    whole = manifest.target.geometry.context

    def is_too_long(tokens: int) -> bool:
        return free is not None and total_memory(plan_memory(manifest, tokens), shared=False) > 0.9 * free

    if not (manifest.target.geometry.paging and is_too_long(whole)):
        return whole
    lengths = range(SPAN_BUCKET, whole, SPAN_BUCKET)
    return min(max(SPAN_BUCKET * bisect_left(lengths, True, key=is_too_long), _SHORTEST_DEFAULT_CONTEXT), whole)


def spare_tokens(manifest: Manifest, free: int | None, context: int, sequences: int) -> int | None:
    """For how many tokens beyond one `context` the KV caches of so many sequences have memory. None if not known."""
    if free is None:
        return None
    spare = _spare_bytes(manifest, free, context)
    states = _further_states(manifest, sequences)
    if states > spare:
        raise ForedraftError(
            f"The recurrent states or sliding windows of {sequences} requests take {format_bytes(states)} more than "
            f"one's, and beside the models {format_bytes(spare)} is free. Lower `max_batch`."
        )
    slot = _slot_bytes(manifest)
    return (spare - states) // slot if slot else sys.maxsize


def bytes_to_keep(manifest: Manifest, free: int | None, sequences: int, tokens: int | None) -> dict[str, int]:
    """By role, what a paged cache may take before finished requests are evicted: so many `tokens`, or what is free."""
    kept = {
        role: (tokens or _KEPT_BLINDLY) * graph.geometry.slot_bytes + state_bytes(graph.geometry, sequences)
        for role, graph in manifest.graphs.items()
        if graph.geometry.paging
    }
    if tokens or free is None:
        return kept
    return {
        role: _room_for_caches(manifest, free) * share // max(sum(kept.values()), 1) for role, share in kept.items()
    }


def tokens_for_each(manifest: Manifest, free: int | None, processes: int) -> int:
    """The `cache_tokens` of so many processes on one machine, or 0 if that can't be told. At most a context."""
    if free is None or not (manifest.target.geometry.paging and _slot_bytes(manifest)):
        return 0
    return min(
        _room_for_caches(manifest, free) // (processes * _slot_bytes(manifest)), manifest.target.geometry.context
    )


def _room_for_caches(manifest: Manifest, free: int) -> int:
    loaded = sum(plan.total - plan.cache for plan in plan_memory(manifest).values())
    return int(SHARE_FOR_CACHES * max(free - loaded, 0))


def sequences_with_room(manifest: Manifest, free: int | None, context: int, most: int) -> int:
    """Up to `most`, as far as their recurrent states or sliding windows take at most half of the spare memory."""
    spare = sys.maxsize if free is None else _spare_bytes(manifest, free, context)
    return max(count for count in range(1, most + 1) if 2 * _further_states(manifest, count) <= spare)


def _spare_bytes(manifest: Manifest, free: int, context: int) -> int:
    return max(free - total_memory(plan_memory(manifest, context), shared=False), 0)


def _further_states(manifest: Manifest, sequences: int) -> int:
    """Their bytes, beyond one sequence's."""
    geometries = [graph.geometry for graph in manifest.graphs.values()]
    return sum(state_bytes(geometry, sequences) - state_bytes(geometry, 1) for geometry in geometries)


def check_caches_fit(
    manifest: Manifest, free: int | None, tokens: int, sequences: int = 1, context: int | None = None
) -> None:
    """`tokens` is the budget of all `sequences` together."""
    context = context or manifest.target.geometry.context
    spare = spare_tokens(manifest, free, context, sequences)
    if spare is not None and tokens > context + spare:
        raise ForedraftError(
            f"Caches for {tokens} tokens take {format_bytes(tokens * _slot_bytes(manifest))}, and beside the models "
            f"there is room for {context + spare} tokens. Lower `cache_tokens`, or on a GPU `max_batch`."
        )


def check_lanes_fit(manifest: Manifest, free: int | None, sequences: int) -> None:
    """Where a pass pads every lane of its batch to the widest, each further request takes a pass's memory too."""
    plans = plan_memory(manifest)
    each = sum(plan.cache for plan in plans.values()) + plans["target"].activations + plans["target"].buffers
    if free is not None and sequences > (most := 1 + max(free - total_memory(plans, shared=False), 0) // each):
        raise ForedraftError(
            f"Each request after the first takes {format_bytes(each)} on this GPU, which has room for {most} in all, "
            f"not {sequences}. Lower `max_batch`, or export again with a smaller `--context`."
        )


def _slot_bytes(manifest: Manifest) -> int:
    return sum(graph.geometry.slot_bytes for graph in manifest.graphs.values())


def free_host_memory() -> int:
    """Bytes that can be had without swapping, capped by the container's limit."""
    memory = psutil.virtual_memory()
    available = memory.available
    if sys.platform == "darwin":  # which keeps little free, and compresses all that is not wired when more is asked for
        available = memory.total - memory.wired
    limits = [int(text) for path in _CONTAINER_LIMITS if (text := _read(path).strip()).isdigit()]
    return min([available, *limits])


def format_bytes(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e3:.0f} kB"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
