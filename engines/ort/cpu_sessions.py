"""Opening a model's graphs on the CPU, with weights that no later change to its files can reach.

By itself onnxruntime maps the weights file for as long as a session lasts. A copy over that file would then mix two
models, and its truncation would end the process with SIGBUS.
"""

import logging
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ...errors import ForedraftError
from ..bundle.held_file import HeldFile
from ..bundle.manifest import Graph
from ..bundle.memory_plan import free_host_memory
from .providers import Weights, calling, open_session


class Sessions(Protocol):
    """The graph for one request opens with the bundle, and the batch graph when two requests first meet."""

    @property
    def can_open_batch(self) -> bool: ...

    def open_lone(self) -> Any: ...

    def open_batch(self) -> Any: ...


class CpuSessions:
    def __init__(self, folder: Path, graph: Graph, threads: int | None) -> None:
        self._folder = folder
        self._graph = graph
        self._threads = threads
        self._weights = HeldFile(folder / graph.weights)
        self._batch = (folder / graph.batch).read_bytes() if graph.batch else None

    @property
    def can_open_batch(self) -> bool:
        if self._batch and self._weights.is_changed:
            self._batch = None
            logging.getLogger("foredraft").warning(
                "%s was overwritten. The model that was loaded still answers, but requests take turns until the "
                "bundle is loaded again.",
                self._weights.path,
            )
        return self._batch is not None

    def open_lone(self) -> Any:
        return self._open(self._folder / self._graph.graph)

    def open_batch(self) -> Any:
        assert self._batch
        return self._open(self._batch)

    def _open(self, source: Path | bytes) -> Any:
        graph = self._graph
        with calling("load", graph.source):
            self._weights.check()
            weights = Weights(graph.weights, self._content()) if self._weights.size else None
            session = open_session(
                source, "cpu", self._threads, graph.traced, on_kernels=graph.is_on_kernels, weights=weights
            )
        self._weights.check()
        return session

    def _content(self) -> mmap.mmap:
        """A private copy of the weights file, unless that would take memory which isn't there.

        The kernels use it in place, and free each part that they repack. For the standard operators onnxruntime
        makes a copy of its own, so ours is needed only during the load, and the file itself can serve.
        """
        file = self._weights
        if not self._graph.is_on_kernels and (free_host_memory() or 0) < 3 * file.size:
            return mmap.mmap(file.fileno(), file.size, access=mmap.ACCESS_READ)
        try:
            content = mmap.mmap(-1, file.size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the weights of {self._graph.source}: {error.strerror}. Free some memory, or export "
                "again in a smaller `--precision`."
            ) from None
        with suppress(AttributeError, OSError):  # on Linux, huge pages fill five times as fast
            content.madvise(mmap.MADV_HUGEPAGE)
        file.read_into(memoryview(content))
        return content
