"""Choosing what to draft at each step, for the most tokens a second. Costs are relative, as in `verify_cost.py`.

A step calls `Proposer.propose` before the target's pass, and `Proposer.update` after it.
"""

import logging
import math
import traceback
from collections.abc import Sequence
from functools import partial

import msgspec

from ...engines.backend import Backlog, Limits, Scores
from ...errors import SchemaError
from ..decoding.draft import Draft, Drafter, NeuralDrafter
from ..decoding.passes import SHORT_PREFILL, Passes
from ..decoding.prediction import Prediction
from ..decoding.request import Request
from ..decoding.scope import Scope
from ..drafters.lookup import LookupDrafter
from .draft_budget import DraftBudget, best_run
from .draft_cost import TimedDrafter
from .ensemble import EnsembleStats
from .expander import GRAMMAR, Expander
from .lessons import RESERVE, Lessons, Rates
from .rounds import ModelUse, Rounds
from .tree import as_draft, likeliest_nodes
from .verify_cost import PassCost

PREDICTION = "prediction"  # the source of tokens that the caller predicted

_REPEATABLE_LENGTH = 3  # for calls whose tokens would otherwise depend on timing
_HORIZON = 256  # the most tokens that a call is assumed to have left
_EXPLORING_INTERVAL = 8  # passes; otherwise a width that once looked dear would never be timed again
# A draft must promise this share of what drafting has lately lost in the call, which bounds that loss.
_CAUTION = 0.4
_EXPANDED_SHARE = 0.6  # of a usual tree's nodes. Seeking their children is what takes the time
_FORGIVENESS = 0.99  # of that loss, what is still counted a step later

_WHERE_IT_PAYS = ModelUse(where_it_pays=True)
_NEVER = ModelUse(where_it_pays=False)


class Proposal(msgspec.Struct, frozen=True):
    """One step's draft, and what `update` needs to learn from it."""

    draft: Draft
    sources: Sequence[str] = ()  # the drafter of each node, if the request records its steps
    expander: Expander | None = None  # it holds the candidates. None if no drafter was asked
    # Only a routine step has a budget here: no trial, and with no work that is done once. It shows what drafting gains.
    budget: DraftBudget | None = None
    seconds: float = 0.0  # that drafting took
    model_seconds: float = 0.0  # the neural drafter's part of `seconds`


_NO_DRAFT = Proposal(Draft())


class _Policy(msgspec.Struct):
    """How one call drafts, which follows from its options."""

    drafters: list[Drafter]  # the model-free ones
    neural: NeuralDrafter | None
    stats: EnsembleStats
    rates: Rates
    fixed_length: int | None
    adaptive: bool  # the proposer may choose not to draft
    branches: bool  # drafts may be trees, and not only chains
    prefill_is_due: bool = True  # the neural drafter's prefill has yet to be run or declined
    lost: float = 0.0  # what drafting has lately lost in this call, against plain decoding


class Proposer:
    """Drafts for the requests of one sequence slot, one after another."""

    def __init__(self, lookup: LookupDrafter, neural: NeuralDrafter | None, target: Limits, shared: Lessons) -> None:
        # The model-free drafters of the latest request.
        self.drafters: dict[str, Drafter] = {"lookup": lookup, "recycle": shared.of_scope(Scope()).recycle}
        self._lookup = lookup
        self.neural = neural
        self._target = target
        self._shared = shared
        self._policy: _Policy | None = None
        self._used_model = False  # in the last step that drafted

    def admit(self, request: Request) -> None:
        self._policy = self._policy_for(request)

    def release(self, request: Request) -> None:
        """Learn from a finished request's answer and its length. Call it when the request leaves its slot."""
        if request.finish_reason and (policy := self._policy):
            usual = policy.rates.answer_tokens
            if request.finish_reason == "stop" or request.new_tokens > usual.value:  # a cut answer might have gone on
                usual.observe(min(request.new_tokens, _HORIZON))
            if self._lookup in policy.drafters:
                self._lookup.earlier.add(request.text_tokens, len(request.text_tokens) - request.new_tokens)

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
        self,
        request: Request,
        proposal: Proposal,
        scores: Scores,
        tokens: Sequence[int],
        cost: PassCost,
        backlog: Backlog | None,
    ) -> None:
        """Learn from the target's pass, which yielded `tokens`. Call it before the request gets them.

        What the next draft can do without goes to the target's `backlog`, if it has one.
        """
        if (policy := self._policy) is None or (expander := proposal.expander) is None:
            return
        try:
            started = cost.clock()
            for drafter in expander.drafters:
                drafter.learn(request.text_tokens, proposal.draft, scores)
            if backlog is None:
                expander.observe(tokens)
            seconds = proposal.seconds + cost.clock() - started
        except Exception as error:
            self.give_up(request, error)
            return
        settle = partial(self._settle_accounts, policy, proposal, seconds, len(tokens), cost)
        if backlog is None:
            settle()
        else:
            backlog.extend((partial(expander.observe, tokens), settle))

    def give_up(self, request: Request, error: Exception) -> None:
        """Stop drafting for `request` after `error`, and log a warning.

        The request goes on as under `speculate="off"`, and the next request drafts again.
        """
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
        """Drop this slot's tokens, and the recycled tokens and earlier answers in the scope of the generator's owner.

        What was learned of costs and acceptance stays.
        """
        self.forget_sequence()
        _, recycle, answers = self._shared.of_scope(Scope())
        recycle.forget()
        answers.forget()

    def _policy_for(self, request: Request) -> _Policy | None:
        """Work out from its options how `request` drafts. Returns None if it never does."""
        options = request.options
        sampler = request.sampler
        if options.speculate == "off" or options.draft_tokens == 0 or request.draft_fault:
            return None
        rates, self.drafters["recycle"], self._lookup.earlier = self._shared.for_request(request)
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

        drafters = [self.drafters[name] for name in names]
        ensembles = rates.ensembles
        if (source, sampler.mode) not in ensembles:
            ensembles[source, sampler.mode] = EnsembleStats(
                [kind for each in drafters for kind in each.kinds], neural_name
            )
        branches = self._target.takes_trees and not (sampler.by_rejection or sampler.needs_fixed_drafts)
        # A draft model alone makes chains on the CPU, where they keep every bit of the logits.
        if source == "model" and not (self._target.cheap_rows and neural and neural.tree):
            branches = False
        return _Policy(drafters, neural, ensembles[source, sampler.mode], rates, fixed_length, adaptive, branches)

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

        if policy.neural and policy.prefill_is_due:
            policy.prefill_is_due = False
            yield from self._prefill_drafter(request, policy, policy.neural, cost)

        started = cost.clock()
        is_due = cost.timed_passes % _EXPLORING_INTERVAL == _EXPLORING_INTERVAL - 1
        exploring = is_due and shared.widths.balance > 0 and policy.fixed_length is None and not cost.is_explored
        usual_costs = cost.relative_costs() if exploring else []  # now, since the others' drafts change them
        cost.is_explored |= exploring
        budget = self._budget(request, policy, len(forced), cost, exploring)
        expander = Expander(request, policy.drafters, policy.stats)
        routine = not (policy.fixed_length or exploring)
        model_seconds = 0.0
        if policy.neural:
            model = TimedDrafter(policy.neural, shared.draft_cost, cost)
            use = self._model_use(request, policy, model, cost)
            rounds = Rounds(request, expander, model, budget, policy.branches)
            draft = yield from rounds.grow(use, self._target.cheap_rows)
            self._used_model = rounds.used_model
            routine = routine and not (use.probe or model.did_extra_work)
            model_seconds = model.seconds
        else:
            draft = as_draft(likeliest_nodes(expander.rank, budget, policy.branches, request.end_tokens), budget.length)
        seconds = cost.clock() - started

        if exploring:
            shared.widths.spend(budget.regret(usual_costs, seconds / cost.unit_seconds), RESERVE)
        sources = () if request.steps is None else [expander.source_of(path) for path in draft.paths()]
        return Proposal(draft, sources, expander, budget if routine else None, seconds, model_seconds)

    def _budget(self, request: Request, policy: _Policy, forced: int, cost: PassCost, exploring: bool) -> DraftBudget:
        if policy.fixed_length is not None:
            return DraftBudget([1.0] * min(policy.fixed_length + 1, request.room), 1.0, least=policy.fixed_length)
        least = max(forced, 0 if policy.adaptive else 1)
        widest = min(max(cost.reach, least + 1), request.room)
        costs = cost.relative_costs(exploring)[:widest]
        caution = _CAUTION * max(policy.lost, 0)
        node_cost = min(self._shared.node_seconds) / cost.unit_seconds
        return DraftBudget(costs, policy.stats.token_worth, least, caution, node_cost)

    def _model_use(self, request: Request, policy: _Policy, model: TimedDrafter, cost: PassCost) -> ModelUse:
        if not policy.adaptive:
            return _WHERE_IT_PAYS
        num_tokens = model.drafter.num_to_run(request.tokens_for(model.drafter))
        if num_tokens is None:
            return _NEVER
        draft_cost = self._shared.draft_cost
        prefill_cost = draft_cost.of_prefill(num_tokens, cost)
        may_ask = num_tokens <= SHORT_PREFILL or prefill_cost < _model_saving(request, policy, model, cost)
        return ModelUse(may_ask, draft_cost.afford_probe(prefill_cost, model.guess_cost, self._used_model))

    def _prefill_drafter(
        self, request: Request, policy: _Policy, neural: NeuralDrafter, cost: PassCost
    ) -> Passes[None]:
        """Prefill the neural drafter, if that should pay or the probes' budget covers it.

        The request has its first token by now.
        """
        num_tokens = neural.num_to_run(request.tokens_for(neural)) or 0
        if num_tokens <= SHORT_PREFILL:
            return
        draft_cost = self._shared.draft_cost
        model = TimedDrafter(neural, draft_cost, cost)
        if not policy.adaptive:
            saving = math.inf
        elif cost.batch_size == 1:
            saving = _model_saving(request, policy, model, cost)
        else:
            saving = 0.0  # a batch is still forming while its prompts are read, so a later step decides
        prefill_cost = draft_cost.of_prefill(num_tokens, cost)
        if prefill_cost < saving or draft_cost.afford_prefill(prefill_cost, model.guess_cost):
            yield from model.prefill(request.tokens_for(neural))

    def _settle_accounts(
        self, policy: _Policy, proposal: Proposal, seconds: float, num_tokens: int, cost: PassCost
    ) -> None:
        """Record what a routine step cost, with the `seconds` of its drafting, and what it gained."""
        if (budget := proposal.budget) is None or not cost.timed_passes:
            return
        step_cost = budget.costs[budget.length] + seconds / cost.unit_seconds
        expected_tokens = 1 + budget.expected[budget.length]
        policy.stats.step_tokens.observe(expected_tokens)
        policy.stats.step_cost.observe(step_cost)

        assert proposal.expander
        each = (seconds - proposal.model_seconds) / max(len(proposal.expander.expanded), 1)
        self._shared.node_seconds.append(_EXPANDED_SHARE * each)
        if policy.adaptive:
            # Both are capped, since one stall proves nothing.
            loss = min(step_cost - num_tokens, RESERVE)
            policy.lost = max(policy.lost * _FORGIVENESS + loss, -RESERVE)
            policy.rates.backoff(cost).spend(min(step_cost - expected_tokens, RESERVE / 4), RESERVE)


def _usable_prediction(request: Request) -> Prediction | None:
    """Return the caller's prediction, or None under the acceptance rules whose output depends on the drafts."""
    sampler = request.sampler
    return None if sampler.by_rejection or sampler.relaxed else request.prediction


def _model_saving(request: Request, policy: _Policy, model: TimedDrafter, cost: PassCost) -> float:
    """What the model would save over the rest of the call, or until the output should return to its prediction."""
    written = request.new_tokens
    expected = max(policy.rates.answer_tokens.value - written, written)  # a long answer may go on for as long again
    horizon = min(request.room - 1, _HORIZON, expected)
    prediction = _usable_prediction(request)
    if prediction and prediction.lost_for is not None:
        horizon = min(horizon, prediction.lost_for)  # an edit may go on for as long as it has lasted
    per_token = policy.stats.model_saving(cost.lasting_costs(), model.guess_cost, model.later_guess_cost)
    return per_token * horizon
