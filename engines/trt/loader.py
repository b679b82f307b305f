"""Opening a bundle's engines on this machine's GPU."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from ..backend import Backend
from ..bundle.memory_plan import Counted, plan_memory, total_memory
from ..bundle.reader import Bundle, open_table
from ..cuda import Device, Gpu, free_gpu_memory
from . import library as libraries
from .backend import TensorRtBackend
from .buckets import most_sequences
from .engine import Engine
from .store import EngineRecord, EngineStore, target_here


@contextmanager
def open_models(bundle: Bundle, threads: int | None, sequences: int) -> Iterator[Mapping[str, Backend]]:
    """Target and draft take turns on one stream, so they share their activation memory."""
    library, gpu, store, records = _find_engines(bundle)
    graphs = bundle.manifest.graphs
    if sequences > 1:
        sequences = _sequences_that_fit(bundle, records, sequences)
    models: dict[str, TensorRtBackend] = {}
    with closing(Device()) as device:
        try:
            with device:
                engines = {
                    role: Engine(library, device, gpu, store, record, graphs[role].geometry)
                    for role, record in records.items()
                }
                activations = device.allocate(max(1, *(engine.activation_bytes for engine in engines.values())))
                for role, graph in graphs.items():
                    engines[role].activations = activations
                    target = models["target"] if graph.head else None
                    models[role] = TensorRtBackend(
                        device, engines[role], sequences, target, open_table(bundle.folder, graph)
                    )
            yield models
        finally:
            for model in models.values():
                model.close()


def counted_memory(bundle: Bundle) -> Mapping[str, Counted]:
    *_, records = _find_engines(bundle)
    return {role: record.memory for role, record in records.items()}


def _sequences_that_fit(bundle: Bundle, records: Mapping[str, EngineRecord], wanted: int) -> int:
    """As many of `wanted` as the engines take and the GPU has room for. Further requests wait their turn."""
    manifest = bundle.manifest
    count = min(wanted, most_sequences(manifest.target.geometry))
    if (free := free_gpu_memory()) is not None:
        plans = plan_memory(manifest, None, {role: record.memory for role, record in records.items()})
        each = sum(plan.cache + plan.buffers for plan in plans.values())
        count = min(count, 1 + max(free - total_memory(plans, shared=True), 0) // each)
    if count < wanted:
        logging.getLogger("foredraft").warning(
            "%d of %d requests will run together: these engines take up to %d, as the GPU's memory allows.",
            count,
            wanted,
            most_sequences(manifest.target.geometry),
        )
    return count


def _find_engines(bundle: Bundle) -> tuple[libraries.Library, Gpu, EngineStore, dict[str, EngineRecord]]:
    gpu = libraries.require_tensorrt()
    store = EngineStore(bundle)
    library = libraries.load({record.target.library for record in store.records if gpu.sm in record.target.sm})
    library.check_version(bundle.manifest.backend)
    here = target_here(library, gpu)
    return library, gpu, store, {role: store.require(role, here) for role in bundle.manifest.graphs}
