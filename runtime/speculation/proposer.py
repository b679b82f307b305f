"""Choosing what to draft at each step, for the most tokens a second. Costs are relative, as in `verify_cost.py`.

A step calls `Proposer.propose` before the target's pass, and `Proposer.update` after it.
"""

import logging
import math
import traceback
from collections.abc import Sequence

import msgspec

from ...engines.backend import Limits, Scores
from ...errors import SchemaError
from ..decoding.draft import Draft, Drafter, NeuralDrafter
from ..decoding.passes import SHORT_PREFILL, Passes, run
from ..decoding.prediction import Prediction
from ..decoding.request import Request
from ..decoding.scope import Scope
from .draft_budget import DraftBudget, best_run
from .draft_cost import TimedDrafter
from .ensemble import EnsembleStats
from .expander import GRAMMAR, Expander, ModelUse
from .lessons import RESERVE, Lessons, Rates
from .tree import grow, grow_by_depth
from .verify_cost import PassCost

PREDICTION = "prediction"  # the source of tokens that the caller predicted

_REPEATABLE_LENGTH = 3  # for calls whose tokens would otherwise depend on timing
_HORIZON = 256  # the most tokens that a call is assumed to have left
_EXPLORING_INTERVAL = 8  # passes; otherwise a width that once looked dear would never be timed again
# A draft must promise this share of what drafting has lately lost in the call, which bounds that loss.
_CAUTION = 0.4
_FORGIVENESS = 0.99  # of that loss, what is still counted a step later

_WHERE_IT_PAYS = ModelUse(where_it_pays=True)
_NEVER = ModelUse(where_it_pays=False)


class Proposal(msgspec.Struct, frozen=True):
    """One step's draft, and what `update` needs to learn from it."""

    draft: Draft
    sources: Sequence[str] = ()  # the drafter of each node, if the request records its steps
    expander: Expander | None = None  # it holds the candidates and their prices. None if no drafter was asked
    seconds: float = 0.0  # that drafting took
    routine: bool = False  # it was no trial, and had no work that is done once, so it shows what drafting gains


_NO_DRAFT = Proposal(Draft())


class _Policy(msgspec.Struct):
    """How one call drafts, which follows from its options."""

    drafters: list[Drafter]  # the model-free ones
    neural: NeuralDrafter | None
    stats: EnsembleStats
    rates: Rates
    fixed_length: int | None
    adaptive: bool  # the proposer may choose not to draft
    lost: float = 0.0  # by drafting, against plain decoding, lately in this call


class Proposer:
    """Drafts for the requests of one sequence slot, one after another."""

    def __init__(self, lookup: Drafter, neural: NeuralDrafter | None, target: Limits, shared: Lessons) -> None:
        self.drafters = {"lookup": lookup, "recycle": shared.of_scope(Scope()).recycle}  # the latest request's
        self.neural = neural
        self._target = target
        self._shared = shared
        self._policy: _Policy | None = None
        self._used_model = False  # in the last step that drafted

    def admit(self, request: Request) -> None:
        self._policy = self._policy_for(request)

    def propose(self, request: Request, cost: PassCost) -> Passes[Proposal]:
        """The draft for the request's next pass. The end of a prompt gets none."""
        policy = self._policy
        if request.new_tokens == 0:
            cost.expect_a_jump()
            if policy and request.sampler.needs_fixed_drafts:
                self.forget_sequence()  # a model's last bits depend on how its KV cache was filled
            return _NO_DRAFT
        if policy is None or request.room < 2:  # the last token is always the target's own
            return _NO_DRAFT
        try:
            return self._predicted(request, policy, cost) or (yield from self._draft(request, policy, cost))
        except Exception as error:
            self.give_up(request, error)
            return _NO_DRAFT

    def update(
        self, request: Request, proposal: Proposal, scores: Scores, tokens: Sequence[int], cost: PassCost
    ) -> None:
        """Learn from the target's pass, which yielded `tokens`. Call it before the request gets them."""
        if (policy := self._policy) is None:
            return
        try:
            if request.new_tokens == 0 and request.room > 1:
                self._prefill_drafter(request, policy, cost)
            if (expander := proposal.expander) is None:
                return
            started = cost.clock()
            for drafter in expander.drafters:
                drafter.learn(request.tokens, proposal.draft, scores)
            expander.observe(tokens)
            if proposal.routine and cost.timed_passes:
                seconds = proposal.seconds + cost.clock() - started
                self._settle_accounts(policy, expander, seconds, len(tokens), cost)
        except Exception as error:
            self.give_up(request, error)

    def give_up(self, request: Request, error: Exception) -> None:
        """After a fault in drafting. The request goes on as under `off`, and the next one drafts again."""
        if request.draft_fault is None:
            # A grammar's error may quote the request.
            cause = "A guess was too costly for the grammar." if isinstance(error, SchemaError) else str(error)
            logging.getLogger("foredraft").warning(
                "Drafting failed, so the target answers this request alone. %s: %s", type(error).__name__, cause
            )
        traceback.clear_frames(error.__traceback__)
        request.draft_fault = error
        self._policy = None
        self.forget_sequence()
        if request.sampler.grammar:
            request.sampler.grammar.forget_guesses()

    def forget_sequence(self) -> None:
        """Drop the tokens that this slot's own drafters hold."""
        self.drafters["lookup"].forget()
        if self.neural:
            self.neural.forget()

    def forget(self) -> None:
        """Drop the recycling table of the generator's owner too. What was learned of costs and acceptance stays."""
        self.forget_sequence()
        self._shared.of_scope(Scope()).recycle.forget()

    def _policy_for(self, request: Request) -> _Policy | None:
        """None if the call never drafts."""
        options = request.options
        sampler = request.sampler
        if options.speculate == "off" or options.draft_tokens == 0 or request.draft_fault:
            return None
        rates, self.drafters["recycle"] = self._shared.for_request(request)
        fixed_length = options.draft_tokens
        if fixed_length is None and sampler.needs_fixed_drafts:
            fixed_length = _REPEATABLE_LENGTH
        adaptive = options.speculate == "auto" and fixed_length is None

        neural_name = self.neural.name if self.neural else "model"
        source: str = options.speculate
        if source == "auto" and self.neural and not adaptive:
            source = neural_name
        elif source == "auto" and sampler.needs_fixed_drafts:
            source = "lookup"
        names = [name for name in self.drafters if source in (name, "auto")]
        neural = self.neural if source in (neural_name, "auto") else None

        ensembles = rates.ensembles
        if (source, sampler.mode) not in ensembles:
            ensembles[source, sampler.mode] = EnsembleStats(names, neural_name)
        drafters = [self.drafters[name] for name in names]
        return _Policy(drafters, neural, ensembles[source, sampler.mode], rates, fixed_length, adaptive)

    def _predicted(self, request: Request, policy: _Policy, cost: PassCost) -> Proposal | None:
        """A run of the caller's prediction, if that promises tokens sooner than the drafters do."""
        prediction = _usable_prediction(request)
        if prediction is None or (policy.adaptive and cost.wants_plain):
            return None
        if policy.adaptive and prediction.has_just_ended:
            return _NO_DRAFT
        most = min(request.room - 1, policy.fixed_length or self._target.widest_pass - 1)
        tokens, chances = prediction.ahead(most)
        length = best_run(chances, cost.long_costs(len(tokens) + 1), policy.stats.token_worth)
        return Proposal(Draft.chain(tokens[:length]), [PREDICTION] * length) if length else None

    def _draft(self, request: Request, policy: _Policy, cost: PassCost) -> Passes[Proposal]:
        shared = self._shared
        grammar = request.sampler.grammar
        forced: Sequence[int] = ()
        if grammar and policy.fixed_length is None:
            forced = grammar.forced_run(min(request.room, self._target.widest_pass) - 1)
        shared.widths.earn()
        if policy.adaptive:
            backoff = policy.rates.backoff(cost)
            backoff.earn()
            if cost.wants_plain or backoff.balance < 0:
                return Proposal(Draft.chain(forced), [GRAMMAR] * len(forced)) if forced else _NO_DRAFT

        started = cost.clock()
        is_due = cost.timed_passes % _EXPLORING_INTERVAL == _EXPLORING_INTERVAL - 1
        exploring = is_due and shared.widths.balance > 0 and policy.fixed_length is None and not cost.is_explored
        usual_costs = cost.relative_costs() if exploring else []  # now, since the others' drafts change them
        cost.is_explored |= exploring
        budget = self._budget(request, policy, len(forced), cost, exploring)
        model = TimedDrafter(policy.neural, shared.draft_cost, cost) if policy.neural else None
        use = self._model_use(request, policy, model, cost)
        expander = Expander(request, policy.drafters, model, use, policy.stats, budget)
        draft = yield from self._grow(request, expander)
        seconds = cost.clock() - started

        self._used_model = expander.used_model
        if exploring:
            shared.widths.spend(budget.regret(usual_costs, seconds / cost.unit_seconds), RESERVE)
        routine = not (policy.fixed_length or exploring or use.probe or (model and model.did_extra_work))
        sources = () if request.steps is None else [expander.source_of(path) for path in draft.paths()]
        return Proposal(draft, sources, expander, seconds, routine)

    def _budget(self, request: Request, policy: _Policy, forced: int, cost: PassCost, exploring: bool) -> DraftBudget:
        if policy.fixed_length is not None:
            return DraftBudget([1.0] * min(policy.fixed_length + 1, request.room), 1.0, least=policy.fixed_length)
        least = max(forced, 0 if policy.adaptive else 1)
        widest = min(max(cost.reach, least + 1), request.room)
        costs = cost.relative_costs(exploring)[:widest]
        caution = _CAUTION * max(policy.lost, 0)
        node_cost = min(self._shared.node_seconds) / cost.unit_seconds
        return DraftBudget(costs, policy.stats.token_worth, least, caution, node_cost)

    def _model_use(self, request: Request, policy: _Policy, model: TimedDrafter | None, cost: PassCost) -> ModelUse:
        if model is None or not policy.adaptive:
            return _WHERE_IT_PAYS
        num_tokens = model.drafter.num_to_run(request.tokens)
        if num_tokens is None:
            return _NEVER
        draft_cost = self._shared.draft_cost
        prefill_cost = draft_cost.of_prefill(num_tokens, cost)
        may_ask = num_tokens <= SHORT_PREFILL or prefill_cost < _model_saving(request, policy, model, cost)
        return ModelUse(may_ask, draft_cost.afford_probe(prefill_cost, model.guess_cost, self._used_model))

    def _grow(self, request: Request, expander: Expander) -> Passes[Draft]:
        sampler = request.sampler
        branches = self._target.takes_trees and not (sampler.by_rejection or sampler.needs_fixed_drafts)
        neural = expander.model.drafter if expander.model else None
        if branches and neural and neural.tree:
            neural.tree.clear()
            return grow_by_depth(expander.expand_depth, expander.budget, request.end_tokens)
        # A draft model alone makes chains on the CPU, where they keep every bit of the logits.
        if neural and neural.name == "model" and not expander.drafters:
            branches = False
        return grow(expander.expand, expander.budget, branches, request.end_tokens)

    def _prefill_drafter(self, request: Request, policy: _Policy, cost: PassCost) -> None:
        """The neural drafter's prefill, if it will be used. A head needs the target's to have gone first."""
        if policy.neural is None:
            return
        num_tokens = policy.neural.num_to_run(request.tokens) or 0
        if num_tokens <= SHORT_PREFILL:
            return
        draft_cost = self._shared.draft_cost
        model = TimedDrafter(policy.neural, draft_cost, cost)
        if not policy.adaptive:
            saving = math.inf
        elif cost.batch_size == 1:
            saving = _model_saving(request, policy, model, cost)
        else:
            saving = 0.0  # a batch is still forming while its prompts are read, so a later step decides
        prefill_cost = draft_cost.of_prefill(num_tokens, cost)
        if prefill_cost < saving or draft_cost.afford_prefill(prefill_cost, model.guess_cost):
            run(model.prefill(request.tokens))

    def _settle_accounts(
        self, policy: _Policy, expander: Expander, seconds: float, num_tokens: int, cost: PassCost
    ) -> None:
        """Record what a routine step cost, with the `seconds` of its drafting, and what it gained."""
        budget = expander.budget
        step_cost = budget.costs[budget.length] + seconds / cost.unit_seconds
        expected_tokens = 1 + budget.expected[budget.length]
        policy.stats.step_tokens.observe(expected_tokens)
        policy.stats.step_cost.observe(step_cost)

        choosing_seconds = seconds - (expander.model.seconds if expander.model else 0.0)
        self._shared.node_seconds.append(choosing_seconds / len(budget.expected))
        if policy.adaptive:
            # Both are capped, since one stall proves nothing.
            loss = min(step_cost - num_tokens, RESERVE)
            policy.lost = max(policy.lost * _FORGIVENESS + loss, -RESERVE)
            policy.rates.backoff(cost).spend(min(step_cost - expected_tokens, RESERVE / 4), RESERVE)


def _usable_prediction(request: Request) -> Prediction | None:
    """None under the acceptance rules whose output depends on the drafts."""
    sampler = request.sampler
    return None if sampler.by_rejection or sampler.relaxed else request.prediction


def _model_saving(request: Request, policy: _Policy, model: TimedDrafter, cost: PassCost) -> float:
    """What the model would save over the rest of the call, or until the output should return to its prediction."""
    horizon = min(request.room - 1, _HORIZON)
    prediction = _usable_prediction(request)
    if prediction and prediction.lost_for is not None:
        horizon = min(horizon, prediction.lost_for)  # an edit may go on for as long as it has lasted
    per_token = policy.stats.model_saving(cost.lasting_costs(), model.guess_cost, model.later_guess_cost)
    return per_token * horizon
