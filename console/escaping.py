"""Text from a model or a file, made harmless to whatever shows it."""

from typing import Any

from rich.console import Console
from rich.text import Text

from ..errors import visible


def quoted(text: str) -> str:
    """On one line, between quotes that it can't close."""
    for character, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\t", "\\t")):
        text = text.replace(character, escape)
    return f'"{visible(text)}"'


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


def plain_console(stderr: bool = False, whole_lines: bool = False) -> Console:
    """One that reads nothing in a string as markup or as a control character, and gives a pipe whole lines."""
    console = _PlainConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if whole_lines or not console.is_terminal:
        console.width = 10_000
    return console
