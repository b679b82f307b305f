"""Speculative decoding on ONNX: the target model's own text, sooner, with no PyTorch.

The names in `__all__` and the `foredraft` command are the public interface. Submodules are private.
"""

from .errors import ForedraftError
from .runtime.generator import Generator
from .runtime.results import Chunk, Result, Stats, TokenLogprob

__all__ = ["Chunk", "ForedraftError", "Generator", "Result", "Stats", "TokenLogprob"]
