"""The exceptions that callers catch, and the remedies for a missing package or driver."""

import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ONNXRUNTIME_EXTRAS = ("cpu", "cuda", "webgpu")
_ONNXRUNTIME_PYTHON = (3, 11)  # the oldest that onnxruntime 1.32 has wheels for
# Characters that drive a terminal, end a line or reorder one. Tabs and line feeds do no harm.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NO_MEMORY = re.compile(r"out.?of.?(device.?)?memory|failed to allocate|alloc_failed|bad.alloc", re.IGNORECASE)


def visible(text: str) -> str:
    """Returns `text` with its control characters written as escapes, so that it is safe to show."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class ForedraftError(Exception):
    """A failure that the caller can put right. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        return visible(super().__str__())  # it may quote a checkpoint, a model or a client


class QueueFullError(ForedraftError):
    """Too many requests are waiting. The same call may succeed later.

    `limit` is how many may run and wait together.
    """

    def __init__(self, message: str, limit: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit


class SchemaError(ForedraftError):
    """A schema, a `regex` or `choices` can't be used. That may show only as the output is generated."""


class OptionError(ForedraftError):
    """An option has a value that can't be used."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option

    def __reduce__(self) -> tuple[type["OptionError"], tuple[str, ...]]:
        return OptionError, (self.option, *self.args)


class ContextError(ForedraftError):
    """The prompt is too long for the `context`. The message quotes none of it.

    `prompt_tokens` is an estimate for a prompt that is far too long, and None past a limit on characters or images.
    """

    def __init__(self, message: str, prompt_tokens: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context


class TemplateError(ForedraftError):
    """The chat template can't render these messages."""


class ClosedError(ForedraftError):
    """The generator is closed or draining, and takes no more calls."""


def gguf_refusal(source: object) -> ForedraftError:
    return ForedraftError(
        f"{source} is in llama.cpp's GGUF format, which is not read. Name the checkpoint that it was made from (its "
        "model card says which), or an AWQ or GPTQ copy of that: `foredraft export MODEL --precision int4 -o BUNDLE`."
    )


def is_jetson() -> bool:
    """True on a Jetson, in a container too. pyproject.toml's markers make the same test."""
    return "tegra" in platform.release()


def install_hint(extra: str) -> str:
    """The remedy for a missing optional dependency, as far as this machine and this Python can install it."""
    if extra in _ONNXRUNTIME_EXTRAS and sys.version_info < _ONNXRUNTIME_PYTHON:
        return (
            f"The `{extra}` extra needs Python 3.11 or later, as onnxruntime 1.32 does, so make an environment with "
            "that. On JetPack 6, whose Python is 3.10, use `--backend tensorrt-legacy` instead: it needs no "
            "onnxruntime."
        )
    if extra.startswith("tensorrt") and is_jetson():
        return (
            "A Jetson's TensorRT comes with JetPack (`sudo apt install nvidia-jetpack`), for the system's Python only. "
            "Make the environment with `/usr/bin/python3 -m venv --system-site-packages`, and in a checkout of "
            'Foredraft run `pip install --upgrade pip` and then `pip install ".[tensorrt]"`.'
        )
    return f'Install the `{extra}` extra: run `pip install ".[{extra}]"` in a checkout of Foredraft.'


def memory_hint(said: str) -> str | None:
    """Returns the remedy for a lack of memory if `said`, a library's error message, reports one, and else None."""
    if not _NO_MEMORY.search(said):
        return None
    return "Free some memory, lower `max_batch`, or export again with a smaller `--context` or `--precision`."


def driver_hint() -> str:
    """The remedy where CUDA doesn't start."""
    if is_jetson():
        return (
            "Check that JetPack is installed (`sudo apt install nvidia-jetpack`), that this user is in the `video` and "
            "`render` groups, and that a container was started with `--runtime nvidia`."
        )
    return (
        "Install NVIDIA's driver and check that `nvidia-smi` lists the GPU, or run a full bundle with `--backend cpu`."
    )


@contextmanager
def importing(extra: str, need: str) -> Iterator[None]:
    """Turns an ImportError in the body into a ForedraftError that says how to install `extra`.

    `need` starts the message, and says what needs which package.
    """
    try:
        yield
    except ImportError as error:
        raise ForedraftError(f"{need} ({error}). {install_hint(extra)}") from None
