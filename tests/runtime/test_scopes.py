"""What one request leaves for the next stays in its scope."""

import dataclasses
import gc

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.runtime.constraints import schema_limits
from foredraft.runtime.speculation import lessons
from support import pipeline, together

OPENING = list(range(20, 70))
# With a fixed length, so that no count depends on the clock.
DRAFTING = [
    {"speculate": "off"},
    {"draft_tokens": 3},
    {"speculate": "recycle", "draft_tokens": 3},
    {"speculate": "lookup", "draft_tokens": 2, "temperature": 0.7, "seed": 1},
    {"speculate": "recycle", "draft_tokens": 2, "accept": "top-k:9"},
]


def untimed(result):
    return result.token_ids, dataclasses.replace(result.stats, prefill_seconds=0, decode_seconds=0)


def conversation(seed):
    """A generator of calls, which is sent each one's tokens. Every seed's prompts start alike, and from few tokens."""
    random, known = np.random.default_rng(seed), [OPENING]
    while True:
        start = known[random.integers(len(known))]
        prompt = start[: random.choice([len(start), 30])] + random.integers(5, 8, random.integers(1, 6)).tolist()
        known.append(prompt + (yield prompt, {"max_tokens": 12} | DRAFTING[random.integers(len(DRAFTING))]))


def run(bundle, seeds, order):
    """By salt. Each item of `order` has the salts whose next calls run together."""
    talks = {salt: conversation(seed) for salt, seed in seeds.items()}
    calls, found = {salt: next(talk) for salt, talk in talks.items()}, {salt: [] for salt in seeds}
    with Generator(bundle, threads=1, max_batch=16) as generator:
        for salts in ([salt for salt in each if salt in seeds] for each in order):
            results = together(generator, [(calls[salt][0], calls[salt][1] | {"cache_salt": salt}) for salt in salts])
            for salt, result in zip(salts, results, strict=True):
                found[salt].append(untimed(result))
                calls[salt] = talks[salt].send(result.token_ids)
    return found


@pytest.mark.matrix(quick="^[01]-model|^2-none")
@pytest.mark.parametrize("draft", ["model", "none", "eagle3", "medusa"])
@pytest.mark.parametrize("seed", range(4))
def test_interleaved_scopes_each_get_what_they_would_alone(bundles, family_bundles, head_bundles, seed, draft):
    if draft == "model":
        bundle = bundles["int6"]
    else:
        bundle = family_bundles("llama", "cpu", "int6") if draft == "none" else head_bundles(draft, precision="int6")[0]
    random = np.random.default_rng(seed)
    seeds = {None: seed, "b": seed + seed % 2}  # with the same seed, both ask the very same
    order = [[[None], ["b"], ["b", None]][index] for index in random.integers(3, size=10)]
    mixed = run(bundle, seeds, order)
    for salt in seeds:
        assert mixed[salt] == run(bundle, {salt: seeds[salt]}, order)[salt]
        assert any(stats.reused_tokens for _, stats in mixed[salt]) and any(stats.drafted for _, stats in mixed[salt])


@pytest.mark.parametrize("max_batch", [1, 3])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_no_model_runs_less_for_another_scopes_prompt(family_bundles, bundles, family, max_batch):
    """Which is what would show in the time, also where a slot or a saved state is handed on."""
    bundle = bundles["int6"] if family == "llama" else family_bundles(family)

    def passes(earlier):
        seen = []
        with Generator(bundle, threads=1, max_batch=max_batch) as generator:
            generator.generate(earlier, max_tokens=4, draft_tokens=2, cache_salt="a")
            generator.logits(earlier)
            for role, model in pipeline(generator).models.items():

                def recording(parts, role=role, forward=model.forward):
                    seen.extend((role, part.start, len(part.tokens)) for part in parts.values())
                    return forward(parts)

                model.forward = recording
            generator.generate([*OPENING * 2, 9], max_tokens=4, draft_tokens=2, cache_salt="b")
        return seen

    assert passes([*OPENING * 2, 9]) == passes([*OPENING, *[5] * 51]) == passes([5] * 101)


@pytest.mark.parametrize("accept", ["top-k:272", "typical"])
def test_under_a_lossy_rule_no_text_depends_on_an_earlier_request(bundles, accept):
    def after(earlier):
        with Generator(bundles["int6"], threads=1) as generator:
            generator.generate(earlier, max_tokens=150, speculate="recycle", draft_tokens=4)
            return generator.generate(
                "Hello", max_tokens=40, speculate="recycle", draft_tokens=1, accept=accept
            ).token_ids

    assert after("My code is 739154.") == after("The boat leaves at dawn.")


def test_a_schemas_trial_is_remembered_for_its_own_scope(generator, monkeypatch):
    trials = []
    monkeypatch.setattr(schema_limits, "_passes_trial", lambda *arguments: trials.append(1) or True)
    for salt in ("a", "a", "b"):
        generator.generate("a", regex="secret", max_tokens=1, cache_salt=salt)
    assert len(trials) == 2


def test_many_scopes_take_bounded_memory(generator, request):
    gc.disable()  # a finished request is freed at once, since no cycle holds it
    request.addfinalizer(gc.enable)
    for salt in range(2 * lessons._MOST_SCOPES):
        generator.generate("a", max_tokens=2, cache_salt=str(salt))
    shared = pipeline(generator).first_sequence.proposer._shared
    assert len(shared._by_scope) == lessons._MOST_SCOPES and len(shared._by_request) <= 1


@pytest.mark.parametrize("salt", ["", 7, "x" * 1025])
def test_a_bad_salt_is_refused(generator, salt):
    with pytest.raises(ForedraftError, match=r"cache_salt=.* is not valid"):
        generator.generate("a", cache_salt=salt)
