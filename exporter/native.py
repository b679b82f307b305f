"""A model whose graph its family writes, one tensor at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from ..engines.bundle.graph_io import HiddenStateCache
from ..engines.bundle.manifest import Graph
from .calibration.activations import Calibrated, calibration_tokens, sample_tokens
from .calibration.reference_logits import REFERENCE_LENGTH, Referenced
from .checkpoint.reader import Checkpoint
from .checkpoint.tokenizer_files import TextFiles
from .dialects.cpu import CpuDialect
from .dialects.ort_gpu import OrtGpuDialect
from .dialects.tensorrt import LegacyTensorRtDialect, TensorRtDialect
from .families import read_family
from .graph.capture_states import CaptureHiddenStates
from .graph.dialect import Dialect, HeadDialect, Plan
from .graph.layers import Shape
from .graph.logits import likely_tokens
from .graph.writer import GraphWriter
from .model_files import GraphFiles, Report, Written
from .settings import ExportSettings

DIALECTS: dict[str, Callable[[GraphWriter, Shape, Plan], HeadDialect]] = {
    "cpu": CpuDialect,
    "cuda": OrtGpuDialect,
    "tensorrt": TensorRtDialect,
    "tensorrt-legacy": LegacyTensorRtDialect,
    "webgpu": OrtGpuDialect,
}


class NativeModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with checkpoint.explaining():
            self.family = read_family(checkpoint.config)
        self.max_positions = self.family.shape.max_positions
        self.taps: Sequence[int] = ()  # the hidden states that a head reads: see `CaptureHiddenStates`
        self.states: HiddenStateCache | None = None  # where its graph keeps them, once that is written

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        precision = settings.checked_precision(role)
        if role == "target":
            shape = self.family.shape
            last = any(tap >= shape.layers for tap in self.taps)
            return Plan(precision, context, state_width=len(self.taps) * shape.width, keeps_last_state=last)
        vocabulary = self.family.shape.vocabulary
        likely = likely_tokens(text.tokenizer, text.settings.end_tokens, vocabulary, settings.draft_vocabulary)
        return Plan(precision, context, is_draft=True, draft_vocabulary=likely)

    def fetch(self) -> None:
        self.checkpoint.weight_files()

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        shape = self.family.shape

        def build(writer: GraphWriter) -> Written:
            tensors = self.checkpoint.open_tensors(report)
            dialect = DIALECTS[files.backend](writer, shape, plan)
            net: Dialect = CaptureHiddenStates(dialect, writer, self.taps) if self.taps else dialect
            if plan.precision == "int4":
                net = Calibrated(net, shape, calibration_tokens(text, shape.vocabulary, plan.context))
            if not plan.is_draft:
                net = Referenced(net, shape, sample_tokens(text, shape.vocabulary, min(REFERENCE_LENGTH, plan.context)))
            with np.errstate(over="ignore", invalid="ignore"):  # both of those notice an overflow themselves
                self.family.build(net, tensors)
            reference = net.reference if isinstance(net, Referenced) else None
            windows = dialect.windows if isinstance(dialect, CpuDialect) and not plan.is_draft else None
            return Written(net.geometry, net.opsets, net.activations, tensors.parameters, reference, windows)

        graph = files.write(self.checkpoint, plan.precision, build)
        self.states = graph.geometry.states
        return graph
