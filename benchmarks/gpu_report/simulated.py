"""The tests' stand-ins in the place of an NVIDIA GPU, so that the report's own code runs where there is none."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from foredraft.runtime.diagnostics.verify import distribution

from .findings import LeftOutError
from .settings import CHECKOUT, Settings

_SAMPLES = 200  # for `verify`, which says how many it drew


@contextmanager
def simulating(settings: Settings, backend: str) -> Iterator[None]:
    distribution.SAMPLES = _SAMPLES
    if backend == "webgpu":  # onnxruntime takes the software adapter by itself
        yield
        return
    if not all(map(find_spec, ("pytest", "tensorrt_rtx", "onnxruntime"))):
        raise LeftOutError("The stand-ins need the environment that `make test` builds.")

    sys.path.append(str(CHECKOUT / "tests" / "support"))
    import pytest

    from stand_in_cuda_provider import StandInCudaProvider
    from stand_in_driver import StandInDriver
    from stand_in_tensorrt import StandInTensorRt
    from stand_in_trials import try_in_children

    with pytest.MonkeyPatch.context() as patch:
        if backend == "cuda":
            StandInCudaProvider(patch)
        else:
            world = StandInTensorRt(
                patch, StandInDriver(patch), classic="10.3.0" if backend == "tensorrt-legacy" else None
            )
            try_in_children(patch, world, settings.scratch / f"{backend}.engines")
        yield
