"""What a target's graph does with the rows of images. Every dialect writes it alike, in float32."""

from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.geometry import ImageGeometry
from ..graph.writer import GraphWriter, Value


def with_features(
    graph: GraphWriter, embedded: Value, index: Value, images: ImageGeometry, width: int
) -> tuple[Value, list[Value]]:
    """Returns `embedded` with each image's features in its rows, and the parts to add after the first layers.

    There is one further part for each such layer. `index` is `graph_io.IMAGE_INDEX`, with the rows that `embedded` has.
    """
    parts = [graph.op("Gather", graph_io.IMAGE_ROWS, index)]
    if (count := images.width // width) > 1:
        parts = graph.node("Split", [*parts, graph.constant([width] * count)], [None] * count, axis=2)
    return graph.op("Where", _is_image(graph, index, [2]), parts[0], embedded), parts[1:]


def seeing_whole_images(graph: GraphWriter, mask: Value, index: Value) -> Value:
    """Returns `mask` [B, 1, T, S], changed so that an image's rows see every column that any row sees.

    That is safe because such an image has a pass to itself.
    """
    seen_by_any = graph.op("ReduceMax", mask, graph.constant([2]))
    return graph.op("Where", _is_image(graph, index, [1, 3]), seen_by_any, mask)


def _is_image(graph: GraphWriter, index: Value, new_axes: list[int]) -> Value:
    """Returns whether each row is an image's, with `new_axes` added.

    It compares in float32, for which WebGPU has every kernel.
    """
    lines = graph.op("Unsqueeze", graph.op("Cast", index, to=TensorProto.FLOAT), graph.constant(new_axes))
    return graph.op("Greater", lines, graph.constant(0, "float32"))
