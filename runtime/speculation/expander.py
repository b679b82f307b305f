"""Asking the drafters what may follow each node of one step's tree, and learning from what the target then chose."""

from collections.abc import Sequence

import msgspec

from ...engines.backend import Scores
from ..decoding.draft import Drafter
from ..decoding.request import Request
from ..sampling.candidates import Candidates, DraftProbs
from ..sampling.sampler import Branch
from .acceptance_model import Ranking
from .ensemble import EnsembleStats, headroom

GRAMMAR = "grammar"  # the source of a token that a schema forces


class Expansion(msgspec.Struct):
    candidates: list[Candidates] | None  # by kind of evidence. None where the grammar leaves no choice
    without_model: Ranking
    offered: Ranking  # what the tree may take
    with_model: Ranking | None = None  # None if the model was not asked
    drawn_from: DraftProbs | None = None  # if the one token that is offered was drawn


class Expander:
    """Collects and ranks the drafters' candidates at each node, for one step of one request."""

    def __init__(self, request: Request, drafters: Sequence[Drafter], stats: EnsembleStats) -> None:
        self.drafters = drafters
        self.stats = stats
        self.expanded: dict[Branch, Expansion] = {}
        self._tokens = request.text_tokens
        self._sampler = request.sampler

    def rank(self, path: Branch) -> Ranking:
        """Rank the tokens that may follow `path`. The first call for a path asks the model-free drafters."""
        if known := self.expanded.get(path):
            return known.offered
        sampler = self._sampler
        by_kind: list[Candidates] = []
        for drafter in self.drafters:
            by_kind += drafter.candidates(self._tokens, path)
        if grammar := sampler.grammar:
            if (forced := grammar.forced(path)) is not None:
                self.expanded[path] = Expansion(None, [(1.0, forced)], [(1.0, forced)])
                return [(1.0, forced)]
            allowed = grammar.allowed(path)
            by_kind = [[pair for pair in candidates if allowed[pair[0]]] for candidates in by_kind]
        if sampler.noise_weight:
            ranking = self.stats.without_model.rank_with_noise(by_kind, sampler.noise_after(path), sampler.noise_weight)
        else:
            ranking = self.stats.without_model.rank(by_kind)
        self.expanded[path] = Expansion(by_kind, ranking, ranking)
        return ranking

    def add_scores(self, path: Branch, scores: Scores, row: int, is_probe: bool = False) -> None:
        """Add the neural drafter's candidates, from `row` of `scores`, to a `path` that has been ranked.

        A probe's candidates are not offered to the tree. They are only judged against the target's next token.
        """
        expansion = self.expanded[path]
        if expansion.candidates is None:
            return
        guesses, probs = self._sampler.candidates(scores, row, path)
        expansion.candidates.append(guesses)
        ranking = expansion.with_model = self.stats.with_model.rank(expansion.candidates)
        if not is_probe:
            expansion.offered = ranking if probs is None else [pair for pair in ranking if pair[1] == guesses[0][0]]
            expansion.drawn_from = probs

    def source_of(self, path: Branch) -> str:
        """The drafter that is credited with the node at the end of `path`."""
        expansion = self.expanded[path[:-1]]
        if expansion.candidates is None:
            return GRAMMAR
        asked = self.stats.without_model if expansion.offered is expansion.without_model else self.stats.with_model
        return asked.source_of(expansion.candidates, path[-1])

    def observe(self, tokens: Sequence[int]) -> None:
        """Learn from the tokens that the step yielded."""
        for depth, token in enumerate(tokens):
            expansion = self.expanded.get(tuple(tokens[:depth]))
            if expansion and expansion.candidates is not None:
                self._observe_node(expansion, expansion.candidates, token, is_root=not depth)

    def _observe_node(self, expansion: Expansion, candidates: list[Candidates], token: int, is_root: bool) -> None:
        stats = self.stats
        if model_free := expansion.without_model:
            stats.without_model.observe(candidates, model_free, token)
        best_prob, best_token = model_free[0] if model_free else (0.0, -1)
        if is_root:
            stats.model_free_rate.observe(best_token == token)
        if ranking := expansion.with_model:
            stats.with_model.observe(candidates, ranking, token)
            stats.added.observe((ranking[0][1] == token) - (best_token == token))
            stats.headroom.observe(headroom(best_prob))
