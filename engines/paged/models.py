"""Putting a bundle's paged graphs on the GPU, with their KV caches."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ..bundle.held_file import open_table
from ..bundle.manifest import Graph
from ..bundle.reader import Bundle
from ..cuda import Chip, Device
from ..cuda_kernels.launcher import Launcher
from .engine import OrtEngine
from .gpu_backend import GpuPagedBackend

_WIDEST_PREFILL = 1024
_PROCESSORS_FOR_WIDEST = 64


def on_kernels(bundle: Bundle, chip: Chip) -> Bundle:
    """Returns the bundle with the paged variant of each graph that has one. A large GPU gets wider prefill chunks."""

    def variant(graph: Graph) -> Graph:
        # The nodes of a recurrent layer count only as many rows as the standard graph takes.
        is_widened = chip.processors >= _PROCESSORS_FOR_WIDEST and not graph.geometry.recurrence
        return graph.on_cuda_kernels(_WIDEST_PREFILL if is_widened else 0)

    graphs = {role: variant(graph) for role, graph in bundle.manifest.graphs.items() if graph.paging}
    return bundle.with_graphs(graphs)


@contextmanager
def open_paged(bundle: Bundle, sequences: int) -> Iterator[dict[str, GpuPagedBackend]]:
    """Loads the paged graphs of a bundle from `on_kernels`, and yields their backends by role.

    Target and draft take turns on one stream.
    """
    models: dict[str, GpuPagedBackend] = {}
    with closing(Device("cuda")) as device:
        launcher = Launcher(device)
        try:
            with device:
                for role, graph in bundle.manifest.graphs.items():
                    if graph.geometry.paging:
                        engine = OrtEngine(bundle.folder, graph, launcher)
                        target = models["target"] if graph.head else None
                        table = open_table(bundle.folder, graph)
                        models[role] = GpuPagedBackend(launcher, engine, sequences, not graph.mixes_rows, target, table)
                        models[role].make_ready()
            yield models
        finally:
            for model in models.values():
                model.close()
