"""What the paged variants of `cpu` and `cuda` graphs have in common: where their layers lie, and how they are made."""

import graphlib
from collections.abc import Mapping, Sequence
from typing import Protocol

from onnx import NodeProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import Geometry, SlidingLayers
from ...engines.bundle.paging import Paging, lines_for
from ..layers.attention import Attention
from ..layers.basic import Shape
from .writer import GraphWriter, Value


class PagedVariant(Protocol):
    """Writes a paged variant's nodes beside those of the standard graph.

    A method's `result` is the tensor of the standard graph that the new nodes compute in the variant.
    """

    @property
    def paging(self) -> Paging | None:
        """The variant's page layout, once the graph has ended. None if the graph can have no paged variant."""

    @property
    def last_layers(self) -> Mapping[bool, int]:
        """The first line in a page of the last sliding layer (key True) and of the last other layer (key False)."""

    def recall_states(self, result: Value, width: int, target_slots: Value = "") -> None:
        """Writes nodes that compute `result` by reading hidden states from the pages.

        With `target_slots`, they read the target's states in those slots. Otherwise each row reads the state that this
        graph kept for the row's parent.
        """

    def attend_to_target(
        self, block: Attention, shape: Shape, first_line: int | None, anchors: Value, queries: Value, result: Value
    ) -> None:
        """Writes nodes that compute `result`: the normalized `queries` attending to the target's KV cache.

        Each query sees the target's tokens before its position in `anchors`.
        """

    def hide_first_slot(self) -> None: ...


class PageLines:
    """Gives each attention layer its lines of a page."""

    def __init__(self, state_lines: int, sliding: SlidingLayers | None) -> None:
        """Reserves a page's first `state_lines` for hidden states. `sliding` layers, if given, get separate pages."""
        self.sliding = sliding
        self.taken = {False: state_lines, True: 0}  # lines in use, by whether the page is the sliding layers'
        self.last_layers: dict[bool, int] = {}  # the first line of the latest layer that slides, and of the other kind

    def enter(self, block: Attention, kv_heads: int, head_size: int) -> int:
        """Allots lines to the block's keys and values and returns the first, or returns the first that it shares."""
        is_apart = block.sliding and self.sliding is not None
        if not block.shares_cache:
            self.last_layers[block.sliding] = self.taken[is_apart]
            self.taken[is_apart] += 2 * kv_heads * lines_for(head_size)
        return self.last_layers[block.sliding]

    def paging(self, context: int, short_rope_length: int) -> Paging | None:
        """Returns the page layout of the layers entered so far, or None if a sliding layer could not be written."""
        paging = Paging(context, self.taken[False], short_rope_length, self.sliding)
        return paging if paging.sliding_lines == self.taken[True] else None


def pages_of(block: Attention, of_target: bool = False) -> Value:
    if of_target:
        return graph_io.TARGET_SLIDING_PAGES if block.sliding else graph_io.TARGET_PAGES
    return graph_io.SLIDING_PAGES if block.sliding else graph_io.PAGES


def finished(variant: GraphWriter, geometry: Geometry) -> GraphWriter | None:
    """Sorts and prunes a paged variant's nodes, and returns it. `geometry` is the paged one.

    Returns None if some node still needs the standard graph's mask or KV cache.
    """
    variant.rewrite(_in_order)
    variant.prune(tensor.name for tensor in graph_io.outputs(geometry))
    known = {"", *(tensor.name for tensor in (*variant.initializers, *graph_io.inputs(geometry)))}  # type: ignore[attr-defined]
    known.update(name for node in variant.nodes for name in node.output)
    return variant if all(known.issuperset(node.input) for node in variant.nodes) else None


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Returns the nodes sorted so that each follows those whose outputs it reads.

    One of our nodes may have been written after a standard node that now reads it.
    """
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {index: [makers[name] for name in node.input if name in makers] for index, node in enumerate(nodes)}
    if all(earlier < index for index, own in needs.items() for earlier in own):
        return list(nodes)  # layer by layer, as export's check wants them
    return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
