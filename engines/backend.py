"""The `Backend` protocol, through which the runtime runs a model on several sequences, and its data types."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .bundle import graph_io
from .bundle.geometry import MOST_UNSETTLED, WIDEST_PASS, Geometry
from .states.saved import Resumed, SavedStates

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]
Bytes = NDArray[np.uint8]
# A queue of host work that can wait until the GPU is busy with a pass. A job must not use a model, and must handle its
# own errors.
Backlog = deque[Callable[[], object]]


@dataclass(frozen=True)
class Limits:
    """What a backend can do with its model."""

    vocabulary: int
    context: int
    widest_pass: int
    takes_trees: bool  # False where rows off the first branch could change the output
    widest_prefill: int = WIDEST_PASS  # for a pass that scores one row
    is_head: bool = False  # the model is a head: it reads the target's hidden states
    guess_offset: int = 0  # see `Geometry.guess_offset`
    sequences: int = 1  # how many can run at once. Each has a KV cache of its own
    spare_sequences: int = 0  # further sequences, which cost nothing until they hold tokens
    copies: bool = False  # whether `Backend.copy` may be called
    cheap_rows: bool = False  # a pass of 16 rows costs little more than one of a single row
    short_rope_length: int = 0  # see `Geometry.short_rope_length`
    whole_images: bool = False  # an image's rows see each other, so they need a pass of their own

    @classmethod
    def of(
        cls,
        geometry: Geometry,
        sequences: int,
        takes_trees: bool = True,
        copies: bool = False,
        spare_sequences: int = 0,
    ) -> "Limits":
        return cls(
            vocabulary=geometry.vocabulary,
            context=geometry.context,
            widest_pass=MOST_UNSETTLED if geometry.recurrence else geometry.widest_pass,
            takes_trees=takes_trees and not geometry.recurrence,
            widest_prefill=geometry.widest_prefill,
            is_head=geometry.target_states is not None,
            guess_offset=geometry.guess_offset,
            sequences=sequences,
            spare_sequences=spare_sequences,
            copies=copies,
            cheap_rows=not geometry.in_cpu_dialect,
            short_rope_length=geometry.short_rope_length,
            whole_images=bool(geometry.images and geometry.images.most_together),
        )


class ImageInput(NamedTuple):
    """What images add to one sequence's part of a pass."""

    # For each run of image rows: the index of its first row in the part, and its features [rows, width].
    features: Sequence[tuple[int, Floats]]
    axis_offsets: Ids | None  # [rows or 1, 3]: what is added to a row's position for each axis of the RoPE


class ForwardInput(NamedTuple):
    """One sequence's part of a pass: `tokens` run after its first `start` cached ones."""

    start: int
    tokens: Sequence[int]
    parents: Sequence[int]  # the earlier row that each row continues, or -1 if it continues the cached tokens
    num_logits: int  # how many rows, counted from the last, get logits
    # How many tokens, counted from the last, may be taken back. A head must know, since they have no hidden states yet.
    # So must a recurrent model, for which they may include tokens of earlier passes.
    num_guesses: int = 0
    long_rope: bool = False  # the sequence is longer than `Limits.short_rope_length`, or will be once it is prefilled
    images: ImageInput | None = None

    @classmethod
    def chain(cls, start: int, tokens: Sequence[int], num_logits: int = 1) -> "ForwardInput":
        return cls(start, tokens, range(-1, len(tokens) - 1), num_logits)


IDLE = ForwardInput.chain(0, [0])  # the dummy input for a lane whose sequence has no part in the pass


class Scores(Protocol):
    """The result of a pass for one sequence, with a row for each scored token.

    It is valid until that backend's next pass.
    """

    @property
    def top_ids(self) -> Ids:
        """The ids of each row's likeliest tokens, best first: [rows, k]."""

    @property
    def top_logits(self) -> Floats:
        """The logits of `top_ids`: [rows, k]."""

    @property
    def logsumexp(self) -> Floats | None:
        """The log-sum-exp of each row's logits, [rows], or None where the graph doesn't compute it."""

    @property
    def features(self) -> Floats | None:
        """The graph's `graph_io.FEATURES` output, [rows, ...], or None if it has no such output."""

    @property
    def finite(self) -> bool:
        """False if the pass overflowed. The backend has then emptied the KV cache, where a NaN would spread."""

    @property
    def cold(self) -> bool:
        """Whether the pass included one-time work, such as compiling, so that its time doesn't predict the next."""

    def logits(self, row: int) -> Floats:
        """Returns all the logits of one row, [vocabulary]. On a GPU this copies from the device and synchronizes."""


@dataclass(slots=True)
class PassScores:
    top_ids: Ids
    top_logits: Floats
    finite: bool
    cold: bool
    fetch: Callable[[int], Floats]
    logsumexp: Floats | None = None
    features: Floats | None = None

    @classmethod
    def of(
        cls,
        summaries: Mapping[str, NDArray[Any]],
        rows: slice,
        finite: bool,
        cold: bool,
        fetch: Callable[[int], Floats],
    ) -> "PassScores":
        """Returns scores that are views of the given `rows` of a graph's `graph_io.summaries`."""
        scores = cls(summaries[graph_io.TOP_IDS][rows], summaries[graph_io.TOP_LOGITS][rows], finite, cold, fetch)
        if graph_io.LOGSUMEXP in summaries:
            scores.logsumexp = summaries[graph_io.LOGSUMEXP][rows]
        if graph_io.FEATURES in summaries:
            scores.features = summaries[graph_io.FEATURES][rows]
        return scores

    def logits(self, row: int) -> Floats:
        return self.fetch(row)


@dataclass(frozen=True)
class Execution:
    """How a pass was run."""

    captured: bool = False  # its shape is replayed as one graph, and not queued kernel by kernel
    fallback: str | None = None  # why it was not captured, if it should have been
    kernels: int | None = None  # how many kernels it launched, where they can be counted


class Storage(Protocol):
    """Reads and writes slots of a sequence's cache as raw bytes, so that they can be kept elsewhere."""

    def read(self, seq_id: int, slots: range) -> list[Bytes]:
        """Returns the bytes of these slots, as a list of arrays that are valid until the next pass."""

    def write(self, seq_id: int, slots: range, content: Bytes) -> None:
        """Fills these slots from `content`: the arrays that `read` returned for the same slots, concatenated."""


class Backend(Protocol):
    """One model, with a KV cache for each sequence. Token i of a sequence is in slot i of its KV cache.

    A pass may start after any committed slot. So a rollback is only a smaller `start`, and an interrupted call
    leaves nothing here to repair. With recurrent or sliding layers, it may start only where `states` says.
    """

    @property
    def states(self) -> SavedStates | None: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def per_pass(self) -> int:
        """How many sequences one pass can serve. At 1 they take turns."""

    @property
    def storage(self) -> Storage | None:
        """Access to the bytes of the KV caches, in whole pages, or None if the backend offers none.

        Where it is not None, the buffers behind `states` implement `Storage` too.
        """

    @property
    def cache_bytes(self) -> int | None:
        """The bytes that all sequences' caches take now, or None if the backend doesn't keep them in shared pages."""

    @property
    def backlog(self) -> Backlog | None:
        """The jobs that the backend runs between launching its next pass and waiting for it.

        None where the host is itself busy during a pass.
        """

    def open(self, seq_id: int) -> None:
        """Makes sure that the sequence has a KV cache, or raises ForedraftError.

        Sequences are opened in order, and sequence 0 is always open.
        """

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, Scores]:
        """Run one pass, for at most `per_pass` sequences. Both mappings are by sequence.

        Row n is written to slot `start + n`, and stays there, committed or not, until that slot is written again.
        """

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Keep `rows` of the sequence's last pass, which began at `start`. They are a path from its root."""

    def copy(self, source: int, destination: int, slots: int) -> None:
        """Give sequence `destination` the first `slots` of another's KV cache."""

    def trim(self, seq_id: int, slots: int) -> None:
        """Discards all but the sequence's first `slots` slots. The memory of the rest may go back to the system."""

    def last_pass(self) -> Execution: ...

    def close(self) -> None: ...


def has_images(parts: Iterable[ForwardInput]) -> bool:
    """Whether any part has image rows, so that the pass needs the sizes of `graph_io.with_images`."""
    return any(part.images and part.images.features for part in parts)


def work_off(backlog: Backlog | None) -> None:
    while backlog:
        backlog.popleft()()


def run_with_states(
    states: SavedStates | None,
    passes: Mapping[int, ForwardInput],
    run: Callable[[Mapping[int, ForwardInput], Mapping[int, Resumed]], Mapping[int, PassScores]],
) -> Mapping[int, PassScores]:
    """Runs a pass through `run`, readying any recurrent or sliding `states` before it and recording them after."""
    if states is None:
        return run(passes, {})
    resumed = {seq_id: states.begin(seq_id, part) for seq_id, part in passes.items()}
    scores = run(passes, resumed)
    for seq_id, part in passes.items():
        if scores[seq_id].finite:
            states.finish(seq_id, part, resumed[seq_id])
    return scores


def moves(start: int, rows: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the (source, destination) slots that `commit` must copy to keep `rows`. A chain needs none.

    Copying them in this order overwrites no later source, since the rows of a path ascend.
    """
    if not rows or rows[-1] == len(rows) - 1:
        return []
    return [(start + row, start + place) for place, row in enumerate(rows) if row != place]
