"""Compiling one graph with TensorRT's builder."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ...errors import ForedraftError
from ..files import write_atomically
from ..manifest import Graph
from ..memory import Counted
from .library import LOG, Library
from .shapes import profiles
from .store import Target

_REMEDY = (
    "Check that there is free memory of about three times the weights, and that the GPU has the bundle's precision "
    "(bf16 and int4 need sm 80 or later)."
)


def rtx_capabilities(library: Library) -> list[int]:
    return sorted(
        int(name[2:]) for name in library.module.ComputeCapability.__members__ if re.fullmatch(r"SM\d+", name)
    )


def compile_graph(
    library: Library, folder: Path, graph: Graph, target: Target, timings: Path, report: Callable[[float], None]
) -> tuple[Any, Counted]:
    """Returns the engine as a buffer, and its memory. Classic TensorRT keeps its `timings` in that file."""
    trt = library.module

    def checked(result: Any) -> Any:
        return library.checked(result, f"compile {graph.graph}", _REMEDY)

    builder = library.checked(
        library.start("Builder"), "start", "Check that it is for a CUDA version that the driver has."
    )
    # Strongly typed: the graph's own types decide, so that norms stay in float32.
    network = checked(builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)))
    parser = trt.OnnxParser(network, library.logger)  # it holds the weights, so it must outlive the build
    if not parser.parse_from_file(str(folder / graph.graph)):
        cause = parser.get_error(0) if parser.num_errors else "no reason given"
        raise ForedraftError(
            f"{library} cannot read {folder / graph.graph} ({cause}). Upgrade TensorRT, or export again with "
            "`--backend tensorrt-legacy` or in another `--precision`."
        )
    _allow_unfused_attention(trt, network)

    config = checked(builder.create_builder_config())
    config.clear_flag(trt.BuilderFlag.TF32)
    if LOG.isEnabledFor(logging.DEBUG):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # the log then describes every kernel
    for shapes in profiles(graph.geometry):
        profile = builder.create_optimization_profile()
        for tensor in graph.inputs:
            profile.set_shape(tensor.name, *(tensor.sized(axes) for axes in shapes))
        checked(config.add_optimization_profile(profile) >= 0)

    if library.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a pass can't be captured in a CUDA graph
        config.num_compute_capabilities = len(target.sm)
        for index, number in enumerate(target.sm):
            checked(config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{number}"), index))
    else:
        # A cache that is damaged, or from another device, only costs the timing again.
        cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):
            cache = checked(config.create_timing_cache(b""))
            checked(config.set_timing_cache(cache, False))

    library.notes.clear()
    cancelled = threading.Event()
    config.progress_monitor = monitor = _monitor(trt, report, cancelled)
    engine = checked(_interruptibly(lambda: builder.build_serialized_network(network, config), cancelled))
    del monitor, parser
    if not library.is_rtx:
        write_atomically(timings, checked(config.get_timing_cache().serialize()))
    said = "\n".join(library.notes)  # the engine itself can be asked only where it can be loaded
    counts = (re.findall(rf"Total {kind} Memory: (\d+)", said) for kind in ("Weights", "Activation"))
    return engine, Counted(*(max(map(int, by_profile), default=0) for by_profile in counts))


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """The fused kernel is still preferred. Without this the build fails where there is none, as in float32."""
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type.name == "ATTENTION_INPUT":
            layer.__class__ = trt.IAttentionInputLayer  # the bindings' way to reach a layer's own members
            layer.attention.decomposable = True


def _interruptibly(build: Callable[[], Any], cancelled: threading.Event) -> Any:
    """On a thread of its own, since Ctrl-C raised inside one of the builder's callbacks would be swallowed."""
    with ThreadPoolExecutor(1) as pool:
        try:
            result = pool.submit(build)
            while not wait([result], timeout=0.2).done:  # Windows interrupts no endless wait
                pass
            return result.result()
        finally:
            cancelled.set()


def _monitor(trt: Any, report: Callable[[float], None], cancelled: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest: each divides the current step of its parent into steps of its own."""

        def __init__(self) -> None:
            super().__init__()
            self.phases: dict[str | None, tuple[float, float, float]] = {}  # first share, share a step, share done
            self.done = 0.0

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            _, share, first = self.phases.get(parent, (0.0, 1.0, 0.0))
            self.phases[phase] = (first, share / max(steps, 1), first)

        def step_complete(self, phase: str, step: int) -> bool:
            first, share, _ = self.phases.get(phase, (0.0, 0.0, 0.0))
            self.phases[phase] = (first, share, first + share * (step + 1))
            self.done = max(self.done, min(self.phases[phase][2], 0.99))
            report(self.done)
            return not cancelled.is_set()

        def phase_finish(self, phase: str) -> None:
            self.phases.pop(phase, None)

    return Monitor()
