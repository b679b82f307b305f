"""How soon `/health` and a small request are answered while the heaviest requests are served or refused. Linux only.

The server, and a generator that is given a 50 MB prompt, run under a cap of 4 GB of address space.
"""

import argparse
import http.client
import json
import re
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from report import print_table

CAP = 4 << 30
HUGE_PROMPT = """
import sys, time
from foredraft import ForedraftError, Generator
text = "The quick brown fox. " * 2_381_000
with Generator(sys.argv[1], threads=1) as generator:
    for kind, prompt in (("text", text), ("message", [{"role": "user", "content": text}])):
        started = time.perf_counter()
        try:
            generator.generate(prompt)
        except ForedraftError:
            print(f"A {kind} of 50 MB is refused in {1000 * (time.perf_counter() - started):.1f} ms")
"""


def chat(text: str, **fields: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1, **fields}


def heavy_bodies(context: int, client: int) -> dict[str, object]:
    """Each is within the default limit of 1 MB. Each client's schemas are its own, so that no verdict is reused."""

    def conforming(schema: dict[str, object]) -> dict[str, object]:
        given = {"type": "json_schema", "json_schema": {"schema": schema | {"maxLength": 1000 + client}}}
        return chat("Hi", response_format=given, max_tokens=8)

    def optional(count: int) -> dict[str, object]:
        return {"type": "object", "properties": {f"p{n}": {} for n in range(count)}}

    chain = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(1500)} | {"d1500": {}}
    tool = {"type": "function", "function": {"name": "f", "description": "Finds <a> in [b]."}}
    return {
        "1 MB of words": chat("a b " * 240_000),
        "1 MB of control tokens": chat("<|im_end|>" * 95_000),
        "The most control tokens that are tokenized": chat("<|im_end|>" * (2 * context - 50)),
        "1 MB of spaces": chat(" " * 990_000),
        "30,000 messages": chat("", messages=[{"role": "user", "content": "<"}] * 30_000),
        "11,000 tools": chat("Hi", tools=[tool] * 11_000),
        "39,000 lists": chat("Hi", chat_template_kwargs={"a": [[]] * 39_000}),
        "490,000 numbers": chat("Hi", chat_template_kwargs={"a": [0] * 490_000}),
        "330,000 lists": chat("Hi", chat_template_kwargs={"a": [[]] * 330_000}),
        "95,000 strings that the template ignores": chat("Hi", chat_template_kwargs={"a": ["<|"] * 95_000}),
        "A prompt that fills the context": chat(" a" * (context - 60)),
        "1,500 optional properties": conforming(optional(1500)),
        "8,000 optional properties": conforming(optional(8000)),
        "A chain of 1,500 references": conforming({"$defs": chain, "$ref": "#/$defs/d0"}),
        "40 patterns at once": conforming({"allOf": [{"pattern": f"^.*a.{{{n}}}$"} for n in range(20, 60)]}),
    }


def call(port: int, path: str, body: bytes | None = None) -> tuple[int, float]:
    started = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        response.read()
        return response.status, time.perf_counter() - started
    finally:
        connection.close()


def slowest(port: int, path: str, body: bytes | None, done: threading.Event) -> float:
    worst = 0.0
    while not done.wait(0.005) or not worst:
        status, seconds = call(port, path, body)
        assert status == 200, status
        worst = max(worst, seconds)
    return worst


def measure(port: int, bodies: list[bytes]) -> list[str]:
    done = threading.Event()
    with ThreadPoolExecutor(len(bodies) + 2) as threads:
        health = threads.submit(slowest, port, "/health", None, done)
        small = threads.submit(slowest, port, "/v1/completions", b'{"prompt": "Hi", "max_tokens": 1}', done)
        try:
            answers = list(threads.map(lambda body: call(port, "/v1/chat/completions", body), bodies))
        finally:
            done.set()
    statuses = ", ".join(map(str, Counter(status for status, _ in answers)))
    first = min(seconds for _, seconds in answers)
    return [statuses, *(f"{1000 * seconds:,.0f}" for seconds in (first, health.result(), small.result()))]


def capped() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--clients", type=int, default=8, help="that send each heavy request at once")
    args = parser.parse_args()
    foredraft = [sys.executable, "-m", "foredraft"]
    context = json.loads(subprocess.check_output([*foredraft, "inspect", args.bundle, "--json"]))["models"]["target"][
        "context"
    ]
    subprocess.run([sys.executable, "-c", HUGE_PROMPT, args.bundle], preexec_fn=capped, check=True)

    clients = [heavy_bodies(context, client) for client in range(args.clients)]
    encoded = {
        name: [json.dumps(each[name], separators=(",", ":")).encode() for each in clients] for name in clients[0]
    }
    del clients  # or collecting garbage would hold up this process's own clock
    command = [*foredraft, "serve", args.bundle, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=capped) as server:
        try:
            port = int(re.search(r":(\d+)/v1", server.stderr.readline())[1])
            call(port, "/v1/chat/completions", json.dumps(chat("Hi")).encode())
            rows = [[name, *measure(port, bodies)] for name, bodies in encoded.items()]
        finally:
            server.terminate()
    print_table(["ms", "Status", "First answer", "Slowest `/health`", "Slowest small request"], rows)


if __name__ == "__main__":
    main()
