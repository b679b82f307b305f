"""The log probabilities that a call reports, which are those of the raw logits."""

from ...engines.backend import Scores
from ..results import TokenLogprob
from .sampler import largest
from .whole_row import logsumexp


def token_logprob(scores: Scores, row: int, token: int, alternatives: int) -> TokenLogprob:
    """The row is fetched only if the graph's top logits and log-sum-exp don't hold the answer."""
    ids = scores.top_ids[row].tolist()
    logits = scores.top_logits[row].tolist()
    total = logsumexp(scores.logits(row)) if scores.logsumexp is None else scores.logsumexp.item(row)
    if token in ids and alternatives <= len(ids):
        own = logits[ids.index(token)]
    else:
        whole = scores.logits(row)
        own = whole.item(token)
        ids = largest(whole, max(alternatives, 1)).tolist()
        logits = whole[ids].tolist()
    top = [(other, logit - total) for other, logit in zip(ids[:alternatives], logits, strict=False)]
    top.sort(key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, own - total, top)
