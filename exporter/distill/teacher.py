"""The target on Foredraft's own runtime, as a scratch bundle that keeps the hidden states which a head reads."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...engines.backend import Backend, ForwardInput, Scores
from ...engines.bundle.geometry import WIDEST_PASS
from ...engines.bundle.manifest import Graph
from ...engines.bundle.memory_plan import sequences_with_room, spare_tokens
from ...engines.bundle.paging import LINE, MOST_SHARED_ROWS, PAGE, lines_for
from ...engines.bundle.reader import Bundle, open_bundle
from ...engines.paged.gpu_backend import GpuPagedBackend
from ...engines.paged.gpu_pages import GpuPages
from ...engines.progress import Announce, Progress
from ...engines.registry import check_runs, find_backend, to_load
from ...errors import ForedraftError
from ...runtime.decoding.model_runner import common_prefix
from ..export import export
from ..graph.hidden_states import SHRINK
from ..native import NativeModel, fast_precision
from ..settings import NO_DRAFT, ExportSettings
from .settings import DistillSettings

_SHARE_FOR_CACHES = 0.4  # of the memory that is left after loading. Training needs the rest


class Teacher:
    """Runs the target on sequences of tokens and keeps its hidden states. Slot i has the states after token i."""

    def __init__(self, backend: Backend, graph: Graph, taps: int, width: int) -> None:
        self.limits = backend.limits
        self.sequences = backend.per_pass
        self.is_on_gpu = isinstance(backend, GpuPagedBackend)
        # A GPU launches once for so many rows. On a CPU, more would only leave its caches.
        self.rows = MOST_SHARED_ROWS if self.is_on_gpu else WIDEST_PASS
        # The most that its KV caches will take.
        self.cache_bytes = self.sequences * (graph.geometry.context + PAGE) * graph.geometry.slot_bytes
        self._backend = backend
        self._graph = graph
        self._states_shape = taps, width
        self._cached: list[list[int]] = [[] for _ in range(self.sequences)]  # the tokens in each KV cache

    def roll_back(self, seq_id: int, tokens: list[int]) -> int:
        """Cuts a sequence back to the prefix that it can reuse for `tokens`, and returns that prefix's length.

        A shared system prompt is such a prefix. It never includes the last of `tokens`.
        """
        cached = self._cached[seq_id]
        kept = common_prefix(cached, tokens[:-1])
        if self._backend.states:
            kept = self._backend.states.resumable(seq_id, kept)
        del cached[kept:]
        return kept

    def extend(self, chunks: Mapping[int, Sequence[int]]) -> Mapping[int, Scores]:
        """Runs one pass that appends each chunk to its sequence, and returns the scores of each chunk's last token."""
        cached = self._cached
        scores = self._backend.forward(
            {seq_id: ForwardInput.chain(len(cached[seq_id]), chunk) for seq_id, chunk in chunks.items()}
        )
        for seq_id, chunk in chunks.items():
            if not scores[seq_id].finite:
                raise ForedraftError(
                    f"{self._graph.source} overflowed in {self._graph.precision}. Check its weights with `foredraft "
                    "verify`. On a GPU, set CUDA_VISIBLE_DEVICES to nothing to distill on the CPU, in a wider range."
                )
            cached[seq_id] += chunk
        return scores

    def states(self, seq_id: int, slots: range, place: torch.device) -> Tensor:
        """Returns the hidden states in a sequence's `slots`, as bfloat16 [slots, taps, width] on the device `place`.

        They are stored as each backend's `Keep` lays them out, or without pages, as `into_lines` does.
        """
        backend = self._backend
        geometry = self._graph.geometry
        taps, width = self._states_shape
        first = slots.start % PAGE
        if isinstance(backend, GpuPagedBackend):
            pages = backend.cache.whole
            assert isinstance(pages, GpuPages)
            content = torch.from_numpy(pages.read_first_lines(seq_id, slots, lines_for(taps * width))).to(place)
            is_half = geometry.cache_type == "float16"
            values = content.view(torch.float16 if is_half else torch.bfloat16).bfloat16() * (SHRINK if is_half else 1)
            rows = values.reshape(len(values), -1, PAGE, LINE).transpose(1, 2).reshape(len(values) * PAGE, -1)
        elif geometry.paging:
            assert backend.storage
            parts = [page.view(np.float32)[: PAGE * taps * width] for page in backend.storage.read(seq_id, slots)]
            rows = torch.from_numpy(np.concatenate(parts)).view(-1, taps * width)
        else:
            assert backend.storage
            lines = backend.storage.read(seq_id, slots)[-1].view(np.float32)
            rows = torch.tensor(lines).view(-1, len(slots), geometry.head_size).transpose(0, 1).flatten(1)
            first = 0
        rows = rows[first : first + len(slots), : taps * width]
        return rows.to(place, torch.bfloat16, copy=True).unflatten(1, (taps, width))

    def read(self, tokens: list[int], first: int, place: torch.device) -> Tensor:
        """Runs a text and returns its hidden states, from slot `first` up to but not including its last token."""
        tokens = tokens[:-1]
        chunk = self.limits.widest_prefill
        for start in range(self.roll_back(0, tokens), len(tokens), chunk):
            self.extend({0: tokens[start : start + chunk]})
        return self.states(0, range(first, len(tokens)), place)

    def forget(self) -> None:
        """Frees the KV caches."""
        for seq_id, cached in enumerate(self._cached):
            cached.clear()
            self._backend.trim(seq_id, 0)


def choose_backend() -> tuple[str, str | None]:
    """Returns ("cuda", None) if that backend can run here, or else "cpu" and the reason why it can't.

    Raises ForedraftError without onnxruntime.
    """
    find_backend("cpu").require()
    try:
        find_backend("cuda").require()
    except ForedraftError as error:
        return "cpu", str(error)
    return "cuda", None


@contextmanager
def open_teacher(
    target: NativeModel,
    settings: DistillSettings,
    taps: Sequence[int],
    context: int,
    backend: str,
    folder: Path,
    progress: Progress,
    announce: Announce,
) -> Iterator[Teacher]:
    """Exports the target to `folder` and yields a `Teacher` that runs it. The folder is removed afterwards.

    No text may be longer than `context`.
    """
    exporting = ExportSettings(
        settings.target,
        NO_DRAFT,
        precision=fast_precision(target.checkpoint),
        context=context,
        revision=settings.revision,
        adapter=settings.adapter,
        text_only=True,
        warm=False,
        taps=tuple(taps),
    )

    def exported(backend: str) -> Bundle:
        shutil.rmtree(folder, ignore_errors=True)
        export(replace(exporting, backend=backend), folder, progress=progress, announce=announce)
        return replace(to_load(backend, open_bundle(folder)), shares_weights=False)

    try:
        bundle = exported(backend)
        if backend != "cpu" and not bundle.manifest.target.geometry.paging:
            announce("Note: the target will answer on the CPU, since Foredraft's CUDA kernels can't run it here.")
            bundle = exported(backend := "cpu")
        with find_backend(backend).open(bundle, None, _sequences(backend, bundle, context)) as models:
            yield Teacher(models["target"], bundle.manifest.target, len(taps), target.family.shape.width)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sequences(backend: str, bundle: Bundle, context: int) -> int:
    """Returns how many sequences to run at once: as many as fill a pass, if there is memory for them."""
    free = check_runs(backend, bundle)
    most = WIDEST_PASS if find_backend(backend).on_host else MOST_SHARED_ROWS
    count = sequences_with_room(bundle.manifest, free, context, most)
    spare = spare_tokens(bundle.manifest, free, context, count)
    return count if spare is None else min(count, 1 + int(_SHARE_FOR_CACHES * spare) // (context + PAGE))
