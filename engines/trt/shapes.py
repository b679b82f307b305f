"""The shapes that an engine is compiled for, and the few of them that passes are padded to."""

from typing import NamedTuple

from .. import contract
from ..contract import Geometry

PREFILL, VERIFY = 0, 1  # optimization profiles

SPAN_STEP = 64  # verify passes of one width that start within one such stretch of slots share a bucket

# Each bucket costs an execution context and a CUDA graph, and tensor cores take 16 rows at a time.
_NARROW_ROWS = (1, 4, 16)
_SHORTEST_SPAN = 256


class Bucket(NamedTuple):
    profile: int
    rows: int
    span: int

    @property
    def axes(self) -> dict[str, int]:
        return contract.axes(self.rows, self.span, 1 if self.profile == PREFILL else self.rows)


def profiles(sizes: Geometry) -> list[list[dict[str, int]]]:
    """For each profile, the axes of its smallest shape, of the one to tune for, and of its largest."""
    shortest, usual, longest = min(_SHORTEST_SPAN, sizes.capacity), min(1024, sizes.capacity), sizes.capacity
    smallest = contract.axes(1, shortest, 1)
    prefill, tuned, widest = sizes.widest_prefill, _NARROW_ROWS[1], sizes.widest_pass
    return [
        # Prefill scores one row. If it could score no more, the builder would dequantize the whole head for it.
        [smallest, contract.axes(prefill, usual, 1), contract.axes(prefill, longest, 2)],
        [smallest, contract.axes(tuned, usual, tuned), contract.axes(widest, longest, widest)],
    ]


def bucket_for(sizes: Geometry, start: int, rows: int, scored: int) -> Bucket:
    profile = VERIFY
    for padded in _NARROW_ROWS:
        if rows <= padded:
            break
    else:
        if scored == 1:
            profile, padded = PREFILL, min(_power_of_two(rows), sizes.widest_prefill)
        else:
            padded = sizes.widest_pass
    latest_end = start - start % SPAN_STEP + SPAN_STEP - 1 + padded
    end = start + padded if profile == PREFILL else latest_end
    return Bucket(profile, padded, min(max(_power_of_two(end), _SHORTEST_SPAN), sizes.capacity))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
