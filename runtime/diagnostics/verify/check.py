"""The outcome of one check, and how much of a difference rounding may explain."""

from typing import Literal

import msgspec

from ....engines.bundle.manifest import Graph

Status = Literal["passed", "failed", "skipped"]


class Difference(msgspec.Struct, frozen=True):
    """The first token at which an answer left that of plain decoding."""

    task: str
    position: int  # among the new tokens, from 0
    expected_id: int
    expected: str
    found_id: int
    found: str
    origin: str  # of the token found
    margin: float  # by which plain decoding preferred its token, in logits
    tie: bool


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Status
    detail: str
    cause: str | None = None  # of a failure, with its remedy
    figures: dict[str, float] = {}
    differences: list[Difference] = []

    @classmethod
    def judged(cls, name: str, passed: bool, detail: str, cause: str, **figures: float) -> "Check":
        return cls(name, "passed", detail, None, figures) if passed else cls(name, "failed", detail, cause, figures)


def float_type(graph: Graph) -> str:
    """Return the precision that a graph computes in. On a GPU, quantized weights have float16 activations."""
    if graph.precision.startswith("int") and not graph.quantizes_activations:
        return "fp16"
    return graph.precision


def tie_margin(graph: Graph) -> float:
    """Return how far, in logits, the shape of a pass may move two likely tokens against each other."""
    if graph.keeps_bits:
        return 0.0
    if graph.precision == "fp32" and graph.geometry.in_cpu_dialect:
        return 0.002  # a tree's rows are summed in another order
    return {"fp32": 0.05, "fp16": 0.25, "bf16": 1.0}[float_type(graph)]  # a GPU may multiply float32 as TF32


def why_inexact(graph: Graph) -> str | None:
    """Say why a graph's logits on `cuda` may depend on the shape of a pass, or return None if they don't."""
    paging = graph.geometry.paging
    if paging is None:
        return "It runs on onnxruntime's standard operators, whose rounding depends on the shape of a pass."
    if paging.inexact:
        return f"Foredraft's kernels leave these to onnxruntime, whose rounding may vary: {', '.join(paging.inexact)}."
    return None
