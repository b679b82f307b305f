"""Where each token came from, and how that is shown."""

import json
import re

import pytest

from foredraft.runtime.decoding.draft import Draft, Step
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.diagnostics.trace import Piece, Speller
from support import BOS, HELLO, SimulatedClock, encode, invoke, reciting

COLOUR = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
STYLE = re.compile(r"\x1b\[[\d;]+m")


def letters(ids):
    return "".join(map(chr, ids))


def test_a_trees_rejected_branches_come_where_they_lost():
    draft = Draft(list(b"abcdefg"), [-1, 0, 1, -1, 3, 3, 0])
    sources = ["model", "lookup", "lookup", "recycle", "model", "model", "model"]
    pieces = Speller(letters, []).spell(Step(draft, sources, [0, 1], list(b"abz")))
    assert [(piece.origin, piece.text, piece.rejected) for piece in pieces] == [
        ("recycle", "de", True),
        ("recycle", "df", True),
        ("model", "a", False),
        ("model", "g", True),
        ("lookup", "b", False),
        ("lookup", "c", True),
        ("correction", "z", False),
    ]


def test_guesses_past_the_end_of_the_output_are_neither_kept_nor_rejected():
    step = Step(Draft.chain(list(b"abc")), ["model"] * 3, [0, 1], list(b"ab"))
    assert Speller(letters, []).spell(step) == [Piece("ab", list(b"ab"), "model")]


@pytest.mark.parametrize("speculate", ["auto", "model", "lookup", "recycle", "off"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.6, "seed": 1}], ids=str)
def test_a_trace_accounts_for_every_token_and_changes_none(bundles, speculate, sampling):
    with InstrumentedGenerator(bundles["fp32"], threads=1) as bench:
        SimulatedClock(bench, lambda rows: 1 + 0.02 * rows, lambda rows: 0.05)
        plain = bench.generate(HELLO, max_tokens=200, speculate="off", **sampling)
        bench.generate(HELLO, max_tokens=60, speculate="recycle", **sampling)
        answer = bench.record(HELLO, max_tokens=200, speculate=speculate, **sampling)
        steps, stats = bench.spell(answer), answer.result.stats
    kept = [piece for pieces in steps for piece in pieces if not piece.rejected]
    guessed = [piece for piece in kept if piece.origin in bench.sources]
    assert [token for piece in kept for token in piece.token_ids] == plain.token_ids
    assert len(steps) == stats.target_steps + 1
    assert sum(len(piece.token_ids) for piece in guessed) == stats.accepted
    assert sum(len(step.sources) for step in answer.steps) == stats.drafted
    credited = {source for step in answer.steps for source in step.sources}
    assert credited == {"auto": set(bench.sources), "off": set()}.get(speculate, {speculate})


def trace_of(scripted, bundle, written, guessed, *flags, **keywords):
    scripted(reciting(written), reciting(guessed)).close()
    arguments = ["--raw", "--trace", "--speculate", "model", "--draft-tokens", 3, *flags]
    return invoke("run", bundle, "<s>", *arguments, **keywords)


def test_without_colour_each_pass_is_a_line(scripted, bundle_with_end_tokens):
    shown = trace_of(scripted, bundle_with_end_tokens, 'abcde"\nřy', 'abcde"Xřy')
    assert shown.stdout.splitlines() == [
        '  1  plain "a"',
        '  2  model "bcd"  bonus "e"',
        '  3  model "\\""  correction "\\n"  (rejected: model "X\ufffd")',
        '  4  model "řy"  bonus "</s>"',
        "",
        'abcde"',
        "řy",
    ]
    assert "7 of 9 drafted accepted" in shown.stderr
    assert trace_of(scripted, bundle_with_end_tokens, "ab", "ab", env=COLOUR | {"NO_COLOR": "1"}).stdout[:3] == "  1"


def test_in_colour_the_text_flows_and_each_origin_has_its_style(scripted, bundle_with_end_tokens):
    shown = trace_of(scripted, bundle_with_end_tokens, "abcdefgxyz", "abcdefQRyz", env=COLOUR).stdout
    text, _, key = shown.splitlines()
    assert STYLE.sub("", text) == "abcdef[QR]g[Ryz]xyz</s>"
    styles = {word: style for style, word in re.findall(r"(\x1b\[[\d;]+m)\[?(\w+)", key)}
    assert len(set(styles.values())) == 8
    for origin, piece in {"model": "bcd", "bonus": "e", "correction": "g", "rejected": "[QR]"}.items():
        assert f"{styles[origin]}{piece}\x1b[0m" in text


@pytest.mark.parametrize("environment", [{}, COLOUR])
def test_model_text_stays_text(scripted, bundle_with_end_tokens, environment):
    written = "a[bold]:smile:\x1b]0;x\x07\r\x9b\u202e"
    shown = trace_of(scripted, bundle_with_end_tokens, written, "a\x1b\x1b" + written[3:], env=environment).stdout
    bare = STYLE.sub("", shown)
    assert not re.search("[\x1b\x07\r\x9b\u202e]", bare)
    assert "old]:smile:\\x1b]0;x\\x07\\r\\x9b\\u202e" in bare


def test_json_gains_the_trace(scripted, bundle_with_end_tokens):
    printed = json.loads(trace_of(scripted, bundle_with_end_tokens, "abc", "abX", "--json").stdout)
    assert printed["text"] == "abc"
    assert printed["trace"][1][-1] == {"text": "c", "token_ids": encode("c"), "origin": "correction", "rejected": False}


def test_no_tokens_make_an_empty_trace(bundles):
    with InstrumentedGenerator(bundles["fp32"]) as bench:
        assert [pieces for _, pieces in bench.trace([BOS], max_tokens=0)] == [[]]
