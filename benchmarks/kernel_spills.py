"""Compile every CUDA kernel of published models' shapes for each kind of GPU, and list those that spill registers.

It needs NVRTC and no GPU. All of it takes about 25 minutes on two cores.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from foredraft.engines.bundle import cuda_nodes as nodes
from foredraft.engines.cuda import Chip
from foredraft.engines.cuda_kernels.compiler import Kernel, compile_kernel
from foredraft.engines.cuda_kernels.operator import Buffer, Target
from foredraft.engines.cuda_kernels.program import OPERATORS
from foredraft.engines.paged.gpu_pages import MOVE

CHIPS = {  # an A100, an Orin NX, an RTX 4060, an H100 and an RTX 5090
    80: Chip(80, 108, 164 << 10),
    87: Chip(87, 8, 164 << 10),
    89: Chip(89, 24, 100 << 10),
    90: Chip(90, 132, 228 << 10),
    120: Chip(120, 170, 100 << 10),
}
PRECISIONS = {"fp16": 16, "bf16": 16, "int8": 8, "int4": 4, "awq": 4}  # the last has zero points


class Model(NamedTuple):
    width: int
    inner: int
    vocabulary: int
    heads: int
    key_heads: dict[int, int]  # by head size
    normed_heads: int = 0  # 2 for queries and keys, 3 for values too
    has_bias: int = 0
    window: int = 0
    activation: str = "silu"
    experts: tuple[int, int, int] | None = None  # how many, how many are chosen, and their inner width


MODELS = {
    "Gemma-3-1B": Model(1152, 6912, 262144, 4, {256: 1}, 2, window=512, activation="gelu"),
    "gemma-4-26B-A4B": Model(2816, 2112, 262144, 16, {256: 8, 512: 2}, 3, 0, 1024, "gelu", (128, 8, 704)),
    "gemma-4-E2B": Model(1536, 6144, 262144, 8, {256: 1, 512: 1}, 3, window=512, activation="gelu"),
    "granite-3.1-1b-a400m": Model(1024, 512, 49155, 16, {64: 8}, experts=(32, 8, 512)),
    "LFM2.5-1.2B": Model(2048, 8192, 65536, 32, {64: 8}, 2),
    "Llama-3.2-1B": Model(2048, 8192, 128256, 32, {64: 8}),
    "Mistral-7B": Model(4096, 14336, 32000, 32, {128: 8}, window=4096),
    "Qwen2.5-0.5B": Model(896, 4864, 151936, 14, {64: 2}, has_bias=1),
    "Qwen2.5-7B": Model(3584, 18944, 152064, 28, {128: 4}, has_bias=1),
    "Qwen3-4B": Model(2560, 9728, 151936, 32, {128: 8}, 2),
    "Qwen3-8B": Model(4096, 12288, 151936, 32, {128: 8}, 2),
    "Qwen3-30B-A3B": Model(2048, 6144, 151936, 32, {128: 4}, 2, experts=(128, 8, 768)),
    "Qwen3.5-4B's DFlash": Model(2560, 9728, 248320, 32, {128: 8}, 2),
    "Qwen3.5-9B": Model(4096, 12288, 248320, 16, {256: 4}, 2),
    "Qwen3.5-27B": Model(5120, 17408, 248320, 24, {256: 4}, 2),
    "Qwen3.5-35B-A3B": Model(2048, 512, 248320, 16, {256: 2}, 2, experts=(256, 8, 512)),
    "Qwen3.8-27B's DFlash": Model(5120, 17408, 248320, 32, {128: 8}, 2),
    "SmolLM3-3B": Model(2048, 11008, 128256, 16, {128: 4}),
}


def nodes_of(model: Model, bits: int) -> Iterator[nodes.Node]:
    def product(inputs: int, outputs: int, **others: object) -> nodes.Product:
        return nodes.Product(input_width=inputs, output_width=outputs, stored_inputs=inputs, bits=bits, **others)

    width, gate = model.width, f"{model.activation}_gate"
    is_fused = int(model.activation == "silu")  # Gemma normalizes each block's output, so its norms stand alone
    block_ending = "residual" if is_fused else "narrow"
    for head_size, key_heads in model.key_heads.items():
        layer = {"heads": model.heads, "kv_heads": key_heads, "head_size": head_size}
        ending = {"ending": "wide"} if model.normed_heads else {"ending": "to_heads", **layer}
        outputs = (model.heads + 2 * key_heads) * head_size
        yield product(width, outputs, is_normed=is_fused, has_bias=model.has_bias, **ending)
        if model.normed_heads:
            yield nodes.Heads(**layer, normed_heads=model.heads + (model.normed_heads - 1) * key_heads, epsilon=0)
        yield from (nodes.Attention(**layer, scale=1, window=window) for window in {0, model.window})
        yield product(model.heads * head_size, width, ending=block_ending)
    yield product(width, 2 * model.inner, is_normed=is_fused, ending=gate)
    yield product(model.inner, width, ending=block_ending)
    yield product(width, model.vocabulary, is_normed=is_fused, ending="wide")
    yield from (nodes.Norm(width=width), nodes.Summary(width=model.vocabulary, top=64), nodes.Keep(scale=1))
    yield nodes.Recall(width=width, scale=1, is_bfloat16=0)
    if model.experts:
        count, chosen, inner = model.experts
        yield from (nodes.ExactProduct(), nodes.Route(experts=count, chosen=chosen, renormalizes=1))
        yield product(width, 2 * inner, experts=count, repeats=chosen, ending=gate)
        yield product(inner, width, experts=count, ending="wide")
        yield nodes.Norm(width=width, is_wide=1, chosen=chosen)


def kernels_of(model: str, precision: str, sm: int) -> Iterator[tuple[Kernel, int]]:
    weights = {"zeros": Buffer(0, ())} if precision == "awq" else {}
    yield MOVE, sm
    for node in nodes_of(MODELS[model], PRECISIONS[precision]):
        operator = OPERATORS[type(node)](node, Target(CHIPS[sm], precision == "bf16"), weights)
        yield from ((kernel, sm) for kernel in operator.kernels)


def faults(cases: Iterable[tuple[str, str, int]]) -> tuple[int, list[str]]:
    """How many kernels there are, and a line for each that spills or wants more shared memory than a block can have."""

    def fault(kernel: Kernel, sm: int) -> str | None:
        spilled = compile_kernel(kernel, sm)[1]
        if spilled or kernel.shared_bytes > CHIPS[sm].shared_bytes - 2048:
            return f"sm {sm}, {spilled} bytes spilled, {kernel.shared_bytes} shared: {kernel.file} {kernel.definitions}"
        return None

    wanted = list(dict.fromkeys(each for case in cases for each in kernels_of(*case)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return len(wanted), list(filter(None, pool.map(lambda each: fault(*each), wanted)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--sm", choices=CHIPS, type=int, action="append")
    args = parser.parse_args()
    count, found = faults(itertools.product(args.model or MODELS, args.precision or PRECISIONS, args.sm or CHIPS))
    print(*found, f"{len(found)} of {count} kernels are at fault.", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
