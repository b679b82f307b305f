"""From tokens, one at a time, to text that is safe to show: whole characters."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_LONGEST_LEAD = 8

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    """Decodes each token after the few before it, since they decide its spacing and may share a character."""

    def __init__(self, decode: Decode, preceding: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(preceding[-count:]) for count in range(_LONGEST_LEAD, 0, -1))
        self._restart(next((tail for tail in tails if _REPLACEMENT not in decode(tail)), []))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        new = whole[self._shown :]
        self._shown += len(new)
        if new and whole == text:
            self._restart(self._window[self._lead :])
        return new

    def rest(self) -> str:
        """What `push` has held back in case later tokens made a character of it."""
        return self._decode(self._window)[self._shown :]

    def _restart(self, lead: list[int]) -> None:
        self._window = lead
        self._lead = len(lead)
        self._shown = len(self._decode(lead))
