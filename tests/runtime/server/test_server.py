"""The server, through the official client."""

import itertools
import json
import os
import re
import signal
import socket
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pydantic
import pytest

from foredraft import ForedraftError, Generator, create_app
from foredraft.runtime.constraints import grammar, schema_limits
from servers import client_for, running, serving, wait_until
from support import END_OF_TURN, HELLO, invoke, pipeline, posix_only, target_of

KEY = "a-key"
ASKED = {"model": "any", "messages": HELLO, "max_tokens": 24}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def served(bundles):
    with Generator(bundles["int6"], threads=1, max_batch=2, max_queue=1) as generator:
        yield generator


@pytest.fixture(scope="module")
def url(served):
    with running(create_app(served, api_key=KEY, max_body=200_000)) as root:
        yield root


@pytest.fixture
def client(url):
    with client_for(f"{url}/v1", KEY) as opened:
        yield opened


def fetch(url, data=None, key=KEY):
    """The status and the text."""
    body = data if data is None or isinstance(data, bytes) else json.dumps(data).encode()
    try:
        with _DIRECT.open(urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metric(url, name):
    found = re.search(rf"^foredraft_{re.escape(name)} (\S+)", fetch(f"{url}/metrics")[1], re.M)
    return float(found[1]) if found else 0


def connect(url, body):
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}"
    )
    connection.sendall(f"{head}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5}])
def test_a_chat_equals_generate_whole_and_streamed(client, served, sampling):
    expected = served.generate(HELLO, max_tokens=24, logprobs=2, **sampling)
    asked = ASKED | sampling | {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    with_text = [entry.logprob for entry in expected.logprobs if END_OF_TURN < entry.token_id < 265]
    found = [entry.logprob for entry in choice.logprobs.content]
    assert found == with_text[: len(found)]  # less a last character that the limit cut
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelled.decode(errors="replace").rstrip("\ufffd") == expected.text
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    prompt = expected.stats.prompt_tokens
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        prompt,
        24,
        prompt + 24,
    )

    *events, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    parts = [event.choices[0] for event in events]
    assert "".join(part.delta.content for part in parts) == expected.text and parts[0].delta.role == "assistant"
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts if part.finish_reason] == ["length"]
    assert last.usage.prompt_tokens_details.cached_tokens == prompt - 1
    whole.usage.prompt_tokens_details.cached_tokens = prompt - 1
    assert (last.choices, last.usage) == ([], whole.usage) and len({event.id for event in [*events, last]}) == 1


@pytest.mark.parametrize("prompt", ["abc", ["abc"], [5, 6], [[5, 6]]])
def test_a_completion_equals_generate(client, served, prompt):
    expected = served.generate("abc" if "abc" in prompt else [5, 6], max_tokens=16, logprobs=1)
    (choice,) = client.completions.create(model="any", prompt=prompt, logprobs=1).choices
    assert (choice.text, choice.logprobs.token_logprobs) == (expected.text, [e.logprob for e in expected.logprobs])
    events = client.completions.create(model="any", prompt=prompt, stream=True)
    assert "".join(event.choices[0].text for event in events) == expected.text


def test_a_stop_string(client):
    text = client.chat.completions.create(**ASKED).choices[0].message.content
    stop = re.findall(r"[a-zA-Z0-9]", text)[-1]
    (choice,) = client.chat.completions.create(**ASKED, stop=[stop]).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_response_format(client):
    class Vote(pydantic.BaseModel):
        agrees: bool

    parsed = client.chat.completions.parse(**ASKED, response_format=Vote).choices[0].message.parsed
    assert isinstance(parsed, Vote)
    answer = client.chat.completions.create(**ASKED, response_format={"type": "json_object"})
    assert answer.choices[0].message.content[0] == "{"


def test_models_health_and_metrics(client, url):
    (model,) = client.models.list()
    assert model.id == "target" and client.models.retrieve("target") == model
    assert fetch(f"{url}/health", key="wrong") == (200, '{"status":"ok"}')
    names = ["new_tokens_total", "drafted_total", 'requests_total{status="200"}']
    before = [metric(url, name) for name in names]
    client.chat.completions.create(**ASKED, extra_body={"speculate": "model", "draft_tokens": 2})
    new, drafted, requests = (metric(url, name) - earlier for name, earlier in zip(names, before, strict=True))
    assert (new, requests) == (24, 1) and drafted > 10
    assert metric(url, "acceptance_rate") == metric(url, "accepted_total") / metric(url, "drafted_total") > 0


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


BAD_BODIES = {
    "not JSON": b"{",
    "UTF-8": b'{"messages": [{"role": "user", "content": "\xff"}]}',
    "recursion|deep": b'{"messages": [{"role": "user", "content": ' + b"[" * 50_000 + b"]" * 50_000 + b"}]}",
    "Expected `object`": b"[]",
    "messages": {"messages": []},
    "role": {"messages": [{"content": "x"}]},
    "only text": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
    "tool_calls": {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]},
    r"\d+ tokens.*384": {"messages": [{"role": "user", "content": "x" * 400}]},
    "temperature": {"temperature": "hot"},
    "top_p": {"top_p": 2},
    "max_tokens": {"max_tokens": -1},
    r"<= 128 - at `\$.n`": {"n": 129},
    "logit_bias=.*-100 to 100": {"logit_bias": {"5": 101}},
    "logit_bias has the token id 272": {"logit_bias": {"272": 1}},
    "store is not supported, other than as false": {"store": True},
    "modalities is not supported": {"modalities": ["text", "audio"]},
    "json_schema and regex can't be used together": {"regex": "a", "response_format": {"type": "json_object"}},
    "a regex in more than one field": {"regex": "a", "guided_regex": "b"},
    "unknown field `audio`": {"audio": {}},
    "stop": {"stop": ["x"] * 17},
    "top_logprobs": {"logprobs": True, "top_logprobs": 21},
    "tool_choice": {"tool_choice": "required"},
    "lacks its schema": {"response_format": {"type": "json_schema"}},
    "can't be enforced": schema({"type": "thing"}),
    "limit is 100000": schema({"description": "x" * 100_000}),
    "nested more than 64": schema({"const": json.loads("[" * 70 + "]" * 70)}),
}


@pytest.mark.parametrize("message", BAD_BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_is_a_400_in_openais_shape(url, message, stream):
    body = BAD_BODIES[message]
    status, text = fetch(
        f"{url}/v1/chat/completions", body if isinstance(body, bytes) else ASKED | body | {"stream": stream}
    )
    error = json.loads(text)["error"]
    assert (status, error["type"], error.keys()) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert re.search(message, error["message"])


def test_other_refusals(url, client):
    for path, body in (("/v1/chat/completions", ASKED), ("/v1/models", None), ("/metrics", None)):
        status, text = fetch(url + path, body, key="wrông")
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    for path, body, status in (
        ("/v1/embeddings", {}, 404),
        ("/v1/completions", None, 405),
        ("/v1/models/x", None, 404),
    ):
        found, text = fetch(url + path, body)
        assert found == status and json.loads(text)["error"]["message"]
    with pytest.raises(openai.APIStatusError, match="200000 bytes") as refused:
        client.completions.create(model="any", prompt="x" * 200_000)
    assert refused.value.status_code == 413
    with pytest.raises(openai.BadRequestError, match="a text, a list of token ids, or a list of either"):
        client.completions.create(model="any", prompt=["a", 5])


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(url, client, served, stream):
    left = metric(url, 'requests_total{status="499"}')
    with pipeline(served).dispatcher.between_passes():  # no pass runs meanwhile
        connections = [connect(url, ASKED | {"stream": stream}) for _ in range(3)]
        wait_until(lambda: metric(url, "requests_waiting") == 3)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.chat.completions.create(**ASKED, stream=stream)
        for connection in connections:
            connection.close()
        wait_until(lambda: metric(url, "requests_waiting") == 0)
    assert metric(url, 'requests_total{status="499"}') == left + 3
    assert client.chat.completions.create(**ASKED).usage.completion_tokens == 24


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_under_way_reaches_its_client(client, served, monkeypatch, stream):
    target = target_of(served)
    forward, passes = target.forward, iter(range(3))
    monkeypatch.setattr(target, "forward", lambda parts: forward(parts) if next(passes, None) is not None else 1 / 0)
    with pytest.raises(openai.APIError, match="failed inside the server"):
        list(client.chat.completions.create(**ASKED, stream=stream, extra_body={"speculate": "off"}))


@posix_only
def test_the_command_finishes_its_answers_when_told_to_stop(bundles, served, tmp_path):
    with serving(tmp_path / "log", bundles["int6"], "--name", "tiny") as (process, url), client_for(url) as client:
        assert url.startswith("http://127.0.0.1:")
        events = client.chat.completions.create(**ASKED | {"max_tokens": 350}, stream=True)
        first = next(events)
        process.send_signal(signal.SIGTERM)
        text = "".join(event.choices[0].delta.content for event in [first, *events])
        assert (first.model, text) == ("tiny", served.generate(HELLO, max_tokens=350).text)
        assert process.wait(60) == 0 and "Traceback" not in (tmp_path / "log").read_text()


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


SLOW_SERVER = """
import sys, time
from foredraft.cli import main
from foredraft.runtime.scheduling import dispatcher
from foredraft.runtime.server import settings
settings.GRACE = float(sys.argv.pop(3))
dispatcher.step = lambda *arguments, step=dispatcher.step: (time.sleep(0.3), step(*arguments))
main()
"""


@pytest.mark.matrix(quick="twice")
@pytest.mark.parametrize(
    ("grace", "signals"), [(0.3, [signal.SIGTERM]), (600, [signal.SIGINT] * 2)], ids=["grace", "twice"]
)
@posix_only
def test_answers_that_shutdown_cuts_short_end_in_errors(bundles, tmp_path, grace, signals):
    asked = ASKED | {"max_tokens": 350, "extra_body": {"speculate": "off"}}
    with (
        serving(tmp_path / "log", bundles["int6"], grace, program=[sys.executable, "-c", SLOW_SERVER]) as (
            process,
            url,
        ),
        client_for(url) as client,
        ThreadPoolExecutor() as threads,
        socket.create_connection(("127.0.0.1", urlsplit(url).port)) as silent,
    ):
        silent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        whole = threads.submit(client.chat.completions.create, **asked)
        events = client.chat.completions.create(**asked, stream=True)
        wait_until(lambda: metric(url.removesuffix("/v1"), "requests_running") == 2)
        for sent in signals:
            process.send_signal(sent)
            wait_until(lambda: not is_listening(url))  # two signals that arrive together count as one
        with pytest.raises(openai.APIError, match="shutting down"):
            list(events)
        assert (whole.exception().status_code, whole.exception().type) == (503, "server_error")
        assert process.wait(60) == 0 and "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_fails_under_way_is_the_callers_mistake(client, monkeypatch, stream):
    clock = itertools.chain([0, 0], itertools.count(step=5))  # the first mask is quick, and each later one is not
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=clock.__next__))
    with pytest.raises(openai.APIError, match="limit of 100 ms") as refusal:
        list(client.chat.completions.create(**ASKED, response_format={"type": "json_object"}, stream=stream))
    assert refusal.value.type == "invalid_request_error"


def test_a_request_is_in_the_queue_while_it_is_prepared_and_leaves_with_its_client(url, client, monkeypatch):
    ended = threading.Event()

    def endless(grammar, library, check):
        try:
            wait_until(check)
        finally:
            ended.set()

    monkeypatch.setattr(schema_limits, "_passes_trial", endless)
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "slow"}}}
    with connect(url, ASKED | {"response_format": schema}):
        wait_until(lambda: metric(url, "requests_waiting") == 1)
        assert client.chat.completions.create(**ASKED).usage.completion_tokens == 24 and not ended.is_set()
    assert ended.wait(30) and metric(url, "requests_waiting") == 0


def test_a_body_has_a_limit_on_its_objects_and_arrays_but_not_on_brackets_in_its_text(url):
    route = f"{url}/v1/chat/completions"
    status, text = fetch(route, ASKED | {"metadata": {"a": [[]] * 40_000}})
    assert status == 400 and "more than 40000 objects and arrays" in text
    assert fetch(route, ASKED | {"metadata": {"a": "\\", "b": '"' + "[{" * 40_000}})[0] == 200


def test_a_tools_result_is_text_unless_the_request_allows_tokens(client):
    def count(content, **fields):
        messages = [*HELLO, {"role": "tool", "content": content}]
        return client.chat.completions.create(**ASKED | {"messages": messages}, extra_body=fields).usage.prompt_tokens

    assert count("<eot>") == count("") + 5 and count("<eot>", allow_special_tokens=True) == count("") + 1


def test_the_command_names_what_stops_it(bundles, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in invoke("serve", bundles["int6"], "--port", taken.getsockname()[1], status=1).stderr
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for module, flags, extra in (("uvicorn", [], "serve"), ("ray", ["--replicas", 2], "ray")):
        monkeypatch.setitem(sys.modules, module, None)
        assert f'".[{extra}]"' in invoke("serve", bundles["int6"], "--port", 0, *flags, status=1).stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"generator": "bundle"},
        {"api_key": ""},
        {"max_body": 0},
        {"name": 3},
        {"separate_reasoning": "yes"},
        {"cors_origins": "*"},
        {"cors_origins": ["http://localhost:3000/"]},
    ],
    ids=str,
)
def test_bad_arguments_to_create_app(served, settings):
    with pytest.raises(ForedraftError, match="expected"):
        create_app(**{"generator": served} | settings)
