"""The execution contexts of a TensorRT engine that are not captured.

Making a context and compiling its shapes takes up to seconds, so all are made while the bundle loads. A captured one
serves a single bucket, since changing it would spoil its CUDA graph. Every other pass reshapes a flexible one, whose
kernels are launched one by one, and for which TensorRT-RTX compiles each new shape in the background.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..cuda import Device
from ..gpu.contexts import Bound, Contexts, Layout
from ..gpu.engine import Axes, Bucket, Engine
from .buckets import WIDEST_SHARED, profile_for


@dataclass
class _Flexible:
    context: int
    pinned: NDArray[np.uint8]
    bound: Bound | None = None


class FlexibleContexts(Contexts):
    def __init__(self, device: Device, engine: Engine, layout: Layout, largest: Sequence[Axes], regions: int) -> None:
        super().__init__(device, engine, layout, largest, regions)
        self._flexible: dict[tuple[int, int], _Flexible] = {}  # see `_flexible_key`
        self._shapes_run: set[tuple[int, ...]] = set()

    def flexible(self, bucket: Bucket) -> Bound:
        """The flexible context that serves this bucket, bound to it."""
        key = self._flexible_key(bucket)
        if key not in self._flexible:
            pinned = self._device.allocate_pinned(self._most_sent)
            self._flexible[key] = _Flexible(self._engine.add_context(bucket, captured=False), pinned)
        flexible = self._flexible[key]
        if flexible.bound is None or flexible.bound.bucket != bucket:
            flexible.bound = None  # a failure below must not leave a stale match
            flexible.bound = self._bind(flexible.context, bucket, flexible.pinned)
            shape = len(bucket.lanes), bucket.rows, bucket.num_logits, bucket.span, bucket.has_images
            flexible.bound.warm = shape in self._shapes_run
            self._shapes_run.add(shape)
        return flexible.bound

    def has_flexible(self, bucket: Bucket) -> bool:
        return self._flexible_key(bucket) in self._flexible

    def close(self) -> None:
        super().close()
        self._flexible = {}

    def _flexible_key(self, bucket: Bucket) -> tuple[int, int]:
        """Returns what picks a bucket's flexible context: its profile and its width.

        Each narrow width has a context of its own, since steps of decoding alternate among them.
        """
        return profile_for(self._engine.geometry, bucket), min(bucket.rows, WIDEST_SHARED + 1)
