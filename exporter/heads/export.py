"""A head on its way into a bundle, beside the target that it reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ...engines.bundle.manifest import Graph
from ...errors import ForedraftError
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tokenizer_files import TextFiles
from ..dialects.cpu_noncausal import CpuNoncausalDialect
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..graph.dialect import Plan
from ..graph.layers import Linear, Shape
from ..graph.logits import likely_tokens
from ..graph.writer import Array, GraphWriter
from ..model_files import GraphFiles, Model, Report, Written
from ..native import DIALECTS, NativeModel
from ..settings import ExportSettings
from .base import HeadArchitecture, HeadBuilder
from .dflash import DFlash
from .eagle3 import Eagle3
from .medusa import Medusa

KINDS: dict[str, Callable[[str, dict[str, Any], Shape], HeadArchitecture]] = {
    "dflash": DFlash,
    "eagle3": Eagle3,
    "medusa": Medusa,
}


def pair_with_head(target: Checkpoint, head: Checkpoint, settings: ExportSettings) -> dict[str, Model]:
    try:
        native = None if settings.via else NativeModel(target)
    except UnsupportedError:
        native = None
    if native is None:
        raise ForedraftError(
            f"{head.source} reads its target's hidden states, which only a graph of a native family gives, and not one "
            f"from Optimum. Export {target.source} without `--via`, or with a draft model."
        )
    return {"target": native, "draft": HeadModel(head, native)}


class HeadModel:
    def __init__(self, checkpoint: Checkpoint, target: NativeModel) -> None:
        """Tells `target` which states to keep."""
        self.checkpoint, self._target = checkpoint, target
        self.max_positions = target.max_positions  # beyond its own it guesses worse, and no more than that
        with checkpoint.explaining():
            if checkpoint.head_kind not in KINDS:
                raise UnsupportedError(f"drafters of kind {checkpoint.head_kind!r} are not implemented")
            self._architecture = KINDS[checkpoint.head_kind](
                checkpoint.source, checkpoint.outer_config, target.family.shape
            )
        self._architecture.target_spec.check(checkpoint.source, target.checkpoint.source, target.family.shape)
        target.taps = self._architecture.taps

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        vocabulary = self._target.family.shape.vocabulary
        likely = likely_tokens(text.tokenizer, text.settings.end_tokens, vocabulary, settings.draft_vocabulary)
        return Plan(settings.checked_precision(role), context, is_draft=True, draft_vocabulary=likely)

    def fetch(self) -> None:
        """Some shapes are known only from the weights."""
        target = self._target
        self._spec = self._architecture.spec(self.checkpoint.open_tensors(lambda share: None))
        self._spec.target_spec.check(self.checkpoint.source, target.checkpoint.source, target.family.shape)

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        """After the target."""
        spec = self._spec
        rows: Array | slice = slice(None)
        ids: Array | None
        if spec.tokens is not None:  # a vocabulary of its own outranks the commonest tokens
            rows = np.argsort(spec.tokens)
            ids = spec.tokens[rows]
        elif (ids := plan.draft_vocabulary if spec.known is None else spec.known) is not None:
            rows = ids
        states = self._target.states
        plan = replace(
            plan, draft_vocabulary=ids, state_width=spec.own_state, keeps_last_state=True, target_states=states
        )

        def build(writer: GraphWriter) -> Written:
            tensors = self.checkpoint.open_tensors(report)
            dialect = CpuNoncausalDialect if files.backend == "cpu" and not spec.causal else DIALECTS[files.backend]
            net = dialect(writer, spec.shape, plan)
            self._architecture.build(HeadBuilder(writer, net, self, ids), tensors, rows)
            return Written(net.geometry, net.opsets, net.activations, tensors.parameters)

        graph = files.write(self.checkpoint, plan.precision, build)
        head = msgspec.structs.replace(spec.head, takes_trees=spec.head.takes_trees and graph.geometry.is_for_gpu)
        return msgspec.structs.replace(graph, family=head.kind, head=head)

    def embedding(self) -> Array:
        shape = self._target.family.shape
        return self._borrowed().read(self._target.family.table, shape.vocabulary, shape.width)

    def lm_head(self) -> Linear:
        shape = self._target.family.shape
        return self._borrowed().lm_head(shape.vocabulary, shape.width, self._target.family.table)

    def _borrowed(self) -> Weights:
        tensors = self._target.checkpoint.open_tensors(lambda share: None)
        return Weights(tensors, tensors.prefix_of(self._target.family.table, usual=""))
