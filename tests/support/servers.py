"""Real servers on loopback."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import openai
import uvicorn

from foredraft import create_app

TIDE_CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
# A chat template that shows all that a request has set.
SHOWS_ALL = (
    "{{ tools | length if tools }}|{{ reasoning_effort }}|{{ enable_thinking }}|{% for m in messages %}"
    "{{ m.role }}({{ m.reasoning_content }}){{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments }}"
    "{% endfor %}<eot>{% endfor %}§"
)


def client_for(url, key="none"):
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


@contextmanager
def running(app):
    """In this process. Yields the root URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def client_of(generator, **settings):
    with running(create_app(generator, **settings)) as url, client_for(f"{url}/v1") as client:
        yield client


def anthropic_client(client, **settings):
    """For the server that an OpenAI client calls."""
    import anthropic

    url = str(client.base_url).removesuffix("/v1/")
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(**{"api_key": "none"} | settings, base_url=url, max_retries=0, http_client=http)


def valid(reply):
    """The client builds its objects without checking them. This checks one strictly, as it was sent."""
    type(reply).model_validate_json(reply.to_json(warnings=False), strict=True)
    return reply


@contextmanager
def serving(log, bundle, *flags, program=(sys.executable, "-m", "foredraft")):
    """`foredraft serve`. Yields its process, and its URL with /v1."""
    command = [*program, "serve", bundle, *flags, "--port", 0, "--threads", 1]
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stderr=file) as process:

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving .* at (\S+/v1)", log.read_text())

        try:
            yield process, wait_until(announced, 180)[1]
        finally:
            process.terminate()
