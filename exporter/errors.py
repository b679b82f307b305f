"""The refusal of a sound checkpoint that no native family can express."""

from ..errors import ForedraftError


class UnsupportedError(ForedraftError):
    """The message is a clause with no remedy. `Checkpoint` adds the model's name, and export a way forward."""
