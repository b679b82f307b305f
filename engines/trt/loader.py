"""Opening a bundle's engines on this machine's GPU."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..backend import Backend
from ..bundle.memory_plan import Counted
from ..bundle.reader import Bundle
from ..cuda import Device, free_gpu_memory
from ..gpu.engine import Bucket
from .buckets import most_sequences
from .models import open_engines, sequences_that_fit
from .store import find_site
from .trial.choice import choose_engines, likely_engines

# The buckets of several requests are many, and what each takes to make ready differs from one GPU and TensorRT to the
# next. So a model captures them only within these limits, and runs the rest uncaptured.
_SECONDS_FOR_SHARED = 15.0
_BYTES_LEFT_FREE = 300_000_000


@contextmanager
def open_models(bundle: Bundle, threads: int | None, sequences: int) -> Iterator[Mapping[str, Backend]]:
    """Loads the bundle's best engines, and yields their backends by role. Engines new to this GPU get a trial first."""
    site = find_site(bundle)
    chosen = choose_engines(site)
    fitting = sequences_that_fit(bundle, chosen, sequences)
    if fitting < sequences:
        logging.getLogger("foredraft").warning(
            "%d of %d requests will run together: these engines take up to %d, as the GPU's memory allows.",
            fitting,
            sequences,
            most_sequences(bundle.manifest.target.geometry),
        )
    with open_engines(site, chosen, fitting) as models:
        for model in models.values():
            model.make_ready(_affordable(model.lone_buckets, model.shared_buckets))
        yield models


def counted_memory(bundle: Bundle) -> Mapping[str, Counted]:
    return {role: record.memory for role, record in likely_engines(find_site(bundle)).items()}


def _affordable(lone: Sequence[Bucket], shared: Sequence[Bucket]) -> Iterator[Bucket]:
    """Yields all of `lone`, and then `shared` buckets while time and memory last.

    The caller must make each ready before it takes the next.
    """
    yield from lone
    deadline = Device.clock() + _SECONDS_FOR_SHARED
    for bucket in shared:
        free = free_gpu_memory()
        if Device.clock() > deadline or (free is not None and free < _BYTES_LEFT_FREE):
            return
        yield bucket
