"""The operators of a `cuda` graph's variant for `engines/cuda_kernels`, for exporter and runtime alike.

Each class is an operator, and its fields are a node's attributes. Every input and output is optional. Rows may lie
along any leading axes. "Narrow" is the graph's working type, float16 or bfloat16, and "wide" is float32.
"""

from dataclasses import dataclass
from typing import ClassVar

WORKING_TYPE = "narrow"

# The inputs that say where each row is, in its sequence and in the KV cache. See `paging.py`.
_PLACING = ("row_table", "pages", "positions")
# The inputs of RoPE. `frequencies` is [short or long RoPE, pairs of a head, radians a position and magnitude].
_TURNING = (*_PLACING, "frequencies", "long_rope", "query_scales", "key_centre")


@dataclass(frozen=True)
class Node:
    INPUTS: ClassVar[tuple[str, ...]]
    # Further inputs, after INPUTS: weights that are repacked on their way to the GPU.
    HOST_INPUTS: ClassVar[tuple[str, ...]] = ()
    OUTPUTS: ClassVar[dict[str, str]]  # each output's name and type
    SCRATCH: ClassVar[str] = ""  # names an output that every such node has, and that no other node reads


@dataclass(frozen=True, kw_only=True)
class _Layer(Node):
    """The attributes that describe one attention layer: its heads, and where its keys and values are in a page."""

    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    first_line: int = 0  # where the layer's keys and values start in each page
    # The graph computes the positions itself, so they can't be read while the nodes before this one still run.
    computes_positions: int = 0


@dataclass(frozen=True, kw_only=True)
class Product(_Layer):
    """ending(x W' + bias). W is stored as `MatMul` or `MatMulNBits` takes it, or with a first axis for `experts`.

    | Ending                 | Gives |
    |---|---|
    | narrow, wide           | The result, in that type |
    | silu_gate, gelu_gate   | narrow = activation(gate) * value * `output_scales` |
    | residual               | wide = result + `residual`; narrow = wide * `norm_weights`; the `squares` of wide |
    | to_heads               | As `Heads` does, where there is no norm |

    A product that is given those `squares` as `x_squares` completes the RMSNorm, and multiplies by `norm_scale`.
    """

    INPUTS = ("x", "x_squares", "picked", "jobs", "bias", "residual", "norm_weights", "output_scales", *_TURNING)
    HOST_INPUTS = ("values", "scales", "zeros")
    OUTPUTS: ClassVar = {"narrow": WORKING_TYPE, "wide": "float32", "squares": "float32"}

    input_width: int
    output_width: int
    stored_inputs: int  # `input_width`, plus W's padding
    bits: int = 16
    block: int = 32  # inputs that share a scale
    experts: int = 0  # an expert's gates and values alternate. A dense gate is the first half of the outputs
    repeats: int = 1  # how many of the experts' choices read each row of x
    ending: str = "narrow"
    has_bias: int = 0
    is_normed: int = 0
    epsilon: float = 0.0
    norm_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Heads(_Layer):
    """Normalizes and rotates queries and keys, writes keys and values to their pages, and gives the queries."""

    INPUTS = ("projected", "norm_weights", *_TURNING, "axis_positions", "pair_axes")
    OUTPUTS: ClassVar = {"narrow": WORKING_TYPE}

    normed_heads: int  # how many heads, counted from the first, are normalized
    is_whole: int = 0  # one norm spans all queries, and one all keys
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Attention(_Layer):
    """Attention on the paged KV cache.

    Each row attends to its sequence's cached tokens, its ancestors and itself. If the node is not causal, it attends to
    all the rows of its sequence.
    """

    INPUTS = ("queries", "output_scales", *_PLACING, "image_index")
    OUTPUTS: ClassVar = {"results": WORKING_TYPE, "partials": "float32"}
    SCRATCH = "partials"

    scale: float
    window: int = 0
    is_causal: int = 1
    whole_images: int = 0  # a row whose `image_index` is not 0 is not causal
    first_seen: int = 0  # the first position that any row attends to


@dataclass(frozen=True, kw_only=True)
class Norm(Node):
    """total = residual + output_norm(scale * x), and normed = norm(total). Both norms are RMSNorm."""

    INPUTS = ("x", "picked", "shares", "output_weights", "residual", "weights")
    OUTPUTS: ClassVar = {"total": "float32", "normed": WORKING_TYPE}

    width: int
    is_wide: int = 0  # x is float32
    chosen: int = 0  # if not 0, x is the sum of this many experts' rows, each times its share
    scale: float = 1.0
    output_epsilon: float = 0.0
    epsilon: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Summary(Node):
    """Computes `graph_io.summaries` from logits.

    With `ids` and `columns`, the logits are for some tokens only, and the node also spreads them over the whole
    vocabulary.
    """

    INPUTS = ("logits", "ids", "columns")
    OUTPUTS: ClassVar = dict.fromkeys(("top_logits", "sums", "logsumexp", "all_logits"), "float32") | {
        "top_ids": "int64"
    }

    width: int
    top: int


@dataclass(frozen=True, kw_only=True)
class Keep(Node):
    """Writes hidden states to their pages. Its output is never written, and only makes the node a part of the graph."""

    INPUTS = ("states", "row_table", "pages")
    OUTPUTS: ClassVar = {"kept": "float32"}

    scale: float


@dataclass(frozen=True, kw_only=True)
class Recall(Node):
    """Reads hidden states back from their pages, as [1, T, width].

    Each row gets the state in its entry of `slots` within its sequence or, without that input, the state in its
    parent's slot.
    """

    INPUTS = ("slots", "row_table", "pages")
    OUTPUTS: ClassVar = {"states": "float32"}

    width: int
    scale: float
    is_bfloat16: int  # whether the model that stored the states computes in bfloat16


@dataclass(frozen=True, kw_only=True)
class ExactProduct(Node):
    """`MatMul` in float32, whose order of sums doesn't depend on the number of rows."""

    INPUTS = ("x", "weights")
    OUTPUTS: ClassVar = {"wide": "float32"}


@dataclass(frozen=True, kw_only=True)
class Route(Node):
    """Chooses each row's experts. Outputs their `shares` of the result, and the `jobs` for `Product`."""

    INPUTS = ("logits", "row_table")
    OUTPUTS: ClassVar = {"shares": "float32", "jobs": "int32", "tickets": "int32"}
    SCRATCH = "tickets"

    experts: int
    chosen: int
    renormalizes: int
