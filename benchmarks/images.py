"""Asking about pictures through the server: the wait for a first token, decoding, and a second question.

With --peers, llama.cpp's server answers the same requests, in the settings that were fastest on the first picture.
"""

import argparse
import base64
import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import openai
from peers import install, llama_cpp
from report import print_table
from served import serving

from foredraft.engines.bundle.reader import open_bundle

_QUESTIONS = ("Describe this image in detail.", "Which colours stand out?")
_MOST_TOKENS = 96
_OURS = "Foredraft"


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    wait: float  # seconds to the first token
    rate: float  # tokens a second from there on


Ask = Callable[[list[dict], str], Answer]  # the string names a client, whose earlier requests alone may be reused


def asker(url: str, fields_for: Callable[[str], dict]) -> Ask:
    client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

    def ask(messages: list[dict], name: str) -> Answer:
        time.sleep(0.2)  # lets the last engine's threads stop spinning
        options = {"max_tokens": _MOST_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        started, times, text = time.perf_counter(), [], ""
        for event in client.chat.completions.create(
            model="any", messages=messages, stream=True, extra_body=fields_for(name), **options
        ):
            if piece := "".join(choice.delta.content or "" for choice in event.choices):
                times.append(time.perf_counter())
                text += piece
        rate = (event.usage.completion_tokens - 1) / max(times[-1] - times[0], 1e-9)
        return Answer(text, event.usage.prompt_tokens, times[0] - started, rate)

    return ask


def about(picture: Path, question: str, detail: str = "auto") -> dict:
    url = f"data:image/{picture.suffix[1:]};base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


def start_peer(stack: ExitStack, home: Path, flags: dict) -> Ask:
    port, _ = stack.enter_context(llama_cpp.serving(home, flags | {"ctx-size": 4096}, os.cpu_count()))
    seen: set[str] = set()

    def fields_for(name: str) -> dict:
        is_known = name in seen
        seen.add(name)
        return {"cache_prompt": is_known, "top_k": 1, "samplers": ["top_k"]}

    return asker(f"http://127.0.0.1:{port}/v1", fields_for)


def fastest_peers(stack: ExitStack, home: Path, model: str, picture: Path) -> dict[str, Ask]:
    """Its encoder's format and its attention are chosen by the wait, and then its drafting by the rate."""
    role = model.rpartition("/")[2]
    install.install_llama_cpp(home, {role: model})
    install.install_llama_cpp_encoder(home, role, model)

    def tried(flags: dict) -> Answer:
        with ExitStack() as trial:
            answer = start_peer(trial, home, flags)([about(picture, _QUESTIONS[0])], "")
        print(f"Tuning: {answer.wait:.1f} s and {answer.rate:.0f} tokens/s with {flags}", file=sys.stderr)
        return answer

    text = {"model": home / f"{role}-Q8_0.gguf"}
    settings = [
        text | {"mmproj": home / f"mmproj-{role}-{kind}.gguf", "flash-attn": flash}
        for kind, flash in product(install.LLAMA_ENCODER_FORMATS, ("on", "off"))
    ]
    plain = min(settings, key=lambda flags: tried(flags).wait)
    drafting = [{}, *(more for more in llama_cpp.speculative(8) if "draft" not in more)]
    best = max((plain | more for more in drafting), key=lambda flags: tried(flags).rate)
    print(f"{llama_cpp.NAME}: {best}")
    return {
        f"{llama_cpp.NAME} {kind}": start_peer(stack, home, best | {"model": home / f"{role}-{kind}.gguf"})
        for kind in ("Q8_0", "Q4_0")
    }


def measure(ask: Ask, picture: Path) -> tuple[Answer, Answer, Answer]:
    """A cold question, another in a new conversation, and that conversation's next turn."""
    name = uuid.uuid4().hex
    cold = ask([about(picture, _QUESTIONS[0])], name)
    again = ask([opening := about(picture, _QUESTIONS[1])], name)
    turns = [opening, {"role": "assistant", "content": again.text}, {"role": "user", "content": _QUESTIONS[0]}]
    return cold, again, ask(turns, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("pictures", type=Path, nargs="+", help="the first is for warming up and tuning")
    parser.add_argument("--peers", type=Path, help="a folder to install llama.cpp in")
    args = parser.parse_args()
    first, *pictures = args.pictures
    with ExitStack() as stack:
        url = stack.enter_context(serving(args.bundle, "--log-level", "warning"))
        engines = {
            _OURS: asker(url, lambda name: {"cache_salt": name}),
            f"{_OURS}, off": asker(url, lambda name: {"cache_salt": name, "speculate": "off"}),
        }
        if args.peers:
            model = open_bundle(Path(args.bundle)).manifest.target.source
            engines |= fastest_peers(stack, args.peers.absolute() / llama_cpp.NAME, model, first)
        for ask in engines.values():
            ask([about(first, _QUESTIONS[0], "low")], "warming up")
        found = {picture: {name: measure(ask, picture) for name, ask in engines.items()} for picture in pictures}

    def cells(cold: Answer, again: Answer, turn: Answer) -> list[str]:
        waits = [f"{each.wait:.2f} ({cold.wait / each.wait:.0f}x)" for each in (again, turn)]
        return [str(cold.prompt_tokens), f"{cold.wait:.1f}", f"{cold.rate:.0f}", *waits]

    heads = ["Picture", "Engine", "Prompt tokens", "First token, s", "Tokens/s", "Another question, s", "Next turn, s"]
    print_table(heads, [[path.name, name, *cells(*own)] for path, runs in found.items() for name, own in runs.items()])
    for name in list(engines)[1:]:
        pairs = [(runs[_OURS][0], runs[name][0]) for runs in found.values()]
        sooner = geometric_mean(theirs.wait / ours.wait for ours, theirs in pairs)
        faster = geometric_mean(ours.rate / theirs.rate for ours, theirs in pairs)
        print(f"Against {name}: a first token {sooner:.2f}x as soon, and decoding {faster:.2f}x as fast.")


if __name__ == "__main__":
    main()
