"""One engine at one setting, and what an answer of it took."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx


@dataclass(frozen=True)
class Run:
    prompt_tokens: int
    ids: list[int]
    prefill: float  # seconds to the first token
    decode: float  # seconds from there to the last
    peak_bytes: int  # of the engine's process, so far
    steps: int | None = None  # target passes, where the engine tells


@dataclass(frozen=True)
class Contender:
    name: str
    answer: Callable[[list[int], int], Run]  # given the prompt and the most new tokens, from empty caches
    weight_bytes: int  # what one pass of its target reads
    peer_bits: int | None = None  # None for Foredraft


def decode_rate(runs: list[Run]) -> float:
    return sum(len(run.ids) - 1 for run in runs) / sum(run.decode for run in runs)


def peak_bytes(process: int | str = "self") -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def multiplied_bytes(graph_file: Path) -> int:
    """The size of an ONNX graph's matrices, which leaves out the tables that are only looked up."""
    graph = onnx.load(graph_file, load_external_data=False).graph
    reshaped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Reshape"}
    products = [node for node in graph.node if "MatMul" in node.op_type or node.op_type == "Product"]
    used = {reshaped.get(name, name) for node in products for name in node.input}
    stored = (entry for tensor in graph.initializer if tensor.name in used for entry in tensor.external_data)
    return sum(int(entry.value) for entry in stored if entry.key == "length")
