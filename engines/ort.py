"""The onnxruntime backend."""

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ForedraftError, install_hint
from . import contract
from .backend import Floats, Ids, Limits
from .manifest import Graph
from .masks import write_tree

_OLDEST_VERSION = (1, 32)


def import_onnxruntime() -> Any:
    # Read once, when the library loads; the call below covers a host application that loaded it first.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise ForedraftError(f"The cpu backend needs onnxruntime ({error}). {install_hint('cpu')}") from None
    if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST_VERSION:
        raise ForedraftError(
            f"The cpu backend needs onnxruntime {_OLDEST_VERSION[0]}.{_OLDEST_VERSION[1]} or later, and found "
            f"{onnxruntime.__version__}. {install_hint('cpu')}"
        )
    onnxruntime.disable_telemetry_events()
    return onnxruntime


@dataclass(frozen=True)
class _HostScores:
    top_ids: Ids
    top_logits: Floats
    all_logits: Floats

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.all_logits).all())

    def logits(self, row: int) -> Floats:
        logits: Floats = self.all_logits[row]
        return logits


class _Port:
    """The buffer behind one input or output. It never moves: only its bound shape follows the pass."""

    def __init__(self, tensor: contract.Tensor, largest: dict[str, int], bind: Any) -> None:
        self._tensor = tensor
        self._bind = bind
        self._buffer = np.zeros(math.prod(self._shape(largest)), tensor.dtype)
        self._address = self._buffer.ctypes.data
        self._bound = self._buffer[:0]

    def view(self, axes: dict[str, int]) -> NDArray[Any]:
        shape = self._shape(axes)
        if shape != self._bound.shape:
            view = self._buffer[: math.prod(shape)].reshape(shape)
            self._bound = self._buffer[:0]  # an interrupt in the next line must not leave a stale match
            self._bind(self._tensor.name, "cpu", 0, view.dtype.type, shape, self._address)
            self._bound = view
        return self._bound

    def _shape(self, axes: dict[str, int]) -> tuple[int, ...]:
        return tuple(axes[size] if isinstance(size, str) else size for size in self._tensor.shape)


class OrtBackend:
    """Runs a graph on onnxruntime's CPU provider, through one IO binding over buffers allocated once."""

    def __init__(self, folder: Path, graph: Graph, threads: int | None) -> None:
        sizes = graph.geometry
        self.limits = Limits(
            sizes.vocabulary, sizes.context, sizes.widest_pass, takes_trees=True, batch_takes_drafts=False
        )
        self._session = _open_session(folder / graph.graph, threads)
        self._binding = binding = self._session.io_binding()

        # [layer, key or value, B, head, slot, head size]. An anonymous mapping is zeroed and aligned, and
        # takes memory only as slots are filled.
        shape = (sizes.layers, 2, 1, sizes.kv_heads, sizes.capacity, sizes.head_size)
        try:
            memory = mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY)
        except OSError as error:
            raise ForedraftError(
                f"Cannot allocate the cache of {graph.source} for {sizes.context} tokens: {error.strerror}. Free "
                "some memory, or export again with a smaller `--context`."
            ) from None
        self._cache: Floats = np.frombuffer(memory, np.float32).reshape(shape)
        for layer, pair in enumerate(self._cache):
            names = zip(contract.past_names(layer), contract.present_names(layer), pair, strict=True)
            for past, present, cache in names:
                # One address for both makes the attention kernel append in place.
                binding.bind_input(past, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
                binding.bind_output(present, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)

        largest = _axes(sizes.widest_pass, sizes.capacity, sizes.widest_pass)
        self._ports = {t.name: _Port(t, largest, binding.bind_input) for t in contract.step_inputs()}
        self._ports |= {t.name: _Port(t, largest, binding.bind_output) for t in contract.step_outputs(sizes)}

    def forward(self, start: int, tokens: Sequence[int], parents: Sequence[int], scored: int) -> _HostScores:
        rows = len(tokens)
        axes = _axes(rows, contract.span_for(start + rows), scored)
        io = {name: port.view(axes) for name, port in self._ports.items()}
        io[contract.TOKENS][0] = tokens
        io[contract.WRITE_INDEX][0] = start
        io[contract.LOGIT_ROWS][:] = range(rows - scored, rows)
        write_tree(start, parents, io[contract.POSITIONS][0], io[contract.MASK][0, 0])
        self._session.run_with_iobinding(self._binding)
        return _HostScores(io[contract.TOP_IDS], io[contract.TOP_LOGITS], io[contract.LOGITS])

    def keep(self, start: int, rows: Sequence[int]) -> None:
        # A path ascends, so the rows already in place come first. In a chain that is all of them.
        for slot, row in enumerate(rows):
            if row != slot:
                self._cache[..., start + slot, :] = self._cache[..., start + row, :]

    def close(self) -> None:
        self._ports = {}
        self._binding = self._session = None
        self._cache = np.empty(0, np.float32)


def _axes(rows: int, span: int, scored: int) -> dict[str, int]:
    return {contract.BATCH: 1, contract.ROWS: rows, contract.SPAN: span, contract.SCORED: scored}


def _open_session(path: Path, threads: int | None) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or _default_threads()
    options.log_severity_level = 4  # failures arrive as exceptions
    # Target and draft each have a thread pool. One that spins on after its pass slows the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The exporter has chosen each kernel. A later fusion could change the rounding that exactness rests on.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # one plan is kept for each shape, and shapes vary without end
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise ForedraftError(
            f"onnxruntime {onnxruntime.__version__} cannot load {path}: {error}. Check that there is enough "
            "free memory, or export the bundle again."
        ) from None


def _default_threads() -> int:
    """0 has onnxruntime take every physical core, which is wrong for a process confined to a few."""
    if hasattr(os, "sched_getaffinity") and (allowed := len(os.sched_getaffinity(0))) != os.cpu_count():
        return allowed
    return 0
