"""Compiling one graph with TensorRT's builder."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any

from ...errors import ForedraftError
from ..bundle import graph_io
from ..bundle.geometry import Geometry
from ..bundle.memory_plan import Counted
from ..bundle.vision import Vision
from ..cuda import Device, Gpu, aligned
from ..files import write_atomically
from . import hints
from .buckets import profiles
from .library import LOG, Library, Target, unsupported_hint

_REMEDY = "Upgrade TensorRT, or export again in another `--precision`."
_ON_TURING = " bf16 and int4 need sm 80 or later."


def compile_graph(
    library: Library,
    path: Path,
    model: Geometry | Vision,
    target: Target,
    timings: Path,
    report: Callable[[float], None],
) -> tuple[Any, Counted]:
    """Compiles the ONNX graph at `path`. Returns the engine as a buffer, and the memory that it needs.

    Classic TensorRT keeps its timing cache in the file `timings`.
    """
    trt = library.module

    def checked(result: Any) -> Any:
        return library.checked(result, f"compile {path.name}", _REMEDY + _ON_TURING * (min(target.sm) < 80))

    builder, network = _start(library)
    parser = trt.OnnxParser(network, library.logger)  # it holds the weights, so it must outlive the build
    if not parser.parse_from_file(str(path)):
        cause = parser.get_error(0) if parser.num_errors else "no reason given"
        raise ForedraftError(
            f"{library} cannot read {path} ({cause}). Upgrade TensorRT, or export again with "
            "`--backend tensorrt-legacy` or in another `--precision`."
        )
    layers = hints.attentions(trt, network)
    for attention in layers:
        attention.decomposable = True  # or the build fails where there is no fused kernel
    queries = 0
    if isinstance(model, Geometry) and model.tree_mask:  # older graphs slice the cache instead
        queries = hints.expose_queries(network, layers, model)
        hints.make_masks_boolean(trt, network, layers)

    config = checked(builder.create_builder_config())
    config.clear_flag(trt.BuilderFlag.TF32)
    if LOG.isEnabledFor(logging.DEBUG):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # the log then describes every kernel
    for shapes in [model.profile] if isinstance(model, Vision) else profiles(model):
        profile = builder.create_optimization_profile()
        for tensor in model.inputs if isinstance(model, Vision) else graph_io.inputs(model):
            profile.set_shape(tensor.name, *(tensor.sized(axes) for axes in shapes))
        checked(config.add_optimization_profile(profile) >= 0)

    if library.is_rtx:  # never with REQUIRE_USER_ALLOCATION: its engines crash, and passes are captured without it
        _set_capabilities(library, config, target)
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
    weights, activations = (
        max(map(int, re.findall(rf"Total {kind} Memory: (\d+)", said)), default=0) for kind in ("Weights", "Activation")
    )
    return engine, Counted(weights, aligned(activations) + queries if activations else 0)


def check_support(library: Library, gpu: Gpu) -> None:
    """Raises ForedraftError if TensorRT-RTX can't load engines on this GPU.

    It builds and loads an engine of one node, since TensorRT-RTX builds for GPUs on which it then refuses to load.
    """
    trt = library.module

    def checked(result: Any) -> Any:
        return library.checked(result, "load an engine on this GPU", unsupported_hint(gpu))

    builder, network = _start(library)
    x = network.add_input("x", trt.DataType.HALF, (1, 64))
    network.mark_output(network.add_activation(x, trt.ActivationType.RELU).get_output(0))
    config = checked(builder.create_builder_config())
    _set_capabilities(library, config, library.target_for(gpu))
    content = checked(builder.build_serialized_network(network, config))
    made: list[Any] = []  # no local variable holds these: a traceback would keep them after their CUDA context
    with closing(Device()) as device, device:
        try:
            made.append(checked(library.start("Runtime")))
            made.append(checked(made[0].deserialize_cuda_engine(content)))
            made.append(checked(made[1].create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)))
        finally:
            while made:
                made.pop()


def _start(library: Library) -> tuple[Any, Any]:
    """Returns a builder and an empty, strongly typed network. The graph's types then decide, so norms stay float32."""
    remedy = "Check that it is for a CUDA version that the driver has."
    builder = library.checked(library.start("Builder"), "start", remedy)
    flags = 1 << int(library.module.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, library.checked(builder.create_network(flags), "start", remedy)


def _set_capabilities(library: Library, config: Any, target: Target) -> None:
    config.num_compute_capabilities = len(target.sm)
    for index, number in enumerate(target.sm):
        name = f"SM{number}" if number in library.named_targets else "CURRENT"
        result = config.set_compute_capability(getattr(library.module.ComputeCapability, name), index)
        library.checked(result, f"build for sm {number}", "Check that the GPU's driver is current.")


def _interruptibly(build: Callable[[], Any], cancelled: threading.Event) -> Any:
    """Runs `build` on a thread of its own, and sets `cancelled` when it ends or Ctrl-C comes.

    Ctrl-C raised inside one of the builder's callbacks would be swallowed.
    """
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
        """Reports the builder's progress as one share. Each phase divides its parent's current step into steps."""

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
