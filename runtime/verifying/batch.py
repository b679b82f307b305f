"""A request must get the same logits from the batch graph as it gets alone."""

from collections.abc import Iterator

from ...engines.contract import BATCH_LANES
from ...engines.host_cache import HostCache
from ...engines.lanes import Pass
from ...engines.ort_batch import BatchGraph
from ..workbench import Workbench
from .check import Check
from .passes import Shift, judge, likeliest, shift

_LENGTH = 12  # tokens of each request

_WRONG_BATCH = (
    "The batch graph is wrong: a request's logits depend on the others in its pass. Export the bundle again, and "
    "until this check passes, use `max_batch=1` or `--max-batch 1`."
)


def check_batch(bench: Workbench, sample: list[int], threads: int | None, margin: float) -> list[Check]:
    """No check where there is no such graph. Closes `bench`, so that the weights are never held twice."""
    if not bench.bundle.manifest.target.batch:
        return []
    texts = [sample[lane % len(sample) :][:_LENGTH] for lane in range(BATCH_LANES)]
    alone = [[likeliest(row) for row in bench.logits(text)] for text in texts]
    bench.close()

    def shifts() -> Iterator[Shift]:
        """Each lane has its own pace, so the batch shrinks and its requests change places."""
        target = bench.bundle.manifest.target
        caches = [HostCache(target) for _ in texts]
        graph = BatchGraph(bench.bundle.folder, target, threads, caches[0])
        for number in range(_LENGTH):
            passes = {}
            for lane, text in enumerate(texts):
                width = 4 - lane % 4
                if rows := text[number * width :][:width]:
                    passes[lane] = Pass.chain(number * width, rows, len(rows))
            for lane, scores in (graph.forward(passes, caches) if passes else {}).items():
                for row in range(passes[lane].scored):
                    position = passes[lane].start + row
                    yield shift(alone[lane][position], scores.logits(row)), position

    return [judge("batch", shifts(), f"in batches of up to {BATCH_LANES} requests", _WRONG_BATCH, margin)]
