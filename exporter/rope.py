"""Rotary position embeddings: reading their settings from a config, and tabulating them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from ..errors import ForedraftError
from .graph import Array

_Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's channels
    magnitude: float = 1.0

    def tables(self, positions: int) -> tuple[Array, Array]:
        """Cosines and sines, [positions, pairs]. Angles are rounded to float32, as they were in training."""
        angles = np.outer(np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32))
        return np.cos(angles) * self.magnitude, np.sin(angles) * self.magnitude


class _Settings(msgspec.Struct, frozen=True):
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: _Positive
    partial_rotary_factor: float = 1.0
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    attention_factor: float | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True

    def required(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise msgspec.ValidationError(f"its RoPE scaling has no `{name}`")
        return value


def read_rope(config: dict[str, Any], head_size: int, max_positions: int, default_theta: float) -> Rope:
    """Reads every spelling that transformers has used. Raises `msgspec.ValidationError` on a bad value."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    nested = msgspec.convert(nested, dict[str, Any])
    kind = str(nested.get("rope_type") or nested.get("type") or "default")
    if kind not in _KINDS:
        raise ForedraftError(
            f"RoPE scaling of kind {kind!r} is not implemented. Choose a checkpoint that uses one of: "
            f"{', '.join(_KINDS)}."
        )
    fields: dict[str, Any] = {"rope_theta": default_theta, "original_max_position_embeddings": max_positions}
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    last = {"original_max_position_embeddings": config.get("original_max_position_embeddings")}
    for layer in (outer, nested, last):
        fields |= {name: value for name, value in layer.items() if value is not None}
    settings = msgspec.convert(fields, _Settings)
    if settings.partial_rotary_factor != 1:
        raise ForedraftError(
            f"partial_rotary_factor={settings.partial_rotary_factor} is not implemented. Choose a checkpoint "
            "that rotates whole heads."
        )
    plain = settings.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    frequencies, magnitude = _KINDS[kind](plain, settings)
    return Rope(tuple(frequencies.tolist()), magnitude)


def _blend(plain: Array, factor: float, stretched_share: Array) -> Array:
    share = stretched_share.clip(0, 1)
    blended: Array = plain * (1 - share) + plain / factor * share
    return blended


def _llama3(plain: Array, settings: _Settings) -> tuple[Array, float]:
    """Stretch the pairs that turn few times over the original context, and leave those that turn often."""
    few, often = settings.required("low_freq_factor"), settings.required("high_freq_factor")
    turns = plain * settings.original_max_position_embeddings / math.tau
    return _blend(plain, settings.required("factor"), (often - turns) / max(often - few, 1e-9)), 1.0


def _yarn(plain: Array, settings: _Settings) -> tuple[Array, float]:
    """As `_llama3`, but the ramp is linear in the pair's index, and attention is sharpened to match."""
    factor = settings.required("factor")

    def pair_that_turns(times: float) -> float:
        wavelength = settings.original_max_position_embeddings / times
        return len(plain) * math.log(wavelength / math.tau, settings.rope_theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(settings.beta_fast), pair_that_turns(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    magnitude = settings.attention_factor
    if magnitude is None:
        both = settings.mscale and settings.mscale_all_dim
        magnitude = sharpening(settings.mscale) / sharpening(settings.mscale_all_dim) if both else sharpening(1)
    return _blend(plain, factor, (np.arange(len(plain)) - first) / (last - first or 1e-3)), magnitude


_KINDS: dict[str, Callable[[Array, _Settings], tuple[Array, float]]] = {
    "default": lambda plain, settings: (plain, 1.0),
    "linear": lambda plain, settings: (plain / settings.required("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
