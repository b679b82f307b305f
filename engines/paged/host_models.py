"""Opening a model on the CPU, with the backend that its graph needs."""

from pathlib import Path
from typing import Any

from ..backend import Backend
from ..bundle.manifest import Graph
from ..ort.cpu_backend import CpuBackend
from .host_backend import HostPagedBackend


def host_backend(folder: Path, graph: Graph, session: Any, sequences: int = 1, target: Any = None) -> Backend:
    """Returns the CPU backend, paged or not, for `graph`, which is the variant that `session` runs.

    For a head, `target` is the backend whose hidden states it reads.
    """
    kind = HostPagedBackend if graph.geometry.paging else CpuBackend
    return kind(folder, graph, session, sequences, target)
