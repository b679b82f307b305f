"""Each backend's choice of ONNX operators for the same layers: one row each in `DIALECTS`."""

from ..graph.dialect import Dialect
from .cpu.dialect import CpuDialect
from .cpu.noncausal import CpuNoncausalDialect
from .cuda.dialect import CudaDialect
from .tensorrt import LegacyTensorRtDialect, TensorRtDialect

DIALECTS: dict[str, type[Dialect]] = {
    "cpu": CpuDialect,
    "cuda": CudaDialect,
    "tensorrt": TensorRtDialect,
    "tensorrt-legacy": LegacyTensorRtDialect,
    "webgpu": CudaDialect,
}
# For a head whose attention is not causal.
NONCAUSAL_DIALECTS: dict[str, type[Dialect]] = DIALECTS | {"cpu": CpuNoncausalDialect}
