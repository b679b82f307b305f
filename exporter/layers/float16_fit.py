"""Changes that leave attention's result as it is, and let float16 hold its keys and values.

float16 has 11 significant bits. A key of 400 ± 0.1, as a large bias gives, loses the very part that tells tokens apart.
Its range also ends at 65504, and it loses bits below 0.00006. The CPU's kernels and GPUs keep their KV cache in it.
"""

import math

import numpy as np

from .basic import Array
from .rope import Rope

_ROUNDING = 2e-4  # the usual relative error of a float16
_HARMLESS_IN_A_SCORE = 0.02  # SmolLM2 and GPT-2 stay below 0.006
_LARGE_BIAS = 32  # times the rest of the values
_SMALLEST_USUAL = 2.0**-10  # the smallest root mean square that needs no rescaling
_LARGEST = 2.0**13


def key_centre(queries: Array, keys: Array, scale: float, rope: Rope | None, context: int) -> Array | None:
    """Returns a centre [kv head, head size] to subtract from every rotated key, or None if that would gain little.

    Subtracting it shifts all of a query's scores alike, which softmax ignores. `queries` and `keys` are [kv head, query
    heads that share it, token, head size], before their rotation.
    """

    def by_pair(power: Array) -> Array:
        """Averages each channel's power with that of its RoPE partner, since rotation spreads it over the pair."""
        return (power + np.roll(power, power.shape[-1] // 2, axis=-1)) / 2 if rope else power

    def score_error(key_power: Array) -> float:
        return _ROUNDING * scale * math.sqrt((query_power * key_power[:, None].clip(0)).sum(axis=-1).max())

    query_power = by_pair(np.square(queries, dtype=np.float64).mean(axis=2))
    key_power = by_pair(np.square(keys, dtype=np.float64).mean(axis=(1, 2)))
    if not score_error(key_power) > _HARMLESS_IN_A_SCORE:
        return None
    centre: Array = keys.mean(axis=(1, 2), dtype=np.float64)
    if rope:  # a pair that turns far within the context has no centre
        centre = rope.turn(centre, *(table.mean(axis=0) for table in rope.tables(context)))
    gains = score_error(key_power - by_pair(np.square(centre))) < score_error(key_power) / 2
    return centre.astype(np.float32) if gains else None


def is_drowned(values: Array, bias: Array) -> bool:
    """True if `bias` dwarfs the rest of `values` [token, channel].

    Attention passes a constant through unchanged, so such a bias can move to the output projection.
    """
    return bool(np.abs(bias).max() > _LARGE_BIAS * math.sqrt(np.square(values - bias, dtype=np.float64).mean()) > 0)


def rescaling(x: Array) -> float:
    """A power of two that brings `x` near 1 if it is near the ends of float16's range. Otherwise 1."""
    usual = math.sqrt(np.square(x, dtype=np.float64).mean())
    if not 0 < usual < math.inf or (usual > _SMALLEST_USUAL and np.abs(x).max() < _LARGEST):
        return 1.0
    return float(2.0 ** -round(math.log2(usual)))


def rounded(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


def share_lost(result: Array, error: Array) -> float:
    """The size of `error`, against how far `result` varies from token to token. Both are [token, channel]."""
    variance = result.var(axis=0, dtype=np.float64).mean()
    share = math.sqrt(np.square(error, dtype=np.float64).mean() / variance) if variance else 0.0
    return math.inf if math.isnan(share) else share
