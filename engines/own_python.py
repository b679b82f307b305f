"""The Python that a child process can run on."""

import re
import sys
from pathlib import Path


def own_python() -> str | None:
    """Returns the path of this Python, or None in an application that is frozen or embeds Python.

    There `sys.executable` would start the application again.
    """
    is_frozen = getattr(sys, "frozen", False) or "__compiled__" in globals()  # the second is Nuitka's mark
    is_python = re.match(r"python|pypy", Path(sys.executable or "").name, re.IGNORECASE)
    return sys.executable if is_python and not is_frozen else None
