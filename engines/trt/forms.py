"""The forms that an engine can have, and which of them are built for which GPUs.

An in-place engine updates its KV cache itself, and gives all of it to TensorRT's fused attention. A read-only engine
attends in matrix products, with the query heads of a group folded into rows, and returns its new keys and values for
the runtime to store. A `tensorrt` bundle has a graph for each, on the same weights. Where both are built, a trial on
the device chooses between them.
"""

from typing import NamedTuple

import msgspec

from ..bundle.geometry import Geometry
from ..bundle.manifest import Graph
from .library import RTX, Target

IN_PLACE = "in-place"
READ_ONLY = "read-only"  # also that graph's name among `Graph.auxiliaries`
FORMS = (IN_PLACE, READ_ONLY)
ENCODER = "encoder"  # the only form of an image encoder, which has no KV cache

# On older GPUs, and on those that TensorRT-RTX has no name for, fused attention first repeats the whole KV cache for
# each query head. Folding the query groups into rows doesn't help: the builder then copies the cache on every GPU.
_OLDEST_IN_PLACE = 89
_UNFUSED_TYPES = ("float32",)
_TURING = 75  # an engine that serves it too has fewer fused kernels on every GPU


class Planned(NamedTuple):
    """One engine to build."""

    form: str
    target: Target


def read_only(geometry: Geometry) -> Geometry:
    """The geometry of the read-only variant of a graph."""
    return msgspec.structs.replace(geometry, read_only_cache=True)


def graphs_by_form(graph: Graph) -> dict[str, tuple[str, Geometry]]:
    """The file and the geometry that each form is compiled from."""
    found = {READ_ONLY if graph.geometry.read_only_cache else IN_PLACE: (graph.graph, graph.geometry)}
    if READ_ONLY in graph.auxiliaries:
        found[READ_ONLY] = graph.auxiliaries[READ_ONLY], read_only(graph.geometry)
    return found


def general_form(graph: Graph) -> str:
    """The form that is built for every GPU."""
    return READ_ONLY if READ_ONLY in graphs_by_form(graph) else IN_PLACE


def plan_engines(graph: Graph, target: Target) -> list[Planned]:
    """Returns the engines to build: each form, for those of the target's GPUs that it may suit.

    The general form comes first.
    """
    planned = plan_for_every_gpu(general_form(graph), target)
    fused = [sm for sm in target.sm if sm >= _OLDEST_IN_PLACE]
    if fused and len(graphs_by_form(graph)) > 1 and _can_fuse(graph, target):
        planned.append(Planned(IN_PLACE, target.only(fused)))
    return planned


def plan_for_every_gpu(form: str, target: Target) -> list[Planned]:
    groups = [sm for sm in target.sm if sm <= _TURING], [sm for sm in target.sm if sm > _TURING]
    return [Planned(form, target.only(group)) for group in groups if group]


def _can_fuse(graph: Graph, target: Target) -> bool:
    """Whether the graph may be built with fused attention, as the in-place form needs.

    Classic TensorRT's fused attention is unchecked, and TensorRT-RTX 1.7 fails an internal check on a head's.
    """
    is_named = target.library == RTX and target.gpu is None
    return is_named and not graph.head and graph.geometry.cache_type not in _UNFUSED_TYPES
