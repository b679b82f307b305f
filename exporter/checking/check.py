"""Running a target's finished graph on the CPU, and comparing its logits with the reference values."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from ...engines.bundle.manifest import KERNELS, Graph
from ...engines.bundle.reference import Comparison, Reference, compare
from ...engines.finite_passes import NotFiniteError, logits_after_each
from ...engines.kernels.library import has_library
from ...engines.ort.providers import import_onnxruntime
from ...engines.paged.host_models import host_backend
from ...engines.progress import Announce
from ...engines.trt.forms import READ_ONLY, graphs_by_form
from ...errors import ForedraftError
from ..calibration.reference_logits import ReferenceLogits
from ..errors import PrecisionError
from .pieces import PiecewiseSession

# Beyond either of these two limits, the float16 KV cache is a suspect, and the standard operators are run for
# comparison.
_GOOD = 0.25  # as a share of the KL divergence that a precision is allowed
_HARMLESS_CACHE_ERROR = 0.01  # SmolLM2 and GPT-2 have about 0.001
_CLEARLY_BETTER = 2  # times less KL
_VERIFY = "Run `foredraft verify` where it will be used."


def checked_target(folder: Path, graph: Graph, computed: ReferenceLogits, announce: Announce) -> Graph:
    """Checks the target's graph against its reference values, and returns it. Raises PrecisionError if it is wrong.

    If the kernels' float16 KV cache harms the result, the graph is returned without its variant on the kernels.
    """
    reference = computed.reference
    assert reference
    if reason := _why_unchecked(graph):
        announce(f"Note: the bundle was not checked, since {reason}. {_VERIFY}")
        return graph
    on_kernels = graph.has_kernels and has_library()
    if graph.has_kernels and not on_kernels:
        announce(f"Note: the bundle was checked without Foredraft's kernels, which this install lacks. {_VERIFY}")
    found = _compare(folder, graph.on_kernels() if on_kernels else graph, reference)
    is_good = found and found.passed and found.mean_kl < _GOOD * found.most_kl
    if on_kernels and not (is_good and computed.cache_error < _HARMLESS_CACHE_ERROR):
        standard = _compare(folder, graph, reference)
        if standard and standard.passed and (found is None or found.mean_kl > _CLEARLY_BETTER * standard.mean_kl):
            announce(
                f"Note: the keys or values of {graph.source} need float32, so it will run on onnxruntime's standard "
                "operators, which are slower than Foredraft's kernels."
            )
            return _without_kernels(folder, graph)
    if found is None:
        raise PrecisionError(graph.source, graph.precision, "its logits are not finite", overflowed=True)
    if not found.passed:
        finding = f"it has a {found}, against the unquantized model"
        raise PrecisionError(graph.source, graph.precision, finding, score_spreads=computed.score_spreads)
    return graph


def _why_unchecked(graph: Graph) -> str | None:
    if graph.precision == "bf16":
        return "the CPU can't run bf16"
    try:
        import_onnxruntime()
    except ForedraftError:
        return "onnxruntime is not installed"
    return None


def _without_kernels(folder: Path, graph: Graph) -> Graph:
    auxiliaries = dict(graph.auxiliaries)
    (folder / auxiliaries.pop(KERNELS)).unlink()
    return replace(graph, auxiliaries=auxiliaries, paging=None, needs_float32_cache=True)


def _compare(folder: Path, graph: Graph, reference: Reference) -> Comparison | None:
    """Runs the graph on the reference tokens and compares its logits with the reference. None if it overflowed."""
    pieces = PiecewiseSession(folder, graph := _for_few_passes(graph, len(reference.tokens)))
    with closing(host_backend(folder, graph, pieces)) as backend:
        rows = logits_after_each(backend, reference.tokens, backend.limits.widest_prefill)
        try:
            return compare(reference, graph.precision, rows)
        except NotFiniteError:
            return None


def _for_few_passes(graph: Graph, tokens: int) -> Graph:
    """Returns the graph set up for passes as wide as it allows, since each pass loads all the weights again."""
    geometry = graph.geometry
    if READ_ONLY in (forms := graphs_by_form(graph)):
        name, geometry = forms[READ_ONLY]
        graph = replace(graph, graph=name)
        if not geometry.sliding:  # it attends to all the KV cache that it is given
            geometry = replace(geometry, capacity=min(geometry.capacity, geometry.capacity_for(tokens)))
    # A window has room for only so many rows, and a GPU's graph counts only so far where it keeps states.
    is_bounded = geometry.sliding or ((geometry.recurrence or geometry.state_tensors) and not geometry.in_cpu_dialect)
    rows = geometry.widest_prefill if is_bounded else tokens
    return replace(graph, geometry=replace(geometry, widest_pass=rows, widest_prefill=rows))
