"""A CUDA driver and a TensorRT whose every call returns at once, and which need no onnxruntime."""

import sys
import types
from pathlib import Path
from unittest import mock

from cuda.bindings import driver

from foredraft.engines.bundle.memory_plan import Counted
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.gpu.trial_results import Timing, Trial
from foredraft.engines.trt.library import Target
from foredraft.engines.trt.store import EngineStore, find_site
from foredraft.engines.trt.trial.results import save_trial

CONTEXT_METHODS = (
    "set_optimization_profile_async",
    "set_device_memory",
    "set_input_shape",
    "set_tensor_address",
    "execute_async_v3",
)


def install() -> None:
    def returning(*values):
        result = (driver.CUresult.CUDA_SUCCESS, *values)
        return lambda *arguments: result

    for name in [name for name in vars(driver) if name.startswith("cu")]:
        setattr(driver, name, returning(0))
    driver.cuInit, driver.cuDeviceGetName, driver.cuMemGetInfo = returning(), returning(b"none"), returning(1 << 40, 0)
    driver.cuGraphGetNodes = returning([], 0)
    module = mock.MagicMock(__version__="11.0", ILogger=object)
    module.Runtime().deserialize_cuda_engine().num_io_tensors = 0
    module.Runtime().deserialize_cuda_engine().create_execution_context = lambda strategy: types.SimpleNamespace(
        **dict.fromkeys(CONTEXT_METHODS, lambda *arguments: True)
    )
    sys.modules.update({"tensorrt": module, "tensorrt_rtx": None})


def add_engines(bundle: str | Path) -> None:
    store = EngineStore(open_bundle(Path(bundle)))
    store.prepare()
    for role in ("target", "draft"):
        record = store.add(role, Target("tensorrt", "11.0", (0,), "none"), "read-only", b"no engine", Counted())
        save_trial(find_site(store.bundle), record, Trial("passed", "", (Timing(1, 16, 128, 1.0),)))
