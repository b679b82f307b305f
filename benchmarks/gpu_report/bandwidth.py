"""A GPU's memory bandwidth, measured, and the bytes that a pass can't avoid reading."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from foredraft.engines import cuda
from foredraft.engines.ort import providers
from foredraft.engines.registry import BACKENDS

# Of a buffer. A copy touches two, which no GPU's cache holds. WebGPU promises bindings of only 128 MiB.
_CUDA_BYTES = 512 << 20
_WEBGPU_BYTES = 120 << 20
_SIMULATED_BYTES = 4 << 20
_COPIES = 16
_TRIES = 5
_LOOK_UPS = ("Gather", "Norm", "RotaryEmbedding", "GroupQueryAttention")  # the last two, in tables of angles


def measure_bandwidth(backend: str, simulated: bool) -> float:
    """Bytes a second that a copy within the device reads and writes together, at best."""
    if BACKENDS[backend].needs_nvidia:
        size, time_copy = _CUDA_BYTES, _time_cuda_copy
    else:
        size, time_copy = _WEBGPU_BYTES, _time_webgpu_copy
    if simulated:
        size = _SIMULATED_BYTES
    return 2 * size / time_copy(size)


def weight_bytes(graph_file: Path) -> int:
    """The weights that every pass reads whole: all but the tables that it only looks rows up in."""
    graph = onnx.load(graph_file, load_external_data=False).graph
    read = {name for node in graph.node if not node.op_type.startswith(_LOOK_UPS) for name in node.input}
    stored = (entry for tensor in graph.initializer if tensor.name in read for entry in tensor.external_data)
    return sum(int(entry.value) for entry in stored if entry.key == "length")


def _time_cuda_copy(size: int) -> float:
    with closing(cuda.Device()) as device, device:
        source = device.allocate(size)
        place = device.allocate(size)

        def copy() -> None:
            for _ in range(_COPIES):
                device.copy(place, source, size)
            device.synchronize()

        return _fastest(copy) / _COPIES


def _time_webgpu_copy(size: int) -> float:
    """The difference between a long chain of negations and a short one, which leaves out a run's fixed cost."""
    difference = _time_negations(size, 1 + _COPIES) - _time_negations(size, 1)
    if difference <= 0:
        raise RuntimeError("The times were too uneven. Is something else using the GPU?")
    return difference / _COPIES


def _time_negations(size: int, count: int) -> float:
    nodes = [helper.make_node("Expand", ["x", "shape"], ["0"])]
    nodes += [helper.make_node("Neg", [str(index)], [str(index + 1)]) for index in range(count)]
    nodes.append(helper.make_node("Slice", [str(count), "zero", "one"], ["y"]))
    constants = {"shape": size // 4, "zero": 0, "one": 1}
    graph = helper.make_graph(
        nodes,
        "negations",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1])],
        [helper.make_tensor(name, TensorProto.INT64, [1], [value]) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    onnxruntime = providers.import_onnxruntime("webgpu")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([providers.webgpu_device()], {})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return _fastest(lambda: session.run(None, {"x": np.ones(1, np.float32)}))


def _fastest(call: Callable[[], object]) -> float:
    """Seconds."""
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)
