"""Where Foredraft keeps what it can make again."""

import os
from pathlib import Path

# What using the cache folder can raise. RuntimeError is for a service's user that has no home folder.
NO_CACHE = (OSError, RuntimeError)


def cache_folder() -> Path:
    if chosen := os.environ.get("FOREDRAFT_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "foredraft"
