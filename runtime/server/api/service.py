"""What a route is given to read a request with, and what it makes of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...decoding.call import CheckedCall
from ...pipeline import Pipeline
from ...request_builder import Call
from ...text.prompt_limits import Check, always_wanted
from .body import GeneratingBody
from .framing import Framer
from .reply import Reply


class Service(NamedTuple):
    name: str  # the model's
    pipeline: Pipeline
    framer: Framer
    separates_reasoning: bool  # in every chat
    api_key: str | None = None  # that the request bears

    def bytes_of(self, token: int) -> bytes:
        return self.pipeline.builder.grammars.bytes_of(token)

    def spell(self, tokens: Sequence[int]) -> str:
        return self.pipeline.tokenizer.spell(tokens)

    def tokenize(self, call: Call, check: Check = always_wanted) -> list[int]:
        return self.pipeline.builder.tokenize(call.prompts[0], call.options, check)


class Job(NamedTuple):
    call: Call
    reply: Callable[[Sequence[CheckedCall]], Reply]  # given the call by prompt, once that is checked
    body: GeneratingBody
    transcripts: Callable[[], Sequence[str]]  # by prompt: see `Turn`
    n: int = 1

    def call_by(self, api_key: str | None) -> Call:
        """With its scope. A client that gives neither a key nor a salt is anonymous, whatever it calls itself."""
        call = self.call._replace(client=(api_key, self.body.names))
        is_anonymous = api_key is None and self.body.cache_salt is None
        return call._replace(transcripts=self.transcripts()) if is_anonymous else call
