"""Growing one step's draft from all its sources: likeliest node first, or a whole depth at a time."""

from collections.abc import Callable, Collection
from heapq import heappop, heappush

from ..decoding.draft import Draft
from ..decoding.passes import Passes
from ..sampling.candidates import DraftProbs
from ..sampling.sampler import Branch
from .acceptance_model import Ranking
from .draft_budget import DraftBudget

# Its probability is negated, so that the likeliest sorts first, and a parent before its child.
Node = tuple[float, Branch]
# Given a path and its probability: the tokens that may follow, and the distribution if the first of them was drawn.
Expand = Callable[[Branch, float], Passes[tuple[Ranking, DraftProbs | None]]]
# Given the paths of one depth, likeliest first, and the sum of their probabilities: the tokens that may follow each.
ExpandDepth = Callable[[list[Branch], float], Passes[list[Ranking]]]

_LIKELY_CHILD = 0.6  # its probability, as a share of its parent's


def grow(expand: Expand, budget: DraftBudget, branches: bool, end_tokens: Collection[int]) -> Passes[Draft]:
    """A child is no likelier than its parent, so the first n nodes are the best tree of n, for every n."""
    paths: list[Branch] = []
    drawn_from: dict[int, DraftProbs] = {}
    candidates: list[Node] = []  # a heap
    path: Branch = ()
    prob = 1.0
    most = len(budget.costs) - 1
    while len(paths) < most:
        if not path or (prob >= budget.least_to_expand and path[-1] not in end_tokens):
            ranking, probs = yield from expand(path, prob)
            for accept_prob, token in ranking if branches else ranking[:1]:
                heappush(candidates, (-prob * accept_prob, (*path, token)))
            if probs is not None:
                drawn_from[len(paths)] = probs
        if not candidates:
            break
        negated, path = heappop(candidates)
        prob = -negated
        # Dropping a drawn token for being unlikely would bias the rejection rule.
        if not budget.add(prob, must_verify=len(paths) in drawn_from):
            break
        paths.append(path)
    del paths[budget.length :]
    if branches:
        return _as_draft(paths)
    return Draft([path[-1] for path in paths], range(-1, len(paths) - 1), drawn_from)


def grow_by_depth(expand: ExpandDepth, budget: DraftBudget, end_tokens: Collection[int]) -> Passes[Draft]:
    """Expands each depth once, for a draft that scores a depth in one pass, and then takes the best nodes found.

    While the tree grows, `budget` sees each depth as one node with their summed probability, and so prices passes.
    """
    most = len(budget.costs) - 1
    best: list[Node] = []  # at most `most`, likeliest first
    frontier: list[Node] = [(-1.0, ())]
    total = 1.0
    for depth in range(1, most + 1):
        rankings = yield from expand([path for _, path in frontier], total)
        floor = budget.least_prob if len(best) >= budget.least else 0.0
        if len(best) == most:
            floor = max(floor, -best[-1][0])
        for place, (negated, path) in enumerate(frontier):
            for accept_prob, token in rankings[place]:
                if -negated * accept_prob < floor:
                    break
                best.append((negated * accept_prob, (*path, token)))
        best.sort()
        del best[most:]

        least = budget.least_to_expand
        if len(best) == most:  # in a full tree, a child must push another node out
            least = max(least, -best[-1][0] / _LIKELY_CHILD)
        frontier = []
        total = 0.0
        for negated, path in best:
            if -negated < least:
                break
            if len(path) == depth and path[-1] not in end_tokens:
                frontier.append((negated, path))
                total -= negated
        if not frontier or not budget.add(total):
            break

    budget.start_over()
    for negated, _ in best:
        if not budget.add(-negated):
            break
    return _as_draft([path for _, path in best[: budget.length]])


def _as_draft(paths: list[Branch]) -> Draft:
    """The likeliest branch goes first, where its rows are in the slots that they will keep."""
    tip: Branch = ()
    first = []
    others = []
    for path in paths:
        if path[:-1] == tip:
            first.append(path)
            tip = path
        else:
            others.append(path)
    ordered = first + others
    nodes = {path: node for node, path in enumerate(ordered)}
    return Draft([path[-1] for path in ordered], [nodes.get(path[:-1], -1) for path in ordered])
