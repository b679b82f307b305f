"""How the commands read and show things: results on standard output, everything else on standard error."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import msgspec
from rich import progress as bars
from rich.console import Console

from ..engines.progress import PROGRESS
from ..errors import visible
from ..runtime.results import Chunk, FinishReason, Stats

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def set_up_output() -> None:
    """Sets the encoding of standard output and error, so that no character makes printing fail.

    A pipe or a file gets UTF-8 whatever the locale, and no carriage returns added on Windows. A terminal keeps its own
    encoding, which may lack characters.
    """
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            if stream.isatty():
                stream.reconfigure(errors=errors)
            else:
                stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")


def note(message: str, end: str = "\n") -> None:
    print(visible(message), end=end, file=sys.stderr, flush=True)


def piped_input() -> io.BufferedReader:
    stream = sys.stdin.buffer
    return stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, stream))


@contextmanager
def progress_bar(stage: str) -> Iterator[Callable[[float], None]]:
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(visible(stage), total=1)
        yield lambda share: progress.update(task, completed=share)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows the `PROGRESS` logger's messages, about slow work during loading, while the body runs."""
    handler = _Notes()
    PROGRESS.addHandler(handler)
    PROGRESS.setLevel(logging.INFO)
    PROGRESS.propagate = False  # or the server's log would repeat it
    try:
        yield
    finally:
        PROGRESS.removeHandler(handler)
        PROGRESS.setLevel(logging.NOTSET)
        PROGRESS.propagate = True


def print_json(value: object) -> None:
    text = msgspec.json.encode(value).decode()  # msgspec escapes only the first 32 control characters
    text = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    sys.stdout.buffer.write(text.encode() + b"\n")  # JSON is UTF-8 whatever the locale
    sys.stdout.buffer.flush()


def print_stream(chunks: Iterable[Chunk], context: int | None = None) -> str:
    """Show text as it comes, with any reasoning on standard error, and then the statistics. Returns the text.

    Given the `context`, it says so if the end of that cut the answer off.
    """
    text = ""
    summary = ""
    is_reasoning = False
    try:
        for chunk in chunks:
            text += chunk.text
            if chunk.reasoning or (is_reasoning and (chunk.text or chunk.finish_reason)):
                is_reasoning = not (chunk.text or chunk.finish_reason)
                note(chunk.reasoning, end="" if is_reasoning else "\n\n")
            # A model's escape sequences must not drive the terminal. A pipe gets the exact text.
            print(_CONTROL.sub("", chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
            if chunk.stats and chunk.finish_reason:
                summary = summarize(chunk.stats, chunk.finish_reason)
                if chunk.finish_reason == "length" and chunk.stats.prompt_tokens + chunk.stats.new_tokens == context:
                    summary += f"\n[the answer was cut off: it reached the end of the context of {context} tokens]"
    finally:
        print(flush=True)
    note(summary)
    return text


def summarize(stats: Stats, reason: FinishReason) -> str:
    parts = [f"{stats.new_tokens} tokens" + (" (length limit)" if reason == "length" else "")]
    if stats.target_steps and stats.decode_seconds:
        decoded = stats.new_tokens - 1  # the first comes from the prefill
        parts.append(f"{decoded / stats.decode_seconds:.1f} tokens/s")
        parts.append(f"{decoded / stats.target_steps:.2f} a target step")
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafted accepted")
    if not stats.lossless:
        parts.append("lossy acceptance")
    parts.append(f"{stats.prompt_tokens}-token prompt in {stats.prefill_seconds:.2f} s")
    return f"[{', '.join(parts)}]"
