"""What an operator sees and sets: the log, CORS, and the command's flags."""

import logging
import re
import subprocess
import sys

import openai
import pytest

from servers import client_for, client_of, serving, wait_until
from support import HELLO, MARKED_TEMPLATE, fail_after, invoke

SECRET = "swordfish"
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
REFUSING = (
    "{% if messages[0].role == 'system' and 'fish' in messages[0].content %}"
    "{{ raise_exception(messages[0].content) }}{% endif %}" + MARKED_TEMPLATE
)
# Each error's message quotes the secret, and its line of log must not.
QUOTING = [
    (CHAT | {SECRET: 1}, "A field is unknown or missing."),
    (CHAT | {"tool_choice": SECRET}, "The field tool_choice is not valid."),
    (CHAT | {"speculate": SECRET}, "The value of speculate can't be used."),
    (CHAT | {"regex": f"({SECRET}"}, "A schema, a regex or the choices can't be enforced."),
    ({"messages": [{"role": "user", "content": [SECRET]}]}, "The prompt or the messages can't be encoded."),
    ({"messages": [{"role": "system", "content": SECRET}]}, "The chat template can't render the messages."),
]


def test_each_request_gets_a_line_with_its_cause_and_never_its_text(speaking, caplog):
    generator = speaking(f"{SECRET}!", REFUSING)
    caplog.set_level(logging.INFO, "foredraft.server")

    def lines():
        return [record for record in caplog.records if record.name == "foredraft.server"]

    def line_of(path, body=None, quotes=False):
        earlier = len(lines())
        client._client.get(f"{client.base_url}../health")  # which gets no line at this level
        answer = client._client.request("POST" if body else "GET", f"{client.base_url}{path}", json=body)
        (record,) = wait_until(lambda: lines()[earlier:])
        assert SECRET in answer.text or not quotes
        return record.levelname, re.sub(r" in \d+\.\d+ s", "", record.getMessage())

    with client_of(generator) as client:
        route = "POST /v1/chat/completions"
        assert line_of("chat/completions", CHAT) == ("INFO", f"{route} 200, 27 prompt tokens (0 cached), 11 new")
        for body, cause in QUOTING:
            assert line_of("chat/completions", body, quotes=True) == ("WARNING", f"{route} 400: {cause}")
        assert "2001 tokens" in line_of("completions", {"prompt": "x" * 2000})[1]
        assert line_of(f"a%0Ab%1B?key={SECRET}") == ("WARNING", r"GET /v1/a\nb\x1b 404: Not Found.")
        assert line_of(f"responses/resp_{SECRET}")[1].startswith("GET /v1/responses/resp_... 404")

        fail_after(generator, 3)
        failing = CHAT | {"stream": True, "speculate": "off"}
        found = line_of("chat/completions", failing)
        assert found == ("ERROR", f"{route} 500: An unexpected ZeroDivisionError.")
    assert "Traceback" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("allowed", [[], ["http://localhost:5173"], ["*"]], ids=str)
def test_only_the_origins_that_are_named_may_call_from_a_browser(shared_generator, allowed):
    def permitted(method, origin, **headers):
        url = f"{client.base_url}chat/completions"
        return client._client.request(method, url, headers={"Origin": origin} | headers).headers.get(
            "access-control-allow-origin"
        )

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with client_of(shared_generator, api_key="key", cors_origins=allowed) as client:
        expected = allowed[0] if allowed else None
        assert permitted("OPTIONS", "http://localhost:5173", **asking) == expected
        assert permitted("POST", "http://localhost:5173") == expected  # so that a page can read its 401
        assert permitted("POST", "http://localhost:1") == ("*" if allowed == ["*"] else None)


def test_an_origin_that_could_never_match_is_wrong_usage(bundles):
    assert "with no path" in invoke("serve", bundles["int6"], "--cors-origin", "localhost:5173", status=2).stderr


@pytest.mark.slow
def test_the_command_exports_a_checkpoint_and_takes_its_flags(checkpoints, tmp_path):
    flags = ["--draft", checkpoints[1], "--context", 100, "--log-level", "WARNING", "--separate-reasoning"]
    with serving(tmp_path / "log", checkpoints[0], *flags) as (_, url), client_for(url) as client:
        reply = client.chat.completions.create(model="any", messages=HELLO, extra_body={"speculate": "model"})
        assert reply.usage.total_tokens == client.models.list().data[0].max_model_len == 100
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="any", prompt="x" * 100)
    assert re.findall(r"[A-Z]+ POST \S+ \d+", (tmp_path / "log").read_text()) == ["WARNING POST /v1/completions 400"]


@pytest.mark.slow
def test_a_log_that_nobody_reads_holds_up_neither_requests_nor_the_exit(bundles):
    command = [sys.executable, "-m", "foredraft", "serve", bundles["int6"], "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            with client_for(process.stderr.readline().split()[-1]) as client:
                for _ in range(600):  # their lines are more than a pipe holds
                    assert client._client.get(f"{client.base_url}{'x' * 100}", timeout=20).status_code == 404
        finally:
            process.terminate()
        assert process.wait(30) == 0 and "404 in" in process.stderr.readline()
