"""From logits to tokens: penalties, temperature, filters and noise.

Each choice is first tried on the graph's top logits, and the row is fetched only if they can't settle it. The result is
the same either way.
"""

import math
import secrets
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ...engines.backend import Floats, PassScores, Scores
from ..constraints.grammar import Grammar
from ..options import Options
from . import whole_row
from .bans import Bans
from .candidates import NUM_WEIGHED, Candidates, DraftProbs, best_candidates, likely_masses, noisy_candidates
from .noise import Noise, NoiseByIndex
from .penalties import Penalties
from .shortlist import Shortlist, TopLogits, shortlist
from .whole_row import LEADING_RANKS, Survivors

_Float = TypeVar("_Float", np.float32, np.float64)
Doubles = NDArray[np.float64]
Branch = tuple[int, ...]  # the drafted tokens between the committed ones and the token being chosen

_LEFT_OUT = -1e30  # the logit of a token that a draft lacks: finite, in case a grammar allows nothing else
_FOR_TIES = 4  # top logits beyond top-k, without which a tie would need the whole row
# A token is typical if its probability exceeds the first value, or the second times exp(-entropy). Both are Medusa's.
_TYPICAL_ALWAYS = 0.09
_TYPICAL_SHARE = 0.3


class Sampler:
    """The sampling state of one call, shared by the target and its drafters.

    The tokens of a `path` count as committed, so a drafted position is sampled exactly as plain decoding would
    sample it.
    """

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        vocabulary: int,
        grammar: Grammar | None = None,
        bans: Bans | None = None,
    ) -> None:
        self.grammar = grammar
        self._constraints = [each for each in (grammar, bans) if each]
        self._options = options
        self._vocabulary = vocabulary
        self._committed = 0
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._noise = NoiseByIndex(seed)
        self._greedy = options.temperature == 0
        penalized = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        penalized = penalized or bool(options.logit_bias)
        self._penalties = Penalties(options, prompt) if penalized else None
        self._alters = bool(penalized or self._constraints)  # the graph's own ranking doesn't stand
        self._by_top = self._greedy and not self._alters
        self._chosen_among = LEADING_RANKS  # how many of the target's top logits are used
        self._guessed_among = None  # how many of a draft's top logits are used. None for all
        if not self._alters:
            self._guessed_among = NUM_WEIGHED if self._greedy else options.top_k or None
            if options.top_k and not self._greedy:
                self._chosen_among = min(options.top_k + _FOR_TIES, LEADING_RANKS)
        # With no randomness, the two rules are the same.
        self.by_rejection = options.accept == "rejection" and not self._greedy
        self.noise_weight = 0.0 if self.by_rejection else min(options.temperature, 1.0)
        self.relaxed = not options.lossless
        self._rule, _, self._rule_count = options.accept.partition(":")
        self.random = np.random.default_rng(seed)  # every draw of the rejection rule
        # Calls of one mode accept drafts at similar rates.
        self.mode = "greedy" if self._greedy and not self.relaxed else self._rule
        # Under every rule but `exact` the tokens depend on the drafts, so a seed must pin those down too.
        self.needs_fixed_drafts = (self.by_rejection or self.relaxed) and options.seed is not None

    def commit(self, token: int) -> None:
        self._noise.pop(self._committed, None)
        self._committed += 1
        if self._penalties:
            self._penalties.commit(token)
        for constraint in self._constraints:
            constraint.commit(token)

    def choose(self, scores: Scores, row: int, path: Sequence[int]) -> int:
        """Return the token that the target chooses from `row` of `scores`, after the drafted tokens `path`."""
        if self._by_top:
            return scores.top_ids.item(row, 0)
        if (token := self._settled_token(scores, row, path)) is not None:
            return token
        raw = scores.logits(row)
        if self._greedy:
            return int(self._altered(raw, path).argmax())
        # Without top-k most of the row survives, so it pays to work out what the graph left out, and try again.
        lacks_summary = scores.logsumexp is None or scores.top_ids.shape[1] < LEADING_RANKS
        if lacks_summary and not self._options.top_k:
            token = self._settled_token(_summary(raw), 0, path)
            if token is not None:
                return token
        return whole_row.draw(self._survivors(raw, path), raw, self.noise_after(path))

    def probs(self, scores: Scores, row: int, path: Sequence[int]) -> Doubles:
        """Return the target's probabilities after `path`, with penalties, temperature and filters: [vocabulary]."""
        found = self._distribution(scores, row, path)
        probs = np.zeros(self._vocabulary)
        probs[found.ids] = softmax(found.weights)
        return probs

    def preferences(self, logits: Floats, path: Sequence[int]) -> Doubles:
        """Return how strongly the target prefers each token, noise included: [vocabulary], on the logits' scale.

        The token with the highest value is the one that the target chooses.
        """
        if self._greedy:
            return self._altered(logits, path).astype(np.float64)
        found = self._survivors(logits, path)
        standings = whole_row.standings(found, logits, self.noise_after(path))
        preferences = np.full(self._vocabulary, -np.inf)
        preferences[found.ids] = standings * self._options.temperature
        return preferences

    def tolerated(self, scores: Scores, row: int, path: Sequence[int]) -> list[int]:
        """Return the target's token, and then those that a relaxed rule accepts in its place, best first."""
        own = self.choose(scores, row, path)
        if self._rule == "typical":
            return [own, *(token for token in self._typical(scores, row, path) if token != own)]
        count = int(self._rule_count)
        return [own, *(token for token in self._preferred(scores, row, path, count) if token != own)][:count]

    def candidates(self, scores: Scores, row: int, path: Branch) -> tuple[Candidates, DraftProbs | None]:
        """Rank a neural drafter's tokens as the target will rank its own, using only the drafter's top logits.

        Under the rejection rule the first candidate is a draw, and the distribution that it was drawn from is returned
        too. Otherwise the second result is None.
        """
        ids, logits = self._guesses(scores, row, path)
        if self._greedy:
            return best_candidates(ids, logits), None
        masses = likely_masses(logits, self._options)
        del ids[len(masses) :]
        if not self.by_rejection:
            return noisy_candidates(ids, logits, self.noise_after(path), self._options.temperature), None
        noise = dict(zip(ids, self.random.gumbel(size=len(ids)).tolist(), strict=True))
        total = sum(masses)
        proposal = {token: mass / total for token, mass in zip(ids, masses, strict=True)}
        leads = [logit - logits[0] for logit in logits]  # or a tiny temperature's noise would be lost in rounding
        return noisy_candidates(ids, leads, noise, self._options.temperature), proposal

    def noise_after(self, path: Sequence[int]) -> Noise:
        """Return the noise that the target will add to its weights for the token after `path`.

        `noise_weight` says how much that matters to a guess.
        """
        return self._noise[self._committed + len(path)]

    def _guesses(self, scores: Scores, row: int, path: Branch) -> tuple[list[int], list[float]]:
        """A draft's best tokens and their altered logits. Its vocabulary may be padded differently."""
        ids = scores.top_ids[row, : self._guessed_among].tolist()
        logits = scores.top_logits[row, : self._guessed_among].tolist()
        if self._alters or max(ids) >= self._vocabulary:
            ids, logits = self._altered_few(ids, logits, path)
        if ids:
            return ids, logits
        given = scores.logits(row)[: self._vocabulary]  # a grammar allows none of the top logits
        whole = self._altered(np.pad(given, (0, self._vocabulary - len(given)), constant_values=_LEFT_OUT), path)
        top = largest(whole, LEADING_RANKS)
        top = top[np.isfinite(whole[top])]
        return top.tolist(), whole[top].tolist()

    def _typical(self, scores: Scores, row: int, path: Sequence[int]) -> list[int]:
        found = self._distribution(scores, row, path)
        probs = softmax(found.weights)
        possible = probs[probs > 0]
        entropy = -(possible * np.log(possible)).sum()  # `dot` would wake BLAS threads, which spin against a pass
        passing = np.flatnonzero(probs > min(_TYPICAL_ALWAYS, _TYPICAL_SHARE * np.exp(-entropy)))
        typical: list[int] = found.ids[passing[np.argsort(-probs[passing], kind="stable")]].tolist()
        return typical

    def _preferred(self, scores: Scores, row: int, path: Sequence[int], count: int) -> list[int]:
        """Return the `count` tokens with the highest `preferences`, among those that can be chosen."""
        if self._greedy:
            top = self._top_logits(scores, row, path)
            if top and count <= len(top.ids) and top.logits[count - 1] > top.ceiling:
                ranked = sorted(zip(top.logits, top.ids, strict=True), key=_best_first)
                return [token for _, token in ranked[:count]]
        elif listed := self._exact_shortlist(scores, row, path):
            noise = self.noise_after(path)
            pairs = zip(listed.ids, listed.weights, strict=True)
            ranked = sorted([(weight + noise[token], token) for token, weight in pairs], key=_best_first)
            return [token for score, token in ranked[:count] if score > -math.inf]
        preferences = self.preferences(scores.logits(row), path)
        best = largest(preferences, count)
        preferred: list[int] = best[np.isfinite(preferences[best])].tolist()
        return preferred

    def _settled_token(self, scores: Scores, row: int, path: Sequence[int]) -> int | None:
        if not (top := self._top_logits(scores, row, path)):
            return None
        if self._greedy:
            return top.ids[0]
        listed = shortlist(top, self._options)
        if listed.tail_mass is not None and scores.top_ids.shape[1] < LEADING_RANKS:
            return None
        return listed.draw(self.noise_after(path))

    def _distribution(self, scores: Scores, row: int, path: Sequence[int]) -> Survivors:
        if not self._greedy and (listed := self._exact_shortlist(scores, row, path)):
            order = np.argsort(listed.ids)
            return Survivors(np.array(listed.ids)[order], np.array(listed.weights)[order])
        return self._survivors(scores.logits(row), path)

    def _exact_shortlist(self, scores: Scores, row: int, path: Sequence[int]) -> Shortlist | None:
        top = self._top_logits(scores, row, path)
        listed = shortlist(top, self._options) if top else None
        return listed if listed and listed.is_exact else None

    def _top_logits(self, scores: Scores, row: int, path: Sequence[int]) -> TopLogits | None:
        """Return a row's top logits after penalties and constraints, or None if the best token may be outside them."""
        raw = scores.top_logits[row, : self._chosen_among].tolist()
        edge = -math.inf
        if len(raw) < self._vocabulary:
            edge = raw[-1]
            del raw[raw.index(edge) :]  # tokens outside the top logits may tie with these
        ids = scores.top_ids[row, : len(raw)].tolist()
        logits = raw
        ceiling = edge
        if self._alters:
            ids, logits = self._altered_few(ids, raw, path)
        total = None if scores.logsumexp is None else scores.logsumexp.item(row)
        if self._penalties and self._penalties.may_raise:
            ceiling = self._penalties.ceiling(edge, path)
            total = None
        if not ids or logits[0] <= ceiling:
            return None
        return TopLogits(ids, logits, ceiling, self._vocabulary - len(raw), raw, edge, total, self._alters)

    def _altered_few(self, ids: list[int], logits: list[float], path: Sequence[int]) -> tuple[list[int], list[float]]:
        """Those of `ids` that the target may choose, best first, and their penalized logits."""
        if self._penalties:
            logits = self._penalties.apply(ids, logits, path)
        pairs = [(-logit, token) for token, logit in zip(ids, logits, strict=True) if token < self._vocabulary]
        if self._constraints:
            allowed = self._allowed(path)
            pairs = [pair for pair in pairs if allowed[pair[1]]]
        pairs.sort()
        return [token for _, token in pairs], [-negated for negated, _ in pairs]

    def _altered(self, raw: Floats, path: Sequence[int]) -> Floats | Doubles:
        """A row after the penalties, with -inf for what is not allowed."""
        if not self._alters:
            return raw
        logits = raw.astype(np.float64)
        if self._penalties:
            self._penalties.apply_to_row(logits, path)
        return np.where(self._allowed(path), logits, -np.inf) if self._constraints else logits

    def _allowed(self, path: Sequence[int]) -> NDArray[np.bool_]:
        """Return the mask of tokens that the grammar and the bans allow after `path`: [vocabulary].

        Where the bans would leave the grammar no token, they are ignored.
        """
        first, *others = (constraint.allowed(path) for constraint in self._constraints)
        both = first & others[0] if others else first
        return both if not others or both.any() else first

    def _survivors(self, raw: Floats, path: Sequence[int]) -> Survivors:
        logits = self._altered(raw, path)
        if self._greedy:  # the filters belong to sampling
            return Survivors(np.arange(len(logits)), logits.astype(np.float64) - logits.max())
        return whole_row.survivors(logits, self._options)


def softmax(weights: NDArray[_Float]) -> NDArray[_Float]:
    probs: NDArray[_Float] = np.exp(weights - weights.max())
    probs /= probs.sum()
    return probs


def largest(values: Floats | Doubles, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first, and the lowest first among equals."""
    if not len(values):
        return np.zeros(0, np.intp)
    best = np.flatnonzero(values >= whole_row.nth_largest(values, min(count, len(values))))
    return best[np.argsort(-values[best], kind="stable")[:count]]


def _summary(raw: Floats) -> Scores:
    """Return the scores that a GPU's graph would give for the logits `raw`: the top ones, and the log-sum-exp."""
    ids = largest(raw, LEADING_RANKS)[None]
    return PassScores(ids, raw[ids], True, False, lambda _: raw, np.array([whole_row.logsumexp(raw)], np.float32))


def _best_first(scored: tuple[float, int]) -> tuple[float, int]:
    return -scored[0], scored[1]
