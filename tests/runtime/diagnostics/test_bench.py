"""The arithmetic, the order of runs and the report of `foredraft bench`. Times are simulated, or not asserted."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from scipy.special import log_softmax

from foredraft import Result, Stats
from foredraft.console.page import charts
from foredraft.runtime.decoding.draft import Draft, Step
from foredraft.runtime.diagnostics import workload
from foredraft.runtime.diagnostics.bench.metrics import Spread, Tally, summarize
from foredraft.runtime.diagnostics.bench.rounds import OFF, Round, Setting
from foredraft.runtime.diagnostics.instrumented import Answer, InstrumentedGenerator
from foredraft.runtime.text.questions import Question
from support import BOS, CHECKOUT, edit_json, encode, invoke, make_bundle, reciting, reference_logits, sequence_of

AUTO = Setting("auto")
HOSTILE = '</div><script>alert(1)</script><img src=x onerror="a">[red]&amp;\x1b[2J{{ 7 * 7 }}'


def bench(bundle, *flags):
    return json.loads(invoke("bench", bundle, "--json", "--threads", 1, "--max-tokens", 30, *flags).stdout)


def answer(seconds, tokens=11, steps=()):
    stats = Stats(5, 0, tokens, tokens - 1, 0, 0, 1.0, seconds, True)
    return Answer([0], Result("", [0] * tokens, "length", None, stats), list(steps))


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("the cat\nan ant\n")
    return tmp_path / "prompts.txt"


def test_a_speed_up_is_the_geometric_mean_of_each_tasks_median():
    timings = [("a", 0, 8), ("a", 1, 2), ("a", 2, 1), ("b", 0, 6), ("b", 0, 10)]
    rounds = [Round(task, repeat, {OFF: answer(8), AUTO: answer(seconds)}) for task, repeat, seconds in timings]
    rounds.append(Round("c", 0, {OFF: answer(0, tokens=1), AUTO: answer(0, tokens=1)}))
    figures = summarize(rounds, AUTO)
    assert figures.by_task == {"a": Spread(4, 1, 8, 3), "b": Spread(1, 0.8, pytest.approx(8 / 6), 2)}
    assert figures.speedup == Spread(pytest.approx(2), 1, 4, 5)
    assert figures.end_to_end.value == pytest.approx(3**0.5)
    assert figures.tokens_per_second == 50 / 27


def test_a_position_counts_only_where_the_guesses_before_it_were_accepted():
    chain, tree = Draft.chain([1, 2, 3]), Draft([1, 2, 3], [-1, -1, 1])
    steps = [
        Step(Draft(), [], [], [9]),
        Step(chain, ["model"] * 3, [], [9]),
        Step(chain, ["model", "lookup", "lookup"], [0, 1, 2], [1, 2, 3, 9]),
        Step(tree, ["model", "recycle", "recycle"], [1], [2, 9]),
        Step(chain, ["model"] * 3, [0], [1]),  # the output ended
    ]
    figures = summarize([Round("a", 0, {OFF: answer(1), AUTO: answer(1, steps=steps)})], AUTO)
    assert figures.by_position == [Tally(4, 3), Tally(2, 1), Tally(1, 1)]
    assert figures.by_source == {"lookup": Tally(2, 2), "model": Tally(8, 2), "recycle": Tally(2, 1)}


def test_runs_are_interleaved_in_rotating_order_and_start_cold(bundles, prompts, monkeypatch):
    calls, record = [], InstrumentedGenerator.record

    def recording(self, ids, **options):
        known = len(sequence_of(self).proposer.drafters["recycle"]._table)
        answered = record(self, ids, **options)
        calls.append((tuple(ids), options["speculate"], known + answered.result.stats.reused_tokens))
        return answered

    monkeypatch.setattr(InstrumentedGenerator, "record", recording)
    bench(bundles["int8"], "--prompts", prompts, "--speculate", "recycle")
    ids, settings, warmth = zip(*calls, strict=True)
    assert settings == ("off", "recycle", "recycle", "off", "recycle", "off", "off", "recycle")
    assert ids[::2] == ids[1::2] and ids[:4] == ids[4:] and ids[0] != ids[2] and not any(warmth)


@pytest.mark.parametrize("sampling", [[], ["--temperature", 0.8]], ids=str)
def test_the_built_in_prompts_give_every_figure(bundles, sampling):
    found = bench(bundles["int8"], "--speculate", "model", "--speculate", "auto", "--repeats", 1, *sampling)
    off, model, auto = found["settings"]
    assert [each["name"] for each in found["settings"]] == ["off", "model", "auto"] and found["prompts"] == 12
    assert off["speedup"] == {"value": 1, "low": 1, "high": 1, "answers": 12} and off["tokens_per_step"] == 1
    assert len(auto["by_task"]) == 6 and model["changed_answers"] == auto["changed_answers"] == 0
    accepted = model["by_source"]["model"]["accepted"]
    assert 0 < accepted == sum(tally["accepted"] for tally in model["by_position"])
    assert model["tokens_per_step"] == pytest.approx(12 * 29 / (12 * 29 - accepted))
    assert model["first_token_seconds"] > 0 and model["log_likelihood"] is None
    assert list(found["pass_seconds"]) == list(found["memory"]["planned"]) == ["target", "draft"]
    assert found["memory"]["process_peak"] > sum(found["memory"]["planned"].values())


def test_a_lossy_rule_is_shown_with_the_targets_log_likelihood(bundles, model, tmp_path):
    (tmp_path / "a.txt").write_text("the cat")
    flags = [
        "--prompts",
        tmp_path / "a.txt",
        "--raw",
        "--speculate",
        "model",
        "--draft-tokens",
        3,
        "--accept",
        "top-k:8",
    ]
    off, exact, lossy = bench(bundles["fp32"], *flags)["settings"]
    assert [each["lossless"] for each in (off, exact, lossy)] == [True, True, False]
    with InstrumentedGenerator(bundles["fp32"]) as generator:
        for figures in (off, exact, lossy):
            options = {"speculate": figures["speculate"], "accept": figures["accept"], "draft_tokens": 3}
            ids = generator.generate("the cat", max_tokens=30, **options).token_ids
            logprobs = log_softmax(reference_logits(model, [BOS, *encode("the cat"), *ids])[-31:-1], axis=1)
            assert figures["log_likelihood"] == pytest.approx(logprobs[range(30), ids].mean(), abs=1e-3)
    assert lossy["log_likelihood"] < off["log_likelihood"] and lossy["tokens_per_step"] > exact["tokens_per_step"]
    shown = invoke("bench", bundles["fp32"], "--max-tokens", 30, *flags).stdout
    loss = lossy["log_likelihood"] - off["log_likelihood"]
    assert re.search(rf"model, top-k:8 is lossy: [\d.]+x the speed of model, for {loss:.3f} nats", shown)


def test_a_prompt_file_saved_by_windows_gives_the_same_result(bundles, prompts, tmp_path):
    def counted(path):
        found = bench(bundles["int8"], "--prompts", path, "--speculate", "model", "--draft-tokens", 3)
        return found["prompts"], found["trace"], found["settings"][1]["by_position"]

    (tmp_path / "saved.txt").write_bytes("\r\nthe cat \r\n\r\nan ant".encode("utf-16"))
    assert counted(tmp_path / "saved.txt") == counted(prompts)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.kept, self._span = set(), set(), "", "", False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))
        self._span = tag == "span" and "title" in dict(attributes)

    def handle_endtag(self, tag):
        self._span = False

    def handle_data(self, data):
        self.text += data
        self.kept += data * self._span


def test_the_report_stands_alone_and_text_stays_text_in_it_and_in_the_terminal(
    scripted, bundle_with_end_tokens, tmp_path, monkeypatch
):
    written, guessed = reciting(HOSTILE), reciting(HOSTILE.replace("alert", "<b>i>"))
    skipped = len(encode("<b>&"))
    scripted(lambda tokens: written(tokens[skipped:] or [0]), lambda tokens: guessed(tokens[skipped:] or [0])).close()
    monkeypatch.setattr(workload, "built_in_questions", lambda: [Question(HOSTILE, "<b>&")])
    flags = ["--raw", "--speculate", "model", "--report", tmp_path / "a.html"]
    shown = invoke("bench", bundle_with_end_tokens, *flags).stdout
    page, escaped = Page(tmp_path / "a.html"), HOSTILE.replace("\x1b", "\\x1b")
    assert escaped in shown and "\x1b" not in shown
    assert page.kept == escaped + "</s>" and page.text.count(escaped) >= 2 and "<s><b>&" in page.text
    assert {"svg", "polyline", "table", "del"} <= page.tags and not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"} and "url(" not in page.text
    drawings = re.findall("<svg.*?</svg>", (tmp_path / "a.html").read_text("utf-8"), re.S)
    assert len([ElementTree.fromstring(drawing) for drawing in drawings]) == 2


@pytest.mark.parametrize("flag", ["--prompts", "--system", "--prediction", "--regex"])
def test_the_report_holds_none_of_the_users_own_text(scripted, bundle_with_end_tokens, tmp_path, flag):
    scripted(lambda tokens: encode("739154")[len(tokens) % 6]).close()
    (tmp_path / "own.txt").write_text("739154")
    value = {"--prompts": tmp_path / "own.txt", "--regex": "(739154)+"}.get(flag, "739154")
    flags = ["--repeats", 1, "--per-task", 1, "--max-tokens", 20, "--report", tmp_path / "a.html"]
    shown = invoke("bench", bundle_with_end_tokens, flag, value, *flags).stdout
    page = Page(tmp_path / "a.html")
    assert set(page.kept) == {"\N{BLACK SMALL SQUARE}"} and "739154" not in page.text
    assert "x (1 answer)" in shown  # and no range


@pytest.mark.parametrize("highest", [0.003, 0.07, 0.6, 1.0, 1.21, 3.0, 8.91, 60.0, 136.0, 2500.0])
def test_an_axis_reaches_its_highest_value_in_a_few_steps(highest):
    ticks = charts._ticks(highest)
    assert ticks[0] == 0 and ticks[-2] < highest <= ticks[-1] and 4 <= len(ticks) <= 7


def test_a_small_context_and_no_draft_model(checkpoints, tmp_path):
    bundle = make_bundle(tmp_path / "out", checkpoints[0], context=10)
    shown = invoke("bench", bundle, "--repeats", 1, "--report", tmp_path / "a.html").stdout
    assert "with no draft model" in shown and "translation" in Page(tmp_path / "a.html").text
    assert "needs a draft model" in invoke("bench", bundle, "--speculate", "model", status=1).stderr


def test_the_readmes_chart_is_drawn_from_the_json(bundles, prompts):
    script, found = (
        CHECKOUT / "benchmarks" / "chart.py",
        bench(bundles["int8"], "--prompts", prompts),
    )
    drawing = ElementTree.fromstring(
        subprocess.check_output([sys.executable, script], input=json.dumps(found).encode())
    )
    assert f"{found['settings'][1]['speedup']['value']:.2f}x" in drawing.itertext()


def test_answers_of_one_token_are_refused(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", eos_token_id=list(range(272)))
    assert "no decoding to time" in invoke("bench", make_bundle(tmp_path / "out", checkpoint), status=1).stderr


def test_bad_input_is_refused_before_the_bundle_is_opened(prompts, tmp_path):
    for report in (tmp_path, tmp_path / "absent" / "a.html"):
        assert "Cannot write the report" in invoke("bench", "absent", "--report", report, status=1).stderr
    assert "would replace" in invoke("bench", "absent", "--prompts", prompts, "--report", prompts, status=1).stderr
    for flags in (["--accept", "top-k:0"], ["--max-tokens", 1], ["--top-p", 2], ["--raw", "--system", "a"]):
        invoke("bench", "absent", *flags, status=2)
