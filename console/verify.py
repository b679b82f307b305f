"""What `foredraft verify` prints."""

from collections import Counter

from rich.table import Table
from rich.text import Text

from ..errors import visible
from ..runtime.diagnostics.verify.check import Difference
from ..runtime.diagnostics.verify.run import Verdict
from .escaping import plain_console, quoted

_LABELS = {"passed": Text("ok", "green"), "failed": Text("FAILED", "bold red"), "skipped": Text("skipped", "yellow")}


def print_verdict(verdict: Verdict) -> None:
    """The cause of a failure is left to the caller, as the command's error."""
    console = plain_console()
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check in verdict.checks:
        table.add_row(_LABELS[check.status], check.name, "\n".join([check.detail, *map(_described, check.differences)]))
    console.print(table)
    if verdict.tie_margin is not None:
        rule = "No difference passes as a rounding tie: this bundle promises the same bits."
        if verdict.tie_margin:
            rule = f"A difference passes as a rounding tie below a margin of {verdict.tie_margin:g} in the logits."
        counts = ", ".join(f"{n} {status}" for status, n in Counter(check.status for check in verdict.checks).items())
        console.print(visible(f"\n{rule}\n{verdict.bundle} on {verdict.backend}: {counts}."), soft_wrap=True)


def _described(difference: Difference) -> str:
    return (
        f"{difference.task}, position {difference.position}: {quoted(difference.found)} ({difference.origin}) in place "
        f"of {quoted(difference.expected)}, margin {difference.margin:.3g}" + (", a tie" if difference.tie else "")
    )
