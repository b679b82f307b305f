"""What proposers learn across calls. Timings serve every request, and what comes from text serves only its scope."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..decoding.draft import Drafter
from ..decoding.request import Request
from ..decoding.scope import Scope
from ..drafters.lookup import EarlierAnswers
from .draft_budget import ExplorationBudget
from .draft_cost import DraftCost
from .ensemble import EnsembleStats
from .estimators import Mean
from .verify_cost import PassCost

RESERVE = 2.0  # what an exploration budget keeps for bad times

_USUAL_ANSWER = 192.0  # tokens, until some have been seen
_MOST_SCOPES = 16  # whose lessons are kept. Each has up to 14 MB, in its recycling table and its answers


class Rates:
    """How often guesses are accepted, how long answers are, and what drafting has gained."""

    def __init__(self) -> None:
        self.ensembles: dict[tuple[str, str], EnsembleStats] = {}  # by source and sampling mode
        self.answer_tokens = Mean(_USUAL_ANSWER, weight=2, memory=8)
        # For drafting at all, alone and in a batch. Drafting may pay for a lone request where it lost in a batch.
        self._backoff = [ExplorationBudget(0.005, opening=RESERVE) for _ in range(2)]

    def backoff(self, cost: PassCost) -> ExplorationBudget:
        return self._backoff[cost.batch_size > 1]


class TextLessons(NamedTuple):
    rates: Rates
    recycle: Drafter
    answers: EarlierAnswers


class Lessons:
    """Holds what has been learned of timings and of each scope's text, for the proposers of all sequence slots."""

    def __init__(self, new_recycle: Callable[[], Drafter]) -> None:
        self.draft_cost = DraftCost()
        self.node_seconds = deque([0.0], maxlen=5)  # recent times to choose a node. The least met no stall
        # With the model's probes, this bounds what `auto` loses in the long run where no drafting pays.
        self.widths = ExplorationBudget(0.004, opening=0.5)  # for verifying more than seems to pay
        self._new_recycle = new_recycle
        self._by_scope: OrderedDict[Scope, TextLessons] = OrderedDict()  # the latest to be used comes last
        self._by_request: WeakKeyDictionary[Request, TextLessons] = WeakKeyDictionary()

    def for_request(self, request: Request) -> TextLessons:
        """Return the lessons that `request` reads and adds to. It gets the same ones each time that it is admitted."""
        if request not in self._by_request:
            self._by_request[request] = self._choose(request)
        return self._by_request[request]

    def of_scope(self, scope: Scope) -> TextLessons:
        found = self._by_scope.setdefault(scope, self._blank())
        self._by_scope.move_to_end(scope)
        if len(self._by_scope) > _MOST_SCOPES:
            self._by_scope.popitem(last=False)
        return found

    def _choose(self, request: Request) -> TextLessons:
        if request.sampler.relaxed or request.sampler.needs_fixed_drafts:  # its text depends on its drafts
            return self._blank()
        shared = self.of_scope(request.scope.group)
        # Anonymous calls share their rates, which hold no token, so that each need not learn again what pays.
        return self._blank()._replace(rates=shared.rates) if request.scope.call else shared

    def _blank(self) -> TextLessons:
        return TextLessons(Rates(), self._new_recycle(), EarlierAnswers())
