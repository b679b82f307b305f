"""`/tokenize` and `/detokenize`, with vLLM's fields, and the routes that count a request's tokens."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from ...text.prompt_limits import Check, PromptLimits
from ...text.prompts import checked_ids
from ..errors import ApiError
from .body import Body, read_body
from .chat import ChatBody
from .reply import Json
from .service import Job, Service


class _TokenizeBody(ChatBody, kw_only=True):
    """The body of `/tokenize`: a `prompt`, or `messages` with any other fields of a chat request."""

    messages: tuple[dict[str, Any], ...] = ()
    prompt: str | None = None
    add_special_tokens: bool = True  # applies only to `prompt`


class _DetokenizeBody(Body, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0)]]


def tokenize(data: bytes, service: Service, check: Check) -> Json:
    body = read_body(data, _TokenizeBody)
    pipeline = service.pipeline
    context = pipeline.limits.context
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "Give either prompt or messages.", "prompt")
    if body.prompt is None:
        call = service.framer.frame(
            body.conversation, {"allow_special_tokens": body.allow_special_tokens, "cache_salt": body.cache_salt}
        )
        ids = service.tokenize(call, body, check)
    else:
        PromptLimits(context).check_characters(len(body.prompt))
        ids = pipeline.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    return {"count": len(ids), "max_model_len": context, "tokens": ids}


def count_tokens(
    read: Callable[[bytes, Service], Job], head: Json, data: bytes, service: Service, check: Check
) -> Json:
    """Count the tokens of the prompt that a generating route would make of the body `data`.

    `read` is that route's reader. The answer has the fields of `head`, and `input_tokens`.
    """
    job = read(data, service)
    return head | {"input_tokens": len(service.tokenize(job.call, job.body, check))}


def detokenize(data: bytes, service: Service, check: Check) -> Json:
    ids = read_body(data, _DetokenizeBody).tokens
    limits = service.pipeline.limits
    PromptLimits(limits.context).check_ids(len(ids))
    return {"prompt": service.spell(checked_ids(ids, limits.vocabulary) if ids else [])}
