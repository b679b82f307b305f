"""Finding stop strings in the output, at a cost that hardly grows with their number."""

from bisect import bisect_left
from collections.abc import Collection


class StopFilter:
    """Passes text through, holding back any ending that could grow into a stop string.

    A special token is no part of the text. A stop string may match its spelling, as in transformers, or skip it.
    """

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = sorted(stops)
        self._begun: dict[str, int] = {}  # each unfinished match, and where in `held` it starts
        self.held = ""
        self.stopped_by: str | None = None

    def push(self, text: str, special: str = "", mark: str = "", may_stop: bool = True) -> str:
        """Takes a token's text, or its spelling if it is special. Returns the text that is now safe to show.

        `mark` stands for a special token in what is returned, and is never matched.
        """
        if not self._stops:
            return text + mark
        self._begun, found = self._follow(text, is_text=True)
        self.held += text
        if special:
            through_special, found_in_special = self._follow(special, is_text=False)
            found += found_in_special
            for matched, start in through_special.items():
                self._begun[matched] = min(start, self._begun.get(matched, start))
        self.held += mark

        found = found if may_stop else []
        end, self.stopped_by = min(found) if found else (min(self._begun.values(), default=len(self.held)), None)
        safe = self.held[:end]
        self.held = "" if found else self.held[end:]
        self._begun = {matched: start - end for matched, start in self._begun.items()}
        return safe

    def _follow(self, characters: str, is_text: bool) -> tuple[dict[str, int], list[tuple[int, str]]]:
        """Advance the partial matches of stop strings over `characters`.

        Returns the matches that are still unfinished, each with its start, and the finished ones as (start, stop
        string).
        """
        begun = self._begun
        found = []
        for offset, character in enumerate(characters):
            here = len(self.held) + (offset if is_text else 0)
            longer = {matched + character: start for matched, start in begun.items()}
            longer[character] = here
            begun = {}
            for matched, start in longer.items():
                stop = self._first_from(matched)
                if stop == matched:
                    found.append((start, stop))
                elif stop.startswith(matched):
                    begun[matched] = start
        return begun, found

    def _first_from(self, text: str) -> str:
        """The first stop string that doesn't sort before `text`. If any starts with `text`, this one does."""
        index = bisect_left(self._stops, text)
        return self._stops[index] if index < len(self._stops) else ""
