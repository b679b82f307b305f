"""The grammar of tool calls takes each family's own writing, and nothing that isn't a valid call."""

import jsonschema
import numpy as np
import pytest

from calls import ARGUMENTS, FUNCTIONS, WRITERS, finder, outcome
from foredraft.runtime.parsing.markers import CALL_FORMATS, marks_by_token
from foredraft.runtime.parsing.tools import Function, ToolUse
from foredraft.runtime.request_builder import Call
from support import EOS, HELLO, pipeline

AWKWARD = [
    Function("dated", None, {"properties": {"on": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["on"]}),
    Function("keyed", None, {"properties": {"a b": {"const": 1}}, "required": ["a b"], "additionalProperties": False}),
]


def grammar_for(generator, tools, **options):
    builder = pipeline(generator).builder
    return builder.request(builder.compile(builder.check(Call([HELLO], options, tools), 0.0))).sampler.grammar


def takes(grammar, generator, text):
    tokenizer, grammar = pipeline(generator).tokenizer, grammar.copy()
    for token in tokenizer.encode(text, add_special_tokens=False):
        if not grammar.allowed(())[token]:
            return False
        grammar.commit(token)
    return grammar.allowed(())[EOS]


@pytest.mark.matrix(quick="qwen3.5|gemma4|lfm2")
@pytest.mark.parametrize("family", WRITERS)
def test_beside_a_schema_a_model_may_call_in_its_own_format_but_only_validly(speaking, family):
    write, special = WRITERS[family]
    generator = speaking("", special=special)
    grammar = grammar_for(
        generator,
        ToolUse(FUNCTIONS, CALL_FORMATS),
        json_schema={"type": ["object", "array"], "maxProperties": 1, "items": {"type": "null"}},
    )
    for text in (
        '{"high": true}',
        "[null]",
        write([("tide", ARGUMENTS), ("tide_now", {})]),
        write([("tide", {"port": ""})]),
    ):
        assert takes(grammar, generator, text), text
    for wrong in ({}, {"days": 10, "port": "x"}, {"port": "x", "scale": "yards"}, {"exact": 2, "port": "x"}):
        assert not takes(grammar, generator, write([("tide", wrong)])), wrong
    assert not takes(grammar, generator, write([("tides", {"port": "x"})])) and not takes(grammar, generator, "Hi")


@pytest.mark.matrix(quick="xml")
@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: f"{form.syntax} {form.opener}")
def test_whatever_the_grammar_of_a_required_call_allows_is_found_to_be_one_valid_call(speaking, form):
    closer = "</parameter>" if form.syntax == "xml" else form.quote
    generator = speaking("", special=tuple(filter(None, [form.opener, closer])))
    tokenizer, functions = pipeline(generator).tokenizer, [*FUNCTIONS, *AWKWARD]
    marks, start = marks_by_token(tokenizer), grammar_for(generator, ToolUse(functions, [form], required=True))
    # Strings end soon, and have only ASCII.
    weights = np.array([float(tokenizer.spell([token]).isascii()) for token in range(272)])
    weights[[*marks, *tokenizer.encode("\"'}])_>({", add_special_tokens=False)]] = 15
    random, names = np.random.default_rng(0), set()
    for _ in range(60):
        grammar, text = start.copy(), ""
        while not (allowed := grammar.allowed(()))[EOS]:
            token = int(random.choice(272, p=allowed * weights / (allowed * weights).sum()))
            grammar.commit(token)
            text += marks.get(token) or tokenizer.spell([token])
        said, calls = outcome(finder(functions, [form], is_constrained=True).push(text, True))
        assert (said, len(calls)) == ("", 1), ascii(text)
        ((name, arguments),) = calls
        jsonschema.validate(arguments, next(each.parameters for each in functions if each.name == name) or {})
        names.add(name)
    assert len(names) == 4


@pytest.mark.parametrize(
    "schema",
    [
        {
            "properties": {f"p{n}": {"items": {"$ref": "#/$defs/a"}, "maxItems": n} for n in range(100)},
            "$defs": {"a": {"enum": list(range(900))}},
        },
        {"properties": {f"p{n}": {"type": "array"} for n in range(12)}},
    ],
    ids=["definitions", "parameters"],
)
def test_where_a_formats_own_grammar_would_be_huge_calls_are_json_between_its_markers(speaking, schema):
    functions = [Function(f"f{n}", None, schema | {"title": str(n)}) for n in range(1 if "$defs" in schema else 250)]
    generator, (write, _) = speaking(""), WRITERS["qwen3"]
    grammar = grammar_for(generator, ToolUse(functions, CALL_FORMATS[:1], required=True))
    assert takes(grammar, generator, write([("f0", {"p1": [5]})]))
    assert not takes(grammar, generator, "<tool_call>\n<function=")
