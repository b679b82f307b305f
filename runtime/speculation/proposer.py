"""Choosing what to draft at each step, for the most tokens a second. Times are in plain passes of the target."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from ...engines.backend import Limits, Scores
from ...errors import ForedraftError
from ..decoding.draft import Draft, Drafter, NeuralDrafter
from ..decoding.request import Request
from ..decoding.sampler import Branch
from ..options import NEURAL_SOURCES, Options
from .draft_budget import DraftBudget, ExplorationBudget
from .draft_cost import DraftCost, ModelTimings
from .ensemble import GRAMMAR, Ensemble, EnsembleStats
from .tree import grow, grow_by_depth
from .verify_cost import VerifyCost

_REPEATABLE_LENGTH = 3  # for calls whose tokens would otherwise depend on timing
_HORIZON = 256  # the most tokens that a call is assumed to have left
_HOPEFUL_INTERVAL = 8  # passes; otherwise a width that once looked dear would never be timed again
_RESERVE = 2.0  # what an allowance keeps for bad times
# A draft must promise this share of what drafting has lately lost in the call, which bounds that loss.
_CAUTION = 0.4
_FORGIVENESS = 0.99  # of that loss, what is still counted a step later

_NEEDS = {"model": "a draft model", "head": "a Medusa, EAGLE-3 or DFlash drafter"}
_EXPORT_AGAIN = "none. Export it again with `--draft`"

PLAIN = Draft()


class _Step(msgspec.Struct):
    """What `propose` leaves for `observe`."""

    ensemble: Ensemble
    budget: DraftBudget
    drafting_seconds: float
    guessing_seconds: float  # the draft model's part of those
    routine: bool  # it was no trial, and had no work that is done once, so it shows what drafting gains


class ProposerStats:
    """What the schedulers of all lanes have learned about the drafters and the target, across calls."""

    def __init__(self, verify_cost: VerifyCost) -> None:
        self.verify_cost = verify_cost
        self.timings = ModelTimings()
        self.records: dict[tuple[str, str], EnsembleStats] = {}
        self.node_costs = deque([0.0], maxlen=5)  # of choosing a node. The least of these has met no stall
        # With the model's probes, these bound what `auto` loses in the long run where no drafting pays.
        self.widths = ExplorationBudget(0.004, opening=0.5)  # for verifying more than seems to pay
        self.upkeep = ExplorationBudget(0.005, opening=_RESERVE)  # for drafting at all


class Proposer:
    """Owns one lane's drafters."""

    def __init__(
        self, drafters: Mapping[str, Drafter], model: NeuralDrafter | None, target: Limits, shared: ProposerStats
    ) -> None:
        self._drafters = drafters
        self._target = target
        self._verify_cost, self._records, self._node_costs = shared.verify_cost, shared.records, shared.node_costs
        self._widths, self._upkeep = shared.widths, shared.upkeep
        self._model = DraftCost(model, shared.verify_cost, shared.timings) if model else None
        self._neural = model.name if model else ""
        self._ensembles: dict[tuple[str, str], Ensemble] = {}
        self._step: _Step | None = None
        self._lost = 0.0  # against plain decoding, lately in this call

    @property
    def source_names(self) -> list[str]:
        return [*filter(None, [self._neural]), *self._drafters]

    def check(self, options: Options) -> Options:
        """The options as they will be carried out."""
        if options.speculate in NEURAL_SOURCES and options.speculate != self._neural:
            has = f"{_NEEDS[self._neural]}. Use speculate={self._neural!r}" if self._neural else _EXPORT_AGAIN
            raise ForedraftError(
                f"speculate={options.speculate!r} needs {_NEEDS[options.speculate]}, and this bundle has {has}, or "
                "leave speculate at 'auto'."
            )
        if (options.draft_tokens or 0) > (longest := self._target.widest_pass - 1):
            raise ForedraftError(
                f"draft_tokens={options.draft_tokens} is more than one pass can verify: use {longest} or fewer."
            )
        if options.accept != "rejection" or (self._model and options.speculate in ("auto", self._neural)):
            return options
        # Where nothing is drawn, the two rules accept with the same probability, and this one takes trees.
        return msgspec.structs.replace(options, accept="exact")

    def begin(self, request: Request) -> None:
        """Before the pass that ends its prompt."""
        self._verify_cost.unsettle()
        self._step, self._lost = None, 0.0
        ensemble = self._ensemble(request)
        if ensemble and request.sampler.needs_fixed_drafts:
            ensemble.forget()  # even a draft model's last bits depend on how its cache was filled

    def read_prompt(self, request: Request) -> None:
        """The draft's share of prompt processing, if it will be used. A head needs the target to have gone first."""
        if (ensemble := self._ensemble(request)) and (model := ensemble.model):
            model.price_guess()
            saving = math.inf
            if self._is_free(request):  # a batch is still forming while it reads prompts, so there a later step decides
                saving = self._model_saving(request, ensemble) if self._verify_cost.requests == 1 else 0.0
            model.read_prompt(request.tokens, saving)

    def propose(self, request: Request) -> Draft:
        self._step = None
        if not (ensemble := self._ensemble(request)):
            return PLAIN
        free, fixed = self._is_free(request), self._fixed_length(request)
        grammar, longest = request.sampler.grammar, min(request.room, self._target.widest_pass) - 1
        forced = grammar.forced_run(longest) if grammar and fixed is None else ()
        self._widths.earn()
        if free:
            self._upkeep.earn()
            if self._verify_cost.wants_plain or self._upkeep.balance < 0:
                return Draft.chain(forced) if forced else PLAIN

        started, model = self._verify_cost.clock(), ensemble.model
        hopeful = self._verify_cost.passes % _HOPEFUL_INTERVAL == _HOPEFUL_INTERVAL - 1 and self._widths.balance > 0
        if fixed is None:
            least = max(len(forced), 0 if free else 1)
            costs = self._verify_cost.relative_costs(hopeful)[
                : min(max(self._verify_cost.reach, least + 1), request.room)
            ]
            caution = _CAUTION * max(self._lost, 0)
            budget = DraftBudget(costs, ensemble.token_worth, least, caution, min(self._node_costs))
        else:
            budget = DraftBudget([1.0] * min(fixed + 1, request.room), 1.0, least=fixed)
        may_ask, probe = True, False
        if model:
            model.price_guess()
        if free and model:
            may_ask, probe = model.plan_step(
                request.tokens, partial(self._model_saving, request, ensemble), ensemble.asked
            )
        extra_work, guessed = (model.extra_work, model.guessing_seconds) if model else (0, 0.0)
        ensemble.begin_step(budget, may_ask, probe)
        draft = self._grow(request, ensemble, budget)

        seconds = self._verify_cost.clock() - started
        if hopeful and fixed is None:
            self._widths.spend(
                budget.regret(self._verify_cost.relative_costs(), seconds / self._verify_cost.plain_seconds), _RESERVE
            )
        routine = not (fixed or hopeful or probe or (model and model.extra_work > extra_work))
        self._step = _Step(ensemble, budget, seconds, model.guessing_seconds - guessed if model else 0.0, routine)
        return draft

    def sources(self, draft: Draft) -> list[str]:
        """The drafter of each node of the last proposal. Ask before `observe`."""
        paths: list[Branch] = []
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            paths.append((*paths[parent], token) if parent >= 0 else (token,))
        return [self._step.ensemble.source_of(path) for path in paths] if self._step else [GRAMMAR] * len(paths)

    def learn(self, request: Request, draft: Draft, scores: Scores) -> None:
        """From a pass, before its tokens are committed."""
        if self._step:
            started = self._verify_cost.clock()
            for drafter in self._step.ensemble.drafters:
                drafter.learn(request.tokens, draft, scores)
            self._step.drafting_seconds += self._verify_cost.clock() - started

    def observe(self, request: Request, tokens: Sequence[int]) -> None:
        """Learn from the tokens that the step yielded."""
        if not (step := self._step):
            return
        started, budget = self._verify_cost.clock(), step.budget
        step.ensemble.observe(tokens)
        if step.routine and self._verify_cost.passes:
            seconds = step.drafting_seconds + self._verify_cost.clock() - started
            cost = budget.costs[budget.length] + seconds / self._verify_cost.plain_seconds
            expected = 1 + budget.expected[budget.length]
            step.ensemble.observe_pace(expected, cost)
            self._node_costs.append(
                (seconds - step.guessing_seconds) / self._verify_cost.plain_seconds / len(budget.expected)
            )
            if self._is_free(request):
                self._lost = max(self._lost * _FORGIVENESS + min(cost - len(tokens), _RESERVE), -_RESERVE)
                self._upkeep.spend(min(cost - expected, _RESERVE / 4), _RESERVE)  # one stall proves nothing

    def wrap_neural(self, wrap: Callable[[NeuralDrafter], NeuralDrafter]) -> None:
        if self._model:
            self._model.drafter = wrap(self._model.drafter)

    def forget(self) -> None:
        """Drop the text that drafters hold from earlier calls. Costs and odds stay."""
        Ensemble(self._drafters, self._model, EnsembleStats([])).forget()

    def _grow(self, request: Request, ensemble: Ensemble, budget: DraftBudget) -> Draft:
        sampler = request.sampler
        branches = self._target.takes_trees and not (sampler.by_rejection or sampler.needs_fixed_drafts)
        if branches and ensemble.model and (tree := ensemble.model.drafter.tree):
            tree.clear()
            return grow_by_depth(partial(ensemble.expand_depth, request), budget, request.end_tokens)
        # A draft model alone makes chains on the CPU, where they keep every bit of the logits.
        alone = self._neural == "model" and not ensemble.drafters
        return grow(partial(ensemble.expand, request), budget, branches and not alone, request.end_tokens)

    def _ensemble(self, request: Request) -> Ensemble | None:
        options = request.options
        if options.speculate == "off" or options.draft_tokens == 0 or request.room < 2:
            return None  # the last token is always the target's own
        source: str = options.speculate
        if source == "auto" and self._model and not self._is_free(request):
            source = self._neural
        elif source == "auto" and request.sampler.needs_fixed_drafts:
            source = "lookup"  # a merger of sources would depend on the odds that earlier calls taught
        key = source, request.sampler.mode
        if key not in self._ensembles:
            drafters = {name: drafter for name, drafter in self._drafters.items() if source in (name, "auto")}
            record = self._records.setdefault(key, EnsembleStats([*drafters], self._neural or "model"))
            self._ensembles[key] = Ensemble(drafters, self._model if source in (self._neural, "auto") else None, record)
        return self._ensembles[key]

    def _fixed_length(self, request: Request) -> int | None:
        given = request.options.draft_tokens
        return _REPEATABLE_LENGTH if given is None and request.sampler.needs_fixed_drafts else given

    def _is_free(self, request: Request) -> bool:
        """The scheduler may choose not to draft."""
        return request.options.speculate == "auto" and self._fixed_length(request) is None

    def _model_saving(self, request: Request, ensemble: Ensemble) -> float:
        """Over the rest of the call."""
        return ensemble.model_saving(self._verify_cost.relative_costs()) * min(request.room - 1, _HORIZON)
