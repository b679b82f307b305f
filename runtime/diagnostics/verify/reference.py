"""Comparing the backend's logits with those that export computed from the unquantized checkpoint."""

import numpy as np

from ....engines.bundle.reference import read_reference
from ...sampling.sampler import Doubles, log_softmax
from ..instrumented import InstrumentedGenerator
from .check import Check

# The highest mean KL divergence, in nats, and the least share of equal top tokens, that a precision explains.
_LIMITS = {
    "fp32": (0.0001, 0.95),
    "fp16": (0.002, 0.90),
    "bf16": (0.03, 0.75),
    "int8": (0.05, 0.75),
    "int6": (0.05, 0.75),
    "int4": (0.35, 0.40),
}
_LEAST_REST = 1e-5  # the stored values resolve no less
_FEWEST_COUNTED = 32  # tokens, for a share of them to mean anything


def check_reference(generator: InstrumentedGenerator) -> Check:
    graph = generator.bundle.manifest.target
    reference = read_reference(generator.bundle)
    if reference is None:
        remedy = "Export its checkpoint with `--via optimum`" if graph.traced else "Export it again"
        return Check("reference", "skipped", f"the bundle has no reference values. {remedy} to add them")
    divergences = []
    equal = []
    # A first token has huge activations, so that quantizing alone can ruin its logits. No real prompt is that short.
    first = min(1, len(reference.tokens) - 1)
    expected = zip(reference.top_ids[first:], reference.top_logprobs[first:], strict=True)
    for (scores, row), (ids, logprobs) in zip(
        generator.target.score_each(reference.tokens, first), expected, strict=True
    ):
        divergences.append(divergence(np.array(logprobs), log_softmax(scores.logits(row))[ids]))
        equal.append(scores.top_ids[row, 0] == ids[0])
    mean = float(np.mean(divergences))
    agreement = float(np.mean(equal))
    most, least = _LIMITS.get(graph.precision, _LIMITS["int4"])
    return Check.judged(
        "reference",
        mean <= most and (agreement >= least or len(equal) < _FEWEST_COUNTED),
        f"mean KL {mean:.2g} (limit {most:g}) and the same top token for {agreement:.1%} (limit {least:.0%}) of "
        f"{len(equal)} tokens, against the unquantized model",
        f"The target's weights or its engine are wrong: on {generator.backend}, its logits are further from the "
        f"checkpoint's than {graph.precision} explains, most of all at position {first + np.argmax(divergences)}. "
        "Export and build it again. If that changes nothing, choose a finer `--precision`, or another backend.",
        mean_kl=mean,
        largest_kl=max(divergences),
        top_1_agreement=agreement,
    )


def divergence(expected: Doubles, found: Doubles) -> float:
    """KL(expected || found) from a few tokens' log probabilities. The rest count as one, which only lowers it."""
    expected, found = (np.append(row, np.log(max(1 - np.exp(row).sum(), _LEAST_REST))) for row in (expected, found))
    # The last two terms would sum to 0 but for rounding, and keep each token's share from being negative.
    return float((np.exp(expected) * (expected - found) - np.exp(expected) + np.exp(found)).sum())
