"""Compiling one graph with TensorRT's builder."""

import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ...errors import ForedraftError
from ..bundle import graph_io
from ..bundle.geometry import Geometry
from ..bundle.manifest import Graph
from ..bundle.memory_plan import Counted
from ..files import write_atomically
from . import hints
from .buckets import profiles
from .library import LOG, Library
from .pinned import aligned
from .store import Target
from .variants import graphs_to_try

_REMEDY = (
    "Check that there is free memory of about three times the weights, and that the GPU has the bundle's precision "
    "(bf16 and int4 need sm 80 or later)."
)


def compile_graph(
    library: Library, folder: Path, graph: Graph, target: Target, timings: Path, report: Callable[[float], None]
) -> tuple[Any, Counted]:
    """Returns the engine as a buffer, and its memory. Classic TensorRT keeps its `timings` in that file."""
    *preferred, last = graphs_to_try(graph, library.is_rtx, target.sm)
    for name, sizes in preferred:
        try:
            return _compile(library, folder / name, sizes, target, timings, report)
        except ForedraftError as error:
            cause = str(error).removesuffix(_REMEDY)
            logging.getLogger("foredraft").warning("%sTrying %s, whose attention is not fused.", cause, last[0])
    return _compile(library, folder / last[0], last[1], target, timings, report)


def _compile(
    library: Library, path: Path, sizes: Geometry, target: Target, timings: Path, report: Callable[[float], None]
) -> tuple[Any, Counted]:
    trt = library.module

    def checked(result: Any) -> Any:
        return library.checked(result, f"compile {path.name}", _REMEDY)

    builder = library.checked(
        library.start("Builder"), "start", "Check that it is for a CUDA version that the driver has."
    )
    # Strongly typed: the graph's own types decide, so that norms stay in float32.
    network = checked(builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)))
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
    hinted = layers if sizes.tree_mask else []  # older graphs slice the cache instead
    queries = hints.expose_queries(network, hinted, sizes)
    hints.make_masks_boolean(trt, network, hinted)

    config = checked(builder.create_builder_config())
    config.clear_flag(trt.BuilderFlag.TF32)
    if LOG.isEnabledFor(logging.DEBUG):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # the log then describes every kernel
    for shapes in profiles(sizes):
        profile = builder.create_optimization_profile()
        for tensor in graph_io.inputs(sizes):
            profile.set_shape(tensor.name, *(tensor.sized(axes) for axes in shapes))
        checked(config.add_optimization_profile(profile) >= 0)

    if library.is_rtx:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a pass can't be captured in a CUDA graph
        config.num_compute_capabilities = len(target.sm)
        for index, number in enumerate(target.sm):
            name = f"SM{number}" if number in library.named_targets else "CURRENT"
            checked(config.set_compute_capability(getattr(trt.ComputeCapability, name), index))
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
