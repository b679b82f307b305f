"""The operators of one graph on one GPU: loading their kernels and weights, and running each."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from ..bundle import cuda_nodes
from ..cuda import aligned
from . import attention, product, small_operators
from .launcher import Launcher
from .operator import Inputs, Launch, Operator, Target

OPERATORS: dict[type[cuda_nodes.Node], type[Operator[Any]]] = {
    cuda_nodes.Product: product.Product,
    cuda_nodes.Heads: attention.Heads,
    cuda_nodes.Attention: attention.Attention,
    cuda_nodes.Norm: small_operators.Norm,
    cuda_nodes.Summary: small_operators.Summary,
    cuda_nodes.Keep: small_operators.Keep,
    cuda_nodes.Recall: small_operators.Recall,
    cuda_nodes.ExactProduct: small_operators.ExactProduct,
    cuda_nodes.Route: small_operators.Route,
}

# Makes an output, given its name and shape. Returns its address, or 0 if the node lacks that output.
MakeOutput = Callable[[str, tuple[int, ...]], int]


class Program:
    """The operators of one graph, with their kernels and weights on the GPU.

    `add` every node, then `load`, and from then on `run` any. `load` and `run` belong inside `with device:`.
    """

    def __init__(self, launcher: Launcher, is_bfloat16: bool) -> None:
        self.operators: list[Operator[Any]] = []
        self._launcher = launcher
        self._target = Target(launcher.chip, is_bfloat16)
        self._attributes: list[dict[str, Any]] = []

    def add(self, node: cuda_nodes.Node, host_inputs: Inputs) -> int:
        """Adds a node, and returns its number for `run`. Its `host_inputs` must stay valid until `load` returns."""
        self.operators.append(OPERATORS[type(node)](node, self._target, host_inputs))
        self._attributes.append(asdict(node))
        return len(self.operators) - 1

    def load(self) -> None:
        """Loads every operator's kernels, and repacks its weights onto the GPU.

        All weights share one allocation, since the driver rounds each up to 2 MB.
        """
        device = self._launcher.device
        self._launcher.load(kernel for operator in self.operators for kernel in operator.kernels)
        size = max(sum(aligned(operator.memory_bytes) for operator in self.operators), 1)
        address = device.allocate(size)
        device.zero(address, size)
        most = max(operator.staging_bytes + aligned(1) * len(operator.host_inputs) for operator in self.operators)
        with device.borrow(max(most, 1)) as staging:
            for number, operator in enumerate(self.operators):
                operator.memory = address
                address += aligned(operator.memory_bytes)
                operator.prepare(self._stager(staging), partial(self._launch, number, {}))

    def run(self, number: int, given: Inputs, make_output: MakeOutput) -> None:
        shapes, launch = self.operators[number].plan(given)
        addresses = {name: buffer.address for name, buffer in given.items()}
        self._launch(number, addresses | {name: make_output(name, shape) for name, shape in shapes.items()}, launch)

    def _launch(self, number: int, addresses: dict[str, int], launch: Launch) -> None:
        self._launcher.launch(launch.kernel, launch.blocks, self._attributes[number] | addresses | {**launch.arguments})

    def _stager(self, free: int) -> Callable[[int, int], int]:
        def stage(source: int, size: int) -> int:
            nonlocal free
            address, free = free, free + aligned(size)
            self._launcher.device.upload_unpinned(address, source, size)
            return address

        return stage
