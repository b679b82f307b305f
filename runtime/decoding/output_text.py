"""A request's tokens as text: whole characters, up to any stop string, with the reasoning apart if that is wanted."""

from dataclasses import dataclass
from functools import partial

from ..parsing.call_finder import find_last_calls
from ..parsing.markers import marks_by_token, unmarked
from ..parsing.reasoning import ReasoningSplitter
from ..results import TokenLogprob
from ..text.detokenizer import Detokenizer
from ..text.stop_strings import StopFilter
from ..text.tokenizer import Tokenizer
from .call import CheckedCall


@dataclass(frozen=True)
class LocatedLogprob(TokenLogprob):
    span: range  # of its token's characters in the answer. Part of a character counts as that character


class OutputText:
    def __init__(self, tokenizer: Tokenizer, call: CheckedCall) -> None:
        self.reasoning_tokens = 0
        self._detokenizer = Detokenizer(tokenizer.decode, [] if call.prompt.starts_message else call.prompt.ids)
        self._special = tokenizer.special_tokens()
        self._knows = tokenizer.knows
        self._marks = marks_by_token(tokenizer)
        self._keeps_marks = call.for_chat_api
        self._stops = StopFilter(call.options.stop)
        self._splitter = None
        self._opening = ""  # of reasoning that the template began, and that stays in the text
        opened = call.opened
        if call.options.separate_reasoning or (call.is_constrained and opened):  # constrained text must conform
            self._splitter = ReasoningSplitter(opened, partial(find_last_calls, call.tools) if call.tools else None)
        elif opened and call.prompt.starts_message:
            self._opening = f"{opened.opener}{opened.label}\n"
        self._tokens = 0
        self._reasoning = ""
        self._answer = ""
        # These count the characters of reasoning and answer together, with their markers:
        self._pushed = len(self._opening)
        self._passed = 0  # by the stop filter
        self._answer_start: int | None = None
        self._spans: list[range] = []  # by token, until `locate` takes them. Empty for one that has no text

    @property
    def stopped_by(self) -> str | None:
        """The stop string that has matched."""
        return self._stops.stopped_by

    def push(self, token: int, may_stop: bool) -> None:
        text = self._detokenizer.push(token)
        mark = self._marks.get(token, "")
        self._tokens += 1
        if self._keeps_marks:
            has_text = unmarked(mark) if token in self._special else self._knows(token)
            self._spans.append(range(self._pushed, self._pushed + max(len(text + mark), 1)) if has_text else range(0))
            self._pushed += len(text + mark)
        self._add(self._stops.push(text, self._special.get(token, ""), mark, may_stop))

    def push_end_token(self) -> None:
        """Handle an end token, by adding any stray bytes that the detokenizer still holds to the text.

        By contrast, a character that the length limit cuts in two is dropped.
        """
        self._add(self._stops.push(self._detokenizer.rest()))

    def finish(self) -> None:
        self._add(self._stops.held, is_last=True)

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that were added since the last call."""
        taken = self._reasoning, self._answer
        self._reasoning = self._answer = ""
        return taken

    def locate(self, logprobs: list[TokenLogprob]) -> list[TokenLogprob] | None:
        """Add to each log probability its token's span in the answer, and drop those that can't be in the answer.

        `logprobs` are those of the tokens since the last that were located. An end token's entry stays as it is.
        Returns None until the answer has begun.
        """
        if (start := self._answer_start) is None:
            return None
        located: list[TokenLogprob] = [
            LocatedLogprob(entry.token_id, entry.logprob, entry.top, range(span.start - start, span.stop - start))
            for entry, span in zip(logprobs, self._spans, strict=False)
            if span and span.stop > start
        ]
        located += logprobs[len(self._spans) :]
        self._spans = []
        return located

    def _add(self, text: str, is_last: bool = False) -> None:
        text, self._opening = self._opening + text, ""
        self._passed += len(text)
        if splitter := self._splitter:
            was_reasoning = splitter.is_reasoning
            reasoning, text = splitter.push(text, is_last)
            if was_reasoning or splitter.is_reasoning or reasoning:
                self.reasoning_tokens = self._tokens
            self._reasoning += reasoning
        if self._answer_start is None and (text or is_last):
            self._answer_start = self._passed - len(text)
        self._answer += text if self._keeps_marks else unmarked(text)
