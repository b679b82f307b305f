"""The drafters that one kind of call consults, and what has been learned of them there."""

from collections.abc import Mapping, Sequence

from ..decoding.candidates import Candidates, DraftProbs
from ..decoding.draft import Drafter
from ..decoding.request import Request
from ..decoding.sampler import Branch
from .acceptance_model import AcceptanceModel, Ranking
from .draft_budget import DraftBudget, token_cost
from .draft_cost import DraftCost
from .estimators import Mean

GRAMMAR = "grammar"  # the source of a token that a schema forces

_PRIOR_LIFT = 0.7
_MOST_RATE = 0.99

# A node's offers by source, the ranking of the free ones if that was needed, and of all if the model was asked.
_Expansion = tuple[list[Candidates], Ranking | None, Ranking | None]


class EnsembleStats:
    """What has been learned of one set of drafters, in one kind of call."""

    def __init__(self, free: Sequence[str], neural: str = "model") -> None:
        self.free_odds = AcceptanceModel(free)
        self.all_odds = AcceptanceModel([*free, neural])
        self.free_rate = Mean(0.0, weight=2, memory=60)  # of the free drafters' best offer, where the model was needed
        # The hits that the model added to theirs, and the room that there was for that.
        self.added = Mean(_PRIOR_LIFT, weight=4, memory=60)
        self.room = Mean(1.0, weight=4, memory=60)
        # How often one of a node's two best children is right once the model is asked. A depth of a tree has both.
        self.coverage = Mean(0.0, weight=1, memory=60)
        self.step_cost = Mean(1.0, weight=2, memory=40)
        self.step_tokens = Mean(1.0, weight=2, memory=40)


class Ensemble:
    """Expands the nodes of one step's tree, and then learns from the tokens that the step yielded."""

    def __init__(self, drafters: Mapping[str, Drafter], model: DraftCost | None, record: EnsembleStats) -> None:
        self.drafters = list(drafters.values())
        self.model = model
        self.asked = False  # the model, in this step and because that paid
        self._record = record
        self._expanded: dict[Branch, _Expansion] = {}  # but for forced tokens

    @property
    def token_worth(self) -> float:
        """The time that a token takes of late, which is what an accepted node saves."""
        return min(self._record.step_cost.value / self._record.step_tokens.value, 1.0)

    def model_saving(self, costs: list[float]) -> float:
        """The time that the model would save for each token, beside the free drafters alone."""
        if self.model is None:
            return 0.0
        free = self._record.free_rate.value
        return token_cost(costs, free, 0.0, 0.0) - token_cost(costs, self._with_model(free), *self.model.prices())

    def begin_step(self, budget: DraftBudget, may_ask: bool, probe: bool) -> None:
        """With `may_ask` the model is asked wherever that pays. A `probe` asks it once in any case."""
        self._budget, self._may_ask, self._probe = budget, may_ask, probe
        self._rate = self._with_model(self._record.free_rate.value)
        self._expanded = {}
        self.asked = self._only_probed = self._by_depth = False

    def expand(self, request: Request, path: Branch, chance: float) -> tuple[Ranking, DraftProbs | None]:
        tokens, sampler = request.tokens, request.sampler
        offered = self._free_offers(request, path)
        if sampler.grammar and (forced := sampler.grammar.forced(path)) is not None:
            return [(1.0, forced)], None
        free = self._record.free_odds.rank(offered) if offered else []
        self._expanded[path] = offered, free, None
        if self.model is None:
            return free, None
        pays = self._may_ask and self._pays_to_ask(chance, free[0][0] if free else 0.0, self.model)
        if not (pays or (self._probe and not path)) or (scores := self.model.scores(tokens, path)) is None:
            return free, None
        offers, probs = sampler.offers(scores, 0, path)
        offered.append(offers)
        ranking = self._record.all_odds.rank(offered)
        self._expanded[path] = offered, free, ranking
        if not pays:  # the target's next token will judge a probe, without a row for it
            self._only_probed = True
            return free, None
        self.asked = True
        return (ranking, None) if probs is None else ([pair for pair in ranking if pair[1] == offers[0][0]], probs)

    def expand_depth(self, request: Request, paths: list[Branch], chance: float) -> list[Ranking]:
        """The model is asked about all of `paths` in one pass, or about none. `chance` is the sum of theirs."""
        sampler, record, model = request.sampler, self._record, self.model
        if not paths[0]:
            self._by_depth = True
            return [self.expand(request, (), chance)[0]]
        rankings: list[Ranking] = []
        scores = None
        for row, path in enumerate(paths):
            offered = self._free_offers(request, path)
            free = None if scores else record.free_odds.rank(offered)
            forced = sampler.grammar.forced(path) if sampler.grammar else None
            decides = row == 0 and forced is None and self._may_ask  # the likeliest node stands for all
            if decides and model and self._pays_to_ask(chance, free[0][0] if free else 0.0, model):
                scores = model.depth_scores(request.tokens, paths)
            if forced is not None:
                rankings.append([(1.0, forced)])
            elif scores:
                offered.append(sampler.offers(scores, row, path)[0])
                rankings.append(record.all_odds.rank(offered))
                self._expanded[path] = offered, free, rankings[row]
                self.asked = True
            else:
                rankings.append(free or [])
                self._expanded[path] = offered, free, None
        return rankings

    def source_of(self, path: Branch) -> str:
        """Which drafter is credited with the node at the end of `path`."""
        if path[:-1] not in self._expanded:
            return GRAMMAR
        offered, _, ranking = self._expanded[path[:-1]]
        by_all = ranking is not None and not (self._only_probed and len(path) == 1)
        return (self._record.all_odds if by_all else self._record.free_odds).source_of(offered, path[-1])

    def observe_pace(self, expected_tokens: float, cost: float) -> None:
        self._record.step_tokens.observe(expected_tokens)
        self._record.step_cost.observe(cost)

    def observe(self, tokens: Sequence[int]) -> None:
        for depth, token in enumerate(tokens):
            if (expanded := self._expanded.get(tuple(tokens[:depth]))) is None:
                continue
            offered, free, ranking = expanded
            if free is None:
                free = self._record.free_odds.rank(offered[: len(self.drafters)])
            if free:
                self._record.free_odds.observe(offered[: len(self.drafters)], free, token)
            if ranking:
                self._record.all_odds.observe(offered, ranking, token)
                if depth and self._by_depth:  # it may have had no need of the model, and would understate its worth
                    continue
            free_chance, free_token = free[0] if free else (0.0, -1)
            if ranking or not self._may_ask:  # or a run of free hits would keep the model off for good
                self._record.free_rate.observe(free_token == token)
            if ranking:
                self._record.added.observe((ranking[0][1] == token) - (free_token == token))
                self._record.room.observe(_room(free_chance))
            if ranking and self._by_depth:
                self._record.coverage.observe(any(token == guess for _, guess in ranking[:2]))

    def forget(self) -> None:
        for drafter in self.drafters:
            drafter.forget()
        if self.model:
            self.model.drafter.forget()

    def _free_offers(self, request: Request, path: Branch) -> list[Candidates]:
        tokens, sampler = request.tokens, request.sampler
        offered = []
        for drafter in self.drafters:
            offered.append(drafter.offers(tokens, path, sampler))
        if not sampler.grammar:
            return offered
        allowed = sampler.grammar.allowed(path)
        return [[offer for offer in offers if allowed[offer[0]]] for offers in offered]

    def _pays_to_ask(self, chance: float, free: float, model: DraftCost) -> bool:
        asked, rate = self._with_model(free), self._rate
        if self._by_depth:
            asked = max(asked, self._record.coverage.value)
            rate = max(rate, self._record.coverage.value)
        return self._budget.pays_to_ask(chance * free, chance * asked, rate, *model.prices(self.asked))

    def _with_model(self, free: float) -> float:
        """The chance of a node's best token once the model is asked, where it is `free` before."""
        return min(free + _room(free) * max(self._record.added.value, 0.0) / self._record.room.value, _MOST_RATE)


def _room(free: float) -> float:
    """Less than all that is left: where a confident lookup fails, the model has mostly copied too."""
    room: float = (1.001 - free) ** 1.5
    return room
