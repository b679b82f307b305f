"""What `foredraft verify` prints."""

from collections import Counter

from rich.table import Table
from rich.text import Text

from ..errors import visible
from ..runtime.diagnostics.verify.check import Check, Difference
from ..runtime.diagnostics.verify.run import Verdict
from .escaping import plain_console, quoted

_LABELS = {"passed": Text("ok", "green"), "failed": Text("FAILED", "bold red"), "skipped": Text("skipped", "yellow")}


def print_check(check: Check, stderr: bool = False) -> None:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True, width=max(map(len, _LABELS.values())))
    table.add_column(no_wrap=True, min_width=len("distribution, rejection"))
    table.add_column(overflow="fold")
    table.add_row(_LABELS[check.status], check.name, "\n".join([check.detail, *map(_described, check.differences)]))
    plain_console(stderr).print(table)


def print_summary(verdict: Verdict) -> None:
    """Prints the summary that follows the checks. A failure's cause is left to the caller, as the command's error."""
    if verdict.backend is None:
        return
    lines = [""]
    if verdict.tie_margin:
        lines.append(f"A difference passes as a rounding tie below a margin of {verdict.tie_margin:g} in the logits.")
        lines += filter(None, [verdict.why_inexact])
    elif verdict.tie_margin is not None:
        lines.append("No difference passes as a rounding tie: this bundle promises the same bits.")
    counts = ", ".join(f"{n} {status}" for status, n in Counter(check.status for check in verdict.checks).items())
    lines.append(f"{verdict.bundle} on {verdict.backend}: {counts}.")
    plain_console().print(visible("\n".join(lines)), soft_wrap=True)


def _described(difference: Difference) -> str:
    return (
        f"{difference.task}, position {difference.position}: {quoted(difference.found)} ({difference.origin}) in place "
        f"of {quoted(difference.expected)}, margin {difference.margin:.3g}" + (", a tie" if difference.tie else "")
    )
