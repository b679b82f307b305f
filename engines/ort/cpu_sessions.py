"""Opening a model's graphs on the CPU, with weights that no later change to its files can reach.

By itself onnxruntime maps the weights file for as long as a session lasts. A copy over that file would then mix two
models, and its truncation would end the process with SIGBUS.
"""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Bytes
from ..bundle.held_file import HeldFile
from ..bundle.manifest import FileRecord, Graph
from ..bundle.memory_plan import free_host_memory
from ..host_memory import zeroed
from ..kernels import shared_weights
from .providers import Weights, calling, open_session


def open_cpu_session(
    folder: Path, graph: Graph, threads: int | None, records: Mapping[str, FileRecord] | None = None
) -> Any:
    """Opens an onnxruntime session for a graph on the CPU.

    Given the `records` of the bundle's files, a graph on the kernels shares its weights with other processes.
    """

    def session_on(content: Bytes) -> Any:
        weights = Weights(graph.weights, content) if len(content) else None
        with calling("load", graph.source):
            return open_session(
                folder / graph.graph, "cpu", threads, graph.traced, on_kernels=graph.is_on_kernels, weights=weights
            )

    shared = mapped = None
    if records and graph.is_on_kernels and records[graph.weights].size >= shared_weights.LEAST_BYTES:
        shared = shared_weights.SharedWeights(records[graph.graph], records[graph.weights])
        mapped = shared.map()
    if mapped is None:
        file = HeldFile(folder / graph.weights)
        content = _content(file, graph)
        if shared and shared.can_store(content):
            with shared.watching():
                session = session_on(content)
            mapped = shared.store(content)
        else:
            session = session_on(content)
        file.check()
        if mapped is None:
            return session
        del session, content
    with mapped.serving():
        session = session_on(mapped.content)
    session.packed_in_use = mapped
    return session


def _content(file: HeldFile, graph: Graph) -> Bytes:
    """A private copy of the weights file, unless that would take memory which isn't there.

    The kernels use it in place, and free each part that they repack. For the standard operators onnxruntime
    makes a copy of its own, so ours is needed only during the load, and the file itself can serve.
    """
    if not file.size:
        return np.zeros(0, np.uint8)
    if not graph.is_on_kernels and free_host_memory() < 3 * file.size:
        return np.frombuffer(mmap.mmap(file.fileno(), file.size, access=mmap.ACCESS_READ), np.uint8)
    content = zeroed(file.size, f"the weights of {graph.source}", "export again in a smaller `--precision`")
    file.read_into(content.data)
    return content
