"""How long work reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

# Called with the name of a stage. Its context yields a function that takes the share done, 0 to 1.
Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
Announce = Callable[[str], None]  # shows the user one message


def no_progress(stage: str) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda share: None)
