"""One step of decoding for a batch: plan a pass of the target, run it, and finish each request's part."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from ...engines.backend import Backend, Backlog, ForwardInput, Scores, work_off
from ..decoding.acceptance import accept_exact, accept_rejection, accept_relaxed
from ..decoding.draft import Draft, Step
from ..decoding.passes import Passes, run_together
from ..decoding.request import Request
from ..speculation.proposer import Proposal
from ..speculation.verify_cost import PassCost, VerifyCost
from .sequence_slot import SequenceSlot


class _Plan(NamedTuple):
    part: ForwardInput
    proposal: Proposal | None = None  # None for a chunk of prefill, unless it ends a prompt and so yields a token


def step(batch: Mapping[Request, SequenceSlot], target: Backend, verify_cost: VerifyCost) -> None:
    """Runs one pass of the target. Each request prefills a chunk, gains tokens, or fails by itself."""
    uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in batch.items()}
    cost = verify_cost.begin_pass(len(batch), prefilling=any(uncached.values()))

    # Plan. The requests share their draft model's passes.
    plans: dict[Request, _Plan] = {}
    parts: dict[int, ForwardInput] = {}
    planning = {request: _plan(request, seq, uncached[request], cost) for request, seq in batch.items()}
    for request, outcome in run_together(planning, cost.clock).items():
        try:
            if isinstance(outcome, Exception):
                raise outcome
            images = request.images  # which are encoded here, as their rows come up
            parts[batch[request].seq_id] = images.for_graph(outcome.part) if images else outcome.part
            plans[request] = outcome
        except Exception as error:
            request.error = error

    # Run.
    started = cost.clock()
    try:
        scores = target.forward(parts) if parts else {}
    except Exception as error:  # run each request alone, to find which one is at fault
        work_off(target.backlog)
        for request, plan in plans.items():
            if len(plans) > 1:
                step({request: batch[request]}, target, verify_cost)
            else:
                _pass_failed(request, batch[request], plan.proposal, error)
        return
    seconds = cost.clock() - started
    backlog = target.backlog
    work_off(backlog)  # in case the pass didn't: the backlog must not see this step's tokens
    if len(plans) == len(batch):
        learn = partial(_observe, cost, seconds, plans, [each.cold for each in scores.values()])
        if backlog is None or cost.wants_plain:  # or the next pass would be a plain one too
            learn()
        else:
            backlog.append(learn)

    # Finish.
    for request, plan in plans.items():
        seq = batch[request]
        _finish(request, seq, plan, scores[seq.seq_id], cost, backlog)


def _observe(cost: PassCost, seconds: float, plans: Mapping[Request, _Plan], cold: list[bool]) -> None:
    if not any(cold):
        cost.observe(seconds, sum(len(plan.part.tokens) for plan in plans.values()))


def _plan(request: Request, seq: SequenceSlot, uncached: int, cost: PassCost) -> Passes[_Plan]:
    target = seq.target
    if request.unscored:
        scored = request.up_to_next_logits
        if target.num_uncached(scored):  # it has been preempted
            return _Plan(target.plan_prefill(scored))
        return _Plan(target.plan_scoring(request.tokens, len(scored) - 1))
    if uncached and not (request.new_tokens == 0 and target.fits_one_pass(request.tokens)):
        return _Plan(target.plan_prefill(request.tokens))
    proposal = yield from seq.proposer.propose(request, cost)
    cost.add_draft(len(proposal.draft.tokens))
    return _Plan(target.plan_draft(request.tokens, proposal.draft), proposal)


def _finish(
    request: Request, seq: SequenceSlot, plan: _Plan, scores: Scores, cost: PassCost, backlog: Backlog | None
) -> None:
    part, proposal = plan
    try:
        seq.target.record(part, scores, has_draft=bool(proposal and proposal.draft.tokens))
    except Exception as error:
        _pass_failed(request, seq, proposal, error)
        return
    try:
        if seq.stored and not request.new_tokens:
            seq.stored.save()
        if proposal is not None:
            _commit(request, seq, proposal, scores, cost, backlog)
        elif request.unscored and part.start == len(request.up_to_next_logits) - 1:
            request.score_prompt(scores, part.num_logits)
    except Exception as error:
        request.error = error


def _pass_failed(request: Request, seq: SequenceSlot, proposal: Proposal | None, error: Exception) -> None:
    """Handle a failed pass: stop the request's drafting if the pass had a draft, or else fail the request.

    A guess may be to blame, such as one that overflows the target, so the next step runs without a draft.
    """
    if proposal and proposal.draft.tokens:
        seq.proposer.give_up(request, error)
    else:
        request.error = error


def _commit(
    request: Request, seq: SequenceSlot, proposal: Proposal, scores: Scores, cost: PassCost, backlog: Backlog | None
) -> None:
    draft = proposal.draft
    nodes, own_token = _accept(request, draft, scores)
    tokens = [draft.tokens[node] for node in nodes]
    tokens.append(own_token)
    seq.proposer.update(request, proposal, scores, tokens, cost, backlog)

    # Commit, token by token: the output may end anywhere among them.
    before = request.new_tokens
    for token, parent in zip(tokens, [-1, *nodes], strict=True):
        request.append(token, scores, row=parent + 1)
        if request.finish_reason or request.long_rope != seq.target.long_rope:  # a new RoPE voids the further rows
            break
    added = request.new_tokens - before
    kept = nodes[:added]
    seq.target.keep(draft, kept)
    if request.long_rope != seq.target.long_rope and not request.finish_reason:
        seq.switch_rope()

    request.target_steps += before > 0
    request.drafted += len(draft.tokens)
    request.accepted += len(kept)
    if request.steps is not None:
        request.steps.append(Step(draft, proposal.sources, kept, tokens[:added]))


def _accept(request: Request, draft: Draft, scores: Scores) -> tuple[list[int], int]:
    """The accepted nodes, root first, and the target's own token after them."""
    sampler = request.sampler
    if sampler.by_rejection:
        return accept_rejection(draft, partial(sampler.probs, scores), sampler.random)
    if sampler.relaxed:
        return accept_relaxed(draft, partial(sampler.tolerated, scores), request.end_tokens)
    return accept_exact(draft, partial(sampler.choose, scores))
