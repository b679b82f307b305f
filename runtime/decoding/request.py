"""The state of one call: its tokens, its text, and when it ends."""

import time

import msgspec

from ...engines.backend import Limits, Scores
from ...engines.bundle.manifest import BanRules, TextSettings
from ..constraints.grammar import Grammar
from ..images.rows import without_images
from ..options import Options
from ..results import Chunk, FinishReason, Result, Stats, TokenLogprob
from ..sampling.bans import Bans
from ..sampling.logprobs import token_logprob
from ..sampling.sampler import Sampler
from ..text.tokenizer import Tokenizer
from .call import CheckedCall
from .draft import NeuralDrafter, Step
from .output_text import OutputText
from .prediction import Prediction
from .token_sequence import TokenSequence


class Request:
    def __init__(
        self,
        call: CheckedCall,
        limits: Limits,
        text: TextSettings,
        tokenizer: Tokenizer,
        grammar: Grammar | None = None,
    ) -> None:
        """The prompt must leave room in the context."""
        prompt = call.prompt.ids
        self.prompt_tokens = count = len(prompt)
        self.options = options = call.options
        self.scope = call.scope
        self.turn = call.turn
        self.choice = call.choice
        self._short_rope_length = limits.short_rope_length or limits.context
        all_ends = {*text.end_tokens, *options.stop_token_ids}
        self.end_tokens = {*options.stop_token_ids} if options.ignore_eos else all_ends
        self.prompt = prompt  # with placeholders for the rows of images
        self.images = images = call.images
        self.tokens = TokenSequence(images.tokens if images else prompt)  # prompt and output
        self.text_tokens = TokenSequence(without_images(self.tokens)) if images else self.tokens
        defaults = text.generation
        rules = _ban_rules(defaults.bans, options)
        bans = Bans(rules, prompt, limits.vocabulary, all_ends) if rules else None
        self.sampler = Sampler(options, prompt, limits.vocabulary, grammar, bans)
        self.prediction = None if call.prediction is None else Prediction(call.prediction)
        self.new_tokens = 0
        self.room = limits.context - count  # how many more tokens may be added
        if options.max_tokens is not None:
            self.room = min(self.room, options.max_tokens)
        elif defaults.max_length and defaults.max_length > count:
            self.room = min(self.room, defaults.max_length - count)
        # How many tokens at the prompt's end have yet to get their log probabilities. The first token can have none.
        self.unscored = 0 if options.prompt_logprobs is None else count - 1
        self.finish_reason: FinishReason | None = None if self.room or self.unscored else "length"
        self.reused_tokens = self.target_steps = self.drafted = self.accepted = 0
        self.error: Exception | None = None  # what ended it, if it failed
        self.draft_fault: Exception | None = None  # what ended its drafting
        self.queued = self._begun = False
        self.steps: list[Step] | None = None  # set this to a list to have the steps recorded

        self._text = OutputText(tokenizer, call)
        self._spelled = count  # how many of its tokens are the prompt's, or are already in `_text`
        self._is_constrained = call.is_constrained
        self._locates_logprobs = call.for_chat_api
        self.called_at = self._first_at = self._last_at = call.called_at
        # Not yet handed out in a chunk:
        self._unsent_from = count
        self._unsent_logprobs: list[TokenLogprob] = []
        self._prompt_logprobs: list[TokenLogprob | None] | None = None if options.prompt_logprobs is None else [None]
        self._pass_over_image()

    @property
    def has_unsent(self) -> bool:
        return self._unsent_from < len(self.tokens)

    @property
    def long_rope(self) -> bool:
        """True if the target must rotate all its tokens by long RoPE's long factors."""
        return len(self.tokens) > self._short_rope_length

    @property
    def up_to_next_logits(self) -> list[int]:
        """The request's tokens, up to and including the first one whose logits it still needs.

        A KV cache can spare it running all of them but that last one.
        """
        return self.tokens[: -self.unscored] if self.unscored else self.tokens

    def tokens_for(self, drafter: NeuralDrafter) -> list[int]:
        """Return the tokens that `drafter` reads.

        A head reads the target's hidden states, and so gets the images' rows too. A draft model gets the text alone.
        """
        return self.tokens if drafter.name == "head" else self.text_tokens

    def begin(self, reused: int) -> None:
        """Record an admission that found `reused` tokens cached. Only the first admission counts in the stats."""
        if not self._begun:
            self.reused_tokens = reused
            self._begun = True

    def score_prompt(self, scores: Scores, rows: int) -> None:
        """Record the log probabilities of the next `rows` unscored tokens of the prompt, from a pass's `scores`."""
        assert self._prompt_logprobs and self.options.prompt_logprobs is not None
        for row in range(rows):
            token = self.tokens[-self.unscored]
            count = self.options.prompt_logprobs
            self._prompt_logprobs.append(token_logprob(scores, row, token, count) if token >= 0 else None)
            self.unscored -= 1
        self._pass_over_image()
        if not self.unscored and not self.room:
            self.finish_reason = "length"
            self._first_at = self._last_at = time.perf_counter()

    def _pass_over_image(self) -> None:
        """Give None as the log probability of each next prompt token after an image's row, which predicts no token."""
        while self._prompt_logprobs and self.unscored and self.tokens[-self.unscored - 1] < 0:
            self._prompt_logprobs.append(None)
            self.unscored -= 1

    def append(self, token: int, scores: Scores, row: int) -> None:
        """Commit the token that the target scored in `row`."""
        self.tokens.append(token)
        if self.images:
            self.text_tokens.append(token)
        self.new_tokens += 1
        self.room -= 1
        grammar = self.sampler.grammar
        ended = token in self.end_tokens
        is_cut = bool(ended and grammar and not grammar.is_complete)  # by one of `stop_token_ids`
        self.sampler.commit(token)
        if self.options.logprobs is not None:
            self._unsent_logprobs.append(token_logprob(scores, row, token, self.options.logprobs))
        if self.prediction:
            self.prediction.commit(token)
        if ended:
            self._spell_up_to(len(self.tokens) - 1)
            self._text.push_end_token()
            self._spelled += 1
        elif self.options.stop or not self.room or grammar:  # the text may end here
            self.spell()
            is_cut = bool(grammar and self._text.stopped_by and (self._is_constrained or not grammar.is_complete))
        stopped = ended or self._text.stopped_by or (grammar and grammar.is_over)
        if stopped or not self.room:
            self.finish_reason = "stop" if stopped and not is_cut else "length"
            self._text.finish()
        self._last_at = time.perf_counter()
        if self.new_tokens == 1:
            self._first_at = self._last_at

    def spell(self) -> None:
        """Decode the tokens that are not yet in the request's text.

        `append` leaves that for later, unless the text may end the request.
        """
        self._spell_up_to(len(self.tokens))

    def _spell_up_to(self, end: int) -> None:
        for token in self.tokens[self._spelled : end]:
            self._spelled += 1
            self._text.push(token, may_stop=self._spelled - self.prompt_tokens > self.options.min_tokens)

    def take_chunk(self) -> Chunk:
        """Everything added since the last chunk."""
        self.spell()
        reasoning, text = self._text.take()
        chunk = Chunk(
            text=text,
            token_ids=self.tokens[self._unsent_from :],
            logprobs=None if self.options.logprobs is None else self._take_logprobs(),
            finish_reason=self.finish_reason,
            stats=self.stats() if self.finish_reason else None,
            reasoning=reasoning if self.options.separate_reasoning else "",
            prompt_logprobs=self._prompt_logprobs,
            stop_string=self._text.stopped_by,
        )
        self._unsent_from = len(self.tokens)
        self._prompt_logprobs = None
        return chunk

    def _take_logprobs(self) -> list[TokenLogprob]:
        taken = self._text.locate(self._unsent_logprobs) if self._locates_logprobs else self._unsent_logprobs
        if taken is None:
            return []
        self._unsent_logprobs = []
        return taken

    def result(self, whole: Chunk) -> Result:
        """The result, from the one chunk of a call that was not streamed."""
        return Result(
            text=whole.text,
            token_ids=whole.token_ids,
            finish_reason=whole.finish_reason or "length",
            logprobs=whole.logprobs,
            stats=self.stats(),
            reasoning=whole.reasoning,
            prompt_logprobs=whole.prompt_logprobs,
        )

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
            reasoning_tokens=self._text.reasoning_tokens,
            accepted_prediction_tokens=self.prediction.accepted if self.prediction else 0,
            rejected_prediction_tokens=self.prediction.rejected if self.prediction else 0,
        )


def _ban_rules(bundles: BanRules | None, options: Options) -> BanRules | None:
    if not options.min_tokens:
        return bundles
    return msgspec.structs.replace(bundles or BanRules(), min_new_tokens=options.min_tokens)
