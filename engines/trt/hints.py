"""What ONNX can't tell the builder about attention, set on the parsed network. None of it changes a result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..bundle.geometry import Geometry
from ..bundle.graph_io import Tensor
from ..gpu.pinned import size_of

QUERIES = "queries."  # begins the name of each output that `expose_queries` adds

# A mask adds 0 to what is seen, and far less than this to the rest. The network refers to this very array.
_LOWEST_SEEN = np.full((1, 1, 1, 1), -1, np.float32)


def attentions(trt: Any, network: Any) -> list[Any]:
    """The attention of each layer, where the graph has that operator."""
    found = []
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type.name == "ATTENTION_INPUT":
            layer.__class__ = trt.IAttentionInputLayer  # the bindings' way to reach a layer's own members
            found.append(layer.attention)
    return found


def expose_queries(network: Any, layers: Sequence[Any], geometry: Geometry) -> int:
    """Makes each layer's queries an output of the engine, and returns the bytes that they take.

    The builder then leaves them as they are. Otherwise it misses that heads share keys, and repeats the cache for each.
    """
    total = 0
    for index, attention in enumerate(layers):
        queries = attention.get_input(0)
        queries.name = f"{QUERIES}{index}"
        network.mark_output(queries)
        total += queries_bytes(queries.shape, geometry)
    return total


def queries_bytes(shape: Sequence[int], geometry: Geometry) -> int:
    """Returns the bytes that queries of `shape` [B, heads, T, head size] take in the widest pass."""
    return size_of([Tensor(QUERIES, geometry.cache_type, (shape[1], geometry.widest_prefill, shape[3]))], {})


def make_masks_boolean(trt: Any, network: Any, layers: Sequence[Any]) -> None:
    """Converts attention's masks to booleans, so that it skips the blocks of the KV cache that no row sees.

    Its cost then follows the live length. TensorRT-RTX 1.7 skips blocks for a boolean mask alone, and ignores
    `key_value_lengths` beside any mask.
    """
    seen: dict[str, Any] = {}  # by mask: layers share theirs, and so the work of finding its blocks
    for attention in layers:
        mask = attention.mask
        if mask.name not in seen:
            lowest = network.add_constant(_LOWEST_SEEN.shape, _LOWEST_SEEN).get_output(0)
            lowest = network.add_cast(lowest, mask.dtype).get_output(0)
            seen[mask.name] = network.add_elementwise(mask, lowest, trt.ElementWiseOperation.GREATER).get_output(0)
        attention.mask = seen[mask.name]
