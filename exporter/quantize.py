"""The arithmetic of weight quantization. Matrices are [outputs, inputs], as checkpoints store them."""

import math
from collections.abc import Iterator

import numpy as np

from .graph import Array

# AVX2 without VNNI adds two uint8 * int8 products in 16 bits: 2 * 255 * 64 is the most that can't saturate.
INT8_WEIGHT_LIMIT = 64
INT4_BLOCK = 32

_WIDEST_ROTATION = 64
_ELEMENTS_AT_ONCE = 1 << 20


def rotation(inputs: int) -> Array:
    """The widest orthonormal Hadamard matrix that tiles `inputs`. It is its own inverse.

    Rotating activations and weights alike leaves their product unchanged, and spreads each outlier over a
    block, so that one scale fits a whole row.
    """
    size = math.gcd(inputs, _WIDEST_ROTATION)
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)


def rotated_int8(weight: Array) -> tuple[Array, Array]:
    """Returns int8 [inputs, outputs] and float32 scales [outputs] for the rotated matrix."""
    outputs, inputs = weight.shape
    hadamard = rotation(inputs)
    values = np.empty((inputs, outputs), np.int8)
    scales = np.empty(outputs, np.float32)
    for rows, part in _float_rows(weight):
        part = (part.reshape(-1, len(hadamard)) @ hadamard).reshape(part.shape)
        scales[rows] = np.abs(part).max(axis=1) / INT8_WEIGHT_LIMIT
        values[:, rows] = _steps(part, scales[rows, None]).astype(np.int8).T
    return values, scales


def blocked_int4(weight: Array) -> tuple[Array, Array]:
    """Returns uint8 [outputs, blocks, 16], two values a byte offset by 8, and scales [outputs, blocks]."""
    outputs, inputs = weight.shape
    blocks = math.ceil(inputs / INT4_BLOCK)
    packed = np.empty((outputs, blocks, INT4_BLOCK // 2), np.uint8)
    scales = np.empty((outputs, blocks), np.float32)
    for rows, part in _float_rows(weight):
        part = np.pad(part, ((0, 0), (0, -inputs % INT4_BLOCK))).reshape(-1, blocks, INT4_BLOCK)
        # The range is -8..7, so a signed scale puts each block's largest magnitude on the longer side.
        scale = np.take_along_axis(part, np.abs(part).argmax(axis=2, keepdims=True), axis=2) / -8
        packed[rows] = pack_nibbles((_steps(part, scale).clip(-8, 7) + 8).astype(np.uint8))
        scales[rows] = scale[..., 0]
    return packed, scales


def symmetric(weight: Array, bits: int, block: int) -> tuple[Array, Array]:
    """Returns signed values [outputs, inputs padded to whole blocks] and scales [outputs, blocks].

    The scales are positive, as TensorRT requires, and float16 holds them exactly.
    """
    outputs, inputs = weight.shape
    blocks = math.ceil(inputs / block)
    lowest, highest = -(1 << bits - 1), (1 << bits - 1) - 1
    values = np.empty((outputs, blocks * block), np.int8)
    scales = np.empty((outputs, blocks), np.float32)
    half = np.finfo(np.float16)
    for rows, part in _float_rows(weight):
        part = np.pad(part, ((0, 0), (0, -inputs % block))).reshape(-1, blocks, block)
        scale = np.maximum(part.max(axis=2) / highest, part.min(axis=2) / lowest).clip(min=half.smallest_subnormal)
        scales[rows] = np.where(scale > half.max, scale, scale.clip(max=half.max).astype(np.float16))
        values[rows] = _steps(part, scales[rows, :, None]).clip(lowest, highest).reshape(len(part), -1)
    return values, scales


def pack_nibbles(values: Array) -> Array:
    """The low four bits of each one-byte value, two a byte along the last axis, the first in the low half."""
    nibbles = values.view(np.uint8) & 15
    packed: Array = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    return packed


def _steps(values: Array, scale: Array) -> Array:
    steps: Array = np.rint(values / np.where(scale == 0, np.float32(1), scale))
    return steps


def _float_rows(weight: Array) -> Iterator[tuple[slice, Array]]:
    """A few rows at a time in float32, so that no full-size temporary is made."""
    step = max(1, _ELEMENTS_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        yield rows, weight[rows].astype(np.float32)
