"""Gumbel noise that is a hash of seed, output index and token, so that it is computed only for the tokens asked for."""

from math import log

import numpy as np
from numpy.typing import NDArray

from ...engines.backend import Ids

# The constants of SplitMix64.
_STRIDE = 0x9E3779B97F4A7C15
_FIRST_FACTOR = 0xBF58476D1CE4E5B9
_SECOND_FACTOR = 0x94D049BB133111EB
_WORD = 2**64 - 1
# A uniform draw is the middle of one of 2**52 equal parts of (0, 1), so both logarithms are finite.
_SPARE_BITS = 12
_PART = 2.0**-52


class Noise(dict[int, float]):
    """The noise at one output index, by token. Target and drafters share it, on whichever step they ask."""

    def __init__(self, key: int) -> None:
        self._key = key

    def __missing__(self, token: int) -> float:
        uniform = ((scramble(self._key, token) >> _SPARE_BITS) + 0.5) * _PART
        noise = self[token] = -log(-log(uniform))
        return noise

    def of_many(self, tokens: Ids) -> NDArray[np.float64]:
        """The same values, to the rounding of numpy's logarithm."""
        bits = tokens.astype(np.uint64)
        bits *= np.uint64(_STRIDE)
        bits += np.uint64(self._key)
        bits ^= bits >> np.uint64(30)
        bits *= np.uint64(_FIRST_FACTOR)
        bits ^= bits >> np.uint64(27)
        bits *= np.uint64(_SECOND_FACTOR)
        bits >>= np.uint64(_SPARE_BITS)
        noise = bits.view(np.int64).astype(np.float64)
        noise += 0.5
        noise *= _PART
        for _ in range(2):
            np.log(noise, out=noise)
            np.negative(noise, out=noise)
        return noise


class NoiseByIndex(dict[int, Noise]):
    """The noise of one call, by output index."""

    def __init__(self, seed: int) -> None:
        self._key = scramble(seed, 1)

    def __missing__(self, index: int) -> Noise:
        noise = self[index] = Noise(scramble(self._key, index))
        return noise


def scramble(key: int, counter: int) -> int:
    """SplitMix64's output number `counter` from the state `key`, without the last shift, which alters only low bits."""
    bits = (key + counter * _STRIDE) & _WORD
    bits = ((bits ^ (bits >> 30)) * _FIRST_FACTOR) & _WORD
    return ((bits ^ (bits >> 27)) * _SECOND_FACTOR) & _WORD
