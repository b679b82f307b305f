"""Choosing one step's draft from what its sources offer, likeliest node first."""

from collections.abc import Callable, Collection, Iterator
from heapq import heappop, heappush

from ..decoding.draft import Draft
from ..sampling.sampler import Branch
from .acceptance_model import Ranking
from .draft_budget import DraftBudget

Node = tuple[float, Branch]  # the probability that a path is accepted, and the path


def likeliest_nodes(
    rank: Callable[[Branch], Ranking], budget: DraftBudget, branches: bool, end_tokens: Collection[int]
) -> list[Node]:
    """Grow a tree within `budget`, and return its nodes, likeliest first.

    The first `budget.length` nodes are the most profitable tree. Any others would pay only with more nodes as likely.
    `rank` gives the tokens that may follow a path, and is asked about a path after its prefixes. A child is no likelier
    than its parent, so the first n nodes are the best tree of n, for every n.
    """
    budget.start_over()
    nodes: list[Node] = []
    # A heap of each node's likeliest child that has not been taken: its negated probability, so that the likeliest
    # sorts first, its path, its parent's probability, and its further siblings.
    offered: list[tuple[float, Branch, float, Iterator[tuple[float, int]]]] = []
    path: Branch = ()
    prob = 1.0
    least = 0.0 if budget.least else budget.least_prob
    least_to_expand = 0.0 if budget.least and not branches else budget.least_to_expand

    def offer_next(children: Iterator[tuple[float, int]], parent: Branch, parent_prob: float) -> None:
        if (child := next(children, None)) and (own := parent_prob * child[0]) >= least:
            heappush(offered, (-own, (*parent, child[1]), parent_prob, children))

    for _ in budget.costs[1:]:
        if not path or (prob >= least_to_expand and path[-1] not in end_tokens):
            offer_next(iter(rank(path)), path, prob)
        if not offered:
            break
        prob, path, parent_prob, siblings = heappop(offered)
        prob = -prob
        if not budget.add(prob):
            break
        nodes.append((prob, path))
        if branches:
            offer_next(siblings, path[:-1], parent_prob)
    return nodes


def likeliest_branch_first(paths: list[Branch], root: Branch = ()) -> list[Branch]:
    """Reorder `paths`, which are likeliest first, so that the likeliest branch from `root` leads.

    The rows of that branch are then already in the slots that they will keep if they are accepted.
    """
    tip = root
    first = []
    others = []
    for path in paths:
        if path[:-1] == tip:
            first.append(path)
            tip = path
        else:
            others.append(path)
    return first + others


def as_draft(nodes: list[Node], length: int) -> Draft:
    numbers: dict[Branch, int] = {(): -1}
    tokens = []
    parents = []
    for number, path in enumerate(likeliest_branch_first([path for _, path in nodes[:length]])):
        numbers[path] = number
        tokens.append(path[-1])
        parents.append(numbers[path[:-1]])
    return Draft(tokens, parents)
