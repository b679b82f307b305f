"""A prediction speeds up an answer that resembles it, and changes no answer."""

import random
import statistics

import pytest

from foredraft import Generator
from foredraft.runtime.decoding.prediction import Prediction
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from support import BOS, SimulatedClock, encode, pipeline, reciting, together

LINES = ["    " + "".join(random.Random(n).choices("bcdfgjklmpqrsvwxyz ", k=25)) + "\n" for n in range(12)]
OLD = "".join(LINES)
EDITS = {
    "none": OLD,
    "insertion": "".join([*LINES[:4], "    NEW\n", *LINES[4:]]),
    "deletion": "".join([*LINES[:3], *LINES[7:]]),
    "replacement": OLD[:100] + "123" + OLD[102:],
    "move": "".join([*LINES[6:], *LINES[:6]]),
    "preamble": f"OK:\n{OLD}",
}


def rewriting(scripted, text, row_cost=0.03):
    """With no draft model, where a further row costs this share of a pass."""
    ids = encode(text)
    recite = reciting(text)

    def script(tokens):
        """After a wrong guess it doesn't go on with the text, or `recycle` would read that from rejected rows."""
        return recite(tokens) if list(tokens[1:]) == ids[: len(tokens) - 1] else random.Random(sum(tokens)).choice(ids)

    generator = scripted(script, draft=False, context=1000)
    return generator, SimulatedClock(generator, lambda rows: 1 + row_cost * (rows - 1))


@pytest.mark.parametrize("edit", EDITS)
def test_it_is_followed_through_an_edit_in_long_runs(scripted, edit):
    generator, clock = rewriting(scripted, EDITS[edit])
    result = generator.generate([BOS], prediction=OLD)
    stats = result.stats
    assert result.text == EDITS[edit] and max(clock.widths) > 40
    assert stats.target_steps < 25 and stats.new_tokens > 240
    assert stats.accepted_prediction_tokens + stats.rejected_prediction_tokens == len(encode(OLD))
    lacking = {"deletion": len(encode("".join(LINES[3:7]))), "replacement": 2}.get(edit, 0)
    assert (
        lacking <= stats.rejected_prediction_tokens <= lacking + 4 * (edit in ("move", "preamble"))
    )  # an indent, taken for another


def test_runs_are_shorter_where_rows_cost_more(scripted):
    widths = []
    for row_cost in (0.01, 0.4):
        generator, clock = rewriting(scripted, EDITS["replacement"], row_cost)
        for _ in range(2):
            clock.widths.clear()
            pipeline(generator).forget()
            generator.generate([BOS], prediction=OLD)
        widths.append(statistics.median_high(clock.widths))
    assert widths[0] > 32 > widths[1]


@pytest.mark.parametrize("prediction", ["".join(reversed(OLD)), "UNRELATED " * 50, ""])
def test_an_unrelated_one_costs_next_to_no_time_on_the_device(scripted, prediction):
    seconds = []
    for options in ({}, {"prediction": prediction}):
        generator, clock = rewriting(scripted, OLD, row_cost=0.15)
        stats = generator.generate([BOS], **options).stats
        seconds.append(clock.now)
    assert seconds[0] / seconds[1] >= 0.97 and stats.accepted_prediction_tokens < 40


def test_a_run_stops_before_a_token_that_was_replaced_before():
    prediction = Prediction([*range(100, 120), 7, *range(120, 150), 7, *range(150, 170)])
    for token in [*range(100, 120), 8, *range(120, 140)]:
        prediction.commit(token)
    tokens, chances = prediction.ahead(20)
    assert tokens[10] == 7 and chances[9] > 0.8 and chances[10] < 0.3


def test_the_counts_never_pass_the_lengths_of_prediction_and_output():
    for seed in range(200):
        draw = random.Random(seed)
        tokens, output = (draw.choices(range(draw.randint(1, 4)), k=draw.randrange(40)) for _ in range(2))
        prediction = Prediction(tokens)
        for token in output:
            prediction.commit(token)
            assert len(prediction.ahead(5)[0]) <= 5
        assert 0 <= prediction.accepted <= min(len(tokens), len(output))
        exact = Prediction(tokens)
        for token in tokens:
            exact.commit(token)
        assert exact.rejected == 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.9, "top_k": 20, "frequency_penalty": 0.3},
        {"speculate": "model", "draft_tokens": 5},
        {"temperature": 0.9, "accept": "rejection"},
        {"accept": "top-k:3"},
    ],
    ids=["greedy", "sampled", "fixed", "rejection", "lossy"],
)
def test_the_output_never_depends_on_it(bundles, options):
    options = options | {"max_tokens": 120, "seed": 1, "logprobs": 0, "regex": "[b-gj-m ]*"}
    with InstrumentedGenerator(bundles["int6"], threads=1) as generator:
        SimulatedClock(generator, lambda rows: 1 + 0.01 * rows, lambda rows: 0.1)
        expected = generator.generate("x", **options)
        text = expected.text
        for prediction in (text, text[:30] + "<eot>漢" + text[50:], text[::-1], text * 3):
            answer = generator.record("x", prediction=prediction, **options)
            assert answer.result.logprobs == expected.logprobs
        runs = [len(step.accepted) for step in answer.steps if "prediction" in step.sources]
    assert (sum(runs) > 60) == ("accept" not in options)
    assert max(runs, default=0) <= options.get("draft_tokens", 63)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_each_request_of_a_batch_follows_its_own(family_bundles, family):
    options = {"max_tokens": 100, "regex": "[b-gj-m ]*", "temperature": 1, "seed": 0}
    with Generator(family_bundles(family), threads=1) as generator:
        texts = [generator.generate(prompt, speculate="off", **options).text for prompt in "xyz"]
        calls = [
            (prompt, options | {"prediction": text[:40] + text[45:]}) for prompt, text in zip("xyz", texts, strict=True)
        ]
        results = together(generator, calls)
    assert [result.text for result in results] == texts
    assert all(result.stats.accepted_prediction_tokens > 80 for result in results)


def test_off_never_drafts_it(scripted):
    generator, _ = rewriting(scripted, OLD)
    assert generator.generate([BOS], prediction=OLD, speculate="off").stats.drafted == 0
