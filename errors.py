"""The exceptions that callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForedraftError(Exception):
    """A failure that the caller can put right. The message gives the cause and the remedy."""


class QueueFullError(ForedraftError):
    """Too many requests are waiting. The same call may succeed later."""


def install_hint(extra: str) -> str:
    """The remedy for a missing optional dependency."""
    return f'Install the `{extra}` extra: run `pip install ".[{extra}]"` in a checkout of Foredraft.'


@contextmanager
def importing(extra: str, need: str) -> Iterator[None]:
    """Around the import of an optional dependency. `need` says what needs which package."""
    try:
        yield
    except ImportError as error:
        raise ForedraftError(f"{need} ({error}). {install_hint(extra)}") from None
