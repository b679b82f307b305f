"""What to export. Importable without the `export` extra."""

from dataclasses import dataclass

PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
# The precisions that each backend has kernels for.
EXPORT_BACKENDS = {
    "cpu": ("fp32", "int8", "int4"),
    "cuda": PRECISIONS,
    "tensorrt": PRECISIONS,
    "tensorrt-legacy": PRECISIONS,
    "webgpu": ("fp32", "fp16", "int8", "int4"),
}
DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class ExportSettings:
    target: str  # a checkpoint folder or a Hugging Face id
    draft: str | None = None
    backend: str = "cpu"
    precision: str = "int8"
    draft_precision: str | None = None  # default: the target's
    context: int | None = None  # default: the model's or DEFAULT_CONTEXT, whichever is less
