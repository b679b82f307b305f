"""From logits to tokens: penalties, temperature, filters and noise."""

import secrets
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..engines.backend import Floats, Scores
from .grammar import Grammar
from .options import Options
from .results import TokenLogprob

_Float = TypeVar("_Float", np.float32, np.float64)
Doubles = NDArray[np.float64]
Path = tuple[int, ...]  # the drafted tokens between the committed ones and the token being chosen
# Tokens that may come next, best first, each with a strength: the log of its odds as its drafter sees them.
Offers = Sequence[tuple[int, float]]

OFFERS = 3  # from one set of logits
_STRONGEST = 12.0
# A typical token is likelier than the first, or than the second times exp(-entropy). These are Medusa's values.
_TYPICAL_ALWAYS, _TYPICAL_SHARE = 0.09, 0.3


class Sampler:
    """The sampling state of one call, shared by the target and its drafters.

    The tokens of a `path` count as committed, so a drafted position is sampled exactly as plain decoding would
    sample it.
    """

    def __init__(
        self, options: Options, prompt: Sequence[int], vocabulary: int, grammar: Grammar | None = None
    ) -> None:
        self.grammar = grammar
        self._options = options
        self._vocabulary = vocabulary
        self._prompt = np.unique(prompt)
        self._output: list[int] = []
        self._seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._noise: dict[int, Doubles] = {}  # by output index
        self._greedy = options.temperature == 0
        self._penalized = bool(options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty)
        self._by_top = self._greedy and not self._penalized and not grammar  # the graph's own ranking stands
        # With no randomness, the two rules are the same.
        self.by_rejection = options.accept == "rejection" and not self._greedy
        self.relaxed = not options.lossless
        self._rule, _, self._rule_count = options.accept.partition(":")
        self.random = np.random.default_rng(self._seed)  # every draw of the rejection rule

    @property
    def mode(self) -> str:
        """Calls of one mode accept drafts at similar rates."""
        return "greedy" if self._greedy and not self.relaxed else self._rule

    @property
    def needs_fixed_drafts(self) -> bool:
        """Under every rule but `exact` the tokens depend on the drafts, so a seed must pin those down too."""
        return (self.by_rejection or self.relaxed) and self._options.seed is not None

    def commit(self, token: int) -> None:
        self._noise.pop(len(self._output), None)
        self._output.append(token)
        if self.grammar:
            self.grammar.commit(token)

    def choose(self, scores: Scores, row: int, path: Sequence[int]) -> int:
        """The target's token."""
        if self._by_top:
            return scores.top_ids.item(row, 0)
        return int(self._perturb(self._log_weights(scores.logits(row), path), path).argmax())

    def preferences(self, logits: Floats, path: Sequence[int]) -> Doubles:
        """[vocabulary], on the logits' scale. The target's token is the one with the most."""
        return self._perturb(self._log_weights(logits, path), path) * (self._options.temperature or 1)

    def tolerated(self, scores: Scores, row: int, path: Sequence[int]) -> list[int]:
        """Under a relaxed rule: the target's token, and then those that may stand in for it, best first."""
        own = self.choose(scores, row, path)
        if self._rule == "typical":
            probs = self.probs(scores, row, path)
            possible = probs[probs > 0]
            entropy = -(possible * np.log(possible)).sum()  # `dot` would wake BLAS threads, which spin against a pass
            passing = np.flatnonzero(probs > min(_TYPICAL_ALWAYS, _TYPICAL_SHARE * np.exp(-entropy)))
            return [own, *(token for token in passing[np.argsort(-probs[passing])].tolist() if token != own)]
        count = int(self._rule_count)
        if self._by_top and count <= scores.top_ids.shape[1]:
            best = scores.top_ids[row].tolist()
        else:
            preferences = self.preferences(scores.logits(row), path)
            top = largest(preferences, count)
            best = top[np.isfinite(preferences[top])].tolist()
        return [own, *(token for token in best if token != own)][:count]

    def offers(self, scores: Scores, path: Path) -> tuple[Offers, Doubles | None]:
        """A draft model's tokens, ranked as the target will rank its own. Its vocabulary may be padded differently.

        Under the rejection rule the first is a draw, from the distribution that is returned too.
        """
        if self._by_top:
            ids = scores.top_ids[0].tolist()
            if max(ids) < self._vocabulary:
                return _offers(ids, scores.top_logits[0].tolist()), None
        weights = self._log_weights(scores.logits(0), path)
        perturbed = self._perturb(weights, path) * (self._options.temperature or 1)  # back on the logits' scale
        near = np.flatnonzero(perturbed >= perturbed.max() - _STRONGEST)
        top = near[largest(perturbed[near], OFFERS + 1)]
        return _offers(top.tolist(), perturbed[top].tolist()), softmax(weights) if self.by_rejection else None

    def offers_among(self, ids: list[int], logits: list[float], path: Path, extra: float = 0.0) -> Offers:
        """As `offers`, from a few top logits alone, and with `extra` strength. Only the noise is applied."""
        if not self._greedy and not self.by_rejection:
            noise, scale = self._keyed_noise(path), self._options.temperature
            ranked = sorted(
                [(logit + scale * noise.item(token), token) for token, logit in zip(ids, logits, strict=True)]
            )
            ids, logits = [token for _, token in reversed(ranked)], [logit for logit, _ in reversed(ranked)]
        return _offers(ids, logits, extra)

    def probs(self, scores: Scores, row: int, path: Sequence[int]) -> Doubles:
        return softmax(self._log_weights(scores.logits(row), path))

    def _log_weights(self, logits: Floats, path: Sequence[int]) -> Doubles:
        """[vocabulary] log probabilities up to a constant; -inf where a token can't be chosen."""
        options = self._options
        weights: Doubles = np.full(self._vocabulary, -1e30)  # finite, in case a grammar allows nothing else
        weights[: len(logits)] = logits[: self._vocabulary]
        if self._penalized:
            self._penalize(weights, Counter([*self._output, *path]))
        if self.grammar:
            weights[~self.grammar.allowed(path)] = -np.inf
        if self._greedy:
            return weights
        weights -= weights.max()
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, as it should
            weights /= options.temperature
        weights[weights < _cutoff(weights, options)] = -np.inf
        return weights

    def _penalize(self, weights: Doubles, output: Counter[int]) -> None:
        options = self._options
        used = np.fromiter(output, np.int64)
        seen = np.concatenate([self._prompt, used])  # an index that repeats is assigned one value twice
        factor = options.repetition_penalty
        weights[seen] = np.where(weights[seen] > 0, weights[seen] / factor, weights[seen] * factor)
        counts = np.fromiter(output.values(), np.float64)
        weights[used] -= options.presence_penalty + options.frequency_penalty * counts

    def _perturb(self, weights: Doubles, path: Sequence[int]) -> Doubles:
        """Adds Gumbel noise, after which the argmax is a sample."""
        if self._greedy:
            return weights
        if self.by_rejection:
            return weights + _gumbel(self.random, self._vocabulary)
        return weights + self._keyed_noise(path)

    def _keyed_noise(self, path: Sequence[int]) -> Doubles:
        """Keyed by seed, output index and token id alone: the same for target and drafters, on any step."""
        index = len(self._output) + len(path)
        if index not in self._noise:
            keyed = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(index,)))
            self._noise[index] = _gumbel(keyed, self._vocabulary)
        return self._noise[index]


def token_logprob(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    count = min(alternatives, len(logprobs))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top = sorted(((index, float(logprobs[index])) for index in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, float(logprobs[token]), top)


def _cutoff(weights: Doubles, options: Options) -> float:
    """The least weight that passes top-k, then top-p, then min-p. The largest weight is 0, and ties stay."""
    cutoff = -np.inf
    if 0 < options.top_k < len(weights):
        cutoff = np.partition(weights, -options.top_k)[-options.top_k]
    if options.top_p < 1:
        descending = np.sort(weights[weights >= cutoff])[::-1]
        mass = np.cumsum(np.exp(descending))
        cutoff = descending[np.searchsorted(mass, options.top_p * mass[-1])]
    return float(max(cutoff, np.log(options.min_p)) if options.min_p else cutoff)


def _gumbel(random: np.random.Generator, size: int) -> Doubles:
    # In float32 a draw is exactly 0 often enough to hand a step to an arbitrary token of a large vocabulary.
    noise: Doubles = -np.log(np.maximum(random.standard_exponential(size), 1e-300))
    return noise


def softmax(weights: NDArray[_Float]) -> NDArray[_Float]:
    probs: NDArray[_Float] = np.exp(weights - weights.max())
    probs /= probs.sum()
    return probs


def log_softmax(logits: Floats) -> Doubles:
    logprobs: Doubles = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def largest(values: NDArray[_Float], count: int) -> NDArray[np.intp]:
    """Indices, of the largest first."""
    count = min(count, len(values))
    best = np.argpartition(values, -count)[-count:]
    return best[np.argsort(-values[best])]


def _offers(ids: list[int], descending: list[float], extra: float = 0.0) -> Offers:
    """A token's strength is its lead over the best that is not offered."""
    floor = descending[0] - _STRONGEST
    if len(descending) > OFFERS and descending[OFFERS] > floor:
        floor = descending[OFFERS]
    floor -= extra
    return [(token, logit - floor) for token, logit in zip(ids[:OFFERS], descending, strict=False) if logit >= floor]
