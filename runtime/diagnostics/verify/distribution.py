"""Testing that sampled answers have the target's distribution, through the real loop and drafters."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ...decoding.passes import run
from ...sampling.sampler import softmax
from ..instrumented import InstrumentedGenerator
from .check import Check
from .chi_square import LEVEL, POWER, goodness_of_fit
from .memoized import MemoizedBackend, MemoizedHead
from .same_tokens import FAVOURS_DRAFT, UNFILTERED

SAMPLES = 3000
_OPENING = "One morning, the"  # which many words can follow
# Few enough answers that each has a count to test, and few passes. The first token and the last are never guesses.
_LENGTH = 4
_CHOICES = 3


def check_distributions(generator: InstrumentedGenerator) -> Iterator[Check]:
    context = generator.target.limits.context
    prompt = generator.encode(_OPENING)[-max(context - _LENGTH, 1) :]
    options = UNFILTERED | {"temperature": 1.0, "top_k": _CHOICES, "max_tokens": _LENGTH, "draft_tokens": _LENGTH - 2}
    with generator.through(MemoizedBackend, MemoizedHead):
        probs = dict(_answers(generator, prompt, min(_LENGTH, context - len(prompt))))
        for rule in ["exact", "rejection"] if generator.bundle.manifest.draft else ["exact"]:  # no draws, no difference
            results = [generator.generate(prompt, seed=seed, accept=rule, **options) for seed in range(SAMPLES)]
            fit = goodness_of_fit(Counter(tuple(r.token_ids) for r in results), probs)
            name = f"distribution, {rule}"
            drafted = sum(r.stats.drafted for r in results)
            accepted = sum(r.stats.accepted for r in results)
            if not fit.impossible and (fit.outcomes < 2 or not drafted):
                yield Check(
                    name, "skipped", "the target has only one likely answer" if drafted else "no guess was made"
                )
                continue
            found = (
                f"{fit.impossible} impossible ones" if fit.impossible else f"p = {fit.p_value:.2g} (limit {LEVEL:g})"
            )
            yield Check.judged(
                name,
                fit.p_value >= LEVEL,
                f"{SAMPLES} answers of {fit.outcomes} kinds: {found}. Power: {POWER:.0%} against a shift of "
                f"{fit.detectable:.1%} of the probability",
                FAVOURS_DRAFT,
                samples=SAMPLES,
                drafted=drafted,
                accepted=accepted,
                p_value=fit.p_value,
                distance=fit.distance,
                detectable_distance=fit.detectable,
                power=POWER,
            )


def _answers(
    generator: InstrumentedGenerator, tokens: list[int], length: int
) -> Iterator[tuple[tuple[int, ...], float]]:
    """Yield every possible answer of up to `length` tokens, with its probability.

    The probabilities come from the logits alone, since the sampler is what is being tested.
    """
    generator.target.use_rope_for(len(tokens))
    logits = run(generator.target.score(tokens)).logits(0).astype(np.float64)
    likeliest = np.flatnonzero(logits >= np.sort(logits)[-_CHOICES:][0])
    for token, prob in zip(likeliest.tolist(), softmax(logits[likeliest]).tolist(), strict=True):
        if length == 1 or token in generator.bundle.manifest.text.end_tokens:
            yield (token,), prob
        else:
            yield from (
                ((token, *rest), prob * share) for rest, share in _answers(generator, [*tokens, token], length - 1)
            )
