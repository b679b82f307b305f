"""What the GPU runtime asks of whatever launches a graph's kernels: TensorRT, or onnxruntime with our operators."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ..bundle import graph_io
from ..bundle.geometry import MOST_UNSETTLED, Geometry

Axes = dict[str, int]
# By the number of sequences in a pass: the narrow widths that are fast on this GPU. An entry also serves fewer
# sequences, down to the next entry.
Widths = Mapping[int, Sequence[int]]


class Bucket(NamedTuple):
    """The padded shape of a pass, for the sequences in `lanes`."""

    lanes: range
    rows: int  # of each lane
    num_logits: int  # of each lane
    span: int = 0  # of the KV cache, where a shape depends on that
    replayed: int = MOST_UNSETTLED  # rows that recurrent layers have room for, beside the pass's own
    has_images: bool = False  # so that a pass of text has no features to upload

    @property
    def is_prefill(self) -> bool:
        return self.num_logits < self.rows

    @property
    def axes(self) -> Axes:
        count = len(self.lanes)
        axes = graph_io.axes(self.rows, self.span, count * self.num_logits) | {graph_io.BATCH: count}
        axes = graph_io.with_images(axes) if self.has_images else axes
        return axes if self.replayed == MOST_UNSETTLED else axes | {graph_io.RECURRING: self.replayed + self.rows}


class Engine(Protocol):
    """Launches a graph's kernels, through execution contexts that keep what they are bound to.

    It queues its work on the device's stream, and never waits for it.
    """

    has_arena: bool  # it has a memory arena, which may grow while a pass is captured, and keeps that memory for good

    @property
    def geometry(self) -> Geometry: ...

    def add_context(self, bucket: Bucket, captured: bool) -> int:
        """Makes an execution context, and returns its number.

        One that is to be `captured` serves this bucket alone. Any other may serve all buckets like it.
        """

    def bind(self, context: int, axes: Axes, addresses: Mapping[str, int]) -> None: ...

    def enqueue(self, context: int) -> None: ...

    def can_capture(self, context: int) -> bool: ...
