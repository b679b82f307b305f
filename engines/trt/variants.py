"""Which of a model's two graphs an engine is compiled from.

A `tensorrt` graph updates its KV cache in place, and gives all of it to TensorRT's fused attention. That kernel copies
the cache unless the GPU is Ada or later. So the bundle has a variant on the same weights that only reads its cache, in
matrix products, as a `tensorrt-legacy` graph does. No builder that we can ask copies that one.
"""

import msgspec

from ..bundle.geometry import Geometry
from ..bundle.manifest import Graph

READ_ONLY = "read-only"  # the variant's name among `Graph.companions`

_OLDEST_IN_PLACE = 89
_UNFUSED_TYPES = ("float32",)


def read_only(sizes: Geometry) -> Geometry:
    """The variant's geometry."""
    return msgspec.structs.replace(sizes, read_only_cache=True)


def graphs_to_try(graph: Graph, is_rtx: bool, sm: tuple[int, ...]) -> list[tuple[str, Geometry]]:
    """Each one's file and geometry, best first. Classic TensorRT's fused attention is unchecked, so it is not used."""
    own = graph.graph, graph.geometry
    if READ_ONLY not in graph.companions:
        return [own]
    variant = graph.companions[READ_ONLY], read_only(graph.geometry)
    if graph.head:  # TensorRT-RTX 1.7 fails an internal check on a head's fused attention
        return [variant]
    in_place = is_rtx and min(sm) >= _OLDEST_IN_PLACE and graph.geometry.cache_type not in _UNFUSED_TYPES
    return [own, variant] if in_place else [variant]
