"""The decoding loop: draft, verify, accept, commit."""

from functools import partial

from .acceptance import accept_exact, accept_rejection, accept_relaxed
from .cached_model import CachedModel
from .drafts import Step
from .request import Request
from .scheduler import PLAIN, Scheduler


def step(request: Request, target: CachedModel, scheduler: Scheduler) -> None:
    """Add at least one token to `request`. Its first step is the prefill, which verifies the empty draft."""
    cached = target.reusable(request.tokens)
    backlog = len(request.tokens) - 1 - cached

    # Draft.
    if request.new_tokens == 0:
        request.reused_tokens = cached
        scheduler.begin(request)
        draft = PLAIN
    else:
        request.target_steps += 1
        draft = scheduler.propose(request)

    # Verify.
    started = scheduler.clock()
    scores = target.score(request.tokens, draft)
    scheduler.learn(request, draft, scores, None if backlog or scores.cold else scheduler.clock() - started)

    # Accept.
    sampler = request.sampler
    if sampler.by_rejection:
        nodes, own_token = accept_rejection(draft, partial(sampler.probs, scores), sampler.random)
    elif sampler.relaxed:
        nodes, own_token = accept_relaxed(draft, partial(sampler.tolerated, scores), request.end_tokens)
    else:
        nodes, own_token = accept_exact(draft, partial(sampler.choose, scores))
    tokens = [*(draft.tokens[node] for node in nodes), own_token]

    # Commit, token by token: the output may end anywhere among them.
    before = request.new_tokens
    for token, parent in zip(tokens, [-1, *nodes], strict=True):
        request.append(token, scores, row=parent + 1)
        if request.finish_reason:
            break
    kept = nodes[: request.new_tokens - before]
    target.keep(draft, kept)
    request.drafted += len(draft.tokens)
    request.accepted += len(kept)
    if request.steps is not None:
        request.steps.append(Step(draft, scheduler.sources(draft), kept, tokens[: request.new_tokens - before]))
    scheduler.observe(request, tokens)
