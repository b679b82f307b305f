"""What to export. Importable without the `export` extra."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..engines.registry import BACKENDS, find_backend
from ..errors import ForedraftError

EXPORT_BACKENDS = {name: kind.precisions for name, kind in BACKENDS.items()}
DEFAULT_CONTEXT = 4096
NO_DRAFT = "none"
OWN_DRAFT = "mtp"  # the head that the target's checkpoint holds
DEFAULT_DRAFT_VOCABULARY = 32768


@dataclass(frozen=True)
class ExportSettings:
    target: str  # a checkpoint folder or a Hugging Face id
    draft: str | None = None  # a folder, an id, NO_DRAFT or OWN_DRAFT. Default: the target's own head, if any
    backend: str = "cpu"
    precision: str | None = None  # default: see `native_precision`
    draft_precision: str | None = None
    context: int | None = None  # default: the model's or DEFAULT_CONTEXT, whichever is less
    draft_vocabulary: int = DEFAULT_DRAFT_VOCABULARY  # how many of the likeliest tokens the draft can guess
    via: str | None = None  # "optimum"
    revision: str | None = None
    draft_revision: str | None = None
    adapter: str | None = None  # a LoRA adapter for the target: a folder or a Hugging Face id
    label: str | None = None
    ignore_generation_config: bool = False
    text_only: bool = False  # leave the target's image encoder out
    image_tokens: int | None = None  # the most that one image takes
    warm: bool = True  # have the target write some text, which `recycle` then starts from
    floats_from_spread: float = math.inf  # see `Plan`. `export` lowers it for a target that is wrong in its precision
    taps: tuple[int, ...] = ()  # hidden states that a target with no draft keeps, for `distill`: see `Tap`

    @property
    def draft_keyword(self) -> str | None:
        """NO_DRAFT or OWN_DRAFT if `draft` is that keyword, or else None. A checkpoint folder of that name wins."""
        is_keyword = self.draft in (NO_DRAFT, OWN_DRAFT) and not Path(str(self.draft), "config.json").is_file()
        return self.draft if is_keyword else None

    def native_precision(self, role: str, own: str | None = None) -> str:
        """Returns the precision for a native model in `role`: the one that was asked for, or else a default.

        `own` is a pre-quantized checkpoint's precision. On a CPU, a quantized target's draft defaults to int4, since a
        draft takes as long as reading its weights does, and a rougher guess harms no output.
        """
        kind = find_backend(self.backend)
        own = None if own in kind.slow_precisions else own
        if role == "target":
            return self.precision or own or kind.default_precision
        if chosen := self.draft_precision or own:
            return chosen
        target = self.precision or kind.default_precision
        return "int4" if target.startswith("int") and kind.on_host else target

    def checked_precision(self, role: str, own: str | None = None) -> str:
        precision = self.native_precision(role, own)
        offered = EXPORT_BACKENDS[self.backend]
        if precision not in offered:
            others = [name for name, precisions in EXPORT_BACKENDS.items() if precision in precisions]
            raise ForedraftError(
                f"The {self.backend} backend has no {precision} kernels. Choose one of {', '.join(offered)}, or "
                f"export for another `--backend`: {', '.join(others)}."
            )
        return precision
