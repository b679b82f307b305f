"""The shapes that an engine is compiled for, and the few of them that passes are padded to."""

from collections.abc import Iterator, Sequence

from ..bundle import graph_io
from ..bundle.geometry import BATCH_LANES, SHORTEST_GPU_SPAN, Geometry, power_of_two
from ..gpu.engine import Axes, Bucket, Widths

SPAN_STEP = 64  # passes of one width that start within one such stretch of slots share a bucket
WIDEST_SHARED = 16  # rows of a sequence in a pass for several. A wider part runs by itself

# Each bucket costs an execution context and a CUDA graph, and tensor cores take 16 rows at a time.
NARROW_ROWS = (1, 4, WIDEST_SHARED)
_USUAL_SPAN = 1024


def most_sequences(geometry: Geometry) -> int:
    """Returns how many sequences an engine takes in a pass. Those of format versions before 5 take one."""
    return BATCH_LANES if geometry.tree_mask else 1


def profiles(geometry: Geometry) -> list[list[Axes]]:
    """For each optimization profile, the axes of its smallest shape, of the one to tune for, and of its largest.

    Classic TensorRT chooses one kernel for a whole profile, so there is one each for a row, a few, and many. None is
    fixed at a single row or logit: the builder would then dequantize whole matrices, and attend to the whole capacity.
    """
    shortest = min(SHORTEST_GPU_SPAN, geometry.capacity)
    usual = min(_USUAL_SPAN, geometry.capacity)
    longest = geometry.capacity
    smallest = graph_io.axes(1, shortest, 1)
    prefill = geometry.widest_prefill
    widest = geometry.widest_pass
    if not geometry.tree_mask:  # what the engines of format versions before 5 were compiled for
        return [
            [smallest, graph_io.axes(prefill, usual, 1), graph_io.axes(prefill, longest, 2)],
            [smallest, graph_io.axes(4, usual, 4), graph_io.axes(widest, longest, widest)],
        ]
    tuned = [
        graph_io.axes(rows, usual, num_logits) for rows, num_logits in ((1, 1), (WIDEST_SHARED,) * 2, (prefill, 1))
    ]
    many = graph_io.axes(prefill, longest, widest)
    # TensorRT-RTX 1.7 can't compile a boolean mask for two layers unless B, or T in blocks of 64, may vary.
    largest = [
        graph_io.axes(2, longest, 2) | {graph_io.BATCH: 2},
        graph_io.axes(WIDEST_SHARED, longest, BATCH_LANES * WIDEST_SHARED) | {graph_io.BATCH: BATCH_LANES},
        many,
    ]
    if geometry.target_states:  # a head's B is 1
        largest = [many | {graph_io.TARGET_BATCH: BATCH_LANES}] * 3
    if geometry.images:
        largest = [graph_io.with_images(axes) for axes in largest]
    return [[smallest, *pair] for pair in zip(tuned, largest, strict=True)]


def profile_for(geometry: Geometry, bucket: Bucket) -> int:
    if not geometry.tree_mask:
        return 0 if bucket.is_prefill else 1
    if bucket.rows > WIDEST_SHARED:
        return 2
    return 0 if bucket.rows == len(bucket.lanes) == 1 else 1


def narrow_rows(widths: Widths, sequences: int) -> Sequence[int]:
    """Returns the widths that a pass for so many `sequences` may be padded to, narrowest first."""
    return next((widths[count] for count in sorted(widths) if count >= sequences), NARROW_ROWS)


def padded_rows(geometry: Geometry, narrow: Sequence[int], rows: int, num_logits: int) -> tuple[int, int]:
    """The rows and the scored rows of the bucket for one sequence's part."""
    for padded in narrow:
        if rows <= padded:
            return padded, padded
    if num_logits == 1:
        return min(power_of_two(rows), geometry.widest_prefill), 1
    return geometry.widest_pass, geometry.widest_pass


def span_for(geometry: Geometry, start: int, rows: int) -> int:
    """Returns the span of KV cache for a pass of `rows` rows from `start`.

    It is the same for every start within one stretch of `SPAN_STEP`.
    """
    if not _has_spans(geometry):
        return geometry.capacity
    return geometry.span_holding(start - start % SPAN_STEP + SPAN_STEP - 1 + rows)


def narrow_buckets(geometry: Geometry, widths: Widths, groups: Sequence[range]) -> Iterator[Bucket]:
    """Yields every bucket that steps of decoding can need for these groups of lanes, the shortest span first."""
    for span in geometry.spans if _has_spans(geometry) else [geometry.capacity]:
        for lanes in groups:
            yield from (Bucket(lanes, rows, rows, span) for rows in narrow_rows(widths, len(lanes)))


def _has_spans(geometry: Geometry) -> bool:
    """Whether a pass's shapes depend on the length of its sequences."""
    return not geometry.tree_mask or (geometry.cache_in_blocks and geometry.layers > 0)
