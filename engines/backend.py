"""What the runtime asks of whatever runs a graph: one protocol, over several sequences."""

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
# Work for the host that can wait until a GPU is busy. It must not use a model, and must handle its own errors.
Backlog = deque[Callable[[], object]]


@dataclass(frozen=True)
class Limits:
    """What a backend can do with its model."""

    vocabulary: int
    context: int
    widest_pass: int
    takes_trees: bool  # False where rows off the first branch could change the output
    widest_prefill: int = WIDEST_PASS  # for a pass that scores one row
    is_head: bool = False  # it reads the target's states
    guess_offset: int = 0  # see `Geometry`
    sequences: int = 1  # that run at once. Each has a KV cache of its own
    spare_sequences: int = 0  # further ones, which cost nothing until they hold tokens
    copies: bool = False  # whether `Backend.copy` may be called
    cheap_rows: bool = False  # a pass of 16 rows costs little more than one of a single row
    short_rope_length: int = 0  # see `Geometry`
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

    features: Sequence[tuple[int, Floats]]  # runs of rows: the number of the first in the part, and [rows, width]
    axis_offsets: Ids | None  # [rows or 1, 3]: what is added to a row's position for each axis of the RoPE


class ForwardInput(NamedTuple):
    """One sequence's part of a pass: `tokens` run after its first `start` cached ones."""

    start: int
    tokens: Sequence[int]
    parents: Sequence[int]  # the earlier row that each row continues, or -1 if it continues the cached tokens
    num_logits: int  # the last so many rows get logits
    # The last so many tokens may be taken back. A head must know, since they have no hidden states yet, and so must a
    # recurrent model, for which they may include tokens of earlier passes.
    num_guesses: int = 0
    long_rope: bool = False  # the sequence is longer than `Limits.short_rope_length`, or will be once it is prefilled
    images: ImageInput | None = None

    @classmethod
    def chain(cls, start: int, tokens: Sequence[int], num_logits: int = 1) -> "ForwardInput":
        return cls(start, tokens, range(-1, len(tokens) - 1), num_logits)


IDLE = ForwardInput.chain(0, [0])  # what a graph is given for a sequence that has no part


class Scores(Protocol):
    """One sequence's result of a pass, a row for each scored token. Valid until that backend's next pass."""

    @property
    def top_ids(self) -> Ids:
        """[rows, k], best first."""

    @property
    def top_logits(self) -> Floats:
        """[rows, k]"""

    @property
    def logsumexp(self) -> Floats | None:
        """[rows], or None where the graph doesn't compute it."""

    @property
    def features(self) -> Floats | None:
        """[rows, ...]: `graph_io.FEATURES`, where the graph has those."""

    @property
    def finite(self) -> bool:
        """False if the pass overflowed. The backend has then emptied the KV cache, where a NaN would spread."""

    @property
    def cold(self) -> bool:
        """The pass included work that is done once, such as compiling, so its time says nothing of the next."""

    def logits(self, row: int) -> Floats:
        """[vocabulary]. On a GPU this is a copy from the device, and a synchronization."""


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
        """A view of these `rows` of a graph's `graph_io.summaries`."""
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
    fallback: str | None = None  # why not, where it should have been
    kernels: int | None = None  # where they can be counted


class Storage(Protocol):
    """A way to the bytes of some slots of a sequence's cache, for keeping them elsewhere."""

    def read(self, seq_id: int, slots: range) -> list[Bytes]:
        """In parts, which are valid until the next pass."""

    def write(self, seq_id: int, slots: range, content: Bytes) -> None:
        """`content` is what `read` gave for the same slots, end to end."""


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
        """For whole pages of its KV caches. If it has one, the buffers of its `states` are one too."""

    @property
    def cache_bytes(self) -> int | None:
        """What all its sequences take now, where they share pages. None elsewhere."""

    @property
    def backlog(self) -> Backlog | None:
        """What it does between launching its next pass and waiting for it. None if the host is busy with the pass."""

    def open(self, seq_id: int) -> None:
        """Make sure that it has a KV cache, or raise ForedraftError. Sequences are opened in order; 0 always is."""

    def forward(self, passes: Mapping[int, ForwardInput]) -> Mapping[int, Scores]:
        """Run one pass, for at most `per_pass` sequences. Both mappings are by sequence.

        Row n is written to slot `start + n`, and stays there, committed or not, until that slot is written again.
        """

    def commit(self, seq_id: int, start: int, rows: Sequence[int]) -> None:
        """Keep `rows` of the sequence's last pass, which began at `start`. They are a path from its root."""

    def copy(self, source: int, destination: int, slots: int) -> None:
        """Give sequence `destination` the first `slots` of another's KV cache."""

    def trim(self, seq_id: int, slots: int) -> None:
        """Nothing after the first `slots` is needed, so its memory may go back to the system."""

    def last_pass(self) -> Execution: ...

    def close(self) -> None: ...


def has_images(parts: Iterable[ForwardInput]) -> bool:
    """Whether a pass needs the sizes of `graph_io.with_images`."""
    return any(part.images and part.images.features for part in parts)


def work_off(backlog: Backlog | None) -> None:
    while backlog:
        backlog.popleft()()


def run_with_states(
    states: SavedStates | None,
    passes: Mapping[int, ForwardInput],
    run: Callable[[Mapping[int, ForwardInput], Mapping[int, Resumed]], Mapping[int, PassScores]],
) -> Mapping[int, PassScores]:
    """Runs a pass, and keeps any states in step with it."""
    if states is None:
        return run(passes, {})
    resumed = {seq_id: states.begin(seq_id, part) for seq_id, part in passes.items()}
    scores = run(passes, resumed)
    for seq_id, part in passes.items():
        if scores[seq_id].finite:
            states.finish(seq_id, part, resumed[seq_id])
    return scores


def moves(start: int, rows: Sequence[int]) -> list[tuple[int, int]]:
    """The slots that `commit` must copy from and to, in a safe order since a path ascends. A chain needs none."""
    if not rows or rows[-1] == len(rows) - 1:
        return []
    return [(start + row, start + place) for place, row in enumerate(rows) if row != place]
