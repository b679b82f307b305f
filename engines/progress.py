"""How long work reports its progress."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Called with the name of a stage. Its context yields a function that takes the share done, 0 to 1.
Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
Announce = Callable[[str], None]  # shows the user one message

# The logger for slow work during loading, which is given no `Progress`. The commands show its INFO records.
PROGRESS = logging.getLogger("foredraft.progress")


def no_progress(stage: str) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda share: None)
