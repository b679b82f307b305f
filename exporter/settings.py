"""What to export. Importable without the `export` extra."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

EXPORT_BACKENDS = ("cpu",)
PRECISIONS = ("fp32", "int8", "int4")
DEFAULT_CONTEXT = 4096

# Called with the name of a stage. Its context yields a function that takes the share done, 0 to 1.
Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]


def no_progress(stage: str) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda share: None)


@dataclass(frozen=True)
class ExportSettings:
    target: str  # a checkpoint folder or a Hugging Face id
    draft: str | None = None
    backend: str = "cpu"
    precision: str = "int8"
    draft_precision: str | None = None  # default: the target's
    context: int | None = None  # default: the model's or DEFAULT_CONTEXT, whichever is less
