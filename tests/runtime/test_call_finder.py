"""Finding tool calls in text, however that is cut into pieces."""

import json
import random

import pytest

from calls import ARGUMENTS, FUNCTIONS, WRITERS, finder, outcome
from foredraft.runtime.parsing.call_finder import CallFinder
from foredraft.runtime.parsing.markers import CALL_FORMATS, HERMES, MARKERS, MARKS, REASONING_FORMATS
from foredraft.runtime.parsing.tools import Function, ToolUse

CALL = '{"name": "tide", "arguments": {"port": "Č"}}'
FOUND = ("tide", {"port": "Č"})


def events_of(text, seed, **settings):
    """Seed 0 gives it whole, and seed 1 a character at a time."""
    cuts = range(len(text)) if seed == 1 else sorted(random.Random(seed).choices(range(len(text) + 1), k=seed))
    found = finder(**settings)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return [event for index, piece in enumerate(pieces, 1) for event in found.push(piece, index == len(pieces))]


def found_in(text, **settings):
    first, *others = (outcome(events_of(text, seed, **settings)) for seed in range(8))
    assert others == [first] * 7
    return first


@pytest.mark.parametrize("family", WRITERS)
def test_every_familys_calls_are_found_with_text_around_them(family):
    write, special = WRITERS[family]
    calls = [("tide", ARGUMENTS), ("tide_now", {}), ("tide", {"port": "42"})]
    marked = write(calls)
    for marker in special:
        marked = marked.replace(marker, MARKS[marker])
    for written in (write(calls), marked):
        assert found_in(f"\n{written}\n") == ("", calls)
        assert found_in(f"Let me [look].\n{written}") == ("Let me [look].", calls)
        assert found_in(f"{written} One moment.\n") == ("One moment.\n", calls)
        assert found_in(f"First,{written} then.") == ("First, then.", calls)
        assert found_in(f"First. {written}Then.") == ("First.\nThen.", calls)


def random_value(draw, depth=0):
    kind = draw.randrange(7 if depth < 3 else 5)
    if kind == 5:
        return [random_value(draw, depth + 1) for _ in range(draw.randrange(3))]
    if kind == 6:
        return {f"k{n}": random_value(draw, depth + 1) for n in range(draw.randrange(3))}
    text = "x" + "".join(draw.choices("a \n\t\\\"'{}[]<>,:=)漢😀\x01\x7f", k=draw.randrange(9)))
    return [
        text,
        draw.randint(-9, 10**20),
        draw.uniform(-1, 1) * 10 ** draw.randint(-9, 20),
        draw.random() < 0.5,
        None,
    ][kind]


@pytest.mark.parametrize("family", WRITERS)
def test_any_arguments_come_back_as_they_were_written(family):
    draw = random.Random(family)
    for seed in range(40):
        calls = [("tide_now", {f"p{n}": random_value(draw) for n in range(draw.randrange(4))})]
        assert outcome(events_of(WRITERS[family][0](calls), seed)) == ("", calls)


@pytest.mark.parametrize("family", WRITERS)
def test_a_long_argument_is_given_as_it_forms_and_a_call_that_is_cut_short_loses_nothing(family):
    written = WRITERS[family][0]([("tide", {"port": "a long story"})])
    cut = written[: written.index("story")]
    found = finder()
    assert found.push(cut, False) == [("name", "tide"), ("arguments", '{"port": "a long ')]
    assert found_in(cut) == (cut, [])
    assert found.push("", True)[0].kind == "broken"


@pytest.mark.parametrize(
    "written",
    [
        f"<tool_call>[{CALL}]</tool_call>",
        f"<tool_call>{CALL}",
        f"<tool_call>{CALL[:-1]}</tool_call>",
        '{"arguments": {"port": "\\u010c"}, "name": "tide"}',
        '{"type": "function", "name": "tide", "parameters": {"port": "Č"}, "id": "1"}',
        json.dumps({"name": "tide", "arguments": '{"port": "Č"}'}),
        "<tool_call>{'name': 'tide', 'arguments': {'port': 'Č',}}</tool_call>",
        '<function=tide>{"port": "Č"}</function>',
        '<|python_tag|>tide.call(port="""Č""")',
        '[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"port": "Č"}',
        "<function=tide><parameter=port>Č</parameter></function>",
    ],
)
def test_other_spellings_of_a_call(written):
    assert found_in(written) == ("", [FOUND])


def test_quotes_that_a_model_did_not_escape():
    assert found_in('[tide(port="the "old" quay")]') == ("", [("tide", {"port": 'the "old" quay'})])


@pytest.mark.parametrize(
    "written",
    [
        "1 < 2 <tool and { so } on \n",
        "",
        " \n",
        '{"name": "unknown", "arguments": {}}',
        '{"name": "tide", "height": 3}',
        '<tool_call>{"name": "tide", "argu',
        '{"name": "tide", "arguments": 3}',
        '{"name": "tide", "arguments": {"days": 1e999}}',
        '{"name": "tide", "arguments": {"a": ' + "[" * 100,
        "[tide(open('file'))]",
        "tide(port='Č') [tide] is high. Usage: tide [ARGS]...",
        "[" * 500,
        f"<think>I could write <tool_call>{CALL}</tool_call>.</think> But no.",
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_text(written):
    assert found_in(written) == (written, [])


def test_any_mixture_of_fragments_is_read_alike_however_it_is_cut_and_is_kept_if_it_has_no_call():
    fragments = [*MARKERS, *"{}[](),:=\"' \n>\\", "tide", "call:", '"name"', '"tide"', '"arguments"', "port", "1", CALL]
    draw = random.Random(0)
    with_calls = 0
    for _ in range(400):
        written = "".join(draw.choices(fragments, [1] * len(MARKERS) + [3] * (len(fragments) - len(MARKERS)), k=12))
        text, calls = outcome(events_of(written, 0))
        assert outcome(events_of(written, 1)) == (text, calls)
        assert calls or text == written
        with_calls += bool(calls)
    assert 50 < with_calls < 350


def test_a_special_token_has_no_text_but_its_spelling_stays():
    assert found_in(f"a{MARKS['[ARGS]']} [ARGS] {MARKS['[TOOL_CALLS]']}b") == ("a [ARGS] b", [])


def test_within_the_text_a_call_with_no_marker_counts_only_if_the_model_writes_them_so():
    written = f"For example {CALL}"
    assert found_in(written) == ("For example", [FOUND])
    assert found_in(written, formats=[HERMES]) == found_in(written, is_constrained=True) == (written, [])
    assert found_in(CALL, formats=[HERMES]) == ("", [FOUND])


def test_an_answer_in_json_is_not_taken_apart_for_naming_a_tool():
    assert found_in('{"name": "tide"}') == ("", [("tide", {})])
    assert found_in('{"best": {"name": "tide"}}') == ('{"best": {"name": "tide"}}', [])
    for answer in ('{"name": "tide"}', '[{"name": "tide"}]', '{"note": "<tool_call>tide_now()"}'):
        assert found_in(answer, is_constrained=True) == (answer, [])


def test_reasoning_that_the_prompt_opened_has_no_calls():
    assert found_in(f"{CALL}?</think>\n{CALL}", opened=REASONING_FORMATS[0]) == (f"{CALL}?</think>", [FOUND])


def test_only_the_first_call_is_kept_unless_parallel_ones_are_wanted():
    events = CallFinder(ToolUse(FUNCTIONS, CALL_FORMATS, parallel=False)).push(f"[{CALL}, {CALL}]", True)
    assert outcome(events) == ("", [FOUND])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"quoted"\n', '"quoted"\n'),
        ({"type": "number"}, " 1.5", 1.5),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"$ref": "#/properties/p"}, "[1]", [1]),
        ({"anyOf": [{"enum": ["1"]}, {"type": "integer"}]}, "1", "1"),
        (True, "false", False),
    ],
)
def test_the_schema_gives_an_xml_parameter_its_type(schema, written, value):
    functions = [Function("f", None, {"properties": {"p": schema}})]
    call = f"<function=f>\n<parameter=p>\n{written}\n</parameter>\n</function>"
    assert found_in(call, functions=functions) == ("", [("f", {"p": value})])


TEXT, NULL, WHOLE = {"type": "string"}, {"type": "null"}, {"type": "integer"}


def xml_call(body):
    return f"<tool_call>\n<function=tide>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("parameters", "written", "meant"),
    [
        *(
            ({"properties": {"a": schema}, "$defs": {"x/y": TEXT, "list": [WHOLE, TEXT]}}, written, meant)
            for schema, written, meant in [
                ({"oneOf": [TEXT, NULL]}, "29200", "29200"),
                ({"oneOf": [TEXT, NULL]}, "null", None),
                ({"oneOf": [TEXT, NULL]}, '"hi"', '"hi"'),
                ({"oneOf": [WHOLE, NULL]}, "7", 7),
                ({"allOf": [{"$ref": "#/$defs/x~1y"}]}, "true", "true"),
                ({"allOf": [{"type": ["string", "integer"]}, {"not": WHOLE}]}, "7", "7"),
                ({"$ref": "#/$defs/list/1", "maxLength": 9}, "[1]", "[1]"),
                ({"anyOf": [TEXT, NULL], "maxLength": 9}, "3.10", "3.10"),
                ({"anyOf": [TEXT, WHOLE]}, "007", "007"),
                ({"anyOf": [TEXT, WHOLE]}, "3.5", "3.5"),
                ({"anyOf": [TEXT, WHOLE]}, "7", 7),
                ({"oneOf": [{"const": "1"}, {"const": 2}]}, "1", "1"),
                ({"enum": ["1", 2]}, "2", 2),
                ({"type": "string", "nullable": True}, "None", None),
                ({"pattern": "^[0-9]+$"}, "12", "12"),
                ({"type": "number"}, "7", 7),
                ({"$ref": "#/properties/a"}, "7", 7),
            ]
        ),
        ({"allOf": [{"$ref": "#/$defs/all"}], "$defs": {"all": {"properties": {"a": TEXT}}}}, "7", "7"),
        ({"oneOf": [{"properties": {"b": WHOLE}}, {"properties": {"a": TEXT}}]}, "7", "7"),
        ({"additionalProperties": TEXT}, "7", "7"),
        ({"patternProperties": {"^a": TEXT}}, "7", "7"),
    ],
    ids=str,
)
def test_an_xml_argument_has_a_type_that_its_schema_allows_however_it_says_so(parameters, written, meant):
    found = found_in(
        xml_call(f"<parameter=a>\n{written}\n</parameter>\n"), functions=[Function("tide", "", parameters)]
    )
    assert found == ("", [("tide", {"a": meant})]) and type(found[1][0][1]["a"]) is type(meant)


@pytest.mark.parametrize(
    ("body", "meant"),
    [
        ("<parameter=port>\nBrest\n<parameter=days>\n2\n</parameter>\n", {"port": "Brest", "days": 2}),
        ("<parameter=days>2<parameter=port>Brest</parameter>", {"days": 2, "port": "Brest"}),
        ("<parameter=port>\n<parameter=days>\n2\n", {"port": "", "days": 2}),
        (
            "<parameter=port>\nA <parameter=x> or\n</function> tag\n</parameter>",
            {"port": "A <parameter=x> or\n</function> tag"},
        ),
        ("<parameter=port>\nBrest\n<parameter=unknown>\n2\n</parameter>\n", None),
        ("<parameter=port>\nBrest\n<parameter=port>\nHull\n</parameter>\n", None),
    ],
)
def test_without_its_closing_tag_a_value_never_takes_in_what_follows(body, meant):
    second = xml_call("<parameter=port>\nHull\n</parameter>\n")
    _, calls = found_in(f"{xml_call(body)}\n{second}")
    assert calls == [*([("tide", meant)] if meant else []), ("tide", {"port": "Hull"})]
