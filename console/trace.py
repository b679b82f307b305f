"""A trace in the terminal: the text in colour, or where there is none, a line for each pass of the target."""

from collections.abc import Iterable

from rich.color import ColorSystem
from rich.style import Style

from ..errors import visible
from ..runtime.diagnostics.trace import BONUS, CORRECTION, PLAIN, Piece
from ..runtime.results import Chunk
from ..runtime.speculation.expander import GRAMMAR
from ..runtime.speculation.proposer import PREDICTION
from .escaping import plain_console, quoted
from .terminal import note, summarize

_STYLES = {
    "model": Style(color="green"),
    "head": Style(color="green"),
    "lookup": Style(color="cyan"),
    "recycle": Style(color="magenta"),
    PREDICTION: Style(color="cyan", bold=True),
    GRAMMAR: Style(color="white", italic=True),
    CORRECTION: Style(color="yellow", underline=True),
    BONUS: Style(color="blue", bold=True),
    PLAIN: Style(),
}
_REJECTED = Style(color="red", dim=True, strike=True)


def print_trace(steps: Iterable[tuple[Chunk, list[Piece]]]) -> None:
    console = plain_console()
    in_colour = bool(console.color_system and not console.no_color and not console.legacy_windows)
    text = ""
    summary = ""
    try:
        for number, (chunk, pieces) in enumerate(steps, 1):
            text += chunk.text
            if in_colour:
                print("".join(map(_painted, pieces)), end="", flush=True)
            elif pieces:
                print(f"{number:>3}  {described(pieces)}", flush=True)
            if chunk.stats and chunk.finish_reason:
                summary = summarize(chunk.stats, chunk.finish_reason)
    finally:
        print(flush=True)
    if in_colour:
        legend = [*(Piece(origin, [], origin) for origin in _STYLES), Piece("rejected", [], PLAIN, rejected=True)]
        print("\nKey:", *map(_painted, legend), flush=True)
    else:
        print(visible(text), flush=True)
    note(summary)


def described(pieces: list[Piece]) -> str:
    """One pass, in words."""
    kept, rejected = (
        "  ".join(f"{piece.origin} {quoted(piece.text)}" for piece in pieces if piece.rejected == wanted)
        for wanted in (False, True)
    )
    return f"{kept}  (rejected: {rejected})" if rejected else kept


def _painted(piece: Piece) -> str:
    """A rejected guess has brackets too, since not every terminal strikes text through."""
    if piece.rejected:
        return _REJECTED.render(f"[{quoted(piece.text)[1:-1]}]", color_system=ColorSystem.STANDARD)
    return _STYLES[piece.origin].render(visible(piece.text), color_system=ColorSystem.STANDARD)
