"""Choosing between Foredraft's kernels and onnxruntime's standard operators, for a bundle that is to run on `cuda`."""

import logging

from msgspec.structs import replace

from ...errors import ForedraftError, install_hint
from ..bundle.manifest import Manifest
from ..bundle.reader import Bundle
from ..cuda import find_chip, find_gpu
from ..cuda_kernels.compiler import import_nvrtc
from ..kernels import library
from ..ort.gpu_loader import with_cuda_workspace
from .models import on_kernels
from .trial import trial_of

OLDEST_SM = 80

_VERBS = {"wrong": "gave wrong results", "crashed": "crashed", "failed": "could not be tried"}


def why_no_kernels(manifest: Manifest) -> str | None:
    """Returns why the bundle can't run on Foredraft's CUDA kernels on any GPU, or None if nothing rules them out."""
    target, draft = manifest.target, manifest.draft
    if library.is_turned_off():
        return library.TURNED_OFF
    if target.traced:
        return "Its graph is Optimum's."
    if target.precision == "fp32":
        return "They have no fp32."
    if not target.paging:
        return "The bundle has no graph for them. If an earlier release exported it, export it again."
    if draft and draft.head and not draft.paging:
        return (
            f"They can't run its {draft.head.kind} head in {draft.precision}, which reads the target's KV cache. "
            "Export it again without `--draft-precision`."
        )
    return None


def as_planned(manifest: Manifest) -> Manifest:
    """Returns the manifest as it would run on `cuda`, for estimating memory with no GPU at hand.

    A paged graph is given the context that export was asked for.
    """
    if not manifest.target.geometry.paging and not why_no_kernels(manifest):
        graphs = {
            role: graph.at_exported_context().on_cuda_kernels()
            for role, graph in manifest.graphs.items()
            if graph.paging
        }
        manifest = replace(manifest, **graphs)
    return with_cuda_workspace(manifest)


def as_run_on_cuda(bundle: Bundle) -> Bundle:
    """Returns the bundle with its variants for Foredraft's kernels, or for standard operators if those can't run.

    A warning then says why, unless the user's own choices rule the kernels out.
    """
    target = bundle.manifest.target
    if library.is_turned_off() or target.precision == "fp32" or target.traced:
        return bundle
    if reason := why_no_kernels(bundle.manifest) or _why_not_here(bundle):
        logging.getLogger("foredraft").warning(
            "%s runs on onnxruntime's standard operators, and not on Foredraft's kernels. It is slower, has a "
            "context of %d, and speculation may change its text. %s",
            target.source,
            target.geometry.context,
            reason,
        )
        return on_standard_operators(bundle)
    return on_kernels(bundle, find_chip())


def on_standard_operators(bundle: Bundle) -> Bundle:
    graphs = {role: replace(graph, paging=None) for role, graph in bundle.manifest.graphs.items()}
    return bundle.with_graphs(graphs)


def _why_not_here(bundle: Bundle) -> str | None:
    gpu = find_gpu("cuda")
    if gpu.sm < OLDEST_SM:
        return f"They need a GPU of sm {OLDEST_SM} or later, and {gpu.name} has sm {gpu.sm}."
    try:
        library.loaded()
        import_nvrtc()
    except OSError:
        return f"Their library was not compiled, which installing does. {install_hint('cuda')}"
    except ForedraftError as error:
        return str(error)
    trial = trial_of(bundle)
    if trial.passed:
        return None
    if trial.outcome == "failed":
        bundle.check_weights()  # damage is the likelier cause, and has its own error
    return f"On {gpu.name} they {_VERBS[trial.outcome]}: {trial.detail.rstrip('.')}."
