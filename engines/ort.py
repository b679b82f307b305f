"""The onnxruntime backend: one IO binding, over buffers that are allocated once."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ForedraftError
from . import contract
from .backend import Backend, Limits, PassScores, moves
from .bundle import Bundle
from .host_cache import HostCache
from .manifest import Graph
from .masks import PassInputs
from .ort_memory import DeviceMemory, HostBuffers, HostMemory, Memory, States
from .ort_providers import failure, open_session

# All WebGPU sessions of a process record into one command encoder, and crash if two threads use it at once.
_WEBGPU_TURN = threading.RLock()


def turn_on(backend: str) -> AbstractContextManager[object]:
    return _WEBGPU_TURN if backend == "webgpu" else nullcontext()


@contextmanager
def calling(action: str, source: str, backend: str = "cpu") -> Iterator[None]:
    """Around every call to onnxruntime."""
    try:
        with turn_on(backend):
            yield
    except (ForedraftError, MemoryError):
        raise
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise failure(f"{action} {source}", backend, error) from error


def limits_of(graph: Graph) -> Limits:
    # Only the CPU's graphs quantize activations, which turns a tree's rounding differences into other tokens.
    return Limits.of(graph.geometry, (graph.precision == "fp32" or graph.geometry.is_for_gpu) and not graph.traced)


class OrtBackend:
    """Runs a graph on the provider that `backend` names. The cache and the logits stay where it computes."""

    def __init__(
        self, folder: Path, graph: Graph, threads: int | None, backend: str = "cpu", session: Any = None
    ) -> None:
        self._sizes = sizes = graph.geometry
        self.limits = limits_of(graph)
        self._folder, self._graph, self._name = folder, graph, backend
        self._calling = partial(calling, source=graph.source, backend=backend)
        with self._calling("load"):
            self._session = session or open_session(folder / graph.graph, backend, threads, optimize=graph.traced)
            self._binding = self._session.io_binding()
            self._memory: Memory = (
                HostMemory(graph, self._binding)
                if backend == "cpu"
                else DeviceMemory(folder, graph, backend, self._session, self._binding)
            )
        self._sent = HostBuffers(contract.step_inputs(), sizes.largest_axes)
        self._summaries = HostBuffers(contract.summaries(sizes), sizes.largest_axes)
        self._axes: dict[str, int] = {}
        self._widths_run: set[int] = set()
        self._borrowed: object = None

    @property
    def states(self) -> States:
        return self._memory.states

    def read_from(self, states: States) -> None:
        """A head must be given the target's, before its first pass."""
        with self._calling("load"):
            self._borrowed = states.bind(self._sizes, self._binding)

    @property
    def host_cache(self) -> HostCache | None:
        return self._memory.cache if isinstance(self._memory, HostMemory) else None

    def with_new_cache(self) -> "OrtBackend":
        """On the same session."""
        other = OrtBackend(self._folder, self._graph, None, self._name, self._session)
        other._widths_run = self._widths_run
        return other

    def forward(self, start: int, tokens: Sequence[int], parents: Sequence[int], scored: int) -> PassScores:
        rows, memory = len(tokens), self._memory
        axes = contract.axes(rows, contract.span_for(start + rows), scored)
        with self._calling("run"):
            if axes != self._axes:
                self._reshape(axes)
            self._inputs.write(start, tokens, parents, scored)
            if memory.on_device:  # where binding an input is what copies it
                self._sent.bind(self._binding.bind_input)
            self._session.run_with_iobinding(self._binding)
            memory.finish_pass(start)
            io = self._summaries.arrays
            finite = bool(np.isfinite(io[contract.LOGIT_SUMS] if self._sizes.sums_logits else memory.logits()).all())
            if not finite:
                memory.clear(axes[contract.SPAN])
        cold = memory.on_device and rows not in self._widths_run  # kernels are compiled on first use
        self._widths_run.add(rows)
        return PassScores(io[contract.TOP_IDS], io[contract.TOP_LOGITS], finite, cold, self._logits)

    def keep(self, start: int, rows: Sequence[int]) -> None:
        if pairs := moves(start, rows):
            with self._calling("move rows in the cache of"):
                self._memory.move(pairs)

    def close(self) -> None:
        with turn_on(self._name):
            self._binding = self._session = self._borrowed = None
            self._memory.close()

    def _logits(self, row: int) -> NDArray[np.float32]:
        with self._calling("read the logits of"):
            logits: NDArray[np.float32] = self._memory.logits()[row]
        return logits

    def _reshape(self, axes: dict[str, int]) -> None:
        self._axes = {}  # an interrupt below must not leave a stale match
        self._sent.reshape(axes)
        self._inputs = PassInputs(self._sent.arrays)
        if not self._memory.on_device:
            self._sent.bind(self._binding.bind_input)
        self._summaries.reshape(axes)
        self._summaries.bind(self._binding.bind_output)
        self._memory.reshape(axes)
        self._axes = axes


@contextmanager
def open_models(backend: str, bundle: Bundle, threads: int | None) -> Iterator[Mapping[str, Backend]]:
    with ExitStack() as opened:
        with bundle.checking_weights():
            models = {
                role: opened.enter_context(closing(OrtBackend(bundle.folder, graph, threads, backend)))
                for role, graph in bundle.manifest.graphs.items()
            }
        if bundle.manifest.head:
            models["draft"].read_from(models["target"].states)
        yield models
