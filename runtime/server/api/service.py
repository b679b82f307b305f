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
    separates_reasoning: bool  # whether every chat's reasoning is kept out of its content
    api_key: str | None = None  # the key that the request carries

    def bytes_of(self, token: int) -> bytes:
        return self.pipeline.builder.grammars.bytes_of(token)

    def spell(self, tokens: Sequence[int]) -> str:
        return self.pipeline.tokenizer.spell(tokens)

    def scoped(self, call: Call, body: GeneratingBody) -> Call:
        """Return `call` marked with its client's identity, which decides whose cached prefixes it may reuse.

        A client that gives neither an API key nor a salt is anonymous, whatever it calls itself.
        """
        is_anonymous = self.api_key is None and body.cache_salt is None
        return call._replace(client=(self.api_key, body.names), is_anonymous=is_anonymous)

    def tokenize(self, call: Call, body: GeneratingBody, check: Check = always_wanted) -> list[int]:
        return self.pipeline.builder.tokenize(self.scoped(call, body), check)


class Job(NamedTuple):
    call: Call
    reply: Callable[[Sequence[CheckedCall]], Reply]  # makes the reply, given each prompt's checked call
    body: GeneratingBody
    transcripts: Callable[[], Sequence[str]]  # makes each prompt's transcript: see `Turn`
    n: int = 1

    def scoped_call(self, service: Service) -> Call:
        call = service.scoped(self.call, self.body)
        return call._replace(transcripts=self.transcripts()) if call.is_anonymous else call
