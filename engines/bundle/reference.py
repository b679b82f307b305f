"""A bundle's reference values: what its target should compute, from a pass with no quantization."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import ForedraftError
from ..probabilities import log_softmax
from .reader import Bundle

# The highest mean KL divergence, in nats, and the least share of equal top tokens, that a precision explains.
_LIMITS = {
    "fp32": (0.0001, 0.95),
    "fp16": (0.002, 0.90),
    "bf16": (0.03, 0.75),
    "int8": (0.05, 0.75),
    "int6": (0.05, 0.75),
    "int4": (0.35, 0.40),
}
_LEAST_REST = 1e-5  # a floor for the probability of all other tokens, since the stored values resolve no less
_FEWEST_COUNTED = 32  # with fewer tokens than this, the share of equal top tokens means nothing


class Reference(msgspec.Struct, frozen=True):
    tokens: list[int]
    # After each token, the likeliest next ones, best first, and their natural-log probabilities.
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]

    def __post_init__(self) -> None:
        lists = (self.top_ids, self.top_logprobs)
        widths = {len(row) for rows in lists for row in rows}
        if {len(rows) for rows in lists} != {len(self.tokens)} or len(widths) != 1 or 0 in widths:
            raise ValueError("its lists are empty, or differ in length")


def read_reference(bundle: Bundle) -> Reference | None:
    graph = bundle.manifest.target
    if graph.reference is None:
        return None
    try:
        reference = msgspec.json.decode(bundle.read_text(graph.reference), type=Reference)
        ids = set(reference.tokens).union(*reference.top_ids)
        geometry = graph.geometry
        if min(ids) < 0 or max(ids) >= geometry.vocabulary or len(reference.tokens) > geometry.context:
            raise ValueError("its tokens don't fit the target")
    except (ValueError, msgspec.DecodeError) as error:
        raise ForedraftError(
            f"{bundle.folder / graph.reference} holds no valid reference values ({error}). Export the bundle again."
        ) from None
    return reference


@dataclass(frozen=True)
class Comparison:
    """How closely a model's logits match the reference values."""

    precision: str
    tokens: int
    mean_kl: float
    largest_kl: float
    worst_position: int
    agreement: float  # the share of tokens after which the likeliest is the same

    @property
    def passed(self) -> bool:
        most, least = self._limits
        return self.mean_kl <= most and (self.agreement >= least or self.tokens < _FEWEST_COUNTED)

    @property
    def most_kl(self) -> float:
        return self._limits[0]

    def __str__(self) -> str:
        most, least = self._limits
        return (
            f"mean KL {self.mean_kl:.2g} (limit {most:g}) and the same top token for {self.agreement:.1%} (limit "
            f"{least:.0%}) of {self.tokens} tokens"
        )

    @property
    def _limits(self) -> tuple[float, float]:
        return _LIMITS.get(self.precision, _LIMITS["int4"])


def compare(reference: Reference, precision: str, rows: Iterable[NDArray[np.float32]]) -> Comparison:
    """Compares a model's logits with the reference values. `rows` are its logits after each reference token."""
    divergences = []
    equal = []
    for logits, ids, logprobs in zip(rows, reference.top_ids, reference.top_logprobs, strict=True):
        divergences.append(divergence(np.array(logprobs), log_softmax(logits)[ids]))
        equal.append(logits.argmax() == ids[0])
    # A first token has huge activations, so that quantizing alone can ruin its logits. No real prompt is that short.
    first = min(1, len(equal) - 1)
    counted = np.array(divergences[first:])
    worst = int(counted.argmax())
    agreement = float(np.mean(equal[first:]))
    return Comparison(precision, len(counted), float(counted.mean()), float(counted[worst]), first + worst, agreement)


def divergence(expected: NDArray[np.float64], found: NDArray[np.float64]) -> float:
    """Returns KL(expected

    found), given the log probabilities of a few tokens. All other tokens count as one, which can only lower the result.
    """
    expected, found = (np.append(row, np.log(max(1 - np.exp(row).sum(), _LEAST_REST))) for row in (expected, found))
    # The last two terms would sum to 0 but for rounding, and keep each token's share from being negative.
    return float((np.exp(expected) * (expected - found) - np.exp(expected) + np.exp(found)).sum())
