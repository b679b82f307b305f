"""Choosing what to draft at each step, for the most tokens a second. Times are in plain passes of the target."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from ...engines.backend import Limits, Scores
from ...errors import ForedraftError
from ..decoding.draft import CostlyDrafter, Draft, Drafter
from ..decoding.request import Request
from ..decoding.sampler import Path
from ..options import COSTLY_SOURCES, Options
from .draft_budget import Allowance, Economy
from .draft_cost import ModelTimings, TimedDrafter
from .ensemble import GRAMMAR, Panel, Record
from .tree import grow, grow_by_depth
from .verify_cost import Load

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

    panel: Panel
    economy: Economy
    drafting_seconds: float
    guessing_seconds: float  # the draft model's part of those
    routine: bool  # it was no trial, and had no work that is done once, so it shows what drafting gains


class Experience:
    """What the schedulers of all lanes have learned about the drafters and the target, across calls."""

    def __init__(self, load: Load) -> None:
        self.load = load
        self.timings = ModelTimings()
        self.records: dict[tuple[str, str], Record] = {}
        self.node_costs = deque([0.0], maxlen=5)  # of choosing a node. The least of these has met no stall
        # With the model's probes, these bound what `auto` loses in the long run where no drafting pays.
        self.widths = Allowance(0.004, opening=0.5)  # for verifying more than seems to pay
        self.upkeep = Allowance(0.005, opening=_RESERVE)  # for drafting at all


class Scheduler:
    """Owns one lane's drafters."""

    def __init__(
        self, drafters: Mapping[str, Drafter], model: CostlyDrafter | None, target: Limits, shared: Experience
    ) -> None:
        self._drafters = drafters
        self._target = target
        self._load, self._records, self._node_costs = shared.load, shared.records, shared.node_costs
        self._widths, self._upkeep = shared.widths, shared.upkeep
        self._model = TimedDrafter(model, shared.load, shared.timings) if model else None
        self._costly = model.name if model else ""
        self._panels: dict[tuple[str, str], Panel] = {}
        self._step: _Step | None = None
        self._lost = 0.0  # against plain decoding, lately in this call

    @property
    def source_names(self) -> list[str]:
        return [*filter(None, [self._costly]), *self._drafters]

    def check(self, options: Options) -> Options:
        """The options as they will be carried out."""
        if options.speculate in COSTLY_SOURCES and options.speculate != self._costly:
            has = f"{_NEEDS[self._costly]}. Use speculate={self._costly!r}" if self._costly else _EXPORT_AGAIN
            raise ForedraftError(
                f"speculate={options.speculate!r} needs {_NEEDS[options.speculate]}, and this bundle has {has}, or "
                "leave speculate at 'auto'."
            )
        if (options.draft_tokens or 0) > (longest := self._target.widest_pass - 1):
            raise ForedraftError(
                f"draft_tokens={options.draft_tokens} is more than one pass can verify: use {longest} or fewer."
            )
        if options.accept != "rejection" or (self._model and options.speculate in ("auto", self._costly)):
            return options
        # Where nothing is drawn, the two rules accept with the same probability, and this one takes trees.
        return msgspec.structs.replace(options, accept="exact")

    def begin(self, request: Request) -> None:
        """Before the pass that ends its prompt."""
        self._load.unsettle()
        self._step, self._lost = None, 0.0
        panel = self._panel(request)
        if panel and request.sampler.needs_fixed_drafts:
            panel.forget()  # even a draft model's last bits depend on how its cache was filled

    def read_prompt(self, request: Request) -> None:
        """The draft's share of prompt processing, if it will be used. A head needs the target to have gone first."""
        if (panel := self._panel(request)) and (model := panel.model):
            model.price_guess()
            saving = math.inf
            if self._is_free(request):  # a batch is still forming while it reads prompts, so there a later step decides
                saving = self._model_saving(request, panel) if self._load.requests == 1 else 0.0
            model.read_prompt(request.tokens, saving)

    def propose(self, request: Request) -> Draft:
        self._step = None
        if not (panel := self._panel(request)):
            return PLAIN
        free, fixed = self._is_free(request), self._fixed_length(request)
        grammar, longest = request.sampler.grammar, min(request.room, self._target.widest_pass) - 1
        forced = grammar.forced_run(longest) if grammar and fixed is None else ()
        self._widths.earn()
        if free:
            self._upkeep.earn()
            if self._load.wants_plain or self._upkeep.balance < 0:
                return Draft.chain(forced) if forced else PLAIN

        started, model = self._load.clock(), panel.model
        hopeful = self._load.passes % _HOPEFUL_INTERVAL == _HOPEFUL_INTERVAL - 1 and self._widths.balance > 0
        if fixed is None:
            least = max(len(forced), 0 if free else 1)
            costs = self._load.shares(hopeful)[: min(max(self._load.reach, least + 1), request.room)]
            caution = _CAUTION * max(self._lost, 0)
            economy = Economy(costs, panel.token_worth, least, caution, min(self._node_costs))
        else:
            economy = Economy([1.0] * min(fixed + 1, request.room), 1.0, least=fixed)
        may_ask, probe = True, False
        if model:
            model.price_guess()
        if free and model:
            may_ask, probe = model.plan_step(request.tokens, partial(self._model_saving, request, panel), panel.asked)
        extra_work, guessed = (model.extra_work, model.guessing_seconds) if model else (0, 0.0)
        panel.begin_step(economy, may_ask, probe)
        draft = self._grow(request, panel, economy)

        seconds = self._load.clock() - started
        if hopeful and fixed is None:
            self._widths.spend(economy.regret(self._load.shares(), seconds / self._load.plain_seconds), _RESERVE)
        routine = not (fixed or hopeful or probe or (model and model.extra_work > extra_work))
        self._step = _Step(panel, economy, seconds, model.guessing_seconds - guessed if model else 0.0, routine)
        return draft

    def sources(self, draft: Draft) -> list[str]:
        """The drafter of each node of the last proposal. Ask before `observe`."""
        paths: list[Path] = []
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            paths.append((*paths[parent], token) if parent >= 0 else (token,))
        return [self._step.panel.source_of(path) for path in paths] if self._step else [GRAMMAR] * len(paths)

    def learn(self, request: Request, draft: Draft, scores: Scores) -> None:
        """From a pass, before its tokens are committed."""
        if self._step:
            started = self._load.clock()
            for drafter in self._step.panel.drafters:
                drafter.learn(request.tokens, draft, scores)
            self._step.drafting_seconds += self._load.clock() - started

    def observe(self, request: Request, tokens: Sequence[int]) -> None:
        """Learn from the tokens that the step yielded."""
        if not (step := self._step):
            return
        started, economy = self._load.clock(), step.economy
        step.panel.observe(tokens)
        if step.routine and self._load.passes:
            seconds = step.drafting_seconds + self._load.clock() - started
            cost = economy.costs[economy.length] + seconds / self._load.plain_seconds
            expected = 1 + economy.expected[economy.length]
            step.panel.observe_pace(expected, cost)
            self._node_costs.append(
                (seconds - step.guessing_seconds) / self._load.plain_seconds / len(economy.expected)
            )
            if self._is_free(request):
                self._lost = max(self._lost * _FORGIVENESS + min(cost - len(tokens), _RESERVE), -_RESERVE)
                self._upkeep.spend(min(cost - expected, _RESERVE / 4), _RESERVE)  # one stall proves nothing

    def wrap_costly(self, wrap: Callable[[CostlyDrafter], CostlyDrafter]) -> None:
        if self._model:
            self._model.drafter = wrap(self._model.drafter)

    def forget(self) -> None:
        """Drop the text that drafters hold from earlier calls. Costs and odds stay."""
        Panel(self._drafters, self._model, Record([])).forget()

    def _grow(self, request: Request, panel: Panel, economy: Economy) -> Draft:
        sampler = request.sampler
        branches = self._target.takes_trees and not (sampler.by_rejection or sampler.needs_fixed_drafts)
        if branches and panel.model and (tree := panel.model.drafter.tree):
            tree.clear()
            return grow_by_depth(partial(panel.expand_depth, request), economy, request.end_tokens)
        # A draft model alone makes chains on the CPU, where they keep every bit of the logits.
        alone = self._costly == "model" and not panel.drafters
        return grow(partial(panel.expand, request), economy, branches and not alone, request.end_tokens)

    def _panel(self, request: Request) -> Panel | None:
        options = request.options
        if options.speculate == "off" or options.draft_tokens == 0 or request.room < 2:
            return None  # the last token is always the target's own
        source: str = options.speculate
        if source == "auto" and self._model and not self._is_free(request):
            source = self._costly
        elif source == "auto" and request.sampler.needs_fixed_drafts:
            source = "lookup"  # a merger of sources would depend on the odds that earlier calls taught
        key = source, request.sampler.mode
        if key not in self._panels:
            drafters = {name: drafter for name, drafter in self._drafters.items() if source in (name, "auto")}
            record = self._records.setdefault(key, Record([*drafters], self._costly or "model"))
            self._panels[key] = Panel(drafters, self._model if source in (self._costly, "auto") else None, record)
        return self._panels[key]

    def _fixed_length(self, request: Request) -> int | None:
        given = request.options.draft_tokens
        return _REPEATABLE_LENGTH if given is None and request.sampler.needs_fixed_drafts else given

    def _is_free(self, request: Request) -> bool:
        """The scheduler may choose not to draft."""
        return request.options.speculate == "auto" and self._fixed_length(request) is None

    def _model_saving(self, request: Request, panel: Panel) -> float:
        """Over the rest of the call."""
        return panel.model_saving(self._load.shares()) * min(request.room - 1, _HORIZON)
