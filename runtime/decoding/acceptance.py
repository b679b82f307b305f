"""The acceptance rules, as pure functions.

Row 0 of a verification pass scores the token after the last committed one, and row n + 1 the token after
node n. Each rule returns the accepted nodes, root first, and one token of the target's own: the correction
of a rejected node, or the bonus after a leaf. Rows are asked for by callback, so that those beyond a
rejection are never sampled, or copied from a device.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..sampling.sampler import Doubles
from .draft import Draft


def accept_exact(draft: Draft, choose: Callable[[int, Sequence[int]], int]) -> tuple[list[int], int]:
    """Draw the target's token at each node, and follow the child that matches it.

    Every token is `choose(row, drafted tokens so far)`, so the draft decides only how many a pass yields.
    """
    if not draft.tokens:
        return [], choose(0, ())
    children = {edge: node for node, edge in enumerate(zip(draft.parents, draft.tokens, strict=True))}
    accepted: list[int] = []
    path: list[int] = []
    node = -1
    while True:
        token = choose(node + 1, path)
        if (node, token) not in children:
            return accepted, token
        node = children[node, token]
        accepted.append(node)
        path = [*path, token]


def accept_rejection(
    chain: Draft, probs_at: Callable[[int, Sequence[int]], Doubles], random: np.random.Generator
) -> tuple[list[int], int]:
    """Keep each token with probability target / draft, and on a rejection draw from what the draft missed.

    Exact only if no drawn token was dropped from the end of the chain.
    """
    tokens = chain.tokens
    for node, token in enumerate(tokens):
        target_probs = probs_at(node, tokens[:node])
        draft_probs = chain.drawn_from.get(node, {token: 1.0})
        if random.random() * draft_probs[token] >= target_probs[token]:
            residual = target_probs.copy()
            residual[list(draft_probs)] -= list(draft_probs.values())
            return list(range(node)), _draw(residual if residual.max() > 0 else target_probs, random)
    return list(range(len(tokens))), _draw(probs_at(len(tokens), tokens), random)


def accept_relaxed(
    draft: Draft, tolerated: Callable[[int, Sequence[int]], list[int]], end_tokens: Collection[int]
) -> tuple[list[int], int]:
    """Lossy. `tolerated` gives the target's token and then those that may stand in for it, best first.

    No guess ends the output or overrules its end, where one lenient step would cost a whole answer.
    """
    guessed = set(zip(draft.parents, draft.tokens, strict=True))

    def choose(row: int, path: Sequence[int]) -> int:
        own, *others = tolerated(row, path)
        if own in end_tokens or (row - 1, own) in guessed:
            return own
        return next((token for token in others if (row - 1, token) in guessed and token not in end_tokens), own)

    return accept_exact(draft, choose)


def _draw(weights: Doubles, random: np.random.Generator) -> int:
    """A token, with a chance in proportion to its weight where that is positive."""
    possible = np.flatnonzero(weights > 0)
    totals = np.cumsum(weights[possible])
    return int(possible[np.searchsorted(totals, random.random() * totals[-1])])
