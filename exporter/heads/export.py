"""Exporting a head into a bundle, together with the target whose hidden states it reads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ...engines.bundle.manifest import Graph
from ...errors import ForedraftError
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tokenizer_files import TextFiles
from ..dialects import DIALECTS, NONCAUSAL_DIALECTS
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..graph.dialect import Plan
from ..graph.logits import likely_tokens
from ..graph.writer import GraphWriter
from ..layers.basic import Array, Linear, Shape
from ..model_files import GraphFiles, Model, Report, Written
from ..native import NativeModel
from ..settings import ExportSettings
from .assistant import Assistant
from .base import HeadArchitecture, HeadBuilder
from .dflash import DFlash
from .dspark import DSpark
from .eagle3 import Eagle3
from .medusa import Medusa
from .mtp import Mtp, has_mtp, may_have_mtp

KINDS: dict[str, Callable[[str, dict[str, Any], Shape], HeadArchitecture]] = {
    "assistant": Assistant,
    "dflash": DFlash,
    "dspark": DSpark,
    "eagle3": Eagle3,
    "medusa": Medusa,
}


def pair_with_head(target: Checkpoint, head: Checkpoint, settings: ExportSettings) -> dict[str, Model]:
    with head.explaining():
        if head.head_kind not in KINDS:
            raise UnsupportedError(f"drafters of kind {head.head_kind!r} are not implemented")
    try:
        native = None if settings.via else NativeModel(target)
    except UnsupportedError:
        native = None
    if native is None:
        raise ForedraftError(
            f"{head.source} reads its target's hidden states, which only a graph of a native family gives, and not one "
            f"from Optimum. Export {target.source} without `--via`, or with a draft model."
        )
    architecture = _read_architecture(head, native)
    native = NativeModel(target, architecture.taps)
    return {"target": native, "draft": HeadModel(head, architecture, native)}


def pair_with_own_head(target: Model) -> dict[str, Model] | None:
    """Returns the target and the MTP head in its checkpoint, by role, or None if it holds no such head.

    Finding out may download the weights.
    """
    checkpoint = target.checkpoint
    if not (isinstance(target, NativeModel) and may_have_mtp(checkpoint.config)):
        return None
    if not has_mtp(checkpoint.open_tensors(lambda share: None)):
        return None
    architecture = Mtp(checkpoint.config, target.family.shape)
    native = NativeModel(checkpoint, architecture.taps)
    return {"target": native, "draft": HeadModel(checkpoint, architecture, native)}


def _read_architecture(head: Checkpoint, target: NativeModel) -> HeadArchitecture:
    shape = target.family.shape
    with head.explaining():
        architecture = KINDS[str(head.head_kind)](head.source, head.outer_config, shape)
    architecture.target_spec.check(head.source, target.checkpoint.source, shape)
    return architecture


class HeadModel:
    def __init__(self, checkpoint: Checkpoint, architecture: HeadArchitecture, target: NativeModel) -> None:
        self.checkpoint = checkpoint
        self.max_positions = target.max_positions  # beyond its own limit, a head merely guesses worse
        self._architecture = architecture
        self._target = target

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        target = self._target
        states = target.geometry(settings.backend, target.plan(settings, "target", context, text)).states
        vocabulary = target.family.shape.vocabulary
        return Plan(
            settings.checked_precision(role),
            context,
            is_draft=True,
            draft_vocabulary=likely_tokens(
                text.tokenizer, text.settings.end_tokens, vocabulary, settings.draft_vocabulary
            ),
            keeps_last_state=True,
            target_states=states,
        )

    def fetch(self) -> None:
        """Downloads the head's weights and checks them against the target, since only they show some of its shapes."""
        target = self._target
        tensors = self.checkpoint.open_tensors(lambda share: None)
        with self.checkpoint.explaining():
            self._spec = self._architecture.spec(tensors)
        self._spec.target_spec.check(self.checkpoint.source, target.checkpoint.source, target.family.shape)

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        spec = self._spec
        rows: Array | slice = slice(None)
        ids: Array | None
        if spec.tokens is not None:  # a vocabulary of its own outranks the commonest tokens
            rows = np.argsort(spec.tokens)
            ids = spec.tokens[rows]
        elif (ids := plan.draft_vocabulary if spec.known is None else spec.known) is not None:
            rows = ids
        plan = replace(
            plan,
            draft_vocabulary=ids,
            state_width=spec.own_state,
            flags_guesses=spec.flags_guesses,
            features=spec.features,
        )

        def build(writer: GraphWriter) -> Written:
            tensors = self.checkpoint.open_tensors(report)
            dialects = DIALECTS if spec.causal else NONCAUSAL_DIALECTS
            net = dialects[files.backend](writer, spec.shape, plan)
            self._architecture.build(HeadBuilder(writer, net, self, ids), tensors, rows)
            return Written.by(net, tensors.parameters)

        graph = files.write(self.checkpoint, plan.precision, build)
        takes_trees = spec.head.takes_trees and not graph.geometry.in_cpu_dialect
        head = msgspec.structs.replace(spec.head, takes_trees=takes_trees)
        return msgspec.structs.replace(graph, family=head.kind, head=head)

    def last_layers(self) -> Mapping[bool, int]:
        return self._target.last_layers

    def embedding(self) -> Array:
        shape = self._target.family.shape
        return self._borrowed().read(self._target.family.table, shape.vocabulary, shape.width)

    def lm_head(self) -> Linear:
        shape = self._target.family.shape
        return self._borrowed().lm_head(shape.vocabulary, shape.width)

    def _borrowed(self) -> Weights:
        tensors = self._target.checkpoint.open_tensors(lambda share: None)
        return Weights.of_model(tensors, self._target.family.table, "model.", tied=True)
