"""The trial itself: an engine's passes are checked against the bundle's reference values, and timed."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import numpy as np

from ....errors import ForedraftError
from ...backend import Backend, Floats, ForwardInput
from ...bundle.batch_io import BATCH_LANES
from ...bundle.geometry import SHORTEST_GPU_SPAN
from ...bundle.reference import Reference, compare, divergence, read_reference
from ...cuda import Device
from ...finite_passes import NotFiniteError, finite_forward, logits_after_each
from ...probabilities import log_softmax
from ..buckets import NARROW_ROWS, WIDEST_SHARED
from ..models import Chosen, open_engines, sequences_that_fit
from ..store import EngineRecord, Site
from .results import Timing, Trial

_SHORT_CACHE = 128  # tokens. With the widest bucket they fit the shortest span
_LONG_CACHE = 1792
_REPEATS = 9
_SHARE_FOR_BATCHES = 0.5  # of the spare memory, so that they can't fail an engine that has room for a lone request
_TEXT = 288  # tokens, for a bundle that has no reference values
_BATCH_TEXT = 64
_KEPT = 32  # of each row's likeliest tokens
# Between one token's distributions in two buckets. Rounding explains up to 0.002, and a wrong row about 1 or more.
_MOST_DIVERGENCE = 0.05


class _WrongError(Exception):
    """Says what the engine computed wrongly."""


def try_engine(site: Site, role: str, records: Mapping[str, EngineRecord]) -> Trial:
    """`records` has that role's engine, and for a head its target's too."""
    try:
        return _try(site, role, {name: Chosen(record, {}) for name, record in records.items()})
    except NotFiniteError:
        return Trial("wrong", "its logits are not finite, as when a model overflows float16 and needs bf16")
    except _WrongError as error:
        return Trial("wrong", str(error))
    except ForedraftError as error:
        return Trial("failed", str(error))


def _try(site: Site, role: str, chosen: Mapping[str, Chosen]) -> Trial:
    bundle = site.store.bundle
    graph = bundle.manifest.graphs[role]
    reference = read_reference(bundle)
    text = reference.tokens if reference else range(_TEXT)
    tokens = [token % graph.geometry.vocabulary for token in text][: graph.geometry.context]
    most = sequences_that_fit(bundle, chosen, BATCH_LANES, _SHARE_FOR_BATCHES) if role == "target" else 1
    batches = sorted({2, most}) if most > 1 else []

    with open_engines(site, chosen, most) as models:
        model = models[role]
        lone = model.lone_buckets
        shared = [each for each in model.shared_buckets if each.span == lone[0].span and len(each.lanes) in batches]
        model.make_ready([*lone, *shared])
        detail = "its logits are finite"  # a head's depend on how its rows are grouped, so there is no more to check
        if not graph.head:
            detail = _check(model, tokens, reference if role == "target" else None, graph.precision, batches)
        last = model.limits.context - 1
        timings = [each for count in (*batches, 1) for each in _time(model, tokens, count, min(_SHORT_CACHE, last))]
        if last >= SHORTEST_GPU_SPAN:
            timings += _time(model, tokens, 1, min(_LONG_CACHE, last))
    return Trial("passed", detail, tuple(timings))


def _check(
    model: Backend, tokens: list[int], reference: Reference | None, precision: str, batches: Sequence[int]
) -> str:
    """Holds the widest passes to the reference values, and every other bucket to those passes. Returns a summary."""
    expected = []  # after each token: the likeliest next ones in a wide pass, and their log probabilities

    def noted(logits: Floats) -> Floats:
        ids = np.argpartition(-logits, min(_KEPT, len(logits) - 1))[:_KEPT]
        expected.append((ids, log_softmax(logits)[ids]))
        return logits

    wide = logits_after_each(model, tokens, model.limits.widest_pass)
    if reference:
        comparison = compare(reference, precision, map(noted, wide))
        if not comparison.passed:
            raise _WrongError(f"its logits are further from the checkpoint's than {precision} explains: {comparison}")
        summary = f"mean KL {comparison.mean_kl:.2g} from the reference values"
    else:
        for logits in wide:
            noted(logits)
        summary = "its buckets agree with each other"

    for sequences in (1, *batches):
        by_bucket = defaultdict(list)
        for bucket, position, logits in _in_every_bucket(
            model, tokens[: _BATCH_TEXT if sequences > 1 else None], sequences
        ):
            ids, logprobs = expected[position]
            by_bucket[bucket].append(divergence(logprobs, log_softmax(logits)[ids]))
        for bucket, divergences in by_bucket.items():
            # The median, since rounding alone can send the odd token to another expert.
            if (typical := median(divergences)) > _MOST_DIVERGENCE:
                raise _WrongError(f"{bucket} gives other logits than a wide pass does (KL {typical:.2g})")
    return summary


def _in_every_bucket(model: Backend, tokens: list[int], sequences: int) -> Iterator[tuple[str, int, Floats]]:
    """Runs the text in passes of each width in turn. Yields a pass's description, a position and the logits there.

    Each sequence is a token ahead of the one before, so that a mix-up of lanes shows.
    """
    _empty(model)
    starts = [min(WIDEST_SHARED + 1 + seq_id, len(tokens)) for seq_id in range(sequences)]
    for seq_id, start in enumerate(starts):
        _fill(model, seq_id, tokens[:start])
    for width in itertools.cycle((1, 1, *NARROW_ROWS)):
        if max(starts) + width > len(tokens):
            return
        passes = {seq_id: _with_a_decoy(model, start, tokens, width) for seq_id, start in enumerate(starts)}
        scores = finite_forward(model, {seq_id: part for seq_id, (part, _) in passes.items()})
        for seq_id, (part, path) in passes.items():
            described = f"a pass of {width} row{'s' * (width > 1)}" + f" for request {seq_id + 1}" * (sequences > 1)
            yield from ((described, part.start + depth, scores[seq_id].logits(row)) for depth, row in enumerate(path))
        for seq_id, (part, path) in passes.items():
            model.commit(seq_id, part.start, path)
            starts[seq_id] += len(path)


def _with_a_decoy(model: Backend, start: int, tokens: list[int], width: int) -> tuple[ForwardInput, list[int]]:
    """A pass of the text, and the rows that hold it. In a tree, row 1 is a wrong guess that no other row may see."""
    if width == 1 or not model.limits.takes_trees:
        return ForwardInput.chain(start, tokens[start : start + width], width), list(range(width))
    first, *rest = tokens[start : start + width - 1]
    parents = [-1, 0, 0, *range(2, width - 1)]
    return ForwardInput(start, [first, tokens[0], *rest], parents, width), [0, *range(2, width)]


def _time(model: Backend, tokens: list[int], sequences: int, cached: int) -> list[Timing]:
    """The best of interleaved passes, which leaves out other programs' work and a clock that has yet to speed up."""
    _empty(model)
    for seq_id in range(sequences):
        _fill(model, seq_id, list(itertools.islice(itertools.cycle(tokens), cached)))
    seconds = defaultdict(list)
    for _, rows in itertools.product(range(_REPEATS), NARROW_ROWS):
        part = ForwardInput(cached, tokens[-1:] * rows, [-1] * rows, rows, num_guesses=rows if model.states else 0)
        started = Device.clock()
        finite_forward(model, dict.fromkeys(range(sequences), part))
        seconds[rows].append(Device.clock() - started)
    return [Timing(sequences, rows, cached, min(each)) for rows, each in seconds.items()]


def _fill(model: Backend, seq_id: int, tokens: list[int]) -> None:
    """Prefills a sequence from its start."""
    width = model.limits.widest_prefill
    for start in range(0, len(tokens), width):
        chunk = tokens[start : start + width]
        finite_forward(model, {seq_id: ForwardInput.chain(start, chunk)})
        model.commit(seq_id, start, range(len(chunk)))


def _empty(model: Backend) -> None:
    for seq_id in range(model.limits.sequences):
        model.trim(seq_id, 0)
