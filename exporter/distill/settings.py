"""What to distill. Importable without the `distill` extra."""

from dataclasses import dataclass
from pathlib import Path

KINDS = ("eagle3", "medusa")


@dataclass(frozen=True)
class DistillSettings:
    target: str  # a checkpoint folder or a Hugging Face id
    prompts: Path | None = None  # default: the target writes its own
    kind: str = "eagle3"
    minutes: float = 60.0  # of answering and training, over all the runs that it takes
    disk: int = 8 * 10**9  # bytes, for the target's hidden states
    max_tokens: int = 192  # of an answer
    raw: bool = False
    system: str | None = None
    revision: str | None = None
    adapter: str | None = None  # a LoRA adapter for the target
