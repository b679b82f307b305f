"""A request must get the same logits in a batch as it gets alone."""

from collections.abc import Iterator

from ....engines.backend import Backend, ForwardInput
from ....engines.bundle.geometry import BATCH_LANES
from ....engines.registry import check_batch_fits, check_runs, find_backend
from ....errors import ForedraftError
from ..instrumented import InstrumentedGenerator
from .check import Check
from .mask_and_cache import Shift, judge, likeliest, shift

_LENGTH = 12  # tokens of each request
_ON_A_DEVICE = 3  # requests, since each takes a whole KV cache there

_WRONG_BATCH = (
    "The graph is wrong for batches: a request's logits depend on the others in its pass. Export the bundle again, and "
    "until this check passes, use `max_batch=1` or `--max-batch 1`."
)


def check_batch(generator: InstrumentedGenerator, sample: list[int], threads: int | None, margin: float) -> list[Check]:
    """Check that requests get the same logits in a batch as alone. There is no check where requests take turns.

    This closes `generator` before it loads the models for the batch, so that the weights are never held twice.
    """
    kind = find_backend(generator.backend)
    manifest = generator.bundle.manifest
    if kind.on_host and not manifest.target.geometry.paging:
        return []
    count = BATCH_LANES if kind.caches_grow(manifest) else _ON_A_DEVICE
    texts = [sample[seq_id % len(sample) :][:_LENGTH] for seq_id in range(count)]
    alone = [[likeliest(row) for row in generator.logits(text)] for text in texts]
    generator.close()
    if not kind.caches_grow(manifest):
        try:
            free = check_runs(generator.backend, generator.bundle)
            context = manifest.target.geometry.context
            check_batch_fits(generator.backend, generator.bundle, free, count * context, count, context)
        except ForedraftError:
            return [Check("batch", "skipped", f"there is no room for the KV caches of {count} requests")]

    def shifts(target: Backend) -> Iterator[Shift]:
        """Run the texts in a batch, and yield how far each token's logits are from those that it has alone.

        Each request has its own pace, so the batch shrinks and its requests change places.
        """
        for seq_id in range(count):
            target.open(seq_id)
        for number in range(_LENGTH):
            passes = {}
            for seq_id, text in enumerate(texts):
                width = 4 - seq_id % 4
                if rows := text[number * width :][:width]:
                    passes[seq_id] = ForwardInput.chain(number * width, rows, len(rows))
            if not passes:
                return
            for seq_id, scores in target.forward(passes).items():
                start, num_logits = passes[seq_id].start, passes[seq_id].num_logits
                for row in range(num_logits):
                    yield shift(alone[seq_id][start + row], scores.logits(row)), start + row
                target.commit(seq_id, start, range(num_logits))

    with kind.open(generator.bundle, threads, count) as models:
        if models["target"].per_pass < count:
            return []
        return [judge("batch", shifts(models["target"]), f"in batches of up to {count} requests", _WRONG_BATCH, margin)]
