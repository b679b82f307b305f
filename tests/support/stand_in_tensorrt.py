"""A stand-in for TensorRT's runtime, which executes an engine's ONNX graph on the addresses that it is given.

Engines are really compiled, by TensorRT-RTX's builder, which also gives the profiles, the aliased tensors and the
activation memory that are enforced here. The rules are those of NvInferRuntime.h and of NVIDIA's guide to CUDA graphs:
a refusal is logged and returned as False or None, and what is left undefined fails an assertion.

It also does what an H100 did: an engine that was built with REQUIRE_USER_ALLOCATION crashes in its first pass, and
TensorRT-RTX 1.7 builds for a GPU that it has no name for, and then refuses to load the engine.
"""

import hashlib
import itertools
import math
import pickle
import re
import sys
import types
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as real
from onnx.reference import ReferenceEvaluator

from foredraft.engines.trt.forms import IN_PLACE, READ_ONLY
from foredraft.engines.trt.library import RTX, Library
from stand_in_driver import GARBAGE

COMPILED = {}  # by the engine's digest
_BUILT = {}  # by all that the builder is given: the engine and its notes, since compiling takes seconds
_BUILDER = Library(RTX, real)  # the real builder keeps the first logger that it is given
_HANDED_ON = ("ILogger", "IProgressMonitor", "IAttentionInputLayer")  # classes that the caller uses as such


@dataclass
class Compiled:
    model: onnx.ModelProto = None
    profiles: list = field(default_factory=list)  # name -> (least, most)
    aliases: dict = field(default_factory=dict)  # output -> input
    activation_bytes: int = 0
    added: dict = field(default_factory=dict)  # outputs that were marked after parsing -> (shape, bytes an element)
    requires_user_allocation: bool = False

    @cached_property
    def form(self):
        return IN_PLACE if self.aliases else READ_ONLY

    @cached_property
    def types(self):
        tensors = [*self.model.graph.input, *self.model.graph.output]
        return {t.name: onnx.helper.tensor_dtype_to_np_dtype(t.type.tensor_type.elem_type) for t in tensors}

    @cached_property
    def evaluator(self):
        if any(dtype.name == "bfloat16" for dtype in self.types.values()):  # which onnxruntime's CPU lacks
            return ReferenceEvaluator(self.model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.model.SerializeToString(), options)


@dataclass(frozen=True)
class Quirks:
    """What a GPU does with engines. Each is a form, a number of rows, or both, as in ("in-place", 1)."""

    slow: tuple = ()  # such passes take five times as long
    wrong: tuple = ()  # such passes give each token the logit of the one before it
    crashing: tuple = ()
    survives_user_allocation: bool = False  # as TensorRT-RTX 1.7 may, which could not be tried
    compile_seconds: float = 0.0  # for each context whose shapes are compiled before it runs


def aliases_in(network):
    layers = (network.get_layer(index) for index in range(network.num_layers))
    updates = [layer for layer in layers if layer.type == real.LayerType.KV_CACHE_UPDATE]
    return {layer.get_output(0).name: layer.get_input(0).name for layer in updates}


class StandInTensorRt:
    """Becomes the only TensorRT that can be imported: `tensorrt_rtx`, or with a `classic` version, `tensorrt`."""

    def __init__(self, monkeypatch, driver, classic=None, version=None, quirks=None):
        self.driver, self.classic, self.version, self.quirks = driver, classic, version, quirks or Quirks()
        self.trials = []  # the engines that were tried
        self.shapes_run = []  # the requests and the rows of each pass
        self._folder = None
        self.touched = set()  # (class, member), as the real bindings name them
        self.calls = Counter()
        self.faults = set()  # (method, which call of it) that report a failure
        self.alive = Counter()
        self.capturable = True
        self.kernels_loaded, self.timings_loaded = [], []
        self.logger = None
        self._building = defaultdict(Compiled)
        members = {
            "Runtime": lambda logger: Runtime(self),
            "__version__": classic or version or real.__version__,
        }
        module = _Watched(self, types.SimpleNamespace(**vars(real) | members), "module")
        monkeypatch.setitem(sys.modules, "tensorrt" if classic else "tensorrt_rtx", module)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx" if classic else "tensorrt", None)

    @property
    def leaks(self):
        return [name for name, count in self.alive.items() if count] + self.driver.leaks

    @property
    def machine(self):
        """The arguments for another driver and TensorRT like these."""
        gpu = {name: getattr(self.driver, name) for name in ("name", "sm", "memory", "integrated")}
        return gpu, {"classic": self.classic, "version": self.version, "quirks": self.quirks}

    def share_engines(self, folder):
        """A stand-in runs only engines that it saw being built. Through this folder, those of other processes too."""
        self._folder = folder
        for digest in COMPILED:
            self._share(digest)

    def compiled(self, content):
        digest = hashlib.sha256(content).hexdigest()
        if digest not in COMPILED and self._folder and (self._folder / digest).exists():
            COMPILED[digest] = pickle.loads((self._folder / digest).read_bytes())
        return COMPILED.get(digest)

    @property
    def refuses_gpu(self):
        is_from_1_7 = tuple(map(int, (self.version or real.__version__).split(".")[:2])) >= (1, 7)
        return not self.classic and is_from_1_7 and self.driver.sm not in _BUILDER.named_targets

    def crash(self):
        raise AssertionError("an engine crashed the application's own process")

    def _share(self, digest):
        if self._folder and not (self._folder / digest).exists():
            (self._folder / digest).write_bytes(pickle.dumps(replace(COMPILED[digest])))  # without its session

    def refuse(self, message, result=False):
        self.logger.log(real.ILogger.ERROR, message)
        return result

    def call(self, owner, name, function, arguments):
        self.calls[name] += 1
        if name == "Runtime":
            self.logger = arguments[0]
        if (name, self.calls[name]) in self.faults:
            if name == "Runtime":
                raise TypeError("pybind11::init(): factory function returned nullptr")
            return self.refuse(
                f"{name} was made to fail", None if name.startswith(("create", "deser", "build")) else False
            )
        if name in ("Builder", "OnnxParser"):
            self.logger, arguments = arguments[-1], [*arguments[:-1], _BUILDER.logger]
        if name == "create_timing_cache":  # RTX's own does nothing
            self.timings_loaded.append(bytes(arguments[0]))
            self._timings = ITimingCache(bytes(arguments[0]))
            return self._timings
        if name == "set_timing_cache":
            return arguments[0].content.startswith(b"timed") or not arguments[0].content
        if name == "get_timing_cache":
            return self._timings
        if name == "build_serialized_network":
            return self._build(function, *arguments)
        if name == "set_compute_capability" and arguments[0] == real.ComputeCapability.CURRENT:
            arguments = [real.ComputeCapability.SM89, arguments[1]]  # the real builder has no GPU to ask
        if name == "create_network":
            self._parsed = onnx.ModelProto()  # which it stays, for a network that is made layer by layer
        if name == "parse_from_file":
            self._parsed = onnx.load(arguments[0])
            if self.classic and re.match(r"10\.[3-6]\.", self.classic) and _dequantizes_blocks_in_3d(self._parsed):
                return False
        if name == "add_optimization_profile":
            self._building[id(owner)].profiles.append(
                {
                    t.name: [tuple(shape) for shape in arguments[0].get_shape(t.name)[::2]]
                    for t in self._parsed.graph.input
                }
            )
        return function(*arguments)

    def _build(self, build, network, config):
        if self.classic:  # which takes the GPU that is there
            config.num_compute_capabilities = 1
            config.set_compute_capability(real.ComputeCapability.SM86, 0)
            self._timings.content += b"timed"
        compiled = self._building.pop(id(config), Compiled())
        compiled.requires_user_allocation = config.get_flag(real.BuilderFlag.REQUIRE_USER_ALLOCATION)
        compiled.model, compiled.aliases = self._parsed, aliases_in(network)
        outputs = map(network.get_output, range(network.num_outputs))
        compiled.added = {t.name: (tuple(t.shape), t.dtype.itemsize) for t in outputs if t.name not in compiled.types}
        targets = [config.get_compute_capability(index) for index in range(config.num_compute_capabilities)]
        source = hashlib.sha256(self._parsed.SerializeToString()).digest()
        given = repr([source, compiled.profiles, compiled.added, targets, compiled.requires_user_allocation])
        if given not in _BUILT:
            _BUILDER.notes.clear()
            _BUILT[given] = build(network, config), list(_BUILDER.notes)
        engine, notes = _BUILT[given]
        counts = [note for note in notes if "Total Activation Memory" in note]
        for note in notes:
            self.logger.log(real.ILogger.INFO, note)
        if engine is not None:
            compiled.activation_bytes = max(int(re.search(r"\d+", note)[0]) for note in counts)
            COMPILED[digest := hashlib.sha256(engine).hexdigest()] = compiled
            self._share(digest)
        return engine


def _dequantizes_blocks_in_3d(model):
    """NvInfer.h of TensorRT 10.3 to 10.6 allows blocks in a tensor of two axes only."""
    ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    return any(
        node.op_type == "DequantizeLinear" and ranks[node.input[0]] > 2 and ranks[node.input[1]] > 1
        for node in model.graph.node
    )


class _Watched:
    """Passes everything on to a real object or a stand-in, noting which members are used."""

    def __init__(self, world, inner, kind):
        vars(self).update(_world=world, _inner=inner, _kind=kind)

    def __getattr__(self, name):
        value, world = getattr(self._inner, name), self._world
        if name.startswith("__"):
            return value
        world.touched.add((self._kind, name))
        if isinstance(value, type) and hasattr(value, "__members__"):
            return _Watched(world, value, name)
        if name in _HANDED_ON or not callable(value):
            return value

        def method(*arguments):
            plain = [argument._inner if isinstance(argument, _Watched) else argument for argument in arguments]
            result = world.call(self._inner, name, value, plain)
            opaque = isinstance(result, _Object) or type(result).__module__.startswith("tensorrt")
            if opaque and not isinstance(result, real.IHostMemory | real.ILayer | real.ITensor | real.ParserError):
                return _Watched(world, result, type(result).__name__)
            return result

        return method

    def __setattr__(self, name, value):
        self._world.touched.add((self._kind, name))
        setattr(self._inner, name, value)


class _Object:
    """Named after the real class. It must be destroyed with a CUDA context current, and before what made it."""

    _child = None

    def __init__(self, world):
        self._world, kind = world, type(self).__name__
        assert world.driver.depth, f"a {kind} was made with no CUDA context current"
        world.alive[kind] += 1
        weakref.finalize(self, _destroyed, world, kind, self._child).atexit = False


def _destroyed(world, kind, child):
    world.alive[kind] -= 1
    if not world.driver.retained:
        world.alive[f"a {kind} that outlived the CUDA context"] += 1
    if child and world.alive[child] and not world.alive[kind]:
        world.alive[f"a {child} that outlived its {kind}"] += 1


class ITimingCache(_Object):
    def __init__(self, content):
        self.content = content

    def serialize(self):
        return self.content


class Runtime(_Object):
    _child = "ICudaEngine"

    def deserialize_cuda_engine(self, content):
        if self._world.refuses_gpu:
            return self._world.refuse("The current SM version is not supported", None)
        compiled = self._world.compiled(content)
        return ICudaEngine(self._world, compiled) if compiled else self._world.refuse("Serialization assertion", None)


class ICudaEngine(_Object):
    _child = "IExecutionContext"

    def __init__(self, world, compiled):
        super().__init__(world)
        self._compiled, self.device_memory_size_v2 = compiled, compiled.activation_bytes
        self.num_io_tensors = len(compiled.types) + len(compiled.added)

    def get_tensor_name(self, index):
        return [*self._compiled.types, *self._compiled.added][index]

    def get_tensor_shape(self, name):
        return self._compiled.added[name][0]

    def create_runtime_config(self):
        return IRuntimeConfig(self._world)

    def create_execution_context(self, setting):
        configured = isinstance(setting, IRuntimeConfig)
        assert (setting._strategy if configured else setting) == real.ExecutionContextAllocationStrategy.USER_MANAGED
        when = setting.dynamic_shapes_kernel_specialization_strategy.name if configured else "NONE"
        return IExecutionContext(self._world, self._compiled, lazy=when == "LAZY")


class IRuntimeConfig(_Object):
    _strategy = real.ExecutionContextAllocationStrategy.STATIC
    dynamic_shapes_kernel_specialization_strategy = real.DynamicShapesKernelSpecializationStrategy.LAZY

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._world)

    def set_runtime_cache(self, cache):
        return isinstance(cache, IRuntimeCache)


class IRuntimeCache(_Object):
    def deserialize(self, content):
        self._world.kernels_loaded.append(bytes(content))
        return content == b"kernels" or self._world.refuse("The runtime cache is invalid")

    def serialize(self):
        return b"kernels"


class IExecutionContext(_Object):
    def __init__(self, world, compiled, lazy):
        super().__init__(world)
        self._compiled, self._lazy = compiled, lazy
        self._profile, self._activations = 0, None
        self._shapes, self._addresses = {}, {}
        self._changes, self._settled = 0, False

    def set_optimization_profile_async(self, index, stream):
        assert stream == self._world.driver.stream
        if not 0 <= index < len(self._compiled.profiles):
            return self._world.refuse(f"no profile {index}")
        self._profile, self._shapes = index, {}
        return self._changed()

    def set_device_memory(self, address, size):
        assert address % 256 == 0 and size >= self._compiled.activation_bytes
        self._activations = address, size
        self._changed()

    def set_input_shape(self, name, shape):
        least, most = self._compiled.profiles[self._profile].get(name, ((), ()))
        if len(shape) != len(least) or not all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True)):
            return self._world.refuse(f"{name} {shape} is outside profile {self._profile}: {least} to {most}")
        self._shapes[name], self._settled = tuple(shape), False
        return self._changed()

    def set_tensor_address(self, name, address):
        if name not in self._compiled.types | self._compiled.added or address % 256:
            return self._world.refuse(f"{name} is no tensor, or {address:#x} is not aligned to 256 bytes")
        self._addresses[name] = address
        return self._changed()

    def is_stream_capturable(self, stream):
        return self._world.capturable

    def execute_async_v3(self, stream):
        world, compiled = self._world, self._compiled
        unset = [
            *(compiled.profiles[0].keys() - self._shapes),
            *((compiled.types | compiled.added).keys() - self._addresses),
        ]
        if unset or self._activations is None:
            return world.refuse(f"not set: {unset or 'the device memory'}")
        if any(self._addresses[output] != self._addresses[source] for output, source in compiled.aliases.items()):
            return world.refuse("an aliased output has another address than its input")
        shape = self._shapes.get("tokens") or self._shapes["patches"][:2]
        rows, quirks = shape[1], world.quirks
        traits = {compiled.form, rows, (compiled.form, rows)}
        is_fatal = compiled.requires_user_allocation and not quirks.survives_user_allocation
        if is_fatal or traits.intersection(quirks.crashing):
            world.crash()
        if not (self._settled or self._lazy):
            world.driver.now += quirks.compile_seconds
        if world.driver.capture is not None:
            assert not self._lazy, "the graph would keep the kernels that lazy specialization replaces"
            if not self._settled or not world.capturable:  # it would synchronize
                world.driver.capture_broken = True
                return world.refuse("operation not permitted when stream is capturing")
        self._settled = True
        context, changes, driver = weakref.ref(self), self._changes, world.driver
        arguments = (world.driver, compiled, dict(self._shapes), dict(self._addresses), self._activations)
        seconds = 1e-3 * (1 + math.prod(shape) / 16) * (5 if traits.intersection(quirks.slow) else 1)

        def run():
            _execute(*arguments, wrong=bool(traits.intersection(quirks.wrong)))
            driver.now += seconds
            world.shapes_run.append(shape)

        def queue():
            assert context() and context()._changes == changes, "a context was changed or freed under its CUDA graph"
            return run

        world.driver.submit(stream, queue, kernels=1)
        return True

    def _changed(self):
        self._changes += 1
        return True


def _execute(driver, compiled, shapes, addresses, activations, wrong):
    def size(name, shape):
        return math.prod(shape) * compiled.types[name].itemsize

    feed = {
        name: driver.view(addresses[name], size(name, shape)).view(compiled.types[name]).reshape(shape).copy()
        for name, shape in shapes.items()
    }
    names = [output.name for output in compiled.model.graph.output]
    with np.errstate(all="ignore"):
        results = dict(zip(names, compiled.evaluator.run(None, feed), strict=True))
    if wrong and "features" in results:
        results["features"] = np.roll(results["features"], 1, axis=-1)
    elif wrong:
        results["logits"] = np.roll(results["logits"], 1, axis=1)
        results["top_ids"] = (results["top_ids"] + 1) % results["logits"].shape[1]

    tensors = feed | {name: array for name, array in results.items() if name not in compiled.aliases}
    scratch = [activations]
    for name, ((_, heads, _, head_size), item) in compiled.added.items():
        scratch.append((addresses[name], math.prod(shapes["tokens"]) * heads * head_size * item))
    extents = sorted([*scratch, *((addresses[name], size(name, array.shape)) for name, array in tensors.items())])
    assert all(at + length <= following for (at, length), (following, _) in itertools.pairwise(extents)), "overlap"
    for extent in scratch:
        driver.view(*extent).fill(GARBAGE)
    for name, array in results.items():
        content = np.ascontiguousarray(array, compiled.types[name]).reshape(-1).view(np.uint8)
        driver.view(addresses[name], len(content))[:] = content
