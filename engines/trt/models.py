"""Putting chosen engines on the GPU, with their KV caches."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

from ..bundle.held_file import open_table
from ..bundle.memory_plan import plan_memory, total_memory
from ..bundle.reader import Bundle
from ..cuda import Device, free_gpu_memory
from ..gpu.engine import Widths
from .backend import TensorRtBackend
from .buckets import most_sequences
from .engine import Engine
from .store import EngineRecord, Site


class Chosen(NamedTuple):
    record: EngineRecord
    widths: Widths


@contextmanager
def open_engines(site: Site, chosen: Mapping[str, Chosen], sequences: int) -> Iterator[dict[str, TensorRtBackend]]:
    """Loads the `chosen` engines, and yields their backends. Both mappings are by role.

    Target and draft take turns on one stream, so they share their activation memory.
    """
    bundle = site.store.bundle
    graphs = bundle.manifest.graphs
    models: dict[str, TensorRtBackend] = {}
    with closing(Device()) as device:
        try:
            with device:
                engines = {role: Engine(site, device, each.record) for role, each in chosen.items()}
                activations = device.allocate(max(1, *(engine.activation_bytes for engine in engines.values())))
                for role, engine in engines.items():
                    engine.activations = activations
                    target = models["target"] if graphs[role].head else None
                    table = open_table(bundle.folder, graphs[role])
                    batched = role == "target"
                    models[role] = TensorRtBackend(
                        device, engine, chosen[role].widths, sequences, batched, target, table
                    )
            yield models
        finally:
            for model in models.values():
                model.close()


def sequences_that_fit(bundle: Bundle, chosen: Mapping[str, Chosen], wanted: int, share: float = 1.0) -> int:
    """Returns how many sequences, up to `wanted`, the engines take and the GPU has room for.

    Those after the first may use this `share` of the memory that the first leaves free.
    """
    manifest = bundle.manifest
    count = min(wanted, most_sequences(manifest.target.geometry))
    if count > 1 and (free := free_gpu_memory()) is not None:
        plans = plan_memory(manifest, None, {role: each.record.memory for role, each in chosen.items()})
        each = sum(plan.cache + plan.buffers for plan in plans.values())
        count = min(count, 1 + int(share * max(free - total_memory(plans, shared=True), 0)) // each)
    return count
