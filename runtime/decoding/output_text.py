"""A request's tokens as text: whole characters, up to any stop string, with the reasoning apart if that is wanted."""

from collections.abc import Sequence

from ..parsing.markers import marks_by_token, unmarked
from ..parsing.reasoning import ReasoningSplitter
from ..text.detokenizer import Detokenizer
from ..text.stop_strings import StopFilter
from ..text.tokenizer import Tokenizer


class OutputText:
    def __init__(
        self,
        tokenizer: Tokenizer,
        preceding: Sequence[int],
        stops: Sequence[str],
        splitter: ReasoningSplitter | None = None,
        keeps_marks: bool = False,
    ) -> None:
        """The text continues the tokens `preceding`. With `keeps_marks` it is for a `CallFinder`, not for a user."""
        self.reasoning_tokens = 0
        self._detokenizer = Detokenizer(tokenizer.decode, preceding)
        self._special = tokenizer.special_tokens()
        self._marks = marks_by_token(tokenizer) if splitter or keeps_marks else {}
        self._keeps_marks = keeps_marks
        self._stops = StopFilter(stops)
        self._splitter = splitter
        self._tokens = 0
        self._reasoning = ""
        self._answer = ""

    @property
    def stopped(self) -> bool:
        """True once a stop string has matched."""
        return self._stops.stopped

    def push(self, token: int, may_stop: bool) -> None:
        text = self._detokenizer.push(token)
        self._tokens += 1
        self._add(self._stops.push(text, self._special.get(token, ""), self._marks.get(token, ""), may_stop))

    def push_end_token(self) -> None:
        """A character that the length limit cuts in two is dropped. Stray bytes before an end token are not."""
        self._add(self._stops.push(self._detokenizer.rest()))

    def finish(self) -> None:
        self._add(self._stops.held, is_last=True)

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that were added since the last call."""
        taken = self._reasoning, self._answer
        self._reasoning = self._answer = ""
        return taken

    def _add(self, text: str, is_last: bool = False) -> None:
        if splitter := self._splitter:
            was_reasoning = splitter.is_reasoning
            reasoning, text = splitter.push(text, is_last)
            if was_reasoning or splitter.is_reasoning or reasoning:
                self.reasoning_tokens = self._tokens
            self._reasoning += reasoning
            text = text if self._keeps_marks else unmarked(text)
        self._answer += text
