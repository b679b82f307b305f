"""A call for one prompt, once it has been checked and encoded."""

from collections.abc import Sequence
from typing import NamedTuple

from ..options import Options
from ..parsing.markers import ReasoningFormat
from ..text.prompts import EncodedPrompt


class CheckedCall(NamedTuple):
    prompt: EncodedPrompt
    options: Options
    called_at: float
    opened: ReasoningFormat | None = None  # the reasoning that the prompt leaves open
    prediction: Sequence[int] | None = None
    seeks_calls: bool = False  # its text is for a `CallFinder`
