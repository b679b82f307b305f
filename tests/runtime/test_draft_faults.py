"""A request that `off` would answer is answered, whatever goes wrong in drafting."""

import itertools

import pytest

from foredraft import ForedraftError, Generator
from foredraft.runtime.constraints.grammar import Grammar
from foredraft.runtime.decoding.head_runner import HeadRunner
from foredraft.runtime.drafters.draft_model import ModelDrafter
from foredraft.runtime.drafters.lookup import LookupDrafter
from foredraft.runtime.drafters.recycle import RecycleDrafter
from support import EOS, HELLO, invoke, together

pytestmark = pytest.mark.draft_faults

PROMPT = list(range(20, 60)) * 2
OPTIONS = {"max_tokens": 12, "draft_tokens": 2}


def fail_once(monkeypatch, owner, method, nth):
    calls, real = itertools.count(1), getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: 1 / 0 if next(calls) == nth else real(*arguments))


@pytest.mark.parametrize(
    ("owner", "method", "nth", "source"),
    [
        (ModelDrafter, "as_read", 1, "model"),
        (ModelDrafter, "prefill", 1, "model"),
        (ModelDrafter, "scores", 4, "auto"),
        (LookupDrafter, "candidates", 2, "lookup"),
        (RecycleDrafter, "learn", 2, "recycle"),
        (HeadRunner, "score_path", 3, "head"),
    ],
)
def test_the_target_answers_and_the_log_has_one_line(
    bundles, head_bundles, monkeypatch, caplog, owner, method, nth, source
):
    bundle = head_bundles("eagle3", precision="int6")[0] if source == "head" else bundles["int6"]
    with Generator(bundle, threads=1) as generator:
        expected = generator.generate(PROMPT, max_tokens=12, speculate="off", cache_salt="apart").token_ids
        fail_once(monkeypatch, owner, method, nth)
        results = together(generator, [(PROMPT, OPTIONS | {"speculate": source})] * 2)
        assert [result.token_ids for result in results] == [expected] * 2
        assert [record.getMessage().endswith("division by zero") for record in caplog.records] == [True]
        later = generator.generate([*PROMPT, *expected, *PROMPT], **OPTIONS, speculate=source)
        assert later.stats.drafted or source == "lookup"


def test_a_guess_that_breaks_the_targets_pass_is_dropped(scripted, caplog):
    def target(tokens):
        return {5: float("nan") if 7 in tokens else 1.0} if len(tokens) < 6 else EOS

    with scripted(target, lambda tokens: 7) as generator:
        model = generator._pipeline.models["target"]
        forward = model.forward
        model.forward = lambda parts: 1 / 0 if any(7 in part.tokens for part in parts.values()) else forward(parts)
        assert generator.generate([4], draft_tokens=2).token_ids == [5] * 5 + [EOS]
    assert "Drafting failed" in caplog.text


def test_a_guess_that_breaks_the_grammar_is_dropped(generator, monkeypatch, caplog):
    options = {"regex": "[a-c]{9}", "max_tokens": 12}
    expected, go_to = generator.generate(HELLO, speculate="off", **options).text, Grammar._go_to

    def breaking(self, path):
        if len(path) == 2:
            self._matcher.consume_tokens([EOS])  # which leaves it in its error state
        go_to(self, path)

    monkeypatch.setattr(Grammar, "_go_to", breaking)
    assert generator.generate(HELLO, draft_tokens=3, **options).text == expected
    assert "SchemaError" in caplog.text and "a-c" not in caplog.text


def test_run_answers_but_a_measurement_fails(bundles, monkeypatch):
    def failing(*arguments):
        raise ForedraftError("The draft is broken.")

    monkeypatch.setattr(ModelDrafter, "scores", failing)
    flags = ["--speculate", "model", "--max-tokens", 5]
    invoke("run", bundles["int6"], "a", "--json", *flags)
    assert "The draft is broken" in invoke("bench", bundles["int6"], *flags, status=1).stderr
