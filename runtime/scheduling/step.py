"""The decoding loop: draft, verify, accept, commit."""

from collections.abc import Mapping
from functools import partial

from ...engines.backend import Backend, Pass, Scores
from ..decoding.acceptance import accept_exact, accept_rejection, accept_relaxed
from ..decoding.draft import Draft, Step
from ..decoding.request import Request
from ..speculation.proposer import PLAIN
from ..speculation.verify_cost import Load
from .sequence_slot import Lane


def step(batch: Mapping[Request, Lane], target: Backend, load: Load) -> None:
    """One pass of the target. Each request reads more of its prompt, gains tokens, or fails by itself."""
    backlogs = {request: lane.target.backlog(request.tokens) for request, lane in batch.items()}
    reading = any(backlogs.values())
    load.begin_pass(len(batch), reading)

    drafts: dict[Request, Draft | None] = {}
    passes: dict[int, Pass] = {}
    for request, lane in batch.items():
        try:
            drafts[request], passes[lane.index] = _draft(request, lane, backlogs[request])
            load.drafted += passes[lane.index].scored - 1
        except Exception as error:
            request.error = error

    started = load.clock()
    try:
        scores = target.forward(passes) if passes else {}
    except Exception as error:  # whose fault that is shows when each runs alone
        for request in drafts:
            if len(drafts) > 1:
                step({request: batch[request]}, target, load)
            else:
                request.error = error
        return
    if len(passes) == len(batch) and not any(each.cold for each in scores.values()):
        if reading:
            load.observe_reading(sum(len(part.tokens) for part in passes.values()), load.clock() - started)
        else:
            load.observe(load.clock() - started)

    for request, draft in drafts.items():
        lane = batch[request]
        try:
            lane.target.record(passes[lane.index], scores[lane.index])
            if draft is not None:
                _accept(request, lane, draft, scores[lane.index])
        except Exception as error:
            request.error = error


def _draft(request: Request, lane: Lane, backlog: int) -> tuple[Draft | None, Pass]:
    """No draft while there is more to read. The last chunk of a prompt verifies the empty one."""
    if backlog >= (1 if request.new_tokens else lane.target.limits.widest_prefill):
        return None, lane.target.reading(request.tokens)
    if request.new_tokens == 0:
        lane.scheduler.begin(request)
        draft = PLAIN
    else:
        draft = lane.scheduler.propose(request)
    return draft, lane.target.scoring(request.tokens, draft)


def _accept(request: Request, lane: Lane, draft: Draft, scores: Scores) -> None:
    sampler, scheduler = request.sampler, lane.scheduler
    if request.new_tokens == 0:
        scheduler.read_prompt(request)
    scheduler.learn(request, draft, scores)
    if sampler.by_rejection:
        nodes, own_token = accept_rejection(draft, partial(sampler.probs, scores), sampler.random)
    elif sampler.relaxed:
        nodes, own_token = accept_relaxed(draft, partial(sampler.tolerated, scores), request.end_tokens)
    else:
        nodes, own_token = accept_exact(draft, partial(sampler.choose, scores))
    tokens = [draft.tokens[node] for node in nodes]
    tokens.append(own_token)

    # Commit, token by token: the output may end anywhere among them.
    before = request.new_tokens
    for token, parent in zip(tokens, [-1, *nodes], strict=True):
        request.append(token, scores, row=parent + 1)
        if request.finish_reason:
            break
    kept = nodes[: request.new_tokens - before]
    lane.target.keep(draft, kept)
    request.target_steps += before > 0
    request.drafted += len(draft.tokens)
    request.accepted += len(kept)
    if request.steps is not None:
        request.steps.append(Step(draft, scheduler.sources(draft), kept, tokens[: request.new_tokens - before]))
    scheduler.observe(request, tokens)
