"""Rotary position embeddings: reading their settings from a config, and tabulating them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np

from ..errors import UnsupportedError
from .basic import Array

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_UNIMPLEMENTED = ("mrope_section", "short_mscale", "long_mscale", "llama_4_scaling_beta")


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding, in which channel i of a head is paired with channel i + head size / 2."""

    frequencies: tuple[float, ...]  # radians a position, for each pair that turns
    magnitude: float = 1.0  # of those pairs
    still_pairs: int = 0  # how many pairs at the end of a head are not rotated
    long: "Rope | None" = None  # what takes its place in a sequence that is longer than `RopeSettings.short_length`
    axes: tuple[int, ...] = ()  # under multimodal RoPE: which of a token's three positions turns each pair

    def tables(self, positions: int) -> tuple[Array, Array]:
        """Cosines and sines, [positions, pairs]. Angles are rounded to float32, as they were in training."""
        angles = np.outer(np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32))
        still = ((0, 0), (0, self.still_pairs))
        cosines = np.cos(angles) * self.magnitude
        sines = np.sin(angles) * self.magnitude
        return np.pad(cosines, still, constant_values=1), np.pad(sines, still)

    @staticmethod
    def turn(x: Array, cosines: Array, sines: Array) -> Array:
        """Rotates `x` [..., head size] by `cosines` and `sines` from `tables`."""
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)

    def pairing(self, heads: int) -> Array:
        """Returns the permutation of channels to `Rope`'s layout, from one where a head's rotated channels come first.

        Reordering queries and keys alike changes no score, so partial rotation needs no operator of its own.
        """
        turning = len(self.frequencies)
        still = self.still_pairs
        channels = np.arange(heads * 2 * (turning + still)).reshape(heads, -1)
        first, second, third, fourth = np.split(channels, np.cumsum([turning, turning, still]), axis=1)
        return np.hstack([first, third, second, fourth]).reshape(-1)


class RopeSettings(msgspec.Struct, frozen=True):
    kind: str
    head_size: int
    max_positions: int
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    original_max_position_embeddings: Annotated[float, msgspec.Meta(gt=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    attention_factor: float | None = None
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[_Positive, ...] = ()
    long_factor: tuple[_Positive, ...] = ()

    @property
    def stretch(self) -> float:
        return self.factor or self.max_positions / self.original_max_position_embeddings

    @property
    def short_length(self) -> int:
        """Under long RoPE, the longest sequence that takes the short factors. Otherwise 0."""
        return int(self.original_max_position_embeddings) if self.kind == "longrope" else 0

    def rope(self) -> Rope:
        turning = int(self.head_size * self.partial_rotary_factor)
        if self.kind == "proportional":  # the whole head's pairs and frequencies, of which the slower ones stand still
            fastest = self.rope_theta ** -(np.arange(turning // 2) * 2 / self.head_size) / (self.factor or 1)
            return Rope((*fastest.tolist(), *[0.0] * (self.head_size // 2 - len(fastest))))
        if turning % 2 or not turning:
            raise msgspec.ValidationError(f"its RoPE turns {turning} channels of a head, which are not whole pairs")
        plain = self.rope_theta ** -(np.arange(0, turning, 2) / turning)
        frequencies, magnitude = _KINDS[self.kind](plain, self)
        rope = Rope(tuple(frequencies.tolist()), magnitude, (self.head_size - turning) // 2)
        if self.short_length:
            return replace(rope, long=replace(rope, frequencies=tuple((plain / np.array(self.long_factor)).tolist())))
        return rope

    def required(self, name: str) -> float:
        value: float | None = getattr(self, name)
        if value is None:
            raise msgspec.ValidationError(f"its RoPE scaling has no `{name}`")
        return value


def rope_section(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings that `config` gives, from every spelling that transformers has used."""
    nested = msgspec.convert(config.get("rope_scaling") or config.get("rope_parameters") or {}, dict[str, Any])
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    last = {
        "original_max_position_embeddings": config.get("original_max_position_embeddings"),
        "rope_type": str(nested.get("rope_type") or nested.get("type") or "default"),
    }
    return {name: value for layer in (outer, nested, last) for name, value in layer.items() if value is not None}


def text_rope_section(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config's RoPE settings without the `mrope_` ones, since on text multimodal RoPE is the plain kind."""
    return {name: value for name, value in rope_section(config).items() if not name.startswith("mrope_")}


def read_rope(section: dict[str, Any], head_size: int, max_positions: int) -> RopeSettings:
    """Parses and checks a section of RoPE settings. Raises `msgspec.ValidationError` on a bad value."""
    if (kind := section["rope_type"]) not in (*_KINDS, "proportional"):
        raise UnsupportedError(f"RoPE scaling of kind {kind!r} is not implemented, only {', '.join(_KINDS)}")
    for name, value in section.items():
        if name in _UNIMPLEMENTED or isinstance(value, dict):  # a dict would be the settings of one type of layer
            raise UnsupportedError(f"the RoPE setting `{name}` is not implemented")
    fields = {"original_max_position_embeddings": max(max_positions, 2), **section}
    fields |= {"kind": kind, "head_size": head_size, "max_positions": max_positions}
    settings = msgspec.convert(fields, RopeSettings)
    settings.rope()  # so that a missing value is found before the weights download
    return settings


def _blend(plain: Array, factor: float, stretched_share: Array) -> Array:
    share = stretched_share.clip(0, 1)
    blended: Array = plain * (1 - share) + plain / factor * share
    return blended


def _llama3(plain: Array, settings: RopeSettings) -> tuple[Array, float]:
    """Stretch the pairs that turn few times over the original context, and leave those that turn often."""
    few = settings.required("low_freq_factor")
    often = settings.required("high_freq_factor")
    turns = plain * settings.original_max_position_embeddings / math.tau
    return _blend(plain, settings.required("factor"), (often - turns) / max(often - few, 1e-9)), 1.0


def _yarn(plain: Array, settings: RopeSettings) -> tuple[Array, float]:
    """Returns YaRN's frequencies and magnitude.

    Pairs that turn few times over the original context are stretched, along a ramp that is linear in the pair's index,
    and attention is sharpened to match.
    """
    factor = settings.stretch

    def pair_that_turns(times: float) -> float:
        wavelength = settings.original_max_position_embeddings / times
        return len(plain) * math.log(wavelength / math.tau, settings.rope_theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(settings.beta_fast)
    last = pair_that_turns(settings.beta_slow)
    if settings.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(plain) - 1)
    magnitude = settings.attention_factor
    if magnitude is None:
        both = settings.mscale and settings.mscale_all_dim
        magnitude = sharpening(settings.mscale) / sharpening(settings.mscale_all_dim) if both else sharpening(1)
    return _blend(plain, factor, (np.arange(len(plain)) - first) / (last - first or 1e-3)), magnitude


def _long(plain: Array, settings: RopeSettings) -> tuple[Array, float]:
    """Returns long RoPE's frequencies under its short factors, and its magnitude."""
    if not len(settings.short_factor) == len(settings.long_factor) == len(plain):
        raise msgspec.ValidationError(f"its RoPE needs {len(plain)} numbers each in `short_factor` and `long_factor`")
    original = settings.original_max_position_embeddings
    magnitude = settings.attention_factor
    if magnitude is None:
        magnitude = math.sqrt(1 + math.log(max(settings.stretch, 1), original))
    return plain / np.array(settings.short_factor), magnitude


_KINDS: dict[str, Callable[[Array, RopeSettings], tuple[Array, float]]] = {
    "default": lambda plain, settings: (plain, 1.0),
    "linear": lambda plain, settings: (plain / settings.required("factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long,
}
