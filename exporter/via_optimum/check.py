"""Running a traced graph before it is accepted. A trace records one path through the code, which may not hold."""

from collections.abc import Iterable
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np

from ...engines.backend import Backend, Floats, ForwardInput
from ...engines.bundle.manifest import Graph
from ...engines.bundle.reference import Reference, compare
from ...engines.ort.cpu_backend import CpuBackend
from ...engines.ort.cpu_sessions import open_cpu_session
from ...errors import ForedraftError
from .reader import AGAIN

# Of a row's error, as a share of the spread of its logits. A wrong mask or position gives about 1.
_TOLERANCES = {"fp32": 0.02, "fp16": 0.1}
_WIDTHS = (7, 1, 4, 1, 1, 2)


def check_graph(
    folder: Path, graph: Graph, sample: list[int], expected: Floats | None, reference: Reference | None
) -> None:
    """Raises ForedraftError unless the traced graph gives the right logits for `sample`.

    Narrow passes with rollbacks must agree with wide ones. Those must agree with transformers' `expected` logits and
    with the `reference`, where these are given.
    """
    with closing(CpuBackend(folder, graph, open_cpu_session(folder, graph, None))) as backend:
        wide = _logits(backend, sample, [backend.limits.widest_pass])
        narrow = _logits(backend, sample, _WIDTHS)
    if _differ(narrow, wide, graph.precision):
        raise ForedraftError(f"its graph scores a token differently beside others, so it can't verify drafts. {AGAIN}")
    fails_verify = reference is not None and not compare(reference, graph.precision, wide).passed
    if fails_verify or (expected is not None and _differ(wide, expected, graph.precision)):
        raise ForedraftError(
            "Optimum's graph doesn't give the logits that transformers does. Upgrade optimum-onnx, or choose another "
            "model."
        )


def _logits(backend: Backend, sample: list[int], widths: Iterable[int]) -> Floats:
    """Returns the logits after each token of `sample`, from passes that cycle through `widths`.

    To test rollback, a pass that has room ends in a wrong guess, which the next overwrites.
    """
    rows: list[Floats] = []
    for width in cycle(widths):
        start = len(rows)
        if not (tokens := sample[start : start + width]):
            break
        has_room = 1 < width < backend.limits.widest_pass and start + width < len(sample)
        guessed = [*tokens, sample[0]] if has_room else tokens
        scores = backend.forward({0: ForwardInput.chain(start, guessed, len(guessed))})[0]
        if not scores.finite:
            raise ForedraftError("its graph gives logits that are not finite. Check its weights, or export it in fp32.")
        rows += [scores.logits(row).copy() for row in range(len(tokens))]
        backend.commit(0, start, range(len(tokens)))
    return np.array(rows)


def _differ(found: Floats, expected: Floats, precision: str) -> bool:
    """Whether any row of logits differs beyond the tolerance, ignoring shifts of a row, which change no probability."""
    return not ((found - expected).std(axis=1) <= _TOLERANCES[precision] * expected.std(axis=1)).all()
