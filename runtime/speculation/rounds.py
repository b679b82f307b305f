"""Growing a draft with a neural drafter, whose passes are worth their time only for some nodes.

The model-free drafters offer a tree first. Each round then has the neural drafter score those of its nodes where
that gains most, and chooses the tree again. A draft model scores a node and that node's guessed descendants in one
pass. So where the model-free drafters were right, the pass goes several tokens deep.
"""

from collections.abc import Collection

import msgspec

from ..decoding.draft import Draft
from ..decoding.passes import Passes, run
from ..decoding.request import Request
from ..sampling.sampler import Branch
from .acceptance_model import Ranking
from .draft_budget import DraftBudget
from .draft_cost import TimedDrafter
from .ensemble import headroom
from .expander import Expander
from .tree import Node, as_draft, likeliest_branch_first, likeliest_nodes

_MOST_SCORED = 8  # nodes that one pass is run for
_LIKELY_CHILD = 0.6  # a likely child's probability, as a share of its parent's
_USUAL_NODE = 0.5  # the usual probability of a node that the model adds
_RUNNERS_UP = 0.3  # what the model's other candidates add, as a share of its best one
_DEEPEST_OUTLOOK = 8  # descendants of a node that count toward its worth


class ModelUse(msgspec.Struct, frozen=True):
    """When a step may ask its neural drafter."""

    where_it_pays: bool
    probe: bool = False  # ask it once in any case, to learn whether it would pay


class Rounds:
    """Grows one request's draft for one step, in rounds that each run one pass of the neural drafter."""

    def __init__(
        self, request: Request, expander: Expander, model: TimedDrafter, budget: DraftBudget, branches: bool
    ) -> None:
        self.used_model = False  # whether the model was asked because that paid, and not as a probe
        self._tokens = request.tokens_for(model.drafter)
        self._end_tokens = request.end_tokens
        self._draws = request.sampler.by_rejection
        self._expander = expander
        self._model = model
        self._budget = budget
        self._branches = branches
        self._is_fixed = budget.least >= len(budget.costs) - 1  # then no timing may decide anything
        self._asked: set[Branch] = set()
        self._last_drawn = -1  # the depth of the latest path after which a token was drawn
        takes_several = (branches or expander.drafters) and not self._draws
        self._tree = model.drafter.tree if takes_several else None
        if self._tree:
            self._tree.clear()

    def grow(self, use: ModelUse, cheap_rows: bool) -> Passes[Draft]:
        if use.where_it_pays and cheap_rows and self._tree and self._tree.needs_parents:
            yield from self._ask_about_root()
        nodes = self._choose()
        while use.where_it_pays and (paths := self._worth_a_pass(nodes)):
            if not (yield from self._ask(paths)):
                break
            self.used_model = True
            nodes = self._choose()
            if self._are_scores_free:
                break
        if use.probe and not self._asked and () in self._expander.expanded:
            yield from self._ask([()], is_probe=True)
        draft = as_draft(nodes, self._budget.length)
        if not self._draws:
            return draft
        befores = [self._expander.expanded[path[:-1]] for path in draft.paths()]
        drawn_from = {node: before.drawn_from for node, before in enumerate(befores) if before.drawn_from is not None}
        return Draft(draft.tokens, draft.parents, drawn_from)

    @property
    def _are_scores_free(self) -> bool:
        """Whether the neural drafter's further scores cost nothing, because one pass has made all its guesses.

        That is never so under the rejection rule, where a token that is drawn must then be verified.
        """
        return self.used_model and self._model.drafter.guesses_at_once and not self._draws

    def _ask_about_root(self) -> Passes[None]:
        """Ask the neural drafter about the root before any tree is chosen, if that is worth a pass.

        A head's first pass can score nothing else. Where rows are cheap, no tree is needed to know their price.
        """
        self._expander.rank(())
        if paths := self._worth_a_pass([]):
            self.used_model = yield from self._ask(paths)

    def _choose(self) -> list[Node]:
        rank = self._rank_with_model if self._are_scores_free else self._expander.rank
        return likeliest_nodes(rank, self._budget, self._branches, self._end_tokens)

    def _rank_with_model(self, path: Branch) -> Ranking:
        self._expander.rank(path)
        if path not in self._asked:
            run(self._ask([path]))
        return self._expander.rank(path)

    def _ask(self, paths: list[Branch], is_probe: bool = False) -> Passes[bool]:
        """Run the neural drafter on `paths`, and give its scores to the expander. False if it has no room for them."""
        if self._tree and not is_probe:
            scores = yield from self._model.tree_scores(self._tokens, paths)
        else:
            scores = yield from self._model.scores(self._tokens, paths[0])
        self._asked.update(paths)
        if scores is None:
            return False
        for row, path in enumerate(paths):
            self._expander.add_scores(path, scores, row, is_probe)
        if self._draws and not is_probe:  # to drop a drawn token for being unlikely would bias the rejection rule
            self._last_drawn = len(paths[0])
            self._budget.least = max(self._budget.least, self._last_drawn + 1)
        return True

    def _worth_a_pass(self, nodes: list[Node]) -> list[Branch]:
        """The paths for the model's next pass, each after its parent. Empty if none would repay it."""
        budget = self._budget
        model = self._model
        is_full = len(nodes) == len(budget.costs) - 1
        if self._is_fixed:
            weakest = nodes[-1][0] if is_full and self._branches and nodes else 0.0
            gains = [node for node in self._open(nodes) if node[0] * _LIKELY_CHILD >= weakest]
        else:
            gains = self._gains(nodes)
        if not gains:
            return []
        if not self._draws:  # draws go down the chain in order, so that none undoes a later one
            gains.sort(reverse=True)
        chosen = gains[:1]
        paths = [chosen[0][1]]
        if self._tree:
            least_gain = 0.0 if self._is_fixed else model.row_cost / budget.worth
            chosen += [node for node in gains[1:_MOST_SCORED] if node[0] > least_gain]
            paths = [path for _, path in chosen]
            if not self._tree.needs_parents:
                paths = self._with_unasked_ancestors(paths)
        cost = (model.later_guess_cost if self.used_model else model.guess_cost) + model.row_cost * (len(paths) - 1)
        must_draft = len(nodes) < budget.least
        return paths if self._is_fixed or must_draft or budget.pays(sum(gain for gain, _ in chosen), cost) else []

    def _open(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes, among the root and `nodes`, that the model could be asked about next, likeliest first."""
        expanded = self._expander.expanded
        asked = self._asked
        needs_parents = self._tree is not None and self._tree.needs_parents
        found = []
        for node in ((1.0, ()), *nodes):
            path = node[1]
            if path in asked or path not in expanded or len(path) <= self._last_drawn:
                continue
            if needs_parents and path and path[:-1] not in asked and expanded[path[:-1]].candidates is not None:
                continue
            if expanded[path].candidates is not None:
                found.append(node)
        return found

    def _gains(self, nodes: list[Node]) -> list[Node]:
        """For each open node, the tokens that asking about it should add, less the price of a row for its child."""
        expanded = self._expander.expanded
        stats = self._expander.stats
        price = self._budget.row_price()
        lift = stats.lift
        outlook = self._outlook(price)
        gains = []
        for prob, path in self._open(nodes):
            ranking = expanded[path].without_model
            unasked = ranking[0][0] if ranking else 0.0
            asked = min(unasked + lift * headroom(unasked), 1.0)
            gain = prob * outlook * asked - max(prob * outlook * unasked, price)
            if gain > 0 or not (path or len(nodes) >= self._budget.least):
                gains.append((gain, path))
        return gains

    def _outlook(self, price: float) -> float:
        """The tokens that a node is worth with its descendants and siblings, as a multiple of its own probability."""
        stats = self._expander.stats
        rate = stats.model_free_rate.value
        with_model = price + self._model.later_guess_cost / self._budget.worth
        descendants = max(_descendants(rate, price), _descendants(stats.prob_with_model(rate), with_model))
        return (1 + descendants) * (1 + _RUNNERS_UP * (self._branches and price < _RUNNERS_UP))

    def _with_unasked_ancestors(self, paths: Collection[Branch]) -> list[Branch]:
        """Return `paths` with their ancestors that have not been scored, which a draft model must run anyway."""
        found: dict[Branch, None] = {}
        for path in paths:
            for length in range(len(path) + 1):
                if path[:length] not in self._asked:
                    found[path[:length]] = None
        first, *others = found
        return [first, *likeliest_branch_first(others, first)]


def _descendants(rate: float, price: float) -> float:
    """What a chain that is accepted at `rate` adds to a usual node, as a multiple of that node's probability."""
    total = 0.0
    share = 1.0
    for _ in range(_DEEPEST_OUTLOOK):
        share *= rate
        if share * _USUAL_NODE <= price:
            break
        total += share - price / _USUAL_NODE
    return total
