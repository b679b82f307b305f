"""Opening a bundle on onnxruntime for several requests at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from .backend import Backend, Scores
from .bundle import Bundle
from .contract import BATCH_LANES
from .host_cache import HostCache
from .lanes import BatchLane, Lanes, Pass
from .manifest import Graph
from .ort import OrtBackend, limits_of
from .ort_batch import BatchGraph
from .ort_memory import States
from .ort_rows import DeviceBatch


class Turns:
    """Caches that take turns on one session: a draft's, and those of a target that can't batch."""

    def __init__(self, first: OrtBackend, count: int) -> None:
        self.count, self.per_pass, self.copies = count, 1, first.host_cache is not None
        self._lanes = [first]
        self._target_states: Callable[[int], States] | None = None

    def states(self, index: int) -> States:
        return self.lane(index).states

    def read_from(self, states: Callable[[int], States]) -> None:
        """Each lane of a head reads the same lane of the target."""
        self._target_states = states
        self._lanes[0].read_from(states(0))

    def lane(self, index: int) -> OrtBackend:
        if index == len(self._lanes):
            lane = self._lanes[0].with_new_cache()
            if self._target_states:
                lane.read_from(self._target_states(index))
            self._lanes.append(lane)
        return self._lanes[index]

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, Scores]:
        return {index: self._lanes[index].forward(*part) for index, part in passes.items()}

    def copy(self, source: int, place: int, slots: int) -> None:
        ours, theirs = self._lanes[place].host_cache, self._lanes[source].host_cache
        if ours and theirs:
            ours.copy_from(theirs, slots)

    def trim(self, index: int, slots: int) -> None:
        if cache := self._lanes[index].host_cache:
            cache.trim(slots)

    def close(self) -> None:
        for lane in reversed(self._lanes):
            lane.close()


class CpuBatch:
    """Starts on the graph for one request, which is a little faster, and changes to the batch graph when two meet.

    That is for good: each session packs its own copy of the weights, so the two are never open together.
    """

    def __init__(self, folder: Path, graph: Graph, threads: int | None, count: int) -> None:
        self.count, self.copies = count, True
        self.limits = limits_of(graph)
        self._folder, self._graph, self._threads = folder, graph, threads
        self._checked = self._stamps()
        self._alone: Turns | None = Turns(OrtBackend(folder, graph, threads), count)
        self._batch: BatchGraph | None = None
        self._caches: list[HostCache] = []

    @property
    def per_pass(self) -> int:
        """Requests take turns if the bundle has been moved or replaced before the batch graph was loaded."""
        return 1 if self._alone and self._stamps() != self._checked else min(self.count, BATCH_LANES)

    def lane(self, index: int) -> Backend:
        if index == len(self._caches):
            self._caches.append((self._alone and self._alone.lane(index).host_cache) or HostCache(self._graph))
        return BatchLane(self, index)

    def states(self, index: int) -> States:
        self.lane(index)
        return States(self._caches[index])

    def forward(self, passes: Mapping[int, Pass]) -> Mapping[int, Scores]:
        if self._alone and len(passes) == 1:
            return self._alone.forward(passes)
        if self._batch is None:
            self._close_alone()
            self._batch = BatchGraph(self._folder, self._graph, self._threads, self._caches[0])
        return self._batch.forward(passes, self._caches)

    def move(self, index: int, pairs: Sequence[tuple[int, int]]) -> None:
        self._caches[index].move(pairs)

    def copy(self, source: int, place: int, slots: int) -> None:
        self._caches[place].copy_from(self._caches[source], slots)

    def trim(self, index: int, slots: int) -> None:
        self._caches[index].trim(slots)

    def close(self) -> None:
        self._close_alone()
        self._batch, self._caches = None, []

    def _stamps(self) -> list[tuple[int, int]] | None:
        try:
            found = [(self._folder / str(name)).stat() for name in (self._graph.batch, self._graph.weights)]
        except OSError:
            return None
        return [(status.st_ino, status.st_mtime_ns) for status in found]

    def _close_alone(self) -> None:
        alone, self._alone = self._alone, None
        if alone:
            alone.close()


@contextmanager
def open_lanes(backend: str, bundle: Bundle, threads: int | None, count: int) -> Iterator[Mapping[str, Lanes]]:
    with ExitStack() as opened:
        with bundle.checking_weights():
            models = {
                role: opened.enter_context(closing(_open(bundle.folder, graph, role, backend, threads, count)))
                for role, graph in bundle.manifest.graphs.items()
            }
        if bundle.manifest.head and isinstance(head := models["draft"], Turns):
            head.read_from(models["target"].states)
        yield models


def _open(
    folder: Path, graph: Graph, role: str, backend: str, threads: int | None, count: int
) -> Turns | CpuBatch | DeviceBatch:
    if graph.batch:
        return CpuBatch(folder, graph, threads, count)
    if role == "target" and backend != "cpu" and not graph.traced:
        return DeviceBatch(folder, graph, backend, count)
    return Turns(OrtBackend(folder, graph, threads, backend), count)
