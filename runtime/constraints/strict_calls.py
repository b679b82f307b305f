"""Checking a finished call against its tool's schema.

A grammar steers the calls that a model writes in its usual way. Others are found too, and only this check holds those.
"""

from decimal import Decimal
from typing import Any

import msgspec

from ..parsing.tools import Function

# llguidance reads a number that has bounds only without an exponent.
_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=lambda text: msgspec.Raw(f"{Decimal(text):f}"))


class StrictCalls:
    def __init__(self, matcher: Any) -> None:
        """`matcher` is an llguidance matcher over bytes, for the strict tools' schema from `json_calls`."""
        self._matcher = matcher

    def __call__(self, function: Function, arguments: str) -> bool:
        """Whether `arguments`, a JSON object, meet the function's schema.

        The matcher wants the members in the schema's order, so they are tried in that order too.
        """
        try:
            given = _DECODER.decode(arguments)
        except (ValueError, msgspec.DecodeError):
            return False
        ordered = {key: given[key] for key in function.properties if key in given} | given
        return any(self._matches({"name": function.name, "arguments": each}) for each in (given, ordered))

    def _matches(self, call: dict[str, Any]) -> bool:
        text = msgspec.json.format(msgspec.json.encode(call), indent=0)
        matcher = self._matcher.deep_copy()
        return bool(matcher.consume_tokens(list(text)) and matcher.is_accepting())
