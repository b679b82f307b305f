"""Output that conforms to a schema, whatever drafts it."""

import json
import sys
from collections import Counter

import jsonschema
import numpy as np
import pytest
from scipy.stats import chisquare

from foredraft import ForedraftError, Generator
from foredraft.runtime.sampling.sampler import softmax
from support import BOS, END_OF_TURN, EOS, encode, invoke, pipeline, reciting, together

PERSON = {
    "type": "object",
    "properties": {
        "name_in_the_register": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name_in_the_register", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "řeřicha", "漢", None]}},
}


@pytest.fixture(scope="module")
def ending(bundle_with_end_tokens):
    with Generator(bundle_with_end_tokens, threads=1) as generator:
        yield generator


@pytest.mark.matrix(quick="auto")
@pytest.mark.parametrize("speculate", ["auto", "model", "lookup", "recycle"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.2, "top_k": 5, "presence_penalty": 1}], ids=str)
def test_output_conforms_and_equals_plain_decoding(ending, speculate, sampling):
    for seed in range(4):
        prompt, options = '{"age": [}"' * seed + "x", sampling | {"json_schema": PERSON, "seed": seed}
        result = ending.generate(prompt, speculate=speculate, **options)
        jsonschema.validate(json.loads(result.text), PERSON)
        assert result.finish_reason == "stop" and result.token_ids[-1] in (EOS, END_OF_TURN)
        assert result.token_ids == ending.generate(prompt, speculate="off", **options).token_ids


@pytest.mark.parametrize("accept", ["rejection", "top-k:200", "typical"])
def test_no_acceptance_rule_keeps_an_illegal_guess(ending, accept):
    for seed in range(5):
        text = ending.generate("x", json_schema=PERSON, accept=accept, temperature=1, seed=seed).text
        jsonschema.validate(json.loads(text), PERSON)


def test_the_rejection_rule_samples_the_targets_distribution_over_what_is_allowed(ending):
    options = {"json_schema": {"enum": ["a", "b", "c"]}, "temperature": 2, "accept": "rejection", "speculate": "model"}
    results = [ending.generate([BOS], seed=seed, **options) for seed in range(400)]
    probs = softmax(ending.logits([BOS, *encode('"')])[-1][encode("a") + encode("b") + encode("c")].astype(float) / 2)
    counts = Counter(json.loads(result.text) for result in results)
    assert chisquare([counts[letter] for letter in "abc"], 400 * probs).pvalue > 1e-3
    assert sum(result.stats.drafted for result in results) > 400


def test_forced_tokens_are_drafted_without_a_draft_model(scripted):
    schema = {"const": {"a_long_key": "and its only value"}}
    generator = scripted(reciting("nothing like it"), draft=False)
    result = generator.generate([BOS], json_schema=schema)
    assert json.loads(result.text) == schema["const"]
    assert result.stats.accepted == result.stats.drafted > 25 and result.stats.target_steps <= 4
    assert generator.generate([BOS], json_schema=schema, speculate="off").stats.drafted == 0


def test_a_model_with_no_end_token_stops_when_the_json_is_whole(generator):
    result = generator.generate("x", json_schema=PERSON)
    jsonschema.validate(json.loads(result.text), PERSON)
    assert result.finish_reason == "stop"
    assert generator.generate("x", json_schema=PERSON, max_tokens=5).finish_reason == "length"


def test_each_request_of_a_batch_has_its_own_schema(ending):
    schemas = [PERSON, {"type": "boolean"}, None, {"enum": [[1, 2], {}]}]
    calls = [("x", {"json_schema": schema, "max_tokens": 150}) for schema in schemas]
    assert [r.text for r in together(ending, calls)] == [ending.generate(p, **options).text for p, options in calls]


@pytest.mark.parametrize("seed", range(10))
def test_what_is_allowed_does_not_depend_on_the_guesses_that_were_tried(ending, seed):
    random, (tried, fresh) = (
        np.random.default_rng(seed),
        (pipeline(ending).request("x", {"json_schema": PERSON}).sampler.grammar for _ in range(2)),
    )
    token = None
    while token not in (EOS, END_OF_TURN):
        for _ in range(3):
            path = ()
            for _ in range(random.integers(12)):
                path += (int(random.choice(np.flatnonzero(tried.allowed(path)))),)
        assert (tried.allowed(()) == fresh.allowed(())).all()
        token = int(random.choice(np.flatnonzero(fresh.allowed(()))))
        tried.commit(token)
        fresh.commit(token)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def circular():
    schema = {"anyOf": []}
    schema["anyOf"] += [schema, schema]
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "thing"}, "can't be enforced.*thing"),
        ({"$ref": "#/$defs/missing"}, "can't be enforced"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "can't be enforced"),
        ({"const": {1, 2}}, "not JSON"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"description": "x" * 100_000}, "limit is 100000"),
        (nested(64), "nested more than 64"),
        (circular(), "nested more than 64"),
    ],
    ids=range(10),
)
def test_a_schema_that_cannot_be_used_is_refused_at_the_call(ending, schema, message):
    with pytest.raises(ForedraftError, match=message):
        ending.stream("x", json_schema=schema)
    assert ending.generate("x", json_schema=nested(63), max_tokens=1).text == "["


def test_a_missing_llguidance_names_the_extra(generator, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ForedraftError, match=r'pip install "\.\[serve\]"'):
        generator.generate("x", json_schema={})


def test_the_flag_and_the_trace(bundle_with_end_tokens):
    shown = invoke("run", bundle_with_end_tokens, "x", "--json-schema", json.dumps(PERSON), "--trace", "--json").stdout
    result = json.loads(shown)
    jsonschema.validate(json.loads(result["text"]), PERSON)
    assert "_register" in "".join(p["text"] for step in result["trace"] for p in step if p["origin"] == "grammar")
