"""How much memory a bundle needs, and whether it is there."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import ForedraftError
from . import contract
from .manifest import Graph, Manifest

_FLOAT_BYTES = 4
_MEMINFO = Path("/proc/meminfo")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes for one model, with its context full."""

    weights: int
    cache: int
    buffers: int  # logits and mask of the widest pass

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.buffers


def plan_memory(manifest: Manifest, context: int | None = None) -> dict[str, MemoryPlan]:
    """The plan by role, as exported or as it would be with a shorter `context`."""

    def plan(graph: Graph) -> MemoryPlan:
        sizes = graph.geometry
        slots = sizes.capacity if context is None else min(sizes.capacity, contract.capacity_for(context))
        return MemoryPlan(
            weights=manifest.files[graph.weights].size,
            cache=_FLOAT_BYTES * 2 * sizes.layers * sizes.kv_heads * slots * sizes.head_size,
            buffers=_FLOAT_BYTES * sizes.widest_pass * (sizes.vocabulary + slots),
        )

    return {role: plan(graph) for role, graph in manifest.graphs.items()}


def check_fits(manifest: Manifest, free: int | None) -> None:
    def needed(context: int | None) -> int:
        return sum(plan.total for plan in plan_memory(manifest, context).values())

    if free is None or needed(None) <= free:
        return
    parts = "; ".join(
        f"{role}: {format_bytes(plan.weights)} of weights, {format_bytes(plan.cache)} of cache"
        for role, plan in plan_memory(manifest).items()
    )
    shorter = range(contract.SPAN_BUCKET, manifest.target.geometry.context, contract.SPAN_BUCKET)
    fitting = next((context for context in reversed(shorter) if needed(context) <= free), None)
    remedy = f"`--context {fitting}`" if fitting else "a smaller `--precision` or model, since no context fits"
    raise ForedraftError(
        f"The bundle needs {format_bytes(needed(None))} of memory ({parts}), and {format_bytes(free)} is "
        f"free. Free some, or export again with {remedy}."
    )


def free_host_memory() -> int | None:
    """Bytes that can be had without swapping, capped by the container's limit. None outside Linux."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", _read(_MEMINFO))
    if not available:
        return None
    limits = [int(text) for path in _CONTAINER_LIMITS if (text := _read(path).strip()).isdigit()]
    return min([int(available[1]) * 1024, *limits])


def format_bytes(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e7 else f"{count / 1e3:.0f} kB"


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
