"""Running single CUDA operators on numpy arrays, on a real GPU or the stand-in, with no onnxruntime."""

import ml_dtypes  # noqa: F401  (teaches numpy the name bfloat16)
import numpy as np

from foredraft.engines.bundle.cuda_nodes import WORKING_TYPE
from foredraft.engines.bundle.paging import LINE, PAGE, Row, pages_for
from foredraft.engines.cuda_kernels.launcher import Launcher
from foredraft.engines.cuda_kernels.operator import Buffer
from foredraft.engines.cuda_kernels.program import Program
from foredraft.exporter.quantization.quantize import pack_nibbles


class Rig:
    """Use it inside `with device:`. Memory that nothing has written holds NaN."""

    def __init__(self, device):
        self.device = device
        self.dtype = "float16"
        self._launcher = Launcher(device)

    def put(self, array):
        array = np.ascontiguousarray(array)
        address = self.device.allocate(max(array.nbytes, 1))
        self.device.upload_unpinned(address, array.ctypes.data, array.nbytes)
        return Buffer(address, array.shape)

    def blank(self, shape, dtype):
        return self.put(np.full((*shape, np.dtype(dtype).itemsize), 0xFF, np.uint8).view(dtype)[..., 0])

    def get(self, buffer, dtype):
        size = int(np.prod(buffer.shape)) * np.dtype(dtype).itemsize
        pinned = self.device.allocate_pinned(max(size, 1))[:size]
        self.device.download(pinned, buffer.address)
        self.device.synchronize()
        return pinned.view(dtype).reshape(buffer.shape).copy()

    def load(self, node, **weights):
        """Returns a function from the names of the outputs that are wanted, and the inputs, to those outputs."""
        weights = {name: np.ascontiguousarray(array) for name, array in weights.items()}
        program = Program(self._launcher, self.dtype == "bfloat16")
        program.add(node, {name: Buffer(array.ctypes.data, array.shape) for name, array in weights.items()})
        program.load()
        types = {name: self.dtype if dtype == WORKING_TYPE else dtype for name, dtype in node.OUTPUTS.items()}

        def run(*wanted, **inputs):
            assert inputs.keys() <= set(node.INPUTS)
            made = {}

            def make_output(name, shape):
                made[name] = self.blank(shape, types[name])
                return made[name].address

            given = {name: each if isinstance(each, Buffer) else self.put(each) for name, each in inputs.items()}
            program.run(0, given, make_output)
            found = [self.get(made[name], types[name]) for name in wanted]
            return found[0] if len(found) == 1 else found

        return run

    def narrow(self, array):
        return np.asarray(array).astype(self.dtype)

    def page_table(self, sequences, slots, lines):
        """With a spare entry for each sequence. Every page is an allocation of its own."""
        table = np.zeros((sequences, pages_for(slots) + 1), np.int64)
        for index in np.ndindex(sequences, pages_for(slots)):
            table[index] = self.blank((lines, PAGE, LINE), self.dtype).address
        return table


def stored_matrix(random, dtype, outputs, inputs, bits=16, block=32, zeros=False, experts=0):
    """A random matrix as the standard operators take it. Returns a `Product`'s attributes, its weights and values."""
    rows = max(experts, 1) * outputs
    attributes = {"input_width": inputs, "output_width": outputs, "bits": bits, "block": block, "experts": experts}
    if bits == 16:
        values = (random.standard_normal((rows, inputs), np.float32) / inputs**0.5).astype(dtype)
        return attributes | {"stored_inputs": inputs}, {"values": values if experts else values.T}, values.astype("f8")
    blocks = -(-inputs // block)
    integers = random.integers(1 << bits, size=(rows, blocks, block), dtype=np.uint8)
    scales = (random.uniform(1, 4, (rows, blocks)) / (inputs**0.5 * (1 << bits))).astype(np.float16)
    points = random.integers(1 << bits, size=scales.shape, dtype=np.uint8) if zeros else np.uint8(1 << bits - 1)
    weights = {"values": pack_nibbles(integers) if bits == 4 else integers, "scales": scales}
    if zeros:
        weights["zeros"] = pack_nibbles(np.pad(points, ((0, 0), (0, blocks % 2)))) if bits == 4 else points
    values = (integers.astype(np.float16) - points[..., None].astype(np.float16)) * scales[..., None]
    return attributes | {"stored_inputs": blocks * block}, weights, values.reshape(rows, -1)[:, :inputs].astype("f8")


def describe(parts, padding=0):
    """`row_table` and `positions` for (sequence, start, parents) of each part."""
    table, positions = [], []
    for sequence, start, parents in parts:
        is_tree = list(parents) != list(range(-1, len(parents) - 1))
        depths = []
        for number, parent in enumerate(parents):
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
            table.append(Row(sequence, start, number, len(parents), parent, is_tree))
        positions += [start + depth for depth in depths]
    table += [(0,) * len(Row._fields)] * padding
    return {"row_table": np.array(table, np.int32), "positions": np.array(positions + [0] * padding, np.int64)}


def chain(count):
    return range(-1, count - 1)
