"""The kernels of an engine, as TensorRT's builder lists them in its verbose log."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_TENSOR = re.compile(r"Name: ([^,]*?)(?: \[profile \d+\])?, Dimensions: \[(.*?)\].*?Datatype: (\w+)")
_NO_WORK = re.compile(r"LayerType: (signal|wait|shape_call)")


class Tensor(NamedTuple):
    name: str
    shape: list[int]  # -1 where it varies
    dtype: str


class Kernel(NamedTuple):
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    line: str


def kernels_by_profile(messages: Iterable[str]) -> list[list[Kernel]]:
    found = defaultdict(list)
    for line in re.findall(r"^Name: .*", "\n".join(messages), re.M):
        name, _, rest = line.partition(", LayerType")
        if (graph := re.search(r"_myl(\d+)_\d+", name)) and not _NO_WORK.search(line):
            inputs, _, outputs = rest.partition("Outputs:")
            found[graph[1]].append(Kernel(name.removeprefix("Name: "), _tensors(inputs), _tensors(outputs), line))
    return list(found.values())


def cache_copies(kernels: Iterable[Kernel]) -> list[Tensor]:
    """Each tensor of a KV cache that is read by a kernel other than its update, attention or a matrix product."""
    copied = []
    for kernel in kernels:
        computes = "_mha_" in kernel.name or "LayerType: gemm" in kernel.line
        in_place = {tensor.name for tensor in kernel.outputs}
        for tensor in [] if computes else kernel.inputs:
            if (
                re.fullmatch(r"(past|present)\.(sliding\.)?\d+\.(key|value)", tensor.name)
                and tensor.name not in in_place
            ):
                copied.append(tensor)
    return copied


def _tensors(text: str) -> list[Tensor]:
    return [
        Tensor(name, [int(size) for size in shape.split(",") if size], dtype)
        for name, shape, dtype in _TENSOR.findall(text)
    ]
