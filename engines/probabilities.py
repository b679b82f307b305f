"""From a row of logits to log probabilities, for sampling and for checks against reference values alike."""

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    logprobs: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs
