"""Replacing the served bundle twenty times while eight clients ask: their outcomes, and the server's memory."""

import argparse
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import openai
import psutil
from report import print_table
from served import serving

from foredraft import Generator

_CLIENTS = 8
_QUESTION = [{"role": "user", "content": "Describe a harbour at dawn."}]
_TOKENS = 24
_SETTLING = 3  # seconds in which an earlier model is freed


def put_in_place(source: Path, folder: Path) -> None:
    new = shutil.copytree(source, folder.with_name("new"), copy_function=os.link)
    old = folder.rename(folder.with_name("old"))
    new.rename(folder)
    shutil.rmtree(old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs=2, help="of two different models")
    args = parser.parse_args()
    names, expected = [], []
    for bundle in args.bundles:
        with Generator(bundle) as generator:
            names.append(generator.name)
            expected.append(generator.generate(_QUESTION, max_tokens=_TOKENS, temperature=0).text)
    assert names[0] != names[1] and expected[0] != expected[1]

    outcomes: Counter[str] = Counter()

    def ask(client: openai.OpenAI, streamed: bool) -> str:
        asked = {"messages": _QUESTION, "max_tokens": _TOKENS, "temperature": 0, "user": uuid.uuid4().hex}
        reply = client.chat.completions.create(model="any", stream=streamed, **asked)
        parts = [event.choices[0].delta for event in reply] if streamed else [reply.choices[0].message]
        return "".join(part.content for part in parts)

    def keep_asking(client: openai.OpenAI, streamed: bool, done: threading.Event) -> None:
        while not done.is_set():
            try:
                outcomes["right" if ask(client, streamed) in expected else "wrong"] += 1
            except openai.OpenAIError:
                outcomes["lost"] += 1

    def load(client: openai.OpenAI, folder: Path, swaps: int) -> list[float]:
        """Returns the seconds from each swap until the new bundle took requests."""
        waits, done = [], threading.Event()
        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(keep_asking, client, bool(number % 2), done) for number in range(_CLIENTS)]
            for swap in range(1, swaps + 1):
                started = time.perf_counter()
                put_in_place(args.bundles[swap % 2], folder)
                while client.models.list().data[0].id != names[swap % 2]:
                    time.sleep(0.05)
                waits.append(time.perf_counter() - started)
                assert ask(client, False) == expected[swap % 2]
            time.sleep(0 if swaps else _SETTLING)
            done.set()
        for each in clients:
            each.result()
        time.sleep(_SETTLING)
        return waits

    with tempfile.TemporaryDirectory(dir=args.bundles[0].parent) as scratch:
        folder = shutil.copytree(args.bundles[0], Path(scratch, "bundle"), copy_function=os.link)
        with serving(str(folder), "--log-level", "error") as url:
            (server,) = psutil.Process().children()
            http = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)
            rows, waits, total = [], [], 0
            for swaps in (0, 2, 6, 6, 6):
                waits += load(client, folder, swaps)
                total += swaps
                counts = [total, outcomes["right"], outcomes["wrong"], outcomes["lost"]]
                held = [server.memory_info().rss // 10**6, server.num_threads(), server.num_fds()]
                rows.append([*map(str, counts + held)])
    print_table(["Swaps", "Right", "Wrong", "Lost", "Memory, MB", "Threads", "Open files"], rows)
    print(f"The new bundle took requests after a median of {median(waits):.1f} s.")


if __name__ == "__main__":
    main()
