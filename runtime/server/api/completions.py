"""`/v1/completions`: continuing texts, and scoring them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from ...decoding.call import CheckedCall
from ...request_builder import Call
from ...results import Chunk, TokenLogprob
from ..errors import ApiError
from . import transcripts
from .body import Alternatives, Body, ChoicesBody, Unsupported, read_body
from .reply import ChoicesReply, Json
from .service import Job, Service

_DEFAULT_TOKENS = 16  # as OpenAI's
_MOST_ANSWERS = 1024  # prompts times `n`


class _TextBody(ChoicesBody, kw_only=True):
    unsupported: ClassVar = {**Body.unsupported, "suffix": Unsupported(("",))}

    prompt: str | list[Any]
    logprobs: Alternatives | None = None
    best_of: int | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, list) and self.prompt and all(isinstance(each, str | list) for each in self.prompt):
            return self.prompt
        return [self.prompt]


def read_completion(data: bytes, service: Service) -> Job:
    body = read_body(data, _TextBody)
    prompts = body.prompts
    if not all(isinstance(prompt, str) or all(type(item) is int for item in prompt) for prompt in prompts):
        raise ApiError(400, "prompt must be a text, a list of token ids, or a list of either.", "prompt")
    if len(prompts) * body.n > _MOST_ANSWERS:
        message = f"The request asks for {len(prompts) * body.n} answers, and the limit is {_MOST_ANSWERS}. Split it."
        raise ApiError(400, message, "prompt")
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of is not supported, other than equal to n. Ask for n, and choose.", "best_of")
    options = body.options(body.schema) | {
        "max_tokens": max(_DEFAULT_TOKENS, body.min_tokens or 0) if body.max_tokens is None else body.max_tokens,
        "logprobs": body.logprobs,
        "prompt_logprobs": body.logprobs if body.echo else None,
    }
    return Job(
        Call(prompts, options),
        lambda calls: _TextReply(service, body, calls),
        body,
        lambda: [*map(transcripts.of_prompt, prompts)],
        body.n,
    )


class _TextReply(ChoicesReply):
    _prefix = "cmpl"
    _objects = ("text_completion", "text_completion")

    def __init__(self, service: Service, body: _TextBody, calls: Sequence[CheckedCall]) -> None:
        super().__init__(service.name, service.bytes_of, body.n, body.wants_usage)
        self._spell = service.spell
        self._echoed = body.prompts if body.echo else None
        self._calls = calls
        self._prompts = body.prompts
        self._written: dict[int, str] = defaultdict(str)  # by choice, as in a transcript
        self._scored: dict[int, Sequence[TokenLogprob | None]] = {}  # by prompt, from its first choice
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the offset of its next token's text

    def _choice(self, index: int, chunk: Chunk, streamed: bool) -> Json:
        prompt, choice = divmod(index, self._n)
        if turn := self._calls[prompt].turn:
            is_text = isinstance(self._prompts[prompt], str)
            self._written[index] += chunk.text if is_text else transcripts.of_ids(chunk.token_ids)
            if chunk.finish_reason:
                turn.answers[choice] = self._written[index]
        echo = ""
        ids: list[int] = []
        scored: Sequence[TokenLogprob | None] = ()
        if self._echoed and index not in self._offsets:
            given = self._echoed[prompt]
            ids = self._calls[prompt].prompt.ids
            scored = self._scored.setdefault(prompt, chunk.prompt_logprobs or ())
            echo = given if isinstance(given, str) else self._spell(ids)
        self._offsets.setdefault(index, 0)
        logprobs = None
        if chunk.logprobs is not None:
            # The tokens may begin with what the echo lacks, such as a BOS.
            self._offsets[index] += len(echo) - sum(map(self._characters, ids))
            logprobs = self._logprobs(index, [*ids, *chunk.token_ids], [*scored, *chunk.logprobs])
        return {"text": echo + chunk.text, "logprobs": logprobs, "finish_reason": chunk.finish_reason}

    def _logprobs(self, index: int, ids: Sequence[int], entries: Sequence[TokenLogprob | None]) -> Json:
        offsets = []
        for token in ids:
            offsets.append(max(self._offsets[index], 0))
            self._offsets[index] += self._characters(token)
        return {
            "tokens": [self._text(token) for token in ids],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """Return one position's `top_logprobs` by token text. As in OpenAI's API, the chosen token is included.

        If two tokens have the same text, the likelier one is kept.
        """
        found: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            found.setdefault(self._text(token), logprob)
        return found

    def _characters(self, token: int) -> int:
        """Count the UTF-8 characters that begin in the token's bytes."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))
