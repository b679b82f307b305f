"""Loading a model on one of onnxruntime's GPU providers, with one-time work done before the first request."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec

from ..bundle.manifest import Activations, Graph, Manifest
from .gpu_backend import OrtGpuBackend
from .providers import TensorCoresError


def open_gpu_model(
    folder: Path, graph: Graph, provider: str, sequences: int, batched: bool, target: OrtGpuBackend | None
) -> OrtGpuBackend:
    """Opens an `OrtGpuBackend` with these arguments.

    On `cuda`, unless the graph is Optimum's, it also reserves memory and captures passes ahead. If tensor cores lack a
    kernel for the model, it warns and opens it without them.
    """
    create = partial(OrtGpuBackend, folder, graph, provider, sequences, batched, target)
    # WebGPU discards its graphs whenever a KV cache grows, and the shapes of Optimum's change with every token.
    if provider != "cuda" or graph.traced:
        return create()
    try:
        return _made_ready(create)
    except TensorCoresError:
        logging.getLogger("foredraft").warning(
            "%s runs without tensor cores, which have no kernel for one of its products. Export it again to gain them.",
            graph.source,
        )
    return _made_ready(partial(create, tensor_cores=False))


def with_cuda_workspace(manifest: Manifest) -> Manifest:
    """Returns the manifest with twice the exporter's estimate of the activations that grow with the context.

    That estimate is at least 6 bytes for each head, row and slot. CUDA's attention takes 8, and the rest covers the
    copies of the mask and what the arena can't reuse.
    """

    def enlarged(graph: Graph) -> Graph:
        estimate = graph.activations
        return msgspec.structs.replace(graph, activations=Activations(estimate.fixed, 2 * estimate.per_slot))

    return msgspec.structs.replace(manifest, **{role: enlarged(graph) for role, graph in manifest.graphs.items()})


def _made_ready(create: Callable[[], OrtGpuBackend]) -> OrtGpuBackend:
    with ExitStack() as undo:
        model = create()
        undo.callback(model.close)
        model.reserve_memory()
        model.capture_ahead()
        undo.pop_all()
    return model
