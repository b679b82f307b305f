"""DSpark's three kinds of Markov head. Each turns the previous token's embedding into the code of a bias."""

import numpy as np

from ..families.loading import Weights
from ..graph.writer import GraphWriter, Value
from ..layers.basic import Linear
from ..quantization.exact_matmul import exact_product


def row_of(graph: GraphWriter, x: Value, row: int) -> Value:
    """Returns one row of `x`, with its first axis kept: [1, ...]."""
    return graph.op("Slice", x, graph.constant([row]), graph.constant([row + 1]), graph.constant([0]))


class Markov:
    """The plain Markov head, whose code is the previous token's embedding itself. The other kinds extend it."""

    def __init__(self, graph: GraphWriter, weights: Weights, rank: int, states: Value, width: int) -> None:
        """`states` is the block's last hidden states: a row of `width` for each depth."""
        self._graph = graph

    def code(self, embedded: Value, depth: int) -> Value:
        """Returns the code of each branch from its previous token's embedding. Both are [branches, rank].

        Call it once for each depth, in order.
        """
        return embedded

    def follow(self, parents: Value) -> None:
        """Moves on to the next depth, whose branch i continues branch `parents[i]` of this one."""


class GatedMarkov(Markov):
    """A Markov head whose code is the embedding times a gate, which also reads the depth's hidden state."""

    def __init__(self, graph: GraphWriter, weights: Weights, rank: int, states: Value, width: int) -> None:
        self._graph = graph
        gate = weights.linear("gate_proj", rank, width + rank, biased=True)
        self._gate = _JointLinear(graph, gate, states, slice(None, width))

    def code(self, embedded: Value, depth: int) -> Value:
        op = self._graph.op
        return op("Mul", embedded, op("Sigmoid", self._gate.at(depth, embedded)))


class RecurrentMarkov(Markov):
    """A gated recurrent cell, whose memory each branch carries along its path."""

    def __init__(self, graph: GraphWriter, weights: Weights, rank: int, states: Value, width: int) -> None:
        self._graph = graph
        self._rank = rank
        cell = weights.linear("joint_proj", 3 * rank, 2 * rank + width, biased=True)
        self._cell = _JointLinear(graph, cell, states, slice(2 * rank, None))
        self._memory = ""

    def code(self, embedded: Value, depth: int) -> Value:
        graph = self._graph
        op = graph.op
        before = self._memory or op("Mul", embedded, graph.constant(0, "float32"))
        joint = self._cell.at(depth, op("Concat", before, embedded, axis=1))
        kept, new, output = graph.node("Split", [joint, graph.constant([self._rank] * 3)], [None] * 3, axis=1)
        new = op("Tanh", new)
        self._memory = op("Add", new, op("Mul", op("Sigmoid", kept), op("Sub", before, new)))
        return op("Tanh", output)

    def follow(self, parents: Value) -> None:
        self._memory = self._graph.op("Gather", self._memory, parents)


class _JointLinear:
    """A layer of which some inputs are a depth's hidden state, and the others are each branch's own."""

    def __init__(self, graph: GraphWriter, linear: Linear, states: Value, state_inputs: slice) -> None:
        assert linear.bias is not None
        self._graph = graph
        weight = linear.weight.astype(np.float32)
        from_states = exact_product(graph, states, Linear(weight[:, state_inputs]))
        self._by_depth = graph.op("Add", from_states, graph.floats(linear.bias, "float32"))
        self._own = graph.floats(np.delete(weight, state_inputs, axis=1).T, "float32")

    def at(self, depth: int, own: Value) -> Value:
        graph = self._graph
        return graph.op("Add", graph.op("MatMul", own, self._own), row_of(graph, self._by_depth, depth))


MARKOV_HEADS = {"vanilla": Markov, "gated": GatedMarkov, "rnn": RecurrentMarkov}
