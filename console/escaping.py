"""Text from a model or a file, made harmless to whatever shows it."""

from typing import Any

from rich.console import Console
from rich.text import Text

from ..errors import visible


def quoted(text: str) -> str:
    """Returns `text` on one line in double quotes, with its own quotes and control characters escaped."""
    for character, escape in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("\t", "\\t")):
        text = text.replace(character, escape)
    return f'"{visible(text)}"'


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


def plain_console(stderr: bool = False, whole_lines: bool = False) -> Console:
    """Returns a rich console that prints strings literally, with no markup and with control characters escaped.

    Lines are not wrapped in a pipe, or with `whole_lines`.
    """
    console = _PlainConsole(stderr=stderr, markup=False, highlight=False, emoji=False)
    if whole_lines or not console.is_terminal:
        console.width = 10_000
    return console
