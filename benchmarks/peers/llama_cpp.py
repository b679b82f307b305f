"""llama.cpp, through its server on loopback, which is where all its kinds of speculation are."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from contender import Contender, Run, peak_bytes

NAME = "llama.cpp"
PLAIN = {
    8: [{"format": "Q8_0", "flash-attn": flash} for flash in ("on", "off")],
    4: [{"format": kind, "flash-attn": flash} for kind, flash in (("Q4_0", "on"), ("Q4_0", "off"), ("Q4_K_M", "on"))],
}

_CONTEXT = 2048


def speculative(bits: int) -> list[dict[str, object]]:
    ngrams = {"spec-ngram-simple-size-n": 3, "spec-ngram-simple-size-m": 3}
    model = {"spec-type": "draft-simple", "draft": "Q8_0", "spec-draft-n-max": 3}  # it takes rows in fours
    return [
        model,
        model | {"spec-draft-p-min": 0.5},
        model | {"spec-draft-p-min": 0.5, "spec-draft-n-max": 7},
        model | ngrams | {"spec-type": "ngram-simple,draft-simple"},
        ngrams | {"spec-type": "ngram-simple"},
        ngrams | {"spec-type": "ngram-simple", "spec-ngram-simple-size-m": 7},
    ]


@contextmanager
def serving(home: Path, flags: dict[str, object], threads: int) -> Iterator[tuple[int, int]]:
    """Yields the server's port and its process's id, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    usual = {"host": "127.0.0.1", "port": port, "threads": threads, "ctx-size": _CONTEXT, "parallel": 1, "cache-ram": 0}
    command = [home / "build/bin/llama-server", "--offline", "--no-ui"]
    command += [word for key, value in (usual | flags).items() for word in (f"--{key}", str(value))]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read().decode(errors='replace')[-2000:]}\n{NAME} did not start.")
                time.sleep(0.2)
            yield port, server.pid
        finally:
            server.terminate()


@contextmanager
def start(home: Path, setting: dict[str, object], name: str, bits: int, threads: int) -> Iterator[Contender]:
    target = home / f"target-{setting['format']}.gguf"
    flags = {"model": target} | {k: v for k, v in setting.items() if k not in ("format", "draft")}
    if "draft" in setting:
        flags["model-draft"] = home / f"draft-{setting['draft']}.gguf"

    def answer(ids: list[int], max_tokens: int) -> Run:
        request = {"prompt": ids, "n_predict": max_tokens, "cache_prompt": False, "return_tokens": True}
        reply = _call(port, "POST", "/completion", request | {"temperature": 0, "top_k": 1, "samplers": ["top_k"]})
        seconds = (reply["timings"][f"{part}_ms"] / 1000 for part in ("prompt", "predicted"))
        return Run(len(ids), reply["tokens"], *seconds, peak_bytes(process))

    with serving(home, flags, threads) as (port, process):
        yield Contender(name, answer, target.stat().st_size, bits)


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return _call(port, "GET", "/health").get("status") == "ok"
    return False


def _call(port: int, method: str, route: str, body: object = None) -> dict:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, route, body and json.dumps(body))
        return json.load(connection.getresponse())
