"""From tokens, one at a time, to text that is safe to show: whole characters, and no part of a stop string."""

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


class StopFilter:
    """Passes text through, holding back any ending that could grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if matches := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.held = ""
            self.stopped = True
            return text[: min(matches)]
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]
