"""Failures in OpenAI's shape and in Anthropic's, each with a cause that can be logged."""

from ...errors import (
    ClosedError,
    ContextError,
    ForedraftError,
    OptionError,
    QueueFullError,
    SchemaError,
    TemplateError,
)

GONE = 499  # the status by which the log and the metrics know a client that left

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_KINDS |= {500: "api_error", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, cause: str | None = None
    ) -> None:
        """`message` goes to the client. If it may quote the request, give a `cause` that doesn't, for the log."""
        super().__init__(message)
        self.status = status
        self.cause = cause or message
        self.for_anthropic = message
        self.unexpected: Exception | None = None
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.details = {"message": message, "type": kind, "param": param, "code": code}

    @property
    def body(self) -> dict[str, object]:
        return {"error": self.details}

    @property
    def anthropic_body(self) -> dict[str, object]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.for_anthropic}}


def refusal(error: ForedraftError) -> ApiError:
    """Convert an error that came up while a request was prepared, and so is the client's, to an `ApiError`."""
    message = str(error)
    if isinstance(error, ContextError):  # LangChain knows it by these first words, and not by its code
        failure = ApiError(400, f"The prompt is too long. {message}", code="context_length_exceeded")
        if error.prompt_tokens and error.context:  # Claude Code reads these, to compact the conversation by enough
            counts = f"{error.prompt_tokens} tokens > {error.context - 1} maximum"
            failure.for_anthropic = f"prompt is too long: {counts}. {message}"
        return failure
    if isinstance(error, OptionError):
        return ApiError(400, message, error.option, cause=f"The value of {error.option} can't be used.")
    if isinstance(error, TemplateError):
        return ApiError(400, message, cause="The chat template can't render the messages.")
    if isinstance(error, SchemaError | ClosedError):
        return as_api_error(error)
    return ApiError(400, message, cause="The prompt or the messages can't be encoded.")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SchemaError):
        return ApiError(400, str(error), cause="A schema, a regex or the choices can't be enforced.")
    if isinstance(error, ClosedError):
        return ApiError(503, "The server is shutting down. Try again once it is back.")
    if isinstance(error, QueueFullError):
        return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")
    if isinstance(error, ForedraftError):
        return ApiError(500, str(error))
    message = "The request failed inside the server, whose log has the cause. Try it again."
    failure = ApiError(500, message, cause=f"An unexpected {type(error).__name__}.")
    failure.unexpected = error
    return failure
