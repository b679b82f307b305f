"""Comparing each drafter's answers with those of plain decoding."""

from collections.abc import Iterator, Mapping, Sequence

from ....engines.probabilities import log_softmax
from ...decoding.passes import run
from ...sampling.sampler import Sampler
from ...sampling.whole_row import edge_of
from ..instrumented import Answer, InstrumentedGenerator
from ..trace import origins
from ..workload import Case
from .check import Check, Difference

UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}  # whatever the checkpoint's defaults
MODES: dict[str, dict[str, object]] = {"greedy": {"temperature": 0}, "seeded": {"temperature": 0.8, "seed": 7}}
_NEW_TOKENS = 40
_DRAFTED = 4  # a step, by a named source. `auto` chooses for itself
_SAME_LOGPROB = 1e-4

FAVOURS_DRAFT = (
    "The acceptance rule is wrong: the target's logits were right, and the output still favours the draft. Reinstall "
    "Foredraft, and until this check passes, use `speculate='off'`."
)
_OTHER_LOGITS = (
    "The target's logits changed under speculation by more than rounding explains, so its mask is wrong or its cache "
    "is not rolled back. Export and build the bundle again, and until this check passes, use `speculate='off'`."
)


def check_answers(generator: InstrumentedGenerator, cases: Sequence[Case], mode: str, margin: float) -> Iterator[Check]:
    options = {**UNFILTERED, **MODES[mode], "max_tokens": _NEW_TOKENS, "logprobs": 1}
    generator.forget()
    plain = [generator.generate(case.ids, speculate="off", **options).token_ids for case in cases]
    for source in ["auto", *generator.sources]:  # from the first, `recycle` learns guesses that will be accepted
        length = None if source == "auto" else _DRAFTED
        answers = [generator.record(case.ids, speculate=source, draft_tokens=length, **options) for case in cases]
        yield _compare(generator, f"{mode}, {source}", list(zip(cases, plain, answers, strict=True)), options, margin)


def _compare(
    generator: InstrumentedGenerator,
    name: str,
    runs: list[tuple[Case, list[int], Answer]],
    options: Mapping[str, object],
    margin: float,
) -> Check:
    equal = drafted = accepted = 0
    differences = []
    cause = None
    for case, expected, answer in runs:
        result = answer.result
        drafted = drafted + result.stats.drafted
        accepted = accepted + result.stats.accepted
        pairs = enumerate(zip(expected, result.token_ids, strict=False))
        position = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
        equal += len(expected) if position is None else position
        if position is not None:
            difference, same_logits = _examine(generator, case, answer, position, expected[position], options, margin)
            differences.append(difference)
            if not difference.tie:
                cause = cause or (FAVOURS_DRAFT if same_logits else _OTHER_LOGITS)
    if not drafted and not differences:
        return Check(name, "skipped", "it made no guess")
    outcome = ", and then a difference" if cause else ", and then a rounding tie" if differences else ""
    detail = f"{equal} tokens equal to plain decoding{outcome}; {accepted} of {drafted} guesses accepted"
    figures: dict[str, float] = {"equal_tokens": equal, "drafted": drafted, "accepted": accepted}
    return Check(name, "failed" if cause else "passed", detail, cause, figures, differences)


def _examine(
    generator: InstrumentedGenerator,
    case: Case,
    answer: Answer,
    position: int,
    expected: int,
    options: Mapping[str, object],
    margin: float,
) -> tuple[Difference, bool]:
    """Describe the difference from plain decoding at `position` of an answer.

    Also returns whether the speculative pass had the same logits there as a plain one.
    """
    *before, found = answer.result.token_ids[: position + 1]
    generator.forget()
    generator.target.use_rope_for(len(case.ids) + len(before))
    logits = run(generator.target.score([*case.ids, *before])).logits(0)
    sampler = Sampler(generator.options(options), case.ids, len(logits))
    preferences = sampler.preferences(logits, before)
    lead = float(abs(preferences[expected] - preferences[found]))
    if options["temperature"]:  # a token that rounding moves across the edge changes how it runs in the draw
        lead = min(lead, *(abs(logits.item(token) - edge_of(logits)) for token in (expected, found)))
    origin = [origin for step in answer.steps for origin in origins(step)][position]
    texts = generator.text_of(expected), generator.text_of(found)
    difference = Difference(case.task, position, expected, texts[0], found, texts[1], origin, lead, lead < margin)

    seen = (answer.result.logprobs or [])[position]
    logprobs = log_softmax(logits)
    moved = max(abs(logprobs[token] - logprob) for token, logprob in [(found, seen.logprob), *seen.top])
    return difference, moved <= max(margin, _SAME_LOGPROB)
