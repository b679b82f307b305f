"""What `foredraft serve` was asked for, which each replica needs too."""

from dataclasses import dataclass, field
from pathlib import Path

from ..generator import Generator
from . import App, create_app
from .stderr_log import log_to_stderr

GRACE = 30  # seconds that requests get to finish, after SIGTERM or Ctrl-C


@dataclass(frozen=True)
class ServerSettings:
    bundle: Path
    host: str
    port: int
    api_keys: tuple[str, ...] = field(repr=False)
    name: str | None
    max_batch: int | None
    max_queue: int
    cache_tokens: int | None
    max_body: int | None
    backend: str | None
    threads: int | None
    context: int | None
    prompt_cache: Path | None
    prompt_cache_bytes: int | None
    separate_reasoning: bool
    cors_origins: tuple[str, ...]
    allowed_hosts: tuple[str, ...]
    log_level: str

    def load(self) -> Generator:
        return Generator(
            self.bundle,
            self.backend,
            self.threads,
            max_batch=self.max_batch,
            cache_tokens=self.cache_tokens,
            max_queue=self.max_queue,
            context=self.context,
            prompt_cache=self.prompt_cache,
            prompt_cache_bytes=self.prompt_cache_bytes,
        )

    def start_log(self) -> None:
        log_to_stderr(self.log_level)

    def app_for(self, generator: Generator) -> App:
        return create_app(
            generator,
            api_key=self.api_keys or None,
            name=self.name,
            max_body=self.max_body,
            separate_reasoning=self.separate_reasoning,
            cors_origins=self.cors_origins,
            allowed_hosts=[*self.allowed_hosts, *([] if ":" in self.host else filter(None, [self.host]))],
        )
