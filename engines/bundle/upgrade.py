"""Converting a manifest of an earlier format version to the current one, by filling in what it only implied."""

from msgspec.structs import replace

from .manifest import FORMAT_VERSION, Graph, Manifest

_BATCH_GRAPH = "kernels.batch"


def upgrade(manifest: Manifest) -> Manifest:
    """Returns the manifest as the current format would state it.

    It keeps its `format_version` for `inspect`. No other code needs to look at that.
    """
    if manifest.format_version == FORMAT_VERSION:
        return manifest
    return replace(manifest, **{role: _upgraded(graph) for role, graph in manifest.graphs.items()})


def _upgraded(graph: Graph) -> Graph:
    """Returns a graph of format version 5 or earlier with today's flags set, and without its graph for batches.

    Up to version 5, only the CPU's graphs didn't sum their logits, and a target had a second graph for batches. A head
    of version 4 has no input that marks its guesses, so it gets a `guess_offset`.
    """
    geometry = graph.geometry
    guess_offset = geometry.vocabulary if geometry.target_states and not geometry.flags_guesses else 0
    geometry = replace(geometry, in_cpu_dialect=not geometry.sums_logits, guess_offset=guess_offset)
    auxiliaries = {name: file for name, file in graph.auxiliaries.items() if name != _BATCH_GRAPH}
    return replace(graph, geometry=geometry, auxiliaries=auxiliaries)
