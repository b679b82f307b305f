"""onnxruntime-gpu as an engine of the GPU runtime: it launches a graph's nodes, ours and its own, on our stream."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..bundle import graph_io
from ..bundle.manifest import Graph
from ..cuda_kernels import hosting
from ..cuda_kernels.launcher import Launcher
from ..cuda_kernels.program import Program
from ..gpu.engine import Axes, Bucket
from ..ort import providers


class OrtEngine:
    """An `Engine` that runs a paged graph in an onnxruntime session, with our CUDA operators.

    Its contexts share the session's arena, which never gives back memory that a captured pass refers to. The weights
    are read while it loads and never again, so no later change to their file reaches it.
    """

    has_arena = True

    def __init__(self, folder: Path, graph: Graph, launcher: Launcher) -> None:
        self.geometry = graph.geometry
        device = launcher.device
        self._calling = partial(providers.calling, source=graph.source, backend="cuda")
        self._program = Program(launcher, self.geometry.cache_type == "bfloat16")
        self._bindings: list[Any] = []
        self._session: Any = None
        device.on_close(self._close)
        register = partial(
            hosting.register, provider=providers.PROVIDERS["cuda"], working_type=self.geometry.cache_type
        )
        with hosting.serving(self._program), self._calling("load"):
            self._session = providers.open_on_stream(folder / graph.graph, device.stream, register)
        self._program.load()
        self._options = providers.run_options_without_waiting()

    def add_context(self, bucket: Bucket, captured: bool) -> int:
        self._bindings.append(self._session.io_binding())
        return len(self._bindings) - 1

    def bind(self, context: int, axes: Axes, addresses: Mapping[str, int]) -> None:
        binding = self._bindings[context]
        sides = (
            (binding.bind_input, graph_io.inputs(self.geometry)),
            (binding.bind_output, graph_io.outputs(self.geometry)),
        )
        with self._calling("bind the tensors of"):
            for bind, tensors in sides:
                for tensor in tensors:
                    bind(tensor.name, "cuda", 0, tensor.dtype, tensor.sized(axes), addresses[tensor.name])

    def enqueue(self, context: int) -> None:
        with hosting.serving(self._program), self._calling("run"):
            self._session.run_with_iobinding(self._bindings[context], self._options)

    def can_capture(self, context: int) -> bool:
        return True

    def _close(self) -> None:
        with providers.turn_on("cuda"):
            self._bindings.clear()
            self._session = None
