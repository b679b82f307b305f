"""Reading pre-quantized weights: AWQ, GPTQ and compressed-tensors in 4 and 8 bits, and FP8.

An integer format is a grid: weight = (value - zero point) * scale, with a zero point and a scale for each group of a
row's inputs. The formats differ in how they pack those.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import msgspec
import numpy as np

from ...errors import ForedraftError
from ..layers.basic import Array, Linear
from ..layers.grid import Grid
from ..layers.lazy_matrix import Indices, LazyMatrix
from .stored import BYTE_FLOATS, FLOATS, StoredTensors

_BITS = (4, 8)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs
_SCALE_TYPES = (*FLOATS, *BYTE_FLOATS)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# Of activations, which are not quantized as the checkpoint's are.
_INPUT_SCALES = ("input_scale", "input_zero_point", "input_scale_ub", "activation_scale", "output_scale")

_Block = tuple[Annotated[int, msgspec.Meta(ge=1)], Annotated[int, msgspec.Meta(ge=1)]]


class Quantization(Protocol):
    @property
    def name(self) -> str:
        """As in "AWQ int4"."""

    @property
    def precision(self) -> str:
        """The export precision that is closest."""

    def holds(self, stored: StoredTensors, module: str) -> bool:
        """Whether this layer is quantized. Some, such as the output layer, usually aren't."""

    def read(self, stored: StoredTensors, module: str, outputs: int, inputs: int) -> Linear:
        """With float32 weights, and with its grid if it has one."""


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    block_structure: _Block | None = None


class _Scheme(msgspec.Struct):
    weights: _Weights | None = None


class _Config(msgspec.Struct):
    quant_method: str | None = None
    bits: int | None = None
    group_size: int = 128
    version: object = None
    format: str | None = None
    checkpoint_format: str | None = None
    backend: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    weight_block_size: _Block | None = None
    config_groups: dict[str, _Scheme] | None = None
    transform_config: dict[str, Any] | None = None
    sparsity_config: dict[str, Any] | None = None
    rotation: object = None


def read_quantization(given: object) -> Quantization:
    """From a `quantization_config`. Raises ForedraftError for a format that is not read."""
    config = msgspec.convert(given, _Config)
    method = (config.quant_method or "unnamed method").lower()
    if config.load_in_4bit or config.load_in_8bit:
        method = "bitsandbytes"

    def require(setting: str, value: object, implemented: tuple[object, ...]) -> None:
        if value not in implemented:
            raise _refusal(method, f"with {setting}={str(value)[:60]}, which is not implemented")

    require("rotation", config.rotation, (None,))
    layout = config.checkpoint_format or config.format
    if method == "awq":
        require("bits", config.bits, (4,))
        require("version", str(layout or config.version or "gemm").lower(), ("gemm",))
        require("backend", config.backend == "llm-awq" and config.backend, (False,))
        return _Awq()
    if method == "gptq":
        require("bits", config.bits, _BITS)
        require("format", layout, (None, "gptq", "gptq_v2"))
        return _Gptq(config.bits or 0, config.group_size, zeros_are_one_less=layout != "gptq_v2")
    if method in ("fp8", "fbgemm_fp8"):
        return _Scaled("FP8", "int8", config.weight_block_size)
    if method == "compressed-tensors":
        require("format", config.format, _COMPRESSED_FORMATS)
        require("transform_config", config.transform_config or None, (None,))
        require("sparsity_config.format", (config.sparsity_config or {}).get("format"), (None, "dense"))
        schemes = [scheme.weights for scheme in (config.config_groups or {}).values() if scheme.weights]
        kinds = sorted({f"{scheme.type}{scheme.num_bits}" for scheme in schemes})
        for kind in kinds:
            require("weights", kind, ("int4", "int8", "float8"))
        block = next((scheme.block_structure for scheme in schemes if scheme.block_structure), None)
        return _Scaled(f"compressed-tensors {' and '.join(kinds)}", "int4" if "int4" in kinds else "int8", block)
    raise _refusal(method, "and only AWQ, GPTQ, compressed-tensors and FP8 are read")


def _refusal(method: str, reason: str) -> ForedraftError:
    return ForedraftError(
        f"it is pre-quantized ({method}), {reason}. Export the original checkpoint, and choose the quantization with "
        "`--precision`."
    )


class _Awq:
    """Words run along the outputs, in an order of their own."""

    name = "AWQ int4"
    precision = "int4"

    def holds(self, stored: StoredTensors, module: str) -> bool:
        return f"{module}.qweight" in stored

    def read(self, stored: StoredTensors, module: str, outputs: int, inputs: int) -> Linear:
        def unpacked(name: str, rows: int) -> Array:
            words = stored.read(f"{module}.{name}", (rows, outputs // 8), ("I32",))
            return _unpack(words, 4).reshape(rows, -1, 8)[..., _AWQ_ORDER].reshape(rows, -1).T

        groups = _count_groups(stored, f"{module}.scales", inputs)
        scales = stored.read(f"{module}.scales", (groups, outputs)).T
        values = unpacked("qweight", inputs)
        return _on_grid(4, values, unpacked("qzeros", groups), scales, np.arange(inputs) * groups // inputs)


@dataclass(frozen=True)
class _Gptq:
    """Words of values run along the inputs, and those of zero points along the outputs."""

    bits: int  # of most layers
    group_size: int
    zeros_are_one_less: bool  # in the format's first version

    @property
    def name(self) -> str:
        return f"GPTQ int{self.bits}"

    @property
    def precision(self) -> str:
        return f"int{self.bits}"

    def holds(self, stored: StoredTensors, module: str) -> bool:
        return f"{module}.qweight" in stored

    def read(self, stored: StoredTensors, module: str, outputs: int, inputs: int) -> Linear:
        rows = stored.shape(f"{module}.qweight")[:1]
        bits = next((bits for bits in _BITS if rows == (_words(inputs, bits),)), self.bits)
        words = stored.read(f"{module}.qweight", (_words(inputs, bits), outputs), ("I32",))
        groups = _count_groups(stored, f"{module}.scales", inputs)
        scales = stored.read(f"{module}.scales", (groups, outputs)).T
        zeros = stored.read(f"{module}.qzeros", (groups, _words(outputs, bits)), ("I32",)).view(np.uint32)
        if self.zeros_are_one_less:  # to whole words, as GPTQModel takes it off: a zero point of 0 borrows
            zeros = zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        size = self.group_size if self.group_size > 0 and groups == -(-inputs // self.group_size) else inputs // groups
        group_of = _read_groups(stored, f"{module}.g_idx", np.arange(inputs) // size, groups)
        values = _unpack(words.T, bits)[:, :inputs]
        return _on_grid(bits, values, _unpack(zeros, bits)[:, :outputs].T, scales, group_of)


@dataclass(frozen=True)
class _Scaled:
    """compressed-tensors and FP8: signed integers or floats, with scales for the tensor, rows, groups or blocks."""

    name: str
    precision: str
    block: tuple[int, int] | None  # outputs and inputs. Blocks may overhang the matrix

    def holds(self, stored: StoredTensors, module: str) -> bool:
        return f"{module}.weight_packed" in stored or stored.types.get(f"{module}.weight") in ("I8", *BYTE_FLOATS)

    def read(self, stored: StoredTensors, module: str, outputs: int, inputs: int) -> Linear:
        for name in (*_INPUT_SCALES, "weight_shape"):
            stored.pass_over(f"{module}.{name}")
        name = f"{module}.weight_scale_inv" if f"{module}.weight_scale_inv" in stored else f"{module}.weight_scale"
        scales = stored.read(name, types=_SCALE_TYPES).astype(np.float32)
        scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
        row_of, group_of = (
            self._spread(stored, name, scales.shape, axis, n) for axis, n in enumerate((outputs, inputs))
        )
        group_of = _read_groups(stored, f"{module}.weight_g_idx", group_of, scales.shape[1])

        if stored.types.get(f"{module}.weight") in BYTE_FLOATS:
            stored.pass_over(f"{module}.weight_zero_point")  # floats are symmetric
            floats = stored.read(f"{module}.weight", (outputs, inputs), tuple(BYTE_FLOATS))

            def rows_at(rows: Indices) -> Array:
                scaled: Array = floats[rows].astype(np.float32) * scales[row_of[rows]][:, group_of]
                return scaled

            return Linear(LazyMatrix(outputs, inputs, rows_at))
        bits, values = self._integers(stored, module, outputs, inputs)
        zeros = self._zero_points(stored, f"{module}.weight_zero_point", bits, scales.shape)
        return _on_grid(bits, values, zeros[row_of], scales[row_of], group_of)

    def _spread(self, stored: StoredTensors, name: str, shape: tuple[int, ...], axis: int, length: int) -> Array:
        """[length]: which of the scales along this axis each output or input has."""
        count = shape[axis]
        if self.block and count == -(-length // self.block[axis]):
            return np.arange(length) // self.block[axis]
        if not count or length % count:
            raise _misfit(stored, name, length)
        return np.arange(length) // (length // count)

    def _integers(self, stored: StoredTensors, module: str, outputs: int, inputs: int) -> tuple[int, Array]:
        """Their bits, and the values with an offset that makes them unsigned. Packed ones have that already."""
        if f"{module}.weight_packed" not in stored:
            signed = stored.read(f"{module}.weight", (outputs, inputs), ("I8",))
            bits = 4 if self.precision == "int4" and signed.min() >= -8 and signed.max() < 8 else 8
            return bits, _unsigned(signed, bits)
        bits = 4 if stored.shape(f"{module}.weight_packed")[1:] == (_words(inputs, 4),) else 8
        words = stored.read(f"{module}.weight_packed", (outputs, _words(inputs, bits)), ("I32",))
        return bits, _unpack(words, bits)[:, :inputs]

    def _zero_points(self, stored: StoredTensors, name: str, bits: int, shape: tuple[int, ...]) -> Array:
        rows, groups = shape
        if name not in stored:
            return np.full(shape, 1 << bits - 1, np.uint8)
        if stored.types[name] == "I32":  # packed along the outputs
            return _unpack(stored.read(name, (_words(rows, bits), groups), ("I32",)).T, bits)[:, :rows].T
        signed = stored.read(name, types=("I8",))
        if signed.size != rows * groups:
            raise _misfit(stored, name, rows)
        return _unsigned(signed.reshape(shape), bits)


def _on_grid(bits: int, values: Array, zeros: Array, scales: Array, group_of: Array) -> Linear:
    """`group_of` is [inputs]. With activation order, a group's inputs are scattered, and the grid sorts them."""
    scales = scales.astype(np.float32)
    order = np.argsort(group_of, kind="stable")
    in_turn = np.arange(len(order))
    is_reordered = not np.array_equal(order, in_turn)
    values = np.ascontiguousarray(values[:, order] if is_reordered else values)
    group_of = group_of[order]
    original_order = np.argsort(order)

    def rows_at(rows: Indices) -> Array:
        steps = values[rows].astype(np.float32) - zeros[rows].take(group_of, axis=1)
        weights: Array = steps * scales[rows].take(group_of, axis=1)
        return weights.take(original_order, axis=1) if is_reordered else weights

    weight = LazyMatrix(len(values), len(order), rows_at)
    size = int(np.count_nonzero(group_of == 0))
    if not size or not np.array_equal(group_of, in_turn // size):  # the groups differ in size
        return Linear(weight)
    return Linear(weight, grid=Grid(bits, size, values, zeros, scales, order if is_reordered else None))


def _unpack(words: Array, bits: int) -> Array:
    """uint8 values along the last axis, each word's lowest bits first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    return np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)


def _unsigned(signed: Array, bits: int) -> Array:
    unsigned: Array = signed.view(np.uint8) + (1 << bits - 1)  # wraps around
    return unsigned


def _words(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def _count_groups(stored: StoredTensors, name: str, inputs: int) -> int:
    shape = stored.shape(name)
    if len(shape) != 2 or not 0 < shape[0] <= inputs:
        raise _misfit(stored, name, inputs)
    return shape[0]


def _read_groups(stored: StoredTensors, name: str, usual: Array, groups: int) -> Array:
    """Each input's group, which is the `usual` one unless the tensor `name` says otherwise."""
    group_of = stored.read(name, usual.shape, ("I32", "I64")) if name in stored else usual
    if (group_of == -1).all():  # compressed-tensors' placeholder
        group_of = usual
    if group_of.min() < 0 or group_of.max() >= groups:
        raise ForedraftError(
            f"{name} in {stored.source} puts an input outside the {groups} groups that have scales. Check that the "
            "`quantization_config` belongs to these weights."
        )
    return group_of


def _misfit(stored: StoredTensors, name: str, length: int) -> ForedraftError:
    return ForedraftError(
        f"{name} in {stored.source} has shape {list(stored.shape(name))}, which doesn't divide a side of {length} into "
        "groups. Check that the `quantization_config` belongs to these weights."
    )
