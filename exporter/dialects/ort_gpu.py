"""The graphs for onnxruntime's CUDA and WebGPU providers: fused operators, in a form that both can capture."""

from typing import ClassVar, NamedTuple

import msgspec
from onnx import NodeProto

from ...engines.bundle.geometry import Geometry
from ..graph.cache_groups import CacheGroup
from ..graph.dialect import Plan, Stream
from ..graph.sliding_window import within_window_on_device
from ..graph.writer import GraphWriter, Value
from ..layers.attention import Attention
from ..layers.basic import Array, Linear, Norm, Shape, join
from ..layers.delta_net import DeltaNet
from ..layers.experts import BesideExperts, WithSharedExpert
from ..layers.grid import Grid
from ..layers.layer import Activation
from ..layers.mlp import Mlp
from ..quantization import kept_matmul, quantize
from ..quantization.gpu_matmul import ORT_PRODUCTS, n_bits
from .decomposed import DecomposedDialect
from .gpu_experts import OrtExperts
from .ort_attention import OrtAttention
from .ort_recurrent import GpuRecurrent, gated_norm


class _LastNorm(NamedTuple):
    result: Value
    node: NodeProto
    norm: Norm
    dtype: str


class OrtGpuDialect(DecomposedDialect):
    """Writes a model's graph in onnxruntime's fused operators, for its CUDA and WebGPU providers.

    The graph itself has only operators that CUDA and the CPU both run, and each GPU provider may have a variant of it.
    Nothing in it is copied from the host to the device, or back, since a graph with such a copy can't be captured.
    """

    opsets: ClassVar = {"": 23, "com.microsoft": 1}
    _products = ORT_PRODUCTS
    _recurrent_writer = GpuRecurrent
    _experts_writer = OrtExperts

    def __init__(self, graph: GraphWriter, shape: Shape, plan: Plan) -> None:
        super().__init__(graph, shape, plan)
        self._attention_forms = {group: OrtAttention(graph, group, self.geometry) for group in self._groups.distinct}
        self._before_widening: dict[Value, Value] = {}
        self._last_norm: _LastNorm | None = None
        # bfloat16 has too few digits for a long sum, and the states that a target hands its head may exceed float16.
        self.narrows_residual = self._type == "float16" and not (plan.target_states or plan.state_width)

    @classmethod
    def plan_geometry(cls, shape: Shape, plan: Plan) -> Geometry:
        return msgspec.structs.replace(super().plan_geometry(shape, plan), capturable=True)

    def _add_norm(self, residual: Value, x: Value, output_norm: Norm | None, norm: Norm | None) -> Stream:
        """Adds `x` to the residual stream and normalizes the sum, in one fused node if `norm` is an RMSNorm.

        That node has one type for all its tensors, and accumulates in float32.
        """
        if norm is None or norm.bias is not None:
            return super()._add_norm(residual, x, output_norm, norm)
        dtype = self._type if self.narrows_residual and not output_norm else "float32"
        if dtype == "float32":
            x = self.widen(x)
        else:
            residual = self.narrow(residual)
        if output_norm:  # its result is never narrowed: Gemma's is beyond float16
            x = self.norm(x, output_norm)
        kind = "com.microsoft.SkipSimplifiedLayerNormalization"
        inputs = [residual, x, self._graph.floats(norm.weight, dtype)]
        x, _, _, total = self._graph.node(kind, inputs, [None, "", "", None], epsilon=norm.epsilon)
        node = self._graph.nodes[-1]
        if dtype == "float32":
            x = self.narrow(x)
        else:
            total = self.widen(total)
        self._last_norm = _LastNorm(x, node, norm, dtype)
        return Stream(total, x)

    def _attend_to(self, x: Value, block: Attention, group: CacheGroup) -> Value:
        project = self._linear if block.gate else self._first_linear
        x, block = self._projected(x, block, group.shape, project)
        return self._attention_forms[group].attend(x, block, self._mask(block, group))

    def _gated_norm(self, x: Value, gate: Value, block: DeltaNet) -> Value:
        return gated_norm(self._graph, x, gate, block)

    def _mlp(self, x: Value, block: Mlp) -> Value:
        if block.gate is None or block.activation != "silu":
            return super()._mlp(x, block)
        both = self._first_linear(x, join(block.gate, block.up))
        x = self._gated(both, block)
        self._graph.add_variant("cuda", [x], [self._graph.op("com.microsoft.SwiGLU", both)])
        return self._linear(x, block.down)

    def _beside_experts(self, x: Value, block: BesideExperts) -> Value:
        self._last_norm = None  # the norm has several readers here, so nothing may be folded into it
        return super()._beside_experts(x, block)

    def _with_shared_expert(self, x: Value, block: WithSharedExpert) -> Value:
        self._last_norm = None  # the norm has several readers here, so nothing may be folded into it
        return super()._with_shared_expert(x, block)

    def widen(self, x: Value) -> Value:
        wide = super().widen(x)
        self._before_widening[wide] = x
        return wide

    def narrow(self, x: Value) -> Value:
        """Casts `x` to the working type, or if `widen` made it, returns the tensor from before that cast.

        So a residual stream that nothing else reads is never cast.
        """
        return self._before_widening.get(x) or super().narrow(x)

    def _first_linear(self, x: Value, linear: Linear) -> Value:
        """Writes a block's first product, which must be the only reader of the norm before it.

        In int4, the factors that balance the weights can then be folded into that norm's weights.
        """
        last = self._last_norm
        if self._product is not self._products["int4"] or linear.grid or last is None or last.result != x:
            return self._linear(x, linear)
        factors = quantize.balance(linear)
        if factors is not None:
            self._reweigh_norm(x, last.norm.weight / factors)
        self._widest_layer = max(self._widest_layer, len(linear.weight))
        return self._biased(n_bits(self._graph, x, linear, self._type, 4, factors), linear)

    def _reweigh_norm(self, normed: Value, weight: Array) -> None:
        """Replaces the weights of the last norm that was written, whose result is `normed`."""
        assert self._last_norm
        self._last_norm.node.input[2] = self._graph.floats(weight, self._last_norm.dtype)

    def _kept_product(self, x: Value, grid: Grid) -> Value | None:
        return kept_matmul.on_gpu(self._graph, x, grid, self._type)

    def _within_window(self, mask: Value, window: int) -> Value:
        """Returns `mask` with the sliding window applied.

        The kernels' own window won't do, since it counts slots, and a tree's branches share positions.
        """
        return within_window_on_device(self._graph, mask, window, self.geometry.capacity)

    def _fold_mask(self, mask: Value, group: CacheGroup) -> Value:
        """Returns `mask` unchanged, since `OrtAttention` shapes it for each form of attention."""
        return mask

    def _extend_cache(self, past: str, present: str, new: Value, group: CacheGroup) -> Value:
        """Stores this pass's hidden states in the KV cache. Keys and values are stored by `OrtAttention` instead."""
        slots = self._attention_forms[group].slots
        return self._graph.node("ScatterElements", [past, slots, new], [present], axis=2)[0]

    def activate(self, x: Value, activation: Activation) -> Value:
        if activation == "silu":
            return self._graph.op("com.microsoft.QuickGelu", x, alpha=1.0)
        return super().activate(x, activation)

    def _normalize(self, x: Value, weight: Value, epsilon: float) -> Value:
        return self._graph.op("RMSNormalization", x, weight, epsilon=epsilon)
