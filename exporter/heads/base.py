"""What export asks of each kind of head, and what it gives one to build its graph with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from onnx import TensorProto

from ...engines.bundle import graph_io
from ...engines.bundle.manifest import Head
from ...errors import ForedraftError
from ..checkpoint.weights import Tensors
from ..graph.capture_states import Tap
from ..graph.dialect import Dialect
from ..graph.hidden_states import SHRINK, from_cache
from ..graph.writer import GraphWriter, Value
from ..layers.basic import Array, Linear, Shape


@dataclass(frozen=True)
class TargetSpec:
    """The target that a drafter was trained for, as far as its checkpoint says."""

    width: int | None = None
    vocabulary: int | None = None
    layers: int | None = None
    least_layers: int = 0
    named_vocabulary: int | None = None  # for the message, where `vocabulary` need not match

    def check(self, drafter: str, target: str, shape: Shape) -> None:
        pairs = (self.width, shape.width), (self.vocabulary, shape.vocabulary), (self.layers, shape.layers)
        if shape.layers < self.least_layers or any(theirs not in (None, ours) for theirs, ours in pairs):
            found = TargetSpec(shape.width, shape.vocabulary, shape.layers)
            raise ForedraftError(
                f"{drafter} was made for a target with {self}, and {target} has {found}. Name the target that it "
                "was trained for, or train a drafter for this one with `foredraft distill`."
            )

    def __str__(self) -> str:
        layers = self.layers or (self.least_layers and f"at least {self.least_layers}")
        parts = {
            "hidden size {}": self.width,
            "{} layers": layers,
            "{} tokens": self.vocabulary or self.named_vocabulary,
        }
        return ", ".join(form.format(value) for form, value in parts.items() if value)


@dataclass(frozen=True)
class HeadSpec:
    """What must be known of a head before its first layer is written. Some of it comes from the weights."""

    head: Head
    shape: Shape
    target_spec: TargetSpec
    tokens: Array | None  # the target's id for each row of its output layer. None if that has them all
    own_state: int = 0  # the width of what it feeds back to itself
    causal: bool = True
    flags_guesses: bool = False  # the head calls `HeadBuilder.is_guess`
    known: Array | None = None  # without `tokens`: the ids that it was trained on, if not all
    features: int = 0  # the width of `graph_io.FEATURES`


class Borrowed(Protocol):
    """What a head borrows from its target: the embedding, the output layer, and where the keys and values lie."""

    def last_layers(self) -> Mapping[bool, int]:
        """Returns the first page line of the target's last sliding layer (True) and of its last other one (False)."""

    def embedding(self) -> Array: ...

    def lm_head(self) -> Linear: ...


@dataclass(frozen=True)
class HeadBuilder:
    """A head's graph while it is written, with helpers for reading the target's states. B is always 1."""

    graph: GraphWriter
    net: Dialect
    target: Borrowed
    tokens: Array | None  # the ids that the graph scores, if not all

    def is_guess(self) -> Value:
        """[1, T, 1]: true for the rows whose hidden states the target has yet to compute."""
        graph = self.graph
        flags = graph.op("Greater", graph_io.IS_GUESS, graph.constant(0, "float32"))
        return graph.op("Unsqueeze", flags, graph.constant([2]))

    def slots(self, back: int = 0) -> Value:
        """Returns the slots [T] that lie `back` before each row's position, but not below 0."""
        op = self.graph.op
        constant = self.graph.constant
        positions = op("Reshape", graph_io.POSITIONS, constant([-1]))
        return op("Max", op("Sub", positions, constant(back)), constant(0)) if back else positions

    def target_states(self, slots: Value, width: int, first: int = 0) -> Value:
        """Reads `width` channels of the target's hidden states in `slots`, as float32 [1, T, width].

        `first` is the first channel, and skips the copies of keys and values. Pages hold no such copies, since a head
        can attend to the pages themselves.
        """
        tensors = graph_io.target_states(self.net.geometry)
        states = from_cache(self.graph, tensors, slots, width, graph_io.TARGET_LANE, first)
        if self.net.paged:
            self.net.paged.recall_states(states, width, slots)
        return states

    def embedded(self) -> Value:
        """The target's embedding of each token, looked up on the host. The head's shape needs a `lookup_width`."""
        self.graph.table = self.target.embedding()
        return graph_io.LOOKED_UP

    def state_before(self, from_target: Value, width: int) -> Value:
        """Returns each row's input state, for a head that feeds its own state back.

        A row that is a guess gets the state that the head left for its parent. Any other row gets `from_target`.
        """
        geometry = self.net.geometry
        parents = self.slots(back=1) if geometry.in_cpu_dialect or not geometry.layers else self._parent_slots()
        own = from_cache(self.graph, graph_io.pasts(geometry)[-geometry.state_tensors :], parents, width)
        if self.net.paged:
            self.net.paged.recall_states(own, width)
        return self.graph.op("Where", self.is_guess(), own, from_target)

    def hide_first_slot(self) -> None:
        """Hides slot 0 from the head's attention. Call it before writing any layer.

        The first token has no state before it, so a head that reads the previous state never saw it in training.
        """
        graph = self.graph
        hidden = np.zeros(self.net.geometry.capacity, np.float32)
        hidden[0] = graph_io.HIDDEN
        span = graph.op("Shape", graph_io.MASK, start=3)
        visible = graph.op("Slice", graph.weight(hidden), graph.constant([0]), span)
        self.net.use_mask(graph.op("Min", graph_io.MASK, visible))
        if self.net.paged:
            self.net.paged.hide_first_slot()

    def project(self, states: Value, linear: Linear) -> Value:
        """Applies a linear layer with no bias to raw hidden states, scaled so that they can't overflow float16."""
        if self.net.geometry.cache_type != "float16":
            return self.net.linear(states, linear)
        factor = self.graph.constant(SHRINK, "float32")
        return self.graph.op("Mul", self.net.linear(self.graph.op("Div", states, factor), linear), factor)

    def score(self, logits: Sequence[Value]) -> None:
        """Ends the graph with these rows of logits, each [1, 1, tokens], in place of `lm_head`.

        A requested row beyond them gets the last.
        """
        op = self.graph.op
        constant = self.graph.constant
        rows = op("Squeeze", op("Concat", *logits, axis=1), constant([0]))
        scored = op("Gather", rows, op("Min", graph_io.LOGIT_ROWS, constant(len(logits) - 1)))
        self.net.end(scored)

    def _parent_slots(self) -> Value:
        """Returns [T]: the last slot that each row sees before its own, or 0.

        It is computed in float32, which every device can reduce.
        """
        graph = self.graph
        op = graph.op
        along_rows = graph.constant([3])
        every_slot = graph.weight(np.arange(self.net.geometry.capacity, dtype=np.float32))
        slots = op("Slice", every_slot, graph.constant([0]), op("Shape", graph_io.MASK, start=3))
        seen = op("Add", graph_io.MASK, slots)  # [1, 1, T, S]: a slot's number, or far below 0 where it is hidden
        zero = graph.constant(0, "float32")
        earlier = op("Where", op("Less", seen, op("ReduceMax", seen, along_rows)), seen, zero)
        parents = op("Reshape", op("ReduceMax", earlier, along_rows), graph.constant([-1]))
        return op("Cast", parents, to=TensorProto.INT32)


class HeadArchitecture(Protocol):
    """One kind of head, such as EAGLE-3, as its config and the target's shape describe it.

    A constructor raises `msgspec.ValidationError` for a malformed config, and `UnsupportedError` for a setting that it
    doesn't implement.
    """

    @property
    def target_spec(self) -> TargetSpec:
        """The target that the head was trained for, as far as its config says."""

    @property
    def taps(self) -> Sequence[Tap]: ...

    def spec(self, tensors: Tensors) -> HeadSpec: ...

    def build(self, builder: HeadBuilder, tensors: Tensors, rows: Array | slice) -> None:
        """Writes the head's graph. `rows` are the rows of its output layer that the graph is to have, in order."""


def mapped_tokens(tensors: Tensors, source: str, vocabulary: int) -> Array | None:
    """The target's id for each row of `lm_head`, or None if those are the same. `vocabulary` is the target's.

    A checkpoint stores how far each id is from its row's number.
    """
    if "d2t" not in tensors:
        rows = head_rows(tensors, vocabulary)
        return None if rows == vocabulary else np.arange(min(rows, vocabulary))
    count = head_rows(tensors, 0)
    ids: Array = np.arange(count) + tensors.read("d2t", count, types=("I64", "I32"))
    if not count or ids.min() < 0 or ids.max() >= vocabulary or len(np.unique(ids)) < count:
        raise ForedraftError(
            f"The d2t tensor of {source} doesn't give each of its {count} tokens its own among the target's "
            f"{vocabulary}. Download or save the checkpoint again."
        )
    return ids


def head_rows(tensors: Tensors, otherwise: int) -> int:
    """Returns the number of rows in the drafter's own output layer, or `otherwise` if it has none."""
    return (*tensors.shape("lm_head.weight"), 0)[0] if "lm_head.weight" in tensors else otherwise


def checked_tokens(tensors: Tensors, source: str, vocabulary: int, spec: TargetSpec) -> tuple[Array | None, TargetSpec]:
    """Returns the target's id for each row of `lm_head` (None if those are the same), and the spec to check.

    If the ids fit only the larger vocabulary that the drafter's config names, the returned spec requires that one.
    """
    named = spec.named_vocabulary or vocabulary
    if "d2t" in tensors and named > vocabulary:
        ids = mapped_tokens(tensors, source, named)
        if ids is not None and ids.max() >= vocabulary:
            return ids, replace(spec, vocabulary=named)
    return mapped_tokens(tensors, source, vocabulary), spec
