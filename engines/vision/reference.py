"""Comparing an image encoder's features with those that export computed from the unquantized checkpoint."""

import numpy as np

from ..backend import Floats

# The largest relative error that rounding explains. SmolVLM's encoder is off by 0.12 in int8, which adds a KL of 0.001.
# A wrong encoder is near 1.
MOST_ERROR = 0.4


def relative_error(features: Floats, reference: Floats) -> float:
    """The root mean square of the difference, as a share of the reference's. Infinite after an overflow."""
    error = np.linalg.norm(features.astype(np.float64) - reference) / max(float(np.linalg.norm(reference)), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
