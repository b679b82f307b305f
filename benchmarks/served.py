"""`foredraft serve` in a process of its own, for a benchmark to call."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(bundle: str, *flags: str) -> Iterator[str]:
    """Yields its base URL, once it is ready."""
    command = [sys.executable, "-m", "foredraft", "serve", bundle, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        finally:
            server.terminate()
