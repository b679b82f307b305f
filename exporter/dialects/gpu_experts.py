"""A mixture of experts on a GPU, in the form that reads the least for each backend. Its rows are [rows, width]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ..graph.writer import GraphWriter, Value, onnx_type
from ..layers.basic import Array, Linear
from ..layers.experts import Experts
from ..quantization import quantize, stacked
from ..quantization.exact_matmul import exact_product
from ..quantization.gpu_matmul import CUDA_TILE
from .routing import as_int32, route

Activate = Callable[[Value], Value]


class ExpertWeights(NamedTuple):
    """The stored weights of one layer's experts: `first` has the gate and up projections, and `second` the down.

    In `first`, each gate's row comes just before its up projection's, as CUDA's operators want.
    """

    first: stacked.Stack
    second: stacked.Stack
    input_scales: Array | None  # the block's own, divided by the factors of `quantize.balance`


class _ExpertsWriter:
    def __init__(self, graph: GraphWriter, block: Experts, precision: str, dtype: str) -> None:
        self._graph = graph
        self._block = block
        self._precision = precision
        self._type = dtype

    def _store(self, store: stacked.Store) -> ExpertWeights:
        block = self._block
        interleaved = np.arange(2 * block.inner).reshape(2, -1).T.reshape(-1)
        factors = None
        if self._precision == "int4":
            factors = quantize.balance(Linear(block.gate_and_up(0).weight, input_power=block.router.input_power))

        first = stacked.Matrices(block.count, lambda expert: block.gate_and_up(expert).weight[interleaved], factors)
        second = stacked.Matrices(block.count, lambda expert: block.down(expert).weight)
        stacks = [store(self._graph, matrices, self._precision, self._type) for matrices in (first, second)]
        scales = block.input_scales
        if factors is not None:
            scales = (1 if scales is None else scales) / factors
        return ExpertWeights(stacks[0], stacks[1], scales)

    def _cast(self, x: Value, dtype: str) -> Value:
        """Casts `x` to `dtype`, between the working type and float32. Adds no node if the working type is float32."""
        return x if self._type == "float32" else self._graph.op("Cast", x, to=onnx_type(dtype))

    def _padded(self, x: Value, stack: stacked.Stack, inputs: int, rank: int, axis: int) -> Value:
        """Pads the `inputs` channels along `axis` with zeros, up to the whole blocks that `stack` has."""
        pads = np.zeros((2, rank), np.int64)
        pads[1, axis] = stack.inputs - inputs
        return self._graph.op("Pad", x, self._graph.constant(pads.reshape(-1))) if pads.any() else x


class TensorRtExperts(_ExpertsWriter):
    """Writes a block of experts for TensorRT: each token gathers its experts' matrices, multiplies and sums.

    TensorRT compiles that to one kernel, which reads the quantized weights in place. With `MatMul`, it would first copy
    them out as floats.
    """

    def write(self, x: Value, activate: Activate) -> Value:
        graph = self._graph
        op = graph.op
        block = self._block
        weights = self._store(stacked.for_tensorrt)
        x = self._cast(x, "float32")
        shares, experts = route(graph, exact_product(graph, x, block.router), block)
        if weights.input_scales is not None:
            x = op("Mul", x, graph.floats(weights.input_scales, "float32"))

        def product(x: Value, stack: stacked.Stack, inputs: int) -> Value:
            """Multiplies `x` [rows, 1 or chosen, inputs] by each row's experts, giving [rows, chosen, outputs]."""
            x = op("Unsqueeze", self._padded(x, stack, inputs, rank=3, axis=2), graph.constant([2]))
            matrices = self._cast(op("Gather", stack.values, as_int32(graph, experts)), "float32")
            return op("ReduceSum", op("Mul", matrices, x), graph.constant([3]), keepdims=0)

        both = product(op("Unsqueeze", x, graph.constant([1])), weights.first, block.width)
        both = op("Reshape", both, graph.constant([0, 0, block.inner, 2]))
        gate, up = (op("Gather", both, graph.constant(part), axis=3) for part in range(2))
        results = product(op("Mul", activate(gate), up), weights.second, block.inner)
        results = op("Mul", results, op("Unsqueeze", shares, graph.constant([2])))
        return self._cast(op("ReduceSum", results, graph.constant([1]), keepdims=0), self._type)


class OrtExperts(_ExpertsWriter):
    """Writes a block of experts for onnxruntime's CUDA and WebGPU providers.

    CUDA has one operator for the whole block. WebGPU's asks the host which experts to run, and so can't be captured.
    There a pass gathers as many experts as its rows can have chosen, in floats, and runs every row through each.
    """

    def write(self, x: Value, activate: Activate) -> Value:
        graph = self._graph
        block = self._block
        weights = self._store(stacked.for_onnxruntime)
        logits = exact_product(graph, self._cast(x, "float32"), block.router)
        if weights.input_scales is not None:
            x = graph.op("Mul", x, graph.floats(weights.input_scales, self._type))
        result = self._gathered(x, logits, weights, activate)
        self._add_variants(x, logits, weights, result)
        return result

    def _add_variants(self, x: Value, logits: Value, weights: ExpertWeights, result: Value) -> None:
        if self._block.width % CUDA_TILE == self._block.inner % CUDA_TILE == 0:
            self._graph.add_variant("cuda", [result], [self._fused(x, self._cast(logits, self._type), weights)])

    def _fused(self, x: Value, logits: Value, weights: ExpertWeights) -> Value:
        block = self._block
        first, second, _ = weights
        settings = {
            "k": block.chosen,
            "normalize_routing_weights": int(block.renormalizes),
            "activation_type": "swiglu" if block.activation == "silu" else "geglu",
            "swiglu_fusion": 1,
        }
        if not first.scales:
            return self._graph.op("com.microsoft.MoE", x, logits, first.values, "", second.values, **settings)
        settings |= {"expert_weight_bits": first.bits, "block_size": stacked.ORT_BLOCK, "weights_prepacked": 0}
        inputs = [x, logits, first.values, first.scales, "", second.values, second.scales]
        return self._graph.op("com.microsoft.QMoE", *inputs, **settings)

    def _gathered(self, x: Value, logits: Value, weights: ExpertWeights, activate: Activate) -> Value:
        graph = self._graph
        op = graph.op
        block = self._block
        zero = graph.constant(0, "float32")
        shares, experts = route(graph, logits, block)
        most = op("Shape", op("Reshape", shares, graph.constant([-1])))
        # Not by `ScatterElements`, which starts with a copy that WebGPU's replay leaves out.
        each_alone = op("Gather", graph.weight(np.eye(block.count, dtype=np.float32)), as_int32(graph, experts))
        shares = op(
            "Squeeze", op("MatMul", op("Unsqueeze", shares, graph.constant([1])), each_alone), graph.constant([1])
        )
        # By a comparison, so that one request's NaN can't disturb the choice of another's experts.
        is_used = op("Cast", op("Greater", shares, zero), to=TensorProto.FLOAT)
        is_used = op("ReduceMax", is_used, graph.constant([0]), keepdims=0)
        _, used_first = graph.node("TopK", [is_used, graph.constant([block.count])], [None, None])
        used_first = op("Cast", used_first, to=TensorProto.FLOAT)  # WebGPU slices no integers
        used = as_int32(graph, op("Slice", used_first, graph.constant([0]), most))

        def product(x: Value, stack: stacked.Stack, inputs: int) -> Value:
            """Multiplies `x` [1 or used, inputs, rows] by each used expert, giving [used, outputs, rows]."""
            return op("MatMul", stacked.gather(graph, stack, used), self._padded(x, stack, inputs, rank=3, axis=1))

        both = product(op("Unsqueeze", op("Transpose", x), graph.constant([0])), weights.first, block.width)
        both = op("Reshape", self._cast(both, "float32"), graph.constant([0, block.inner, 2, -1]))
        gate, up = (op("Gather", both, graph.constant(part, "int32"), axis=2) for part in range(2))
        shares = op("Unsqueeze", op("Gather", op("Transpose", shares), used), graph.constant([1]))
        # An expert may overflow on a row that did not choose it.
        hidden = op("Where", op("Greater", shares, zero), op("Mul", op("Mul", activate(gate), up), shares), zero)
        results = self._cast(product(self._cast(hidden, self._type), weights.second, block.inner), "float32")
        return self._cast(op("Transpose", op("ReduceSum", results, graph.constant([0]), keepdims=0)), self._type)
