"""Whether a bundle would run on a GPU that is not in this machine, and what it needs there.

Each `for_` function answers for one backend. It raises ForedraftError, with the remedy, if the bundle would not run.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import ForedraftError
from .bundle.memory_plan import Counted
from .bundle.reader import Bundle
from .trt.library import CLASSIC, version_numbers
from .trt.store import EngineStore

_FOR_CUDA_12 = "525"  # the oldest branch of NVIDIA's driver that serves CUDA 12
_FOR_CUDA_13 = "580"
_CLASSIC_ON_CUDA_13 = (10, 13, 2)  # from this version on, `pip install tensorrt` brings the build for CUDA 13
_JETSONS = (87, 110)
# What onnxruntime-gpu 1.32 has kernels for, on Linux. Those for 80 also serve 86 and 89. A Jetson needs its own build.
_CUDA_KERNELS = (75, 80, 86, 89, 90, 120)
_OLDEST_WITH_BF16 = 80


class Needs(NamedTuple):
    oldest_driver: str | None = None  # None where the backend sets no limit
    software: str | None = None  # that must be installed in just this version
    counted: Mapping[str, Counted] = {}  # by role: the memory of the smallest engine that may serve


def for_cpu(bundle: Bundle, sm: int) -> Needs:
    """Always raises ForedraftError, with the remedy, since a `cpu` bundle uses no GPU."""
    raise ForedraftError(
        "The bundle was exported for cpu, so it uses no GPU. Leave out `--sm`, or export it for another `--backend`."
    )


def for_webgpu(bundle: Bundle, sm: int) -> Needs:
    return Needs()


def for_cuda(bundle: Bundle, sm: int) -> Needs:
    if sm not in _CUDA_KERNELS:
        raise ForedraftError(
            f"onnxruntime-gpu has no kernels for sm {sm}, only for {', '.join(map(str, _CUDA_KERNELS))}. Export the "
            "bundle for TensorRT, or run it with `--backend webgpu`."
        )
    if sm < _OLDEST_WITH_BF16 and any(graph.precision == "bf16" for graph in bundle.manifest.graphs.values()):
        raise ForedraftError(f"A GPU of sm {sm} has no bf16. Export the bundle again in another `--precision`.")
    return Needs(_FOR_CUDA_13)


def for_tensorrt(bundle: Bundle, sm: int) -> Needs:
    """Returns what the bundle needs on this GPU, with the newest TensorRT for which every model has an engine."""
    store = EngineStore(bundle)
    records = [record for record in store.records if sm in record.target.sm]
    for target in sorted(
        {record.target for record in records}, key=lambda each: version_numbers(each.version), reverse=True
    ):
        here = target.only([sm])
        if all(store.matching(role, here) for role in bundle.manifest.roles):
            engines = {
                role: min(store.candidates(role, here), key=lambda record: record.memory.total)
                for role in bundle.manifest.graphs
            }
            if not all(record.form for record in engines.values()):
                raise ForedraftError(
                    f"The engines for sm {sm} are an earlier release's, built with a flag that crashes TensorRT-RTX. "
                    f"To replace them, {store.how_to_build} with `--sm {sm}`."
                )
            is_older = target.library == CLASSIC and version_numbers(target.version) < _CLASSIC_ON_CUDA_13
            driver = "that of its JetPack" if sm in _JETSONS else _FOR_CUDA_12 if is_older else _FOR_CUDA_13
            return Needs(driver, str(here), {role: record.memory for role, record in engines.items()})
    command = store.build_command + " --force" * bundle.manifest.is_shipped
    built = sorted({number for record in store.records for number in record.target.sm})
    found = f" It has some for sm {', '.join(map(str, built))}." if built else ""
    raise ForedraftError(
        f"The bundle lacks engines for sm {sm}.{found} Run `{command}`: with `--sm {sm}` for an RTX "
        "card, and on the device itself for a Jetson or a data-center GPU."
    )
