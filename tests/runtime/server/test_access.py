"""Who may call a server, and what one client can learn of another."""

import http.client
import json
import socket
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest

from calls import TOOLS
from foredraft import ForedraftError, Generator, create_app
from servers import client_for, client_of, running, serving
from support import MARKED_TEMPLATE

NOTE = "To be kept: my locker code is {}. " + "Remember it. " * 8
SECRET, WRONG = (NOTE.format(code) for code in ("739154", "739000"))


def post(url, **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1, "stream": True}), headers
        )
        response = connection.getresponse()
        assert response.status != 200 or response.headers.get_content_charset() == "utf-8"
        return response.status


def test_a_foreign_page_is_refused_and_plain_clients_are_not(shared_generator):
    with running(create_app(shared_generator)) as url:
        own = ["localhost:1", "LOCALHOST.", "app.localhost", "[::1]:80", "192.168.1.5", socket.gethostname()]
        assert {post(url), post(url, Origin=url), *(post(url, Host=host) for host in own)} == {200}
        origins = [
            "https://page.example",
            "null",
            "http://localhost:5173",
            "http://127.0.0.1:1",
            f"{url}.page.example",
            "",
        ]
        hosts = ["page.example", "localhost.page.example", "127.0.0.1.page.example:80", "[", ""]
        assert {post(url, Origin=origin) for origin in origins} == {post(url, Host=host) for host in hosts} == {403}
        assert post(url, Host="page.example:80", Origin="http://page.example:80") == 403


def test_the_user_can_allow_origins_and_hosts(shared_generator):
    app = create_app(shared_generator, cors_origins=["https://app.example"], allowed_hosts=["LLM.example"])
    with running(app) as url:
        assert post(url, Origin="https://app.example") == post(url, Host="llm.example:8443") == 200
        assert post(url, Host="llm.example", Origin="https://llm.example") == 200
        assert post(url, Origin="https://page.example") == post(url, Host="page.example") == 403
    with running(create_app(shared_generator, cors_origins=["*"], allowed_hosts=["*"])) as url:
        assert post(url, Origin="https://page.example", Host="other.example") == 200
    with pytest.raises(ForedraftError, match="allowed hosts"):
        create_app(shared_generator, allowed_hosts=["https://llm.example"])


def test_with_a_key_a_proxy_may_pass_on_any_host(shared_generator):
    with running(create_app(shared_generator, api_key="k")) as url:
        assert post(url, Host="llm.example", Authorization="Bearer k") == 200
        assert post(url, Host="page.example") == 401
        assert post(url, Host="page.example", Origin="http://page.example", Authorization="Bearer k") == 403


def ask(client, *turns, **fields):
    """The answer, and the cached tokens."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    reply = client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 8} | fields)
    return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens


def test_each_key_of_the_command_is_a_client_of_its_own(bundles, tmp_path):
    flags = ["--api-key", "one", "--api-key", "two", "--allowed-host", "llm.example"]
    with serving(tmp_path / "log", bundles["int6"], *flags) as (_, url):
        with client_for(url, "one") as first, client_for(url, "two") as second:
            assert [ask(client, SECRET)[1] for client in (first, second)] == [0, 0]
            assert ask(first, WRONG)[1] > 30
            assert {
                ask(first, SECRET, **{name: "x"})[1] for name in ("user", "prompt_cache_key", "safety_identifier")
            } == {0}
        with client_for(url, "three") as third, pytest.raises(openai.AuthenticationError):
            ask(third, "a")


@pytest.fixture
def anonymous(bundles):
    with Generator(bundles["int6"], threads=1) as generator, client_of(generator) as client:
        generator.generate([{"role": "user", "content": SECRET}], max_tokens=1)  # its owner's, which no client gets
        yield client


def test_a_salt_gives_a_client_without_a_key_its_own_prefixes(anonymous):
    cached = [
        ask(anonymous, text, extra_body={"cache_salt": salt})[1]
        for text, salt in [(SECRET, "a"), (SECRET, "b"), (WRONG, "a")]
    ]
    assert cached[:2] == [0, 0] and cached[2] > 30 and ask(anonymous, SECRET)[1] == 0


def test_an_anonymous_client_reuses_only_a_turn_that_it_repeats_whole(anonymous):
    answer, cached = ask(anonymous, SECRET)
    assert cached == ask(anonymous, SECRET)[1] == ask(anonymous, WRONG)[1] == 0
    for guess in [
        (SECRET, "A guess", "So?"),
        (SECRET, "", "So?"),
        (WRONG, answer, "So?"),
        (SECRET[:60], answer, "So?"),
    ]:
        assert ask(anonymous, *guess)[1] == 0
    assert ask(anonymous, SECRET, answer, "So?", user="another")[1] == 0
    assert ask(anonymous, SECRET, f" {answer}\n", "So?")[1] > len(SECRET) - 20


@pytest.mark.parametrize("max_batch", [1, 4])
def test_sharing_a_first_turn_tells_nothing_of_the_second(bundles, max_batch):
    """Anyone can have the turn "Hi". Without its white space, the answer has other tokens than the KV cache holds."""
    with Generator(bundles["int6"], threads=1, max_batch=max_batch) as generator, client_of(generator) as client:
        answer, _ = ask(client, "Hi", max_tokens=60)
        assert ask(client, "Hi", "".join(answer.split()), SECRET)[1]
        assert len({ask(client, "Hi", "".join(answer.split()), guess)[1] for guess in (SECRET, WRONG, "No")}) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_second_turns_are_recognized_on_every_route(speaking, stream):
    call = '<tool_call>{"name": "tide", "arguments": {"port":"Brest"}}</tool_call>'
    template = "{{ tools | tojson }}" + MARKED_TEMPLATE
    with client_of(speaking(f"<think>Hm.</think>Looking. {call}", template)) as client:
        asked = {"model": "any", "tools": TOOLS, "messages": [{"role": "user", "content": SECRET}]}
        if stream:
            list(client.chat.completions.create(**asked, stream=True))
        else:
            client.chat.completions.create(**asked)
        function = {"name": "tide", "arguments": '{ "port" : "Brest" }'}
        said = {
            "role": "assistant",
            "content": "Looking.",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }
        asked["messages"] += [said, {"role": "tool", "tool_call_id": "1", "content": "Noon"}]
        assert client.chat.completions.create(**asked).usage.prompt_tokens_details.cached_tokens > len(SECRET)

        asked = {
            "model": "any",
            "tools": [{"type": "function", **TOOLS[0]["function"]}],
            "input": [{"role": "user", "content": WRONG}],
        }
        first = client.responses.create(**asked, stream=stream)
        output = list(first)[-1].response.output if stream else first.output
        asked["input"] += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Noon"}]
        assert client.responses.create(**asked).usage.input_tokens_details.cached_tokens > len(WRONG)


def test_a_completion_goes_on_from_a_whole_earlier_one(anonymous):
    def complete(prompt, **fields):
        reply = anonymous.completions.create(
            model="any", prompt=prompt, **{"extra_body": {"regex": "[a-z]{5}"}} | fields
        )
        return reply.choices[-1].text, reply.usage.prompt_tokens_details.cached_tokens

    text, _ = complete(SECRET, n=2, temperature=1, seed=3)
    complete(WRONG, max_tokens=0)
    assert [complete(prompt)[1] for prompt in (SECRET, f"{SECRET}?", f"{WRONG}more")] == [0, 0, 0]
    assert complete(f"{SECRET}{text} more")[1] > len(SECRET) - 20
