"""What one pass of each model takes, by its width."""

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from ....engines.backend import Backend, ForwardInput

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16)

Costs = dict[str, dict[int, float]]  # seconds, by role and then by rows


def time_passes(backends: Mapping[str, Backend], cached: Sequence[int], repeats: int) -> list[Costs]:
    """After each number of `cached` tokens, or as many as fit. Medians of interleaved passes."""
    context = min(backend.limits.context for backend in backends.values())
    widths = [width for width in WIDTHS if width <= context]
    starts = [min(count, context - widths[-1]) for count in cached]
    # A recurrent state or a sliding window can't go back to a shorter cache, so there each length has its turn.
    keeps_states = any(backend.states for backend in backends.values())
    seconds = defaultdict(list)
    filled = 0
    for together in [[start] for start in sorted(starts)] if keeps_states else [starts]:
        for backend in backends.values():
            for start in range(filled, max(together), backend.limits.widest_pass):
                _time_chain(backend, start, min(backend.limits.widest_pass, max(together) - start), settles=True)
        filled = max(together)
        for _, start, width, role in itertools.product(range(repeats), together, widths, backends):
            seconds[start, role, width].append(_time_chain(backends[role], start, width))
    return [
        {role: {width: median(seconds[start, role, width]) for width in widths} for role in backends}
        for start in starts
    ]


def _time_chain(backend: Backend, start: int, width: int, settles: bool = False) -> float:
    tokens = [position % backend.limits.vocabulary for position in range(start, start + width)]
    part = ForwardInput.chain(start, tokens, width)
    if backend.states and not settles:
        part = part._replace(num_guesses=width)
    started = time.perf_counter()
    backend.forward({0: part})
    backend.commit(0, start, range(width))
    return time.perf_counter() - started
