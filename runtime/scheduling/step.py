"""The decoding loop: draft, verify, accept, commit."""

from collections.abc import Mapping
from functools import partial

from ...engines.backend import Backend, ForwardInput, Scores
from ..decoding.acceptance import accept_exact, accept_rejection, accept_relaxed
from ..decoding.draft import Draft, Step
from ..decoding.request import Request
from ..speculation.proposer import PLAIN
from ..speculation.verify_cost import VerifyCost
from .sequence_slot import SequenceSlot


def step(batch: Mapping[Request, SequenceSlot], target: Backend, verify_cost: VerifyCost) -> None:
    """One pass of the target. Each request reads more of its prompt, gains tokens, or fails by itself."""
    uncached = {request: seq.target.num_uncached(request.tokens) for request, seq in batch.items()}
    prefilling = any(uncached.values())
    verify_cost.begin_pass(len(batch), prefilling)

    drafts: dict[Request, Draft | None] = {}
    passes: dict[int, ForwardInput] = {}
    for request, seq in batch.items():
        try:
            drafts[request], passes[seq.seq_id] = _draft(request, seq, uncached[request])
            verify_cost.drafted += passes[seq.seq_id].num_logits - 1
        except Exception as error:
            request.error = error

    started = verify_cost.clock()
    try:
        scores = target.forward(passes) if passes else {}
    except Exception as error:  # whose fault that is shows when each runs alone
        for request in drafts:
            if len(drafts) > 1:
                step({request: batch[request]}, target, verify_cost)
            else:
                request.error = error
        return
    if len(passes) == len(batch) and not any(each.cold for each in scores.values()):
        if prefilling:
            verify_cost.observe_prefill(
                sum(len(part.tokens) for part in passes.values()), verify_cost.clock() - started
            )
        else:
            verify_cost.observe(verify_cost.clock() - started)

    for request, draft in drafts.items():
        seq = batch[request]
        try:
            seq.target.record(passes[seq.seq_id], scores[seq.seq_id])
            if draft is not None:
                _accept(request, seq, draft, scores[seq.seq_id])
        except Exception as error:
            request.error = error


def _draft(request: Request, seq: SequenceSlot, num_uncached: int) -> tuple[Draft | None, ForwardInput]:
    """No draft while there is more to read. The last chunk of a prompt verifies the empty one."""
    if num_uncached >= (1 if request.new_tokens else seq.target.limits.widest_prefill):
        return None, seq.target.prefill_chunk(request.tokens)
    if request.new_tokens == 0:
        seq.proposer.begin(request)
        draft = PLAIN
    else:
        draft = seq.proposer.propose(request)
    return draft, seq.target.scoring(request.tokens, draft)


def _accept(request: Request, seq: SequenceSlot, draft: Draft, scores: Scores) -> None:
    sampler, proposer = request.sampler, seq.proposer
    if request.new_tokens == 0:
        proposer.read_prompt(request)
    proposer.learn(request, draft, scores)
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
    seq.target.keep(draft, kept)
    request.target_steps += before > 0
    request.drafted += len(draft.tokens)
    request.accepted += len(kept)
    if request.steps is not None:
        request.steps.append(Step(draft, proposer.sources(draft), kept, tokens[: request.new_tokens - before]))
    proposer.observe(request, tokens)
