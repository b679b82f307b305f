"""A stand-in for the CUDA driver, on host memory. The rules are those of cuda.h and the CUDA programming guide.

What the driver reports with a status is reported so here. What it leaves undefined fails an assertion. Queued work
runs only when the stream is synchronized, which is the latest that a GPU may run it.
"""

import ctypes
import functools
import itertools
import mmap
import os
import threading
from collections import Counter

import numpy as np
from cuda.bindings import driver

from foredraft.engines.cuda import Device
from stand_in_kernels import SANITIZE, HostKernel, is_for_the_host
from stand_in_ptx import Kernel

RESULT = driver.CUresult
GARBAGE = 0xFF  # NaN in every float type, and -1 as an integer
SHARED_BYTES = {80: 164 << 10, 87: 164 << 10, 90: 228 << 10}  # of a multiprocessor, where it is not 100 kB

_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPushCurrent")
_BREAK_A_CAPTURE = ("cuStreamSynchronize", "cuMemAlloc", "cuMemFree", "cuMemHostRegister", "cuMemHostUnregister")
_REAL = {name: function for name, function in vars(driver).items() if name.startswith("cu")}
_arguments_checked = set()


@functools.cache
def has_real_driver():
    try:
        _REAL["cuDriverGetVersion"]()
    except RuntimeError:
        return False
    return True


class Refused(Exception):
    """Becomes the status of the call."""


class StandInDriver:
    def __init__(self, monkeypatch, name="Stand-in GPU", sm=86, memory=1 << 32, integrated=False):
        self.name, self.sm, self.memory, self.integrated = name, sm, memory, integrated
        self.device_blocks, self.pinned_blocks, self.graphs, self.executables = {}, {}, {}, {}
        self.modules, self.nodes = {}, {}
        self.stream = self.capture = None
        self.capture_broken = False
        self.retained = 0
        self.version = 13000
        self.processors = 4
        self.is_running = False  # a queued operation, so that what it submits runs at once
        self.now = 0.0  # seconds, which pass only as engines compile and run
        self.queue = []
        self.calls = Counter()
        self.copies = []  # (direction, bytes), as they run
        self.faults = {}  # (function, which call of it) -> a status to return, or an exception to raise after it
        self._handles = itertools.count(0x1000, 0x10)
        self._thread = threading.local()
        monkeypatch.setattr(Device, "clock", staticmethod(lambda: self.now))
        for name in vars(StandInDriver):
            if name.startswith("cu"):
                monkeypatch.setattr(driver, name, self._entry(name))  # fails unless the real bindings have it

    @property
    def leaks(self):
        held = {name: getattr(self, name) for name in ("device_blocks", "pinned_blocks", "graphs", "executables")}
        held["modules"] = self.modules
        held |= {"stream": self.stream, "context": self.retained, "current": self.depth, "queue": self.queue}
        return [name for name, value in held.items() if value]

    @property
    def depth(self):
        return getattr(self._thread, "depth", 0)

    def view(self, address, size, pinned=False):
        for first, block in (self.pinned_blocks if pinned else self.device_blocks).items():
            if first <= address and address + size <= first + len(block):
                return block[address - first :][:size]
        raise AssertionError(f"{size} bytes at {address:#x} are in no {'pinned' if pinned else 'device'} allocation")

    def submit(self, stream, operation, kernels=0):
        """`operation()` is called when it is queued, or each time its graph is, and returns what is run later."""
        assert int(stream) == self.stream and self.depth
        if self.is_running:
            operation()()
        elif self.capture is not None:
            operation.kernels = kernels
            self.capture.append(operation)
        else:
            self.queue.append(operation())

    def _entry(self, name):
        def entry(*arguments):
            self._check_arguments(name, arguments)
            self.calls[name] += 1
            fault = self.faults.get((name, self.calls[name]))
            try:
                if not self.depth and not name.startswith(_NEED_NO_CONTEXT):
                    raise Refused(RESULT.CUDA_ERROR_INVALID_CONTEXT)
                if self.capture is not None and name in _BREAK_A_CAPTURE:
                    self.capture_broken = True
                    raise Refused(RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
                if isinstance(fault, RESULT):
                    if name in ("cuStreamSynchronize", "cuStreamEndCapture"):
                        self.queue, self.capture = [], None
                    raise Refused(fault)
                values = getattr(self, name)(*arguments) or ()
            except Refused as refusal:
                return refusal.args if name == "cuInit" else (*refusal.args, None)
            if fault:
                raise fault
            return (RESULT.CUDA_SUCCESS, *values)

        entry.__name__ = name
        return entry

    def _check_arguments(self, name, arguments):
        """The real binding converts its arguments, or raises TypeError, before it finds that there is no driver."""
        if name not in _arguments_checked and not has_real_driver():
            _arguments_checked.add(name)
            try:
                _REAL[name](*arguments)
            except RuntimeError:
                return
            raise AssertionError(f"{name} ran without a driver")

    def _free(self, blocks, address):
        assert not self.queue, "memory was freed while work was queued"
        blocks.pop(int(address))[:] = GARBAGE

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self):
        return (self.version,)

    def cuDeviceGet(self, ordinal):
        return (driver.CUdevice(ordinal),)

    def cuDeviceGetName(self, length, device):
        return (self.name.encode().ljust(length - 4, b"\0") + b"junk",)

    def cuDeviceGetAttribute(self, attribute, device):
        values = {"MAJOR": self.sm // 10, "MINOR": self.sm % 10, "INTEGRATED": int(self.integrated)}
        values |= {"COUNT": self.processors, "MULTIPROCESSOR": SHARED_BYTES.get(self.sm, 100 << 10)}
        return (values[attribute.name.rpartition("_")[2]],)

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return (driver.CUcontext(1),)

    def cuDevicePrimaryCtxRelease(self, device):
        assert self.retained
        self.retained -= 1

    def cuCtxPushCurrent(self, context):
        assert self.retained, "the context was used after its release"
        self._thread.depth = self.depth + 1

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return (driver.CUcontext(1),)

    def cuStreamCreate(self, flags):
        assert self.stream is None, "a second stream"
        assert flags == driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = next(self._handles)
        return (driver.CUstream(self.stream),)

    def cuStreamDestroy(self, stream):
        assert int(stream) == self.stream
        self.stream = None

    def cuStreamSynchronize(self, stream):
        assert int(stream) == self.stream
        self.is_running = True
        try:
            while self.queue:
                self.queue.pop(0)()
        finally:
            self.is_running = False

    def cuMemGetInfo(self):
        return self.memory - sum(map(len, self.device_blocks.values())), self.memory

    def cuMemAlloc(self, size):
        if size > self.cuMemGetInfo()[0]:
            raise Refused(RESULT.CUDA_ERROR_OUT_OF_MEMORY)
        if size <= 0:
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
        raw = np.full(size + 512, GARBAGE, np.uint8)
        block = raw[(256 - raw.ctypes.data) % 512 :][:size]  # aligned to 256, and to no more
        if os.environ.get(SANITIZE):  # with nothing around it, so that the sanitizer sees an access beyond it
            block = np.full(size, GARBAGE, np.uint8)
        self.device_blocks[block.ctypes.data] = block
        return (driver.CUdeviceptr(block.ctypes.data),)

    def cuMemFree(self, address):
        self._free(self.device_blocks, address)

    def cuMemHostRegister(self, address, size, flags):
        assert address % mmap.PAGESIZE == size % mmap.PAGESIZE == 0, "a page would be pinned twice"
        self.pinned_blocks[address] = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def cuMemHostUnregister(self, address):
        self._free(self.pinned_blocks, address)

    def cuMemsetD8Async(self, address, value, size, stream):
        self.submit(stream, lambda: lambda: self.view(address, size).fill(value))

    def cuMemcpyHtoDAsync(self, place, source, size, stream):
        is_pinned = any(first <= source < first + len(block) for first, block in self.pinned_blocks.items())
        assert is_pinned or self.capture is None, "a captured copy from memory that is not pinned"

        def read():
            return np.frombuffer(ctypes.string_at(source, size), np.uint8)

        def queue():
            queued = self.view(source, size, pinned=True).copy() if is_pinned else read()

            def run():
                assert not is_pinned or np.array_equal(read(), queued), "written before a synchronize"
                self.view(place, size)[:] = queued
                self.copies.append(("up", size))

            return run

        self.submit(stream, queue)

    def cuMemcpyDtoHAsync(self, place, source, size, stream):
        def run():
            self.view(place, size, pinned=True)[:] = self.view(source, size)
            self.copies.append(("down", size))

        def queue():
            self.view(place, size, pinned=True).fill(GARBAGE)  # what a read before the synchronize gets
            return run

        self.submit(stream, queue)

    def cuMemcpyDtoH(self, place, source, size):
        ctypes.memmove(place, self.view(source, size).ctypes.data, size)

    def cuMemcpyDtoDAsync(self, place, source, size, stream):
        def run():
            self.view(place, size)[:] = self.view(source, size)
            self.copies.append(("within", size))

        self.submit(stream, lambda: run)

    def cuMemcpy3DAsync(self, copy, stream):
        assert copy.srcMemoryType == copy.dstMemoryType == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        shape = tensors, lines, width = copy.Depth, copy.Height, copy.WidthInBytes
        if min(copy.srcPitch, copy.dstPitch) < width or min(copy.srcHeight, copy.dstHeight) < lines or 0 in shape:
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)

        def box(address, pitch, height):
            extent = pitch * (height * (tensors - 1) + lines - 1) + width
            return np.lib.stride_tricks.as_strided(self.view(int(address), extent), shape, (pitch * height, pitch, 1))

        def run():
            place = box(copy.dstDevice, copy.dstPitch, copy.dstHeight)
            source = box(copy.srcDevice, copy.srcPitch, copy.srcHeight)
            assert not np.shares_memory(place, source), "a copy overlaps itself"
            place[:] = source
            self.copies.append(("within", place.size))

        self.submit(stream, lambda: run)

    def cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        kind = HostKernel if is_for_the_host(image) else Kernel
        self.modules[handle := next(self._handles)] = kind(image[:-1].decode())
        return (driver.CUmodule(handle),)

    def cuModuleUnload(self, module):
        assert not self.queue, "a module was unloaded while work was queued"
        del self.modules[int(module)]

    def cuModuleGetFunction(self, module, name):
        if self.modules[int(module)].name != name.decode():
            raise Refused(RESULT.CUDA_ERROR_NOT_FOUND)
        return (driver.CUfunction(int(module)),)

    def cuFuncSetAttribute(self, function, attribute, value):
        if "DYNAMIC" in attribute.name:
            if value > SHARED_BYTES.get(self.sm, 100 << 10) - 1024:
                raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
            self.modules[int(function)].shared_bytes = value

    def cuLaunchKernelEx(self, launch, function, arguments, extra):
        sizes = [getattr(launch, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        kernel, stream = self.modules[int(function)], launch.hStream
        if 0 in sizes or np.prod(sizes[3:]) > 1024 or max(sizes[1:3]) > 65535 or extra:
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
        if launch.sharedMemBytes > kernel.shared_bytes or (launch.numAttrs and self.sm < 90):
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
        argument = ctypes.string_at(ctypes.c_uint64.from_address(arguments).value, kernel.argument_bytes)

        def run():
            self.copies.append(("kernel", kernel.run(sizes[:3], sizes[3:], argument, self.view)))

        self.submit(stream, lambda: run, kernels=1)

    def cuStreamBeginCapture(self, stream, mode):
        assert int(stream) == self.stream and self.capture is None
        self.capture, self.capture_broken = [], False

    def cuStreamEndCapture(self, stream):
        captured, self.capture = self.capture, None
        assert captured is not None
        if self.capture_broken:
            raise Refused(RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        self.graphs[handle := next(self._handles)] = captured
        return (driver.CUgraph(handle),)

    def cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    def cuGraphGetNodes(self, graph, count):
        kinds = driver.CUgraphNodeType
        found = [
            kind
            for operation in self.graphs[int(graph)]
            for kind in [kinds.CU_GRAPH_NODE_TYPE_KERNEL] * operation.kernels or [kinds.CU_GRAPH_NODE_TYPE_MEMCPY]
        ]
        self.nodes = {next(self._handles): kind for kind in found}
        return [driver.CUgraphNode(handle) for handle in self.nodes][:count], len(found)

    def cuGraphNodeGetType(self, node):
        return (self.nodes[int(node)],)

    def cuGraphInstantiate(self, graph, flags):
        self.executables[handle := next(self._handles)] = self.graphs[int(graph)]
        return (driver.CUgraphExec(handle),)

    def cuGraphExecDestroy(self, executable):
        del self.executables[int(executable)]

    def cuGraphLaunch(self, executable, stream):
        for operation in self.executables[int(executable)]:
            self.submit(stream, operation)
