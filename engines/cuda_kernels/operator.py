"""What each operator of `bundle/cuda_nodes.py` is at run time: a choice of kernels, and their launch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from ..bundle.cuda_nodes import Node
from ..cuda import Chip
from .compiler import Kernel

_Node = TypeVar("_Node", bound=Node)


class Buffer(NamedTuple):
    address: int
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class Launch(NamedTuple):
    kernel: Kernel
    blocks: tuple[int, ...]
    arguments: Mapping[str, float] = {}  # beside the node's attributes and its tensors' addresses, by name


class Target(NamedTuple):
    """The GPU and the working type that kernels are chosen for."""

    chip: Chip
    is_bfloat16: bool


Inputs = Mapping[str, Buffer]  # the inputs that a node is given, by name
Shapes = dict[str, tuple[int, ...]]  # the shapes of outputs, by name


class Operator(ABC, Generic[_Node]):
    """The base class for running one node of a graph.

    It is asked at load which `kernels` it may need, and while a pass is captured to `plan` a launch.
    """

    def __init__(self, node: _Node, target: Target, host_inputs: Inputs) -> None:
        self.node = node
        self.target = target
        self.host_inputs = host_inputs
        self.memory = 0  # the address of its `memory_bytes` on the GPU, which start as zeros

    @property
    @abstractmethod
    def kernels(self) -> list[Kernel]: ...

    @abstractmethod
    def plan(self, given: Inputs) -> tuple[Shapes, Launch]: ...

    @property
    def memory_bytes(self) -> int:
        return 0

    @property
    def staging_bytes(self) -> int:
        """The bytes of temporary GPU memory that `prepare` needs."""
        return 0

    def prepare(self, stage: Callable[[int, int], int], launch: Callable[[Launch], None]) -> None:
        """Fills the operator's `memory` at load.

        `stage(host address, bytes)` copies to the GPU, and returns the address there.
        """

    def kernel(self, file: str, threads: int, shared_bytes: int = 0, **macros: int) -> Kernel:
        kernel = Kernel.of(file, threads, shared_bytes, BFLOAT16=self.target.is_bfloat16, **macros)
        return kernel._replace(overlaps=not getattr(self.node, "computes_positions", 0))


def blocks_for(count: int, each: int) -> int:
    return -(-count // each)


def pages_each(given: Inputs) -> dict[str, int]:
    """Returns the kernel argument `pages_each`, the width of the page table, or {} if the node has no table."""
    return {"pages_each": given["pages"].shape[1]} if "pages" in given else {}
