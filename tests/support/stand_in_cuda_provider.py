"""onnxruntime's CUDA provider, played by its CPU provider under the rules that CUDA's source gives for capture.

- A session that captures refuses a graph that copies between host and device.
- A captured run takes device buffers only. Its first call runs three times.
- A replay uses the addresses and shapes of the capture, whatever is bound by then.
- A graph belongs to the thread that captured it.
- With tensor cores, a quantized product whose inputs are no multiple of 64 fails from 16 rows on, as on an H100.
- Attention takes a workspace from an arena, which adds a region for each request that fits no other.
- A session on the caller's stream only queues its work, and takes device buffers only.

It shows that the backend keeps those rules. It says nothing of onnxruntime's CUDA kernels. Foredraft's own are run from
their source: see stand_in_kernels.py.
"""

import ctypes
import math
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.cuda_kernels import hosting
from foredraft.engines.paged import trial
from stand_in_driver import StandInDriver
from stand_in_kernels import compile_for_the_host

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# The inputs that CUDA's kernels read on the host.
HOST_INPUTS = {
    "GroupQueryAttention": {6},
    "Pad": {1, 2, 3},
    "Range": {0, 1, 2},
    "Slice": {1, 2, 3, 4},
} | {
    name: {1}
    for name in ("Expand", "ReduceMax", "ReduceMean", "ReduceSum", "Reshape", "Split", "Squeeze", "TopK", "Unsqueeze")
}
Session = onnxruntime.InferenceSession


def host_copies(graph):
    """The tensors that CUDA would copy to or from the host. A node on nothing but shapes and constants runs there."""
    constants = {tensor.name for tensor in graph.initializer} | {""}
    on_host, copied = set(), set()
    for node in graph.node:
        given = {index: name for index, name in enumerate(node.input) if name not in constants}
        wanted = HOST_INPUTS.get(node.op_type, set())
        if node.op_type == "Shape" or (given and on_host.issuperset(given.values()) and wanted.isdisjoint(given)):
            on_host.update(node.output)
        else:
            copied.update(name for index, name in given.items() if (name in on_host) != (index in wanted))
    return copied


def for_the_cpu(model):
    """Spells out, as their schemas describe them, the two fusions for which only CUDA has kernels."""
    graph, nodes = model.graph, []
    sizes = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}

    def add(kind, *inputs, outputs=1, **attributes):
        names = [f"spelled.{len(nodes)}.{index}" for index in range(outputs)]
        nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def integers(*values):
        return add("Constant", value_ints=values)

    for node in graph.node:
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "SwiGLU":
            assert len(node.input) == 1 and not settings
            gate, up = add("Split", node.input[0], outputs=2, num_outputs=2, axis=-1)
            node = helper.make_node("Mul", [add("Mul", gate, add("Sigmoid", gate)), up], node.output)
        elif node.op_type == "GroupQueryAttention" and node.input[14]:
            size, heads, kv_heads = sizes[node.input[14]], settings["num_heads"], settings["kv_num_heads"]
            x = add("Reshape", node.input[0], integers(0, 0, -1, size))
            parts = add("Split", x, integers(heads, kv_heads, kv_heads), outputs=3, axis=2)
            for index in (0, 1):
                weight, node.input[14 + index] = node.input[14 + index], ""
                parts[index] = add("RMSNormalization", parts[index], weight, epsilon=settings["qk_norm_epsilon"])
            node.input[0] = add("Reshape", add("Concat", *parts, axis=2), integers(0, 0, -1))
        nodes.append(node)
    rewritten = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    return helper.make_model(rewritten, opset_imports=model.opset_import, ir_version=model.ir_version)


def _attributes(model, kind, name):
    return [helper.get_node_attr_value(node, name) for node in model.graph.node if node.op_type == kind]


class Bound(NamedTuple):
    element_type: object
    shape: tuple
    address: int
    kept: object = None  # what owns the memory, where a real binding would keep it alive


class StandInCudaProvider:
    def __init__(self, monkeypatch):
        self.buffers = weakref.WeakSet()  # on the device
        self.sessions = []
        self.failing = None  # "load" or "capture"
        self.error = None  # what every run raises
        self.runs_trials, self.trials = False, 0
        self.driver = StandInDriver(monkeypatch)
        create = onnxruntime.OrtValue.ortvalue_from_shape_and_type

        def allocate(shape, element_type, device):
            assert device == "cuda"
            buffer = create(shape, element_type, "cpu")
            ctypes.memset(buffer.data_ptr(), 0xFF, buffer.tensor_size_in_bytes())  # NaN, or -1
            self.buffers.add(buffer)
            return buffer

        def open_session(path, options, providers, **keywords):
            if providers == ["CPUExecutionProvider"] or providers is None:
                return Session(path, options, providers=providers, **keywords)
            if isinstance(path, bytes):
                return _SessionOnHostArrays(path, options, *providers[0])
            kind = _SessionOnStream if "user_compute_stream" in providers[0][1] else _Session
            self.sessions.append(kind(self, Path(path), options, *providers[0]))
            return self.sessions[-1]

        monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_shape_and_type", allocate)
        monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
        compile_for_the_host(monkeypatch)
        register = hosting.register
        monkeypatch.setattr(hosting, "register", lambda options, provider, **rest: register(options, CPU, **rest))
        monkeypatch.setattr(trial, "try_in_child", lambda folder: self.try_kernels(open_bundle(folder)))

    def try_kernels(self, bundle):
        """A child process would have none of the stand-ins. On the CPU a trial takes long, so most tests pass it by."""
        self.trials += 1
        return trial.try_kernels(bundle) if self.runs_trials else trial.Trial("passed", "it was not run")

    def holds(self, address):
        if any(0 <= address - first < len(block) for first, block in self.driver.device_blocks.items()):
            return True
        return any(0 <= address - buffer.data_ptr() < buffer.tensor_size_in_bytes() for buffer in self.buffers)

    def session(self, file):
        return next(session for session in reversed(self.sessions) if session.path.name == file)


class _Session:
    def __init__(self, world, path, options, provider, settings):
        assert provider == CUDA
        self.path, self.options, self.settings = path, options, settings
        self.graphs = {}  # by thread and id: what was bound
        self.runs = []  # of each call: its graph's id, and the shapes of its inputs
        self._world = world
        self._captures = settings["enable_cuda_graph"] == "1"
        self.regions = []  # of its arena, in bytes
        model = onnx.load(path)
        self._heads = max(_attributes(model, "GroupQueryAttention", "num_heads"), default=0)
        has_odd_product = any(inputs % 64 for inputs in _attributes(model, "MatMulNBits", "K"))
        self._lacks_tactic = has_odd_product and options.get_session_config_entry("ep.cuda.fpa_intb_gemm") == "1"
        if self._captures and (world.failing == "load" or host_copies(model.graph)):
            raise RuntimeError("The stand-in cannot use the graph capture that was asked for.")
        self._inner = Session(for_the_cpu(model).SerializeToString(), options, providers=["CPUExecutionProvider"])

    def get_providers(self):
        return [CUDA, "CPUExecutionProvider"]

    def io_binding(self):
        return _Binding(self._world)

    def run_with_iobinding(self, binding, options=None):
        graph_id = -1
        if self._captures:
            graph_id = int(options.get_run_config_entry("gpu_graph_id")) if options else 0
        self.runs.append((graph_id, {name: bound.shape for name, bound in binding.inputs.items()}))
        if self._world.error:
            raise RuntimeError(self._world.error)
        if mask := binding.inputs.get("mask"):
            if self._lacks_tactic and mask.shape[0] * mask.shape[2] >= 16:
                raise RuntimeError("No valid fpA_intB MatMulNBits tactic")
            if (workspace := 8 * self._heads * math.prod(mask.shape)) > max(self.regions, default=0):
                self.regions.append(workspace)
        if graph_id == -1:
            return self._run(binding.inputs, binding.outputs)
        key = (threading.current_thread(), graph_id)
        repeats = 1 if key in self.graphs else 3
        if repeats > 1 and self._world.failing == "capture":
            self._run(binding.inputs, binding.outputs)
            raise RuntimeError("CUDA failure 901: operation failed due to a previous error during capture")
        sides = [{name: bound._replace(kept=None) for name, bound in side.items()} for side in binding.sides]
        inputs, outputs = self.graphs.setdefault(key, sides)
        for name, bound in (inputs | outputs).items():
            assert self._world.holds(bound.address), f"{name} is on the host, or has been freed"
        for _ in range(repeats):
            self._run(inputs, outputs)

    def _run(self, inputs, outputs):
        binding = self._inner.io_binding()
        for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, bound in side.items():
                bind(name, "cpu", 0, bound.element_type, bound.shape, bound.address)
        self._inner.run_with_iobinding(binding)


class _SessionOnStream(_Session):
    def __init__(self, world, path, options, provider, settings):
        assert provider == CUDA
        self.path, self.settings, self._world = path, settings, world
        graph = onnx.load(path, load_external_data=False).graph
        self._copies = host_copies(graph)
        self._launches = sum(node.op_type not in ("Reshape", "Shape", "Squeeze", "Unsqueeze") for node in graph.node)
        self._inner = Session(path, options, providers=[CPU])

    def run_with_iobinding(self, binding, options):
        driver, program = self._world.driver, hosting._current.program
        assert options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
        assert not self._copies, "a copy between host and device can't be captured"
        if self._world.error:
            raise RuntimeError(self._world.error)
        inputs, outputs = map(dict, binding.sides)
        assert all(bound.kept is None for bound in inputs.values()), "an input is on the host"

        def run():
            with hosting.serving(program):
                self._run(inputs, outputs)

        driver.submit(int(self.settings["user_compute_stream"]), lambda: run, kernels=self._launches)


class _SessionOnHostArrays:
    """An image encoder's, which is never captured."""

    get_providers = _Session.get_providers

    def __init__(self, graph, options, provider, settings):
        assert (provider, settings["enable_cuda_graph"]) == (CUDA, "0")
        self.run = Session(graph, options, providers=[CPU]).run


class _Binding:
    def __init__(self, world):
        self.sides = self.inputs, self.outputs = {}, {}
        self._world = world

    def bind_ortvalue_input(self, name, value):
        self.inputs[name] = Bound(value.element_type(), tuple(value.shape()), value.data_ptr(), value)

    def bind_ortvalue_output(self, name, value):
        self.outputs[name] = Bound(value.element_type(), tuple(value.shape()), value.data_ptr(), value)

    def bind_cpu_input(self, name, array):
        """An input on the host is copied when it is bound."""
        array = array.copy()
        self.inputs[name] = Bound(array.dtype.type, array.shape, array.ctypes.data, array)

    def bind_input(self, name, device, index, element_type, shape, address):
        assert (device == "cuda") == self._world.holds(address)
        if device == "cuda":
            self.inputs[name] = Bound(element_type, tuple(shape), address)
        else:
            content = ctypes.string_at(address, math.prod(shape) * np.dtype(element_type).itemsize)
            self.bind_cpu_input(name, np.frombuffer(content, element_type).reshape(shape))

    def bind_output(self, name, device, index, element_type, shape, address):
        assert (device == "cuda") == self._world.holds(address)
        self.outputs[name] = Bound(element_type, tuple(shape), address)
