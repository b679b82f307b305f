"""The arithmetic of weight quantization. Matrices are [outputs, inputs], as checkpoints store them."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from ..layers.basic import Array, Linear
from ..layers.lazy_matrix import Matrix

# AVX2 without VNNI adds two uint8 * int8 products in 16 bits: 2 * 255 * 64 is the most that can't saturate.
INT8_WEIGHT_LIMIT = 64

_WIDEST_ROTATION = 64
_MOST_BALANCE = 16.0
_CLIPPINGS = (1.0, 0.94, 0.88, 0.82)  # of a block's largest magnitude
# By bits. At six it is what the zero points of the high four bits and the low two add up to: 4 * 8 + 2.
_ZERO_POINTS = {4: 8, 6: 34, 8: 128}
_ELEMENTS_AT_ONCE = 1 << 18


@cache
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


def rotated_int8(weight: Matrix) -> tuple[Array, Array]:
    """Returns int8 [inputs, outputs] and float32 scales [outputs] for the rotated matrix."""
    outputs, inputs = weight.shape
    values = np.empty((inputs, outputs), np.int8)
    scales = np.empty(outputs, np.float32)
    for rows, part in _float_rows(weight):
        part = _rotated(part)
        scales[rows] = np.abs(part).max(axis=1) / INT8_WEIGHT_LIMIT
        values[:, rows] = _steps(part, scales[rows, None]).astype(np.int8).T
    return values, scales


def balance(linear: Linear) -> Array | None:
    """Factors [inputs] for the weights' columns, by which the activations are then divided.

    Rounding errs alike in all columns of a block, and each error is multiplied by its column's activation. So
    a column that meets large activations is enlarged. The fourth root makes the product's expected error least.
    """
    if linear.input_power is None:
        return None
    weight_power = sum(np.square(part).sum(axis=0) for _, part in _float_rows(linear.weight))
    # A channel that was quiet on the calibration text may not be on another.
    factors = (_floored(linear.input_power) / _floored(np.asarray(weight_power))) ** 0.25
    balanced: Array = (factors / np.median(factors)).clip(1 / _MOST_BALANCE, _MOST_BALANCE).astype(np.float32)
    return balanced


def blocked(
    weight: Matrix,
    bits: int,
    block: int,
    factors: Array | None = None,
    rotated: bool = False,
    signed_scales: bool = False,
) -> tuple[Array, Array]:
    """Returns signed values [outputs, inputs padded to whole blocks] and float32 scales [outputs, blocks].

    The range has more steps below zero, where `signed_scales` put each block's largest magnitude. Otherwise
    the scales are positive, as TensorRT requires, and float16 holds them exactly.
    """
    outputs, inputs = weight.shape
    blocks = math.ceil(inputs / block)
    lowest = -_ZERO_POINTS[bits]
    highest = lowest + (1 << bits) - 1
    values = np.empty((outputs, blocks * block), np.int8)
    scales = np.empty((outputs, blocks), np.float32)
    for rows, part in _float_rows(weight):
        part = part if factors is None else part * factors
        part = np.pad(_rotated(part) if rotated else part, ((0, 0), (0, -inputs % block))).reshape(-1, block)
        top = part.max(axis=1, keepdims=True)
        bottom = part.min(axis=1, keepdims=True)
        if signed_scales:
            scale = np.where(top > -bottom, top, bottom) / lowest
            if bits == 6:  # the other side is so much shorter that it may be the one to set the scale
                scale = np.copysign(np.maximum(abs(scale), np.minimum(top, -bottom) / highest), scale)
        else:
            scale = np.maximum(top / highest, bottom / lowest)
        if bits == 4:
            scale = _best_scale(part, scale, lowest, highest)
        if not signed_scales:
            half = np.finfo(np.float16)
            scale = np.where(scale > half.max, scale, scale.clip(half.smallest_subnormal, half.max).astype(np.float16))
        scales[rows] = scale.reshape(-1, blocks)
        values[rows] = _steps(part, scale).clip(lowest, highest).reshape(-1, blocks * block)
    return values, scales


def pack_unsigned(values: Array, bits: int, block: int) -> Array:
    """As `MatMulNBits` takes them: uint8 [outputs, blocks, bytes], offset to be positive."""
    unsigned = values.view(np.uint8) + (1 << bits - 1)  # wraps around
    return (pack_nibbles(unsigned) if bits == 4 else unsigned).reshape(len(values), -1, block * bits // 8)


def pack_six_bits(values: Array, block: int) -> tuple[Array, Array]:
    """The high four bits and the low two, each as `pack_unsigned` lays them out."""
    unsigned = values.view(np.uint8) + _ZERO_POINTS[6]  # wraps around
    low = unsigned & 3
    low = pack_nibbles(low[:, 0::2] | low[:, 1::2] << 2)
    unsigned >>= 2
    return pack_nibbles(unsigned).reshape(len(values), -1, block // 2), low.reshape(len(values), -1, block // 4)


def pack_nibbles(values: Array) -> Array:
    """The low four bits of each one-byte value, two a byte along the last axis, the first in the low half."""
    nibbles = values.view(np.uint8) & 15
    packed: Array = nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)
    return packed


def _rotated(rows: Array) -> Array:
    hadamard = rotation(rows.shape[1])
    rotated: Array = (rows.reshape(-1, len(hadamard)) @ hadamard).reshape(rows.shape)
    return rotated


def _best_scale(blocks: Array, widest: Array, lowest: int, highest: int) -> Array:
    """With so few steps, it pays to clip a block's largest values for a finer grid."""
    in_steps = blocks / np.where(widest == 0, np.float32(1), widest)
    errors = []
    for clipping in _CLIPPINGS:
        finer = in_steps / clipping
        finer -= np.rint(finer).clip(lowest, highest)
        errors.append(np.einsum("bi,bi->b", finer, finer) * clipping**2)
    best: Array = widest * np.array(_CLIPPINGS, np.float32)[np.argmin(errors, axis=0), None]
    return best


def _floored(power: Array) -> Array:
    floored: Array = power.astype(np.float64) + 0.3 * np.median(power) + 1e-30
    return floored


def _steps(values: Array, scale: Array) -> Array:
    steps: Array = np.rint(values / np.where(scale == 0, np.float32(1), scale))
    return steps


def _float_rows(weight: Matrix) -> Iterator[tuple[slice, Array]]:
    """A few rows at a time in float32, so that no full-size temporary is made."""
    step = max(1, _ELEMENTS_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        yield rows, weight[rows].astype(np.float32)
