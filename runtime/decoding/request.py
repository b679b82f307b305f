"""The state of one call: its tokens, its text, and when it ends."""

import time

from ...engines.backend import Limits, Scores
from ...engines.bundle.manifest import TextSettings
from ..options import Options
from ..results import Chunk, FinishReason, Result, Stats, TokenLogprob
from ..sampling.bans import Bans
from ..sampling.logprobs import token_logprob
from ..sampling.sampler import Sampler
from ..text.detokenizer import Detokenizer
from ..text.grammar import Grammar
from ..text.prompts import EncodedPrompt
from ..text.stop_strings import StopFilter
from ..text.tokenizer import Tokenizer
from .draft import Step
from .token_sequence import TokenSequence


class Request:
    def __init__(
        self,
        prompt: EncodedPrompt,
        options: Options,
        limits: Limits,
        text: TextSettings,
        tokenizer: Tokenizer,
        called_at: float,
        grammar: Grammar | None = None,
    ) -> None:
        """The prompt must leave room in the context."""
        self.prompt_tokens = count = len(prompt.ids)
        self.options = options
        self.end_tokens = text.end_tokens
        self.tokens = TokenSequence(prompt.ids)  # prompt and output
        defaults = text.generation
        bans = Bans(defaults.bans, prompt.ids, limits.vocabulary, text.end_tokens) if defaults.bans else None
        self.sampler = Sampler(options, prompt.ids, limits.vocabulary, grammar, bans)
        self.new_tokens = 0
        self.room = limits.context - count  # how many more tokens may be added
        if options.max_tokens is not None:
            self.room = min(self.room, options.max_tokens)
        elif defaults.max_length and defaults.max_length > count:
            self.room = min(self.room, defaults.max_length - count)
        self.finish_reason: FinishReason | None = None if self.room else "length"
        self.reused_tokens = self.target_steps = self.drafted = self.accepted = 0
        self.error: Exception | None = None  # what ended it, if it failed
        self.queued = self._begun = False
        self.steps: list[Step] | None = None  # a list here has them recorded

        self._detokenizer = Detokenizer(tokenizer.decode, [] if prompt.is_chat else prompt.ids)
        self._special = tokenizer.special_tokens()
        self._stops = StopFilter(options.stop)
        self.called_at = self._first_at = self._last_at = called_at
        # Not yet handed out in a chunk:
        self._unsent_from = count
        self._unsent_text = ""
        self._unsent_logprobs: list[TokenLogprob] = []

    @property
    def has_unsent(self) -> bool:
        return self._unsent_from < len(self.tokens)

    def begin(self, reused: int) -> None:
        """Call it on each admission. Only the first counts as reuse of a prefix."""
        if not self._begun:
            self.reused_tokens = reused
            self._begun = True

    def append(self, token: int, scores: Scores, row: int) -> None:
        """Commit the token that the target scored in `row`."""
        self.tokens.append(token)
        self.new_tokens += 1
        self.room -= 1
        self.sampler.commit(token)
        if self.options.logprobs is not None:
            self._unsent_logprobs.append(token_logprob(scores, row, token, self.options.logprobs))
        ended = token in self.end_tokens
        # A character that the length limit cuts in two is dropped; stray bytes before an end token are not.
        if ended:
            self._unsent_text += self._stops.push(self._detokenizer.rest())
        else:
            self._unsent_text += self._stops.push(self._detokenizer.push(token), self._special.get(token, ""))
        stopped = ended or self._stops.stopped or (self.sampler.grammar and self.sampler.grammar.is_over)
        if stopped or not self.room:
            self.finish_reason = "stop" if stopped else "length"
            self._unsent_text += self._stops.held
        self._last_at = time.perf_counter()
        if self.new_tokens == 1:
            self._first_at = self._last_at

    def take_chunk(self) -> Chunk:
        """Everything added since the last chunk."""
        chunk = Chunk(
            text=self._unsent_text,
            token_ids=self.tokens[self._unsent_from :],
            logprobs=None if self.options.logprobs is None else self._unsent_logprobs,
            finish_reason=self.finish_reason,
            stats=self.stats() if self.finish_reason else None,
        )
        self._unsent_from = len(self.tokens)
        self._unsent_text = ""
        self._unsent_logprobs = []
        return chunk

    def result(self, whole: Chunk) -> Result:
        """The result, from the one chunk of a call that was not streamed."""
        return Result(whole.text, whole.token_ids, whole.finish_reason or "length", whole.logprobs, self.stats())

    def stats(self) -> Stats:
        return Stats(
            prompt_tokens=self.prompt_tokens,
            reused_tokens=self.reused_tokens,
            new_tokens=self.new_tokens,
            target_steps=self.target_steps,
            drafted=self.drafted,
            accepted=self.accepted,
            prefill_seconds=self._first_at - self.called_at,
            decode_seconds=self._last_at - self._first_at,
            lossless=self.options.lossless,
        )
