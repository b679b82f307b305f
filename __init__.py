"""Speculative decoding on ONNX: the target model's own text, sooner, with no PyTorch.

The names in `__all__` and the `foredraft` command are the public interface. Submodules are private.
"""

from .errors import ClosedError, ContextError, ForedraftError, QueueFullError
from .runtime.generator import Generator
from .runtime.results import Chunk, Result, Stats, TokenLogprob
from .runtime.server import create_app
from .version import VERSION

__version__ = VERSION

__all__ = [
    "Chunk",
    "ClosedError",
    "ContextError",
    "ForedraftError",
    "Generator",
    "QueueFullError",
    "Result",
    "Stats",
    "TokenLogprob",
    "create_app",
]
