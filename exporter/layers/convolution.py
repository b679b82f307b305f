"""A causal convolution of each channel by itself, and LFM2's mixer, which is little more than that."""

from dataclasses import dataclass, replace

import numpy as np

from .basic import Array, Linear
from .layer import Sample


@dataclass(frozen=True)
class Convolution:
    taps: Array  # [rows that it reads, channels], the current row last
    bias: Array | None = None

    def compute(self, x: Array, sample: Sample) -> Array:
        result = np.zeros_like(x)
        for rows in sample.sequences:
            padded = np.pad(x[rows], ((len(self.taps) - 1, 0), (0, 0)))
            for first, tap in enumerate(self.taps.astype(np.float32)):
                result[rows] += padded[first : first + rows.stop - rows.start] * tap
        return result if self.bias is None else result + self.bias.astype(np.float32)

    def widened(self, width: int) -> "Convolution":
        """With further channels, which pass through as they are."""
        spare = width - self.taps.shape[1]
        through = np.zeros((len(self.taps), spare), np.float32)
        through[-1] = 1
        bias = None if self.bias is None else np.pad(self.bias.astype(np.float32), (0, spare))
        return Convolution(np.hstack([self.taps.astype(np.float32), through]), bias)


@dataclass(frozen=True)
class GatedConvolution:
    """output(c * convolution(b * x)), where `input` gives b, c and x side by side."""

    input: Linear
    convolution: Convolution
    output: Linear

    def compute(self, x: Array, sample: Sample) -> tuple[Array, "GatedConvolution"]:
        before, after, values = np.split(self.input.compute(x), 3, axis=1)
        mixed = after * self.convolution.compute(before * values, sample)
        calibrated = replace(self, input=sample.calibrator(x)(self.input), output=sample.calibrator(mixed)(self.output))
        return self.output.compute(mixed), calibrated
