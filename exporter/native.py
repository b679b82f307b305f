"""A model whose graph its family writes, one layer at a time."""

from collections.abc import Sequence

import msgspec
import numpy as np

from ..engines.bundle.geometry import Geometry
from ..engines.bundle.manifest import Graph
from ..engines.registry import find_backend
from .calibration.activations import calibration_tokens, sample_tokens
from .calibration.numpy_dialect import NumpyDialect
from .calibration.reference_logits import REFERENCE_LENGTH, ReferenceLogits
from .checkpoint.prequantized import Quantization
from .checkpoint.reader import Checkpoint
from .checkpoint.tokenizer_files import TextFiles
from .dialects import DIALECTS
from .dialects.cpu import CpuDialect
from .families import read_family
from .graph.capture_states import CaptureHiddenStates, Tap, tap_width
from .graph.dialect import Net, Plan
from .graph.logits import likely_tokens
from .graph.writer import GraphWriter
from .model_files import GraphFiles, Report, Written
from .settings import ExportSettings


class NativeModel:
    def __init__(self, checkpoint: Checkpoint, taps: Sequence[Tap] = ()) -> None:
        """`taps` are the hidden states that it keeps for a head."""
        self.checkpoint = checkpoint
        with checkpoint.explaining():
            self.family = read_family(checkpoint.config)
        self.max_positions = self.family.shape.max_positions
        self._taps = taps

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        quantization = self.checkpoint.quantization
        precision = settings.checked_precision(role, quantization.precision if quantization else None)
        shape = self.family.shape
        if role == "target":
            last = any(isinstance(tap, int) and tap >= shape.layers for tap in self._taps)
            width = sum(tap_width(tap, shape) for tap in self._taps)
            return Plan(precision, context, state_width=width, keeps_last_state=last)
        likely = likely_tokens(text.tokenizer, text.settings.end_tokens, shape.vocabulary, settings.draft_vocabulary)
        return Plan(precision, context, is_draft=True, draft_vocabulary=likely)

    def geometry(self, backend: str, plan: Plan) -> Geometry:
        """What its graph's will be."""
        return DIALECTS[backend].plan_geometry(self.family.shape, plan)

    def fetch(self) -> None:
        self.checkpoint.weight_files()

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        shape = self.family.shape

        def build(writer: GraphWriter) -> Written:
            tensors = self.checkpoint.open_tensors(report)
            dialect = DIALECTS[files.backend](writer, shape, plan)
            net: Net = dialect
            if self._taps:
                net = CaptureHiddenStates(dialect, writer, shape, self._taps)
            if plan.precision in ("int6", "int4"):
                sequences = calibration_tokens(text, shape.vocabulary, plan.context)
                net = NumpyDialect(net, shape, sequences, calibrates=True)
            if not plan.is_draft:
                tokens = sample_tokens(text, shape.vocabulary, min(REFERENCE_LENGTH, plan.context))
                net = ReferenceLogits(net, shape, tokens)
            with np.errstate(over="ignore", invalid="ignore"):  # both of those notice an overflow themselves
                self.family.build(net, tensors)

            if self.checkpoint.quantization and plan.precision.startswith("int"):
                self._report_rounding(
                    files, plan, self.checkpoint.quantization, tensors.prequantized, writer.kept_weights
                )
            reference = net.reference if isinstance(net, ReferenceLogits) else None
            batched = dialect.per_sequence if isinstance(dialect, CpuDialect) and not plan.is_draft else None
            return Written(
                dialect.geometry, dialect.opsets, dialect.activations, tensors.parameters, reference, batched
            )

        graph = files.write(self.checkpoint, plan.precision, build)
        return msgspec.structs.replace(graph, sharing_layers=shape.layers - graph.geometry.all_layers)

    def _report_rounding(
        self, files: GraphFiles, plan: Plan, quantization: Quantization, total: int, kept: int
    ) -> None:
        source = self.checkpoint.source
        if kept >= total:
            files.announce(f"Note: the {quantization.name} weights of {source} are kept as they are.")
            return
        if self.checkpoint.adapter:
            cause = "the adapter changes them"
        else:
            cause = f"{plan.precision} on the {files.backend} backend can't hold them"
        flag = "--draft-precision" if plan.is_draft else "--precision"
        finer = "int8" if plan.precision == "int4" else "fp32" if find_backend(files.backend).on_host else "fp16"
        files.announce(
            f"Note: {max(1 - kept / total, 0.01):.0%} of the {quantization.name} weights of {source} are rounded "
            f"again, since {cause}. `{flag} {finer}` stays closer to them."
        )
