"""Asking the drafters what may follow each node of one step's tree, and learning from what the target then chose."""

from collections.abc import Sequence

import msgspec

from ..decoding.draft import Drafter
from ..decoding.passes import Passes
from ..decoding.request import Request
from ..sampling.candidates import Candidates, DraftProbs
from ..sampling.sampler import Branch
from .acceptance_model import Ranking
from .draft_budget import DraftBudget
from .draft_cost import TimedDrafter
from .ensemble import EnsembleStats, headroom

GRAMMAR = "grammar"  # the source of a token that a schema forces


class ModelUse(msgspec.Struct, frozen=True):
    """When a step may ask its neural drafter."""

    where_it_pays: bool
    probe: bool = False  # once in any case, to learn whether it would


class _Expansion(msgspec.Struct):
    candidates: list[Candidates]  # by source
    without_model: Ranking | None  # None if it was not needed
    with_model: Ranking | None = None  # None if the model was not asked


class Expander:
    """Serves one step of one request. `tree.py` calls `expand` or `expand_depth`."""

    def __init__(
        self,
        request: Request,
        drafters: Sequence[Drafter],
        model: TimedDrafter | None,
        use: ModelUse,
        stats: EnsembleStats,
        budget: DraftBudget,
    ) -> None:
        self.drafters = drafters
        self.model = model
        self.stats = stats
        self.budget = budget
        self.used_model = False  # because that paid, and not as a probe
        self._tokens = request.tokens
        self._sampler = request.sampler
        self._use = use
        self._chain_rate = stats.prob_with_model(stats.model_free_rate.value)
        self._expanded: dict[Branch, _Expansion] = {}  # but for forced tokens
        self._only_probed = False
        self._by_depth = False

    def expand(self, path: Branch, path_prob: float) -> Passes[tuple[Ranking, DraftProbs | None]]:
        """The tokens that may follow `path`, and the distribution if the first of them was drawn."""
        candidates = self._model_free_candidates(path)
        forced = self._forced(path)
        if forced:
            return forced, None
        model_free = self.stats.without_model.rank(candidates) if candidates else []
        expansion = self._expanded[path] = _Expansion(candidates, model_free)
        if self.model is None:
            return model_free, None

        pays = self._pays_to_ask(self.model, path_prob, model_free)
        probes = self._use.probe and not path
        scores = (yield from self.model.scores(self._tokens, path)) if pays or probes else None
        if scores is None:
            return model_free, None
        guesses, probs = self._sampler.candidates(scores, 0, path)
        candidates.append(guesses)
        ranking = expansion.with_model = self.stats.with_model.rank(candidates)
        if not pays:  # the target's next token will judge a probe, without a row for it
            self._only_probed = True
            return model_free, None
        self.used_model = True
        if probs is None:
            return ranking, None
        drawn = guesses[0][0]
        return [(prob, token) for prob, token in ranking if token == drawn], probs

    def expand_depth(self, paths: list[Branch], total_prob: float) -> Passes[list[Ranking]]:
        """A ranking for each of `paths`, likeliest first. The model is asked about all in one pass, or about none."""
        if not paths[0]:
            self._by_depth = True
            return [(yield from self.expand((), total_prob))[0]]
        rankings: list[Ranking] = []
        scores = None
        for row, path in enumerate(paths):
            candidates = self._model_free_candidates(path)
            forced = self._forced(path)
            if forced:
                rankings.append(forced)
                continue
            expansion = self._expanded[path] = _Expansion(candidates, None)
            if scores is None:
                ranking = expansion.without_model = self.stats.without_model.rank(candidates)
                # The likeliest node decides for all.
                if row == 0 and self.model and self._pays_to_ask(self.model, total_prob, ranking):
                    scores = yield from self.model.depth_scores(self._tokens, paths)
            if scores is not None:
                candidates.append(self._sampler.candidates(scores, row, path)[0])
                ranking = expansion.with_model = self.stats.with_model.rank(candidates)
                self.used_model = True
            rankings.append(ranking)
        return rankings

    def source_of(self, path: Branch) -> str:
        """The drafter that is credited with the node at the end of `path`."""
        expansion = self._expanded.get(path[:-1])
        if expansion is None:
            return GRAMMAR
        was_probe = self._only_probed and len(path) == 1
        if expansion.with_model is None or was_probe:
            return self.stats.without_model.source_of(expansion.candidates, path[-1])
        return self.stats.with_model.source_of(expansion.candidates, path[-1])

    def observe(self, tokens: Sequence[int]) -> None:
        """Learn from the tokens that the step yielded."""
        for depth, token in enumerate(tokens):
            expansion = self._expanded.get(tuple(tokens[:depth]))
            if expansion is not None:
                self._observe_node(expansion, depth, token)

    def _observe_node(self, expansion: _Expansion, depth: int, token: int) -> None:
        stats = self.stats
        candidates = expansion.candidates[: len(self.drafters)]
        model_free = expansion.without_model
        if model_free is None:
            model_free = stats.without_model.rank(candidates)
        if model_free:
            stats.without_model.observe(candidates, model_free, token)
        best_prob, best_token = model_free[0] if model_free else (0.0, -1)

        ranking = expansion.with_model
        if not ranking:
            if not self._use.where_it_pays:  # or a run of model-free hits would keep the model off for good
                stats.model_free_rate.observe(best_token == token)
            return
        stats.with_model.observe(expansion.candidates, ranking, token)
        if depth and self._by_depth:  # this node may have had no need of the model, and would understate its worth
            return
        stats.model_free_rate.observe(best_token == token)
        stats.added.observe((ranking[0][1] == token) - (best_token == token))
        stats.headroom.observe(headroom(best_prob))
        if self._by_depth:
            stats.coverage.observe(any(token == guess for _, guess in ranking[:2]))

    def _forced(self, path: Branch) -> Ranking:
        """The one token that the grammar allows after `path`. Empty if there is a choice."""
        grammar = self._sampler.grammar
        token = grammar.forced(path) if grammar else None
        return [] if token is None else [(1.0, token)]

    def _model_free_candidates(self, path: Branch) -> list[Candidates]:
        sampler = self._sampler
        by_source = []
        for drafter in self.drafters:
            by_source.append(drafter.candidates(self._tokens, path, sampler))
        if not sampler.grammar:
            return by_source
        allowed = sampler.grammar.allowed(path)
        return [[pair for pair in candidates if allowed[pair[0]]] for candidates in by_source]

    def _pays_to_ask(self, model: TimedDrafter, path_prob: float, model_free: Ranking) -> bool:
        """True if running the model here saves more time than it takes."""
        if not self._use.where_it_pays:
            return False
        unasked = model_free[0][0] if model_free else 0.0
        asked = self.stats.prob_with_model(unasked)
        rate = self._chain_rate
        if self._by_depth:
            asked = max(asked, self.stats.coverage.value)
            rate = max(rate, self.stats.coverage.value)
        guess_cost = model.later_guess_cost if self.used_model else model.guess_cost
        return self.budget.pays_to_ask(path_prob * unasked, path_prob * asked, rate, guess_cost, model.later_guess_cost)
