"""A call for one prompt, once it has been checked and encoded."""

from collections.abc import Sequence
from typing import NamedTuple

from ..images.rows import PromptImages
from ..options import Options
from ..parsing.markers import ReasoningFormat
from ..parsing.tools import Conforms, ToolUse
from ..text.prompts import EncodedPrompt
from .scope import Scope, Turn


class CheckedCall(NamedTuple):
    prompt: EncodedPrompt
    options: Options
    called_at: float
    images: PromptImages | None = None
    opened: ReasoningFormat | None = None  # the reasoning that the prompt leaves open
    prediction: Sequence[int] | None = None
    is_constrained: bool = False  # a grammar holds its whole answer
    for_chat_api: bool = False  # its text keeps its marks, and its log probabilities are `LocatedLogprob`
    tools: ToolUse | None = None
    conforms: Conforms | None = None  # checks calls of strict tools. Set when the call is compiled
    scope: Scope = Scope()
    turn: Turn | None = None  # if the caller is anonymous
    choice: int = 0  # which of the prompt's answers this is
