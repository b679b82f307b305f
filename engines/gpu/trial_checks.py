"""A trial's checks: a model's wide passes against the reference values, and its other passes against the wide ones."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np

from ...errors import ForedraftError
from ..backend import Backend, Floats, ForwardInput
from ..bundle.manifest import Graph
from ..bundle.reference import Reference, compare, divergence
from ..finite_passes import NotFiniteError, finite_forward, logits_after_each
from ..probabilities import log_softmax
from .trial_results import Trial

_TEXT = 288  # tokens, for a bundle that has no reference values
_BATCH_TEXT = 64
_FIRST_TOKENS = 17  # tokens that are prefilled before the narrow passes
_KEPT = 32  # how many of each row's likeliest tokens are compared
# The most KL between one token's distributions in two buckets. Rounding explains up to 0.002, and a wrong row gives
# about 1 or more.
_MOST_DIVERGENCE = 0.05


class _WrongError(Exception):
    """A check failed. The message says what was computed wrongly."""


def judged(run: Callable[[], Trial]) -> Trial:
    """Calls `run` and returns its trial. If it raises a known error, returns a "wrong" or "failed" trial instead."""
    try:
        return run()
    except NotFiniteError:
        return Trial("wrong", "its logits are not finite, as when a model overflows float16 and needs bf16")
    except _WrongError as error:
        return Trial("wrong", str(error))
    except ForedraftError as error:
        return Trial("failed", str(error))


def trial_text(graph: Graph, reference: Reference | None) -> list[int]:
    text = reference.tokens if reference else range(_TEXT)
    return [token % graph.geometry.vocabulary for token in text][: graph.geometry.context]


class Checks:
    """Checks that a model, which must not be a head, gives the same logits in every kind of pass.

    A graph that `keeps_bits` must give a token the very same bits.
    """

    def __init__(self, model: Backend, graph: Graph, reference: Reference | None, widths: Sequence[int]) -> None:
        """`reference` has the bundle's reference values. `widths` are the widths of narrow passes to take in turn."""
        self._model = model
        self._graph = graph
        self._reference = reference
        self._widths = widths
        self._tokens = trial_text(graph, reference)
        self._expected: list[tuple[Any, Any]] = []  # after each token: the likeliest next ones, and their logprobs

    def run(self, is_target: bool, batches: Sequence[int]) -> str:
        """Runs all the checks and returns a summary, or raises an error for `judged`.

        `batches` are the numbers of sequences to try together, after a lone one.
        """
        model = self._model
        wide = map(self._noted, logits_after_each(model, self._tokens, model.limits.widest_pass))
        if self._reference and is_target:
            precision = self._graph.precision
            comparison = compare(self._reference, precision, wide)
            if not comparison.passed:
                raise _WrongError(
                    f"its logits are further from the checkpoint's than {precision} explains: {comparison}"
                )
            summary = f"mean KL {comparison.mean_kl:.2g} from the reference values"
        else:
            for _ in wide:
                pass
            summary = "its buckets agree with each other"
        if self._graph.geometry.paging:
            empty(model)
            self._compare([("a prompt's pass", len(self._tokens) - 1, fill(model, 0, self._tokens))])
        for sequences in (1, *batches):
            self._compare(self._in_every_bucket(self._tokens[: _BATCH_TEXT if sequences > 1 else None], sequences))
        return summary

    def _noted(self, logits: Floats) -> Floats:
        ids = np.argpartition(-logits, min(_KEPT, len(logits) - 1))[:_KEPT]
        self._expected.append((ids, log_softmax(logits)[ids]))
        return logits

    def _compare(self, rows: Iterable[tuple[str, int, Floats]]) -> None:
        by_bucket = defaultdict(list)
        for bucket, position, logits in rows:
            ids, expected = self._expected[position]
            found = log_softmax(logits)[ids]
            if self._graph.keeps_bits and not np.array_equal(found, expected):
                raise _WrongError(f"{bucket} gives other bits than a wide pass does, at position {position}")
            by_bucket[bucket].append(divergence(expected, found))
        for bucket, divergences in by_bucket.items():
            # The median, since rounding alone can send the odd token to another expert.
            if (typical := median(divergences)) > _MOST_DIVERGENCE:
                raise _WrongError(f"{bucket} gives other logits than a wide pass does (KL {typical:.2g})")

    def _in_every_bucket(self, tokens: list[int], sequences: int) -> Iterator[tuple[str, int, Floats]]:
        """Runs the text in passes of each width in turn. Yields a pass's description, a position and the logits there.

        Each sequence is a token ahead of the one before, so that a mix-up of sequences shows.
        """
        model = self._model
        empty(model)
        starts = [min(_FIRST_TOKENS + seq_id, len(tokens)) for seq_id in range(sequences)]
        for seq_id, start in enumerate(starts):
            fill(model, seq_id, tokens[:start])
        for width in itertools.cycle(min(width, model.limits.widest_pass) for width in self._widths):
            if max(starts) + width > len(tokens):
                return
            passes = {seq_id: _with_a_decoy(model, start, tokens, width) for seq_id, start in enumerate(starts)}
            scores = finite_forward(model, {seq_id: part for seq_id, (part, _) in passes.items()})
            for seq_id, (part, path) in passes.items():
                described = f"a pass of {width} row{'s' * (width > 1)}" + f" for request {seq_id + 1}" * (sequences > 1)
                for depth, row in enumerate(path):
                    yield described, part.start + depth, scores[seq_id].logits(row)
            for seq_id, (part, path) in passes.items():
                model.commit(seq_id, part.start, path)
                starts[seq_id] += len(path)


def _with_a_decoy(model: Backend, start: int, tokens: list[int], width: int) -> tuple[ForwardInput, list[int]]:
    """Returns a pass of `width` rows over the text from `start`, and the rows that hold the text.

    If the model takes trees, row 1 is a wrong guess that no other row may see.
    """
    if width == 1 or not model.limits.takes_trees:
        return ForwardInput.chain(start, tokens[start : start + width], width), list(range(width))
    first, *rest = tokens[start : start + width - 1]
    parents = [-1, 0, 0, *range(2, width - 1)]
    return ForwardInput(start, [first, tokens[0], *rest], parents, width), [0, *range(2, width)]


def fill(model: Backend, seq_id: int, tokens: list[int]) -> Floats:
    """Prefills a sequence from its start. Returns the logits after its last token."""
    width = model.limits.widest_prefill
    for start in range(0, len(tokens), width):
        chunk = tokens[start : start + width]
        scores = finite_forward(model, {seq_id: ForwardInput.chain(start, chunk)})
        model.commit(seq_id, start, range(len(chunk)))
    return scores[seq_id].logits(0)


def empty(model: Backend) -> None:
    for seq_id in range(model.limits.sequences):
        model.trim(seq_id, 0)
