"""One step of decoding for a batch: propose, verify, accept, commit."""

from collections.abc import Mapping
from functools import partial

from ...engines.backend import Backend, ForwardInput, Scores
from ..decoding.acceptance import accept_exact, accept_rejection, accept_relaxed
from ..decoding.draft import Draft, Step
from ..decoding.request import Request
from ..speculation.proposer import Proposal
from ..speculation.verify_cost import PassCost, VerifyCost
from .sequence_slot import SequenceSlot


def step(batch: Mapping[Request, SequenceSlot], target: Backend, verify_cost: VerifyCost) -> None:
    """Runs one pass of the target. Each request prefills a chunk, gains tokens, or fails by itself."""
    uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in batch.items()}
    cost = verify_cost.begin_pass(len(batch), prefilling=any(uncached.values()))

    proposals: dict[Request, Proposal | None] = {}
    inputs: dict[int, ForwardInput] = {}
    for request, seq in batch.items():
        try:
            proposals[request], planned = _propose(request, seq, uncached[request], cost)
            inputs[seq.seq_id] = seq.target.with_rope(planned)
        except Exception as error:
            request.error = error

    started = cost.clock()
    try:
        scores = target.forward(inputs) if inputs else {}
    except Exception as error:  # whose fault that is shows when each runs alone
        for request, proposal in proposals.items():
            if len(proposals) > 1:
                step({request: batch[request]}, target, verify_cost)
            else:
                _pass_failed(request, batch[request], proposal, error)
        return
    if len(inputs) == len(batch) and not any(each.cold for each in scores.values()):
        cost.observe(cost.clock() - started)

    for request, proposal in proposals.items():
        seq = batch[request]
        done = inputs[seq.seq_id]
        try:
            seq.target.record(done, scores[seq.seq_id], has_draft=bool(proposal and proposal.draft.tokens))
        except Exception as error:
            _pass_failed(request, seq, proposal, error)
            continue
        try:
            if proposal is not None:
                _finish(request, seq, proposal, scores[seq.seq_id], cost)
            elif request.unscored and done.start == len(request.up_to_next_logits) - 1:
                request.score_prompt(scores[seq.seq_id], done.num_logits)
        except Exception as error:
            request.error = error


def _pass_failed(request: Request, seq: SequenceSlot, proposal: Proposal | None, error: Exception) -> None:
    """A guess may be to blame, such as one that overflows the target. The next step then goes without."""
    if proposal and proposal.draft.tokens:
        seq.proposer.give_up(request, error)
    else:
        request.error = error


def _propose(
    request: Request, seq: SequenceSlot, uncached: int, cost: PassCost
) -> tuple[Proposal | None, ForwardInput]:
    """A chunk of prefill has no proposal, unless it ends a prompt: then it yields the first token."""
    if request.unscored:
        scored = request.up_to_next_logits
        if seq.target.num_uncached(scored):  # it has been preempted
            return None, seq.target.prefill_chunk(scored)
        return None, seq.target.scoring_chunk(request.tokens, len(scored) - 1)
    if uncached and not (request.new_tokens == 0 and seq.target.fits_one_pass(request.tokens)):
        return None, seq.target.prefill_chunk(request.tokens)
    proposal = seq.proposer.propose(request, cost)
    return proposal, seq.target.verify_input(request.tokens, proposal.draft)


def _finish(request: Request, seq: SequenceSlot, proposal: Proposal, scores: Scores, cost: PassCost) -> None:
    draft = proposal.draft
    nodes, own_token = _accept(request, draft, scores)
    tokens = [draft.tokens[node] for node in nodes]
    tokens.append(own_token)
    seq.proposer.update(request, proposal, scores, tokens, cost)

    # Commit, token by token: the output may end anywhere among them.
    before = request.new_tokens
    for token, parent in zip(tokens, [-1, *nodes], strict=True):
        request.append(token, scores, row=parent + 1)
        if request.finish_reason or request.long_rope != seq.target.long_rope:  # which voids the further rows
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
