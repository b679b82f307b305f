"""Text from a model or a file, made harmless to whatever shows it."""

import re

from rich.console import Console

# What drives a terminal, ends a line or reorders one. Tabs and line feeds do no harm.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """With control characters written as escapes."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def quoted(text: str) -> str:
    """On one line, between quotes that it can't close."""
    for character, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\t", "\\t")):
        text = text.replace(character, escape)
    return f'"{visible(text)}"'


def plain_console() -> Console:
    """One that reads nothing in a string as markup, and gives a pipe whole lines."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console
