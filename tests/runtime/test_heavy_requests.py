"""No request crashes, stalls or starves the process: the limits, and the work that they bound."""

import asyncio
import json
import os
import random
import subprocess
import sys

import numpy as np
import psutil
import pytest

from foredraft import ForedraftError, Generator, QueueFullError
from foredraft.runtime.constraints import schema_limits
from foredraft.runtime.text import chat_template
from foredraft.runtime.text.tokenizer import Tokenizer
from servers import wait_until
from support import HELLO, pipeline

ENDLESS = {"allOf": [{"type": "string", "pattern": f"^.*a.{{{count}}}$"} for count in range(20, 60)]}


def chain(length):
    steps = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$defs": steps | {f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def cyclic():
    result = []
    result += [result, result]
    return result


def trials():
    return [child for child in psutil.Process().children() if "schema_trial" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (lambda: "the fox " * 6_000_000, {}, "at least 48000000 characters, and the limit is 1000000"),
        (lambda: "abc " * 200_000, {}, "about 800000 tokens, and the context of 384"),
        (lambda: [{"role": "user", "content": "abc " * 200_000}], {}, r"about 7\d{5} tokens"),
        (lambda: [{"role": "user", "content": "a" * 1000}] * 2000, {}, "characters, and the limit is 1000000"),
        (lambda: HELLO * 200_000, {}, "values, and the limit is 100000"),
        (lambda: [{"role": "tool", "content": nested(101)}], {}, "nested too deeply: the limit is 100"),
        (lambda: HELLO, {"template_variables": {"a": cyclic()}}, "values, and the limit is 100000"),
        (lambda: HELLO, {"tools": [{"description": "a" * 2_000_000}]}, "characters"),
        (lambda: range(10**15), {}, "1000000000000000 tokens"),
        (lambda: np.zeros(10**7, np.int8), {}, "10000000 tokens"),
    ],
    ids=range(10),
)
def test_a_prompt_far_beyond_the_context_is_refused_before_it_is_tokenized_whole(
    generator, monkeypatch, prompt, options, message
):
    read, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **how: read.append(len(text)) or encode(self, text, **how)
    )
    with pytest.raises(ForedraftError, match=message):
        generator.generate(prompt(), **options)
    assert sum(read) < 20_000
    assert generator.generate(HELLO, max_tokens=1).token_ids


def test_a_long_text_gets_the_ids_of_a_short_one(generator):
    tokenizer = pipeline(generator).tokenizer
    for start in ("", "<s>"):
        short = tokenizer.encode(f"{start}漢 x.", add_special_tokens=True)
        assert tokenizer.encode(start + "漢 x." * 9000, add_special_tokens=True) == short + short[1:] * 8999


def test_a_template_has_a_limit_on_its_time(generator, monkeypatch):
    monkeypatch.setattr(chat_template, "_MOST_SECONDS", -1)
    with pytest.raises(ForedraftError, match="passed its limit of -1 seconds on these 1 messages"):
        generator.generate(HELLO)


@pytest.mark.matrix(quick="chain")
@pytest.mark.parametrize(
    "schema",
    [
        chain(1000),
        ENDLESS,
        {"type": "object", "properties": {f"p{n}": {} for n in range(8000)}},
        {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
        {"type": "object", "patternProperties": {f"^a{n}_.*z.{{20}}$": {} for n in range(500)}},
    ],
    ids=["chain", "patterns together", "wide", "repeats", "keys"],
)
def test_a_costly_schema_is_refused_with_the_limits_and_tried_only_once(generator, monkeypatch, schema):
    for _ in range(2):
        with pytest.raises(ForedraftError, match=r"limit on compiling: 2 seconds, 128 MiB, or about 200 levels"):
            generator.generate(HELLO, json_schema=schema)
        monkeypatch.setattr(subprocess, "Popen", None)
    assert generator.generate(HELLO, json_schema={"const": 7}).text == "7"


def test_schemas_beyond_real_use_still_work(generator):
    wide = {"type": "object", "properties": {f"p{n}": {"type": "string", "pattern": "^[a-z]+$"} for n in range(500)}}
    for schema in (chain(150), wide):
        assert generator.generate(HELLO, json_schema=schema, max_tokens=2).text.startswith("{")


def test_where_no_child_can_start_a_schema_is_compiled_as_it_is(generator, monkeypatch):
    for length, program in enumerate(["/no/such/python", "/bin/false"], 2):
        monkeypatch.setattr(sys, "executable", program)
        assert generator.generate(HELLO, json_schema=chain(length), max_tokens=2).text.startswith("{")


def random_schema(chance, depth, plain):
    def inner():
        return random_schema(chance, depth - 1, plain)

    def many():
        return [inner() for _ in range(chance.choice([1, 2, 3]))]

    def count():
        return chance.choice([0, 1, 3, 1000, 10**9])

    leaves = [
        lambda: {"type": chance.choice(["string", "integer", "null", "object", "array"])},
        lambda: {
            "type": "string",
            "minLength": count(),
            "maxLength": count(),
            "format": chance.choice(["date", "uri"]),
        },
        lambda: {"type": "number", "minimum": -count(), "maximum": chance.choice([1e-9, 1e15, 1e300])},
        lambda: {"enum": [chance.choice(["a", 1, None, [], {"a": 1}]) for _ in range(3)]},
    ]
    costly = [
        lambda: {"$ref": chance.choice(["#", "#/$defs/a", "#/$defs/b"])},
        lambda: {"type": "string", "pattern": f"^({chance.choice(['a|b', '.', 'a?', 'x*y'])}){{{count()}}}$"},
        lambda: {"type": "integer", "multipleOf": chance.choice([7, 999999937])},
    ]
    branches = [
        lambda: {"type": "array", "items": inner(), "maxItems": count()} | ({} if plain else {"minItems": count()}),
        lambda: {"prefixItems": many()},
        lambda: {"properties": dict(zip("abc", many(), strict=False)), "required": ["a"], "maxProperties": count()},
        lambda: {"type": "object", "additionalProperties": inner()},
        lambda: {chance.choice(["anyOf"] if plain else ["anyOf", "allOf", "oneOf"]): many()},
        lambda: inner() | inner(),
    ]
    return chance.choice(branches if depth and chance.random() < 0.8 else leaves + ([] if plain else costly))()


@pytest.mark.matrix(quick="0")
@pytest.mark.parametrize("seed", range(3))
def test_generated_schemas_work_or_are_refused_and_never_crash_or_hang(bundle_with_end_tokens, seed):
    """In another process, which a crash would end and a hang would keep past its time."""
    chance = random.Random(seed)
    schemas = [random_schema(chance, 5, plain=True) for _ in range(150)]
    for _ in range(12):
        schemas.append(random_schema(chance, 3, False) | {"$defs": {n: random_schema(chance, 3, False) for n in "ab"}})
    assert sum(schema_limits.is_plain(json.dumps(schema)) for schema in schemas) > 130
    program = """
import json, sys, foredraft
with foredraft.Generator(sys.argv[1], threads=1) as generator:
    for schema in json.load(sys.stdin):
        try:
            print(generator.generate("a", json_schema=schema, max_tokens=8, temperature=1, seed=0).finish_reason)
        except foredraft.ForedraftError as error:
            print(str(error).split()[0])
"""
    command = [sys.executable, "-c", program, bundle_with_end_tokens]
    done = subprocess.run(command, input=json.dumps(schemas), capture_output=True, text=True, timeout=200, check=True)
    outcomes = done.stdout.split()
    assert len(outcomes) == len(schemas) and set(outcomes) == {"length", "stop", "json_schema"}


def test_preparing_holds_a_place_but_not_the_loop_and_ends_when_its_caller_leaves(bundles, monkeypatch):
    monkeypatch.setattr(schema_limits, "_TRIAL_SECONDS", 600)
    monkeypatch.setattr(schema_limits, "_TRIAL_MEMORY", 8 << 30)

    async def run(generator):
        heavy = [asyncio.create_task(generator.agenerate(HELLO, json_schema=ENDLESS))]
        await asyncio.to_thread(wait_until, trials)
        assert (await generator.agenerate(HELLO, json_schema={"const": 7})).text == "7"
        heavy.append(asyncio.create_task(generator.agenerate(HELLO, json_schema=ENDLESS)))
        await asyncio.sleep(0)
        assert pipeline(generator).dispatcher.counts() == (0, 2)
        with pytest.raises(QueueFullError):
            await generator.agenerate(HELLO)
        for task in heavy:
            task.cancel()
        await asyncio.wait(heavy)
        assert pipeline(generator).dispatcher.counts() == (0, 0)
        await asyncio.to_thread(wait_until, lambda: not psutil.Process().children() or not trials(), 10)
        assert (await generator.agenerate(HELLO, json_schema=chain(2), max_tokens=1)).text == "{"

    with Generator(bundles["fp32"], threads=1, max_batch=1, max_queue=1) as generator:
        asyncio.run(run(generator))


def test_small_requests_pass_one_that_waits_for_room_but_cannot_keep_it_waiting(bundles):
    finished = []

    async def call(generator, name, prompt, count):
        async for _ in generator.astream(prompt, max_tokens=count, speculate="off"):
            pass
        finished.append(name)

    async def keep_calling(generator):
        while "large" not in finished and len(finished) < 200:
            await call(generator, "small", [7] * 20, 12)

    async def run(generator):
        with pipeline(generator).dispatcher.between_passes():
            calls = [call(generator, "long", [5] * 20, 150), call(generator, "large", [6] * 370, 1)]
            tasks = [asyncio.create_task(each) for each in (*calls, *(keep_calling(generator) for _ in range(3)))]
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    with Generator(bundles["fp32"], threads=1, cache_tokens=384) as generator:
        asyncio.run(run(generator))
    assert finished[:3] == ["small"] * 3
    assert 0 < finished.index("large") - finished.index("long") <= 4  # after those that were running


FORKING = """
import os, signal, sys, threading, foredraft
from foredraft.runtime.generator import pipeline_of
generator = foredraft.Generator(sys.argv[1], threads=2)
expected = generator.generate("a", max_tokens=5).token_ids

def fork():
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            print(generator.generate("a", max_tokens=5).token_ids == expected)
        except foredraft.ForedraftError as error:
            print(error)
        generator.close()
        sys.exit()
    print(os.waitpid(child, 0)[1], flush=True)

fork()
inside, go = threading.Event(), threading.Event()
target = pipeline_of(generator).models["target"]
target.forward = lambda passes, forward=target.forward: (inside.set(), go.wait(), forward(passes))[2]
thread = threading.Thread(target=lambda: print(generator.generate("a", max_tokens=5).token_ids == expected))
thread.start()
inside.wait()
fork()
go.set()
thread.join()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork_a_generator_works_or_says_why_not_and_the_child_can_exit(bundles):
    said = subprocess.check_output([sys.executable, "-c", FORKING, bundles["fp32"]], text=True, timeout=100)
    idle, idle_status, busy, busy_status, parent = said.splitlines()
    assert (idle, idle_status, busy_status, parent) == ("True", "0", "0", "True")
    assert "came through `fork`" in busy and "Create the generator after the fork" in busy
