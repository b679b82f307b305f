"""OpenAI's custom tools, whose input is free text. A model is offered each as a function with one string."""

import json
from typing import Literal

from ...parsing.tools import Function

_PARAMETER = "input"


def as_function(name: str, description: str | None, syntax: Literal["lark", "regex"] | None, grammar: str) -> Function:
    """Describe a custom tool as a function with one string parameter.

    A regex is enforced, as any strict tool's schema is. A Lark grammar is only shown to the model.
    """
    text = {"type": "string"}
    if syntax == "regex":
        text["pattern"] = f"^(?:{grammar})$"
    elif syntax == "lark":
        text["description"] = f"Text that follows this Lark grammar:\n{grammar}"
    schema = {"type": "object", "properties": {_PARAMETER: text}, "required": [_PARAMETER]}
    return Function(name, description, schema | {"additionalProperties": False}, syntax == "regex" or None)


def arguments_for(text: object) -> dict[str, object]:
    return {_PARAMETER: text}


def input_of(arguments: str) -> str:
    """Return a custom tool's free-text input, given the JSON arguments of a complete call.

    The model may have given the one string another name. If there is no such string, the JSON itself is returned.
    """
    given = json.loads(arguments)
    values = [given[_PARAMETER]] if _PARAMETER in given else list(given.values())
    text = values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
    return text.encode(errors="replace").decode()  # an escape may stand for half a character
