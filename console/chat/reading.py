"""Where a chat's messages come from: a pipe, the line editor, or a terminal's plain lines."""

import os
import sys
from collections.abc import Generator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

from ...errors import install_hint
from ...runtime.text.prompt_files import read_lines
from .. import terminal

_TERMINAL_KEYS = {"Ctrl-C": "Stop an answer, or discard what you have typed", "Ctrl-D": "Leave"}


class Source(NamedTuple):
    messages: Generator[str, None, None]
    keys: Mapping[str, str]  # what each key does, for /help


def open_source() -> Source:
    if not sys.stdin.isatty():
        return Source((line.strip() for line in read_lines(terminal.piped_input(), "standard input")), {})
    if os.environ.get("TERM") == "dumb" or not (sys.stdout.isatty() or sys.stderr.isatty()):  # nowhere to draw
        return Source(_plain_lines(), _TERMINAL_KEYS)
    if not find_spec("prompt_toolkit"):  # the `cpu` extra alone has no room for it
        terminal.note(f"Note: each line is a message, since the editor is not installed. {install_hint('chat')}")
        return Source(_plain_lines(), _TERMINAL_KEYS)
    from .editor import KEYS, edited_messages

    return Source(edited_messages(), KEYS | _TERMINAL_KEYS)


def _plain_lines() -> Generator[str, None, None]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing keys and history)
    while True:
        if not sys.stdout.isatty():  # `input` would write its prompt among the results
            terminal.note("> ", end="")
        try:
            line = input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            terminal.note("")
        except EOFError:
            terminal.note("")
            return
        else:
            yield line
