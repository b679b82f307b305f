"""The backends that this version has: one file each, and one row in `BACKENDS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..errors import ForedraftError
from . import memory, ort
from .backend import Backend
from .manifest import Graph


@dataclass(frozen=True)
class BackendKind:
    require: Callable[[], object]  # raises ForedraftError, with the remedy, where the backend can't run
    free_memory: Callable[[], int | None]
    open: Callable[[Path, Graph, int | None], Backend]  # bundle folder, graph, threads


BACKENDS = {"cpu": BackendKind(ort.import_onnxruntime, memory.free_host_memory, ort.OrtBackend)}


def find_backend(name: object) -> BackendKind:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ForedraftError(f"This Foredraft has no backend {name!r}. Choose one of: {', '.join(BACKENDS)}.")
    return BACKENDS[name]
