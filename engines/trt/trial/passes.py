"""The trial itself: an engine's passes are checked against the bundle's reference values, and timed."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from ...backend import Backend, ForwardInput
from ...bundle.geometry import BATCH_LANES, SHORTEST_GPU_SPAN
from ...bundle.reference import read_reference
from ...cuda import Device
from ...finite_passes import finite_forward
from ...gpu.trial_checks import Checks, empty, fill, judged, trial_text
from ...gpu.trial_results import Timing, Trial
from ..buckets import NARROW_ROWS
from ..models import Chosen, open_engines, sequences_that_fit
from ..store import EngineRecord, Site

_SHORT_CACHE = 128  # tokens. With the widest bucket they fit the shortest span
_LONG_CACHE = 1792
_REPEATS = 9
_SHARE_FOR_BATCHES = 0.5  # of the spare memory, so that batches can't fail an engine that has room for a lone request


def try_engine(site: Site, role: str, records: Mapping[str, EngineRecord]) -> Trial:
    """Checks and times one role's engine in this process. `records` has it, and for a head its target's too."""
    return judged(lambda: _try(site, role, {name: Chosen(record, {}) for name, record in records.items()}))


def _try(site: Site, role: str, chosen: Mapping[str, Chosen]) -> Trial:
    bundle = site.store.bundle
    graph = bundle.manifest.graphs[role]
    reference = read_reference(bundle)
    tokens = trial_text(graph, reference)
    most = sequences_that_fit(bundle, chosen, BATCH_LANES, _SHARE_FOR_BATCHES) if role == "target" else 1
    batches = sorted({2, most}) if most > 1 else []

    with open_engines(site, chosen, most) as models:
        model = models[role]
        lone = model.lone_buckets
        shared = [each for each in model.shared_buckets if each.span == lone[0].span and len(each.lanes) in batches]
        model.make_ready([*lone, *shared])
        detail = "its logits are finite"  # a head's depend on how its rows are grouped, so there is no more to check
        if not graph.head:
            detail = Checks(model, graph, reference, (1, 1, *NARROW_ROWS)).run(role == "target", batches)
        last = model.limits.context - 1
        timings = [each for count in (*batches, 1) for each in _time(model, tokens, count, min(_SHORT_CACHE, last))]
        if last >= SHORTEST_GPU_SPAN:
            timings += _time(model, tokens, 1, min(_LONG_CACHE, last))
    return Trial("passed", detail, tuple(timings))


def _time(model: Backend, tokens: list[int], sequences: int, cached: int) -> list[Timing]:
    """Times a pass of each narrow width, for `sequences` sequences that have `cached` tokens each.

    It takes the best of interleaved passes, which leaves out other programs' work and a clock that has yet to speed up.
    """
    empty(model)
    for seq_id in range(sequences):
        fill(model, seq_id, list(itertools.islice(itertools.cycle(tokens), cached)))
    seconds = defaultdict(list)
    for _, rows in itertools.product(range(_REPEATS), NARROW_ROWS):
        part = ForwardInput(cached, tokens[-1:] * rows, [-1] * rows, rows, num_guesses=rows if model.states else 0)
        started = Device.clock()
        finite_forward(model, dict.fromkeys(range(sequences), part))
        seconds[rows].append(Device.clock() - started)
    return [Timing(sequences, rows, cached, min(each)) for rows, each in seconds.items()]
