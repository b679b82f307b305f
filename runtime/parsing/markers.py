"""The markers that models write around their reasoning and their tool calls.

A marker may be a special token, which has no text. Where output is parsed, such a token is written as its mark: a lone
surrogate, which no tokenizer decodes to. So text that only spells the token is never dropped along with it.
"""

import re
from typing import Literal, NamedTuple

from ..text.tokenizer import Tokenizer


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener


Syntax = Literal["json", "xml", "mistral", "python", "gemma"]


class CallFormat(NamedTuple):
    """How one family of models writes a tool call."""

    opener: str
    closer: str
    syntax: Syntax
    listed: bool = False  # its calls stand together in square brackets
    padding: str = ""  # inside the markers
    sign: str = ""  # tells it from the next format, which has the same opener
    quote: str = ""  # around a string, in Gemma's syntax


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),  # Qwen, SmolLM3, OLMo, LFM2, Phi
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("<|channel>", "<channel|>", "thought"),  # Gemma 4
)

ARGUMENTS = "[ARGS]"
CALL_ID = "[CALL_ID]"
PYTHON_TAG = "<|python_tag|>"
FUNCTION = "<function="
END_OF_FUNCTION = "</function>"
PARAMETER = "<parameter="
END_OF_PARAMETER = "</parameter>"

BARE_JSON = CallFormat("", "", "json")
HERMES = CallFormat("<tool_call>", "</tool_call>", "json", padding="\n")  # Qwen 2.5 and 3, SmolLM3, Granite 4
LLAMA = (BARE_JSON, CallFormat(PYTHON_TAG, "", "json"), CallFormat("", "", "python", listed=True))
# The formats that a template or a tokenizer gives away by their openers.
MARKED_FORMATS = (
    CallFormat("<tool_call>", "</tool_call>", "xml", padding="\n", sign=FUNCTION),  # Qwen3.5, Qwen3-Coder
    HERMES,
    CallFormat("[TOOL_CALLS]", "", "mistral", sign=ARGUMENTS),
    CallFormat("[TOOL_CALLS]", "", "json", listed=True),  # earlier Mistrals
    CallFormat("<|tool_call_start|>", "<|tool_call_end|>", "python", listed=True),  # LFM2
    CallFormat("<function_calls>", "</function_calls>", "python"),  # OLMo 3
    CallFormat("<|tool_call>", "<tool_call|>", "gemma", quote='<|"|>'),  # Gemma 4
    CallFormat("<start_function_call>", "<end_function_call>", "gemma", quote="<escape>"),  # FunctionGemma
    CallFormat("<|tool_call|>", "<|/tool_call|>", "json", listed=True, sign="<|/tool_call|>"),  # Phi-4
    CallFormat("<|tool_call|>", "", "json", listed=True),  # Granite 3
    CallFormat("```tool_code", "```", "python", padding="\n"),  # Gemma 3
)
CALL_FORMATS = (*MARKED_FORMATS, *LLAMA)
CALL_OPENERS = tuple({each.opener: None for each in CALL_FORMATS if each.opener})

MARKERS = sorted(
    {ARGUMENTS, CALL_ID, FUNCTION, END_OF_FUNCTION, PARAMETER, END_OF_PARAMETER}
    .union(*((each.opener, each.closer) for each in REASONING_FORMATS))
    .union(*((each.opener, each.closer, each.quote) for each in CALL_FORMATS))
    - {""}
)  # fmt: skip
MARKS = {marker: chr(0xD800 + index) for index, marker in enumerate(MARKERS)}

_MARK = re.compile(f"[{''.join(MARKS.values())}]")
_SPELLED = {MARKS[marker]: marker for each in REASONING_FORMATS for marker in (each.opener, each.closer)}


def marks_by_token(tokenizer: Tokenizer) -> dict[int, str]:
    """The mark of each special token that is a marker."""
    return {token: MARKS[text] for token, text in tokenizer.special_tokens().items() if text in MARKS}


def unmarked(text: str) -> str:
    """Remove the marks from `text`, for showing it to a user.

    Reasoning markers are spelled out, or the reasoning would run into the answer. All other marks are dropped.
    """
    return _MARK.sub(lambda found: _SPELLED.get(found[0], ""), text)
