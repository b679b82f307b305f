"""The faults that export catches itself, to try another way or to add a remedy."""

from collections.abc import Sequence

from ..errors import ForedraftError


class UnsupportedError(ForedraftError):
    """A checkpoint has an architecture or a setting that is not implemented.

    The message is a clause with no remedy. `Checkpoint` adds the model's name, and export adds a way forward.
    """


class PrecisionError(ForedraftError):
    """A target is wrong in this precision. `export` goes on to a finer one, so the message has no remedy."""

    def __init__(
        self, source: str, precision: str, finding: str, overflowed: bool = False, score_spreads: Sequence[float] = ()
    ) -> None:
        super().__init__(f"{source} is wrong in {precision}: {finding}.")
        self.precision = precision
        self.overflowed = overflowed
        self.score_spreads = score_spreads  # of its attention layers


class TooLargeError(ForedraftError):
    """A weight doesn't fit its type. The message is a finding for a `PrecisionError`."""
