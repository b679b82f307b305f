"""A model whose graph its family writes, one layer at a time."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from ..engines.bundle.geometry import Geometry
from ..engines.bundle.manifest import Graph
from ..engines.registry import find_backend
from ..errors import ForedraftError
from .calibration.activations import calibration_tokens, sample_tokens
from .calibration.numpy_dialect import NumpyDialect
from .calibration.reference_logits import REFERENCE_LENGTH, ReferenceLogits
from .checking.check import checked_target
from .checkpoint.prequantized import Quantization
from .checkpoint.reader import Checkpoint
from .checkpoint.tokenizer_files import TextFiles
from .dialects import DIALECTS
from .dialects.ort_gpu import OrtGpuDialect
from .errors import PrecisionError
from .families import read_family
from .graph.capture_states import CaptureHiddenStates, Tap, tap_width
from .graph.dialect import Dialect, Net, Plan
from .graph.logits import likely_tokens
from .graph.writer import GraphWriter
from .model_files import GraphFiles, Report, Written
from .settings import ExportSettings
from .vision.family import VisionFamily, WithImages

_DRAFT_SAMPLE = 64  # tokens
_LARGEST_FLOAT16 = 65504


class NativeModel:
    def __init__(self, checkpoint: Checkpoint, taps: Sequence[Tap] = ()) -> None:
        """Reads the checkpoint's family. `taps` are the hidden states that the graph is to keep for a head."""
        self.checkpoint = checkpoint
        with checkpoint.explaining():
            self.family = read_family(checkpoint.config)
        self.max_positions = self.family.shape.max_positions
        self._taps = taps
        self.vision: VisionFamily | None = None  # of a target that is to take images. Set it before `plan`
        self.last_layers: Mapping[bool, int] = {}  # once it is written with a paged variant: see `PageLines`

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        quantization = self.checkpoint.quantization
        precision = settings.checked_precision(role, quantization.precision if quantization else None)
        shape = self.family.shape
        if role == "target":
            last = any(isinstance(tap, int) and tap >= shape.layers for tap in self._taps)
            width = sum(tap_width(tap, shape) for tap in self._taps)
            return Plan(
                precision,
                context,
                state_width=width,
                copied_widths=tuple(tap_width(tap, shape) for tap in self._taps if not isinstance(tap, int)),
                keeps_last_state=last,
                images=self.vision.geometry if self.vision else None,
                floats_from_spread=settings.floats_from_spread,
            )
        likely = likely_tokens(text.tokenizer, text.settings.end_tokens, shape.vocabulary, settings.draft_vocabulary)
        context = min(context, shape.short_rope_length or context)  # only a target changes its RoPE's factors
        return Plan(precision, context, is_draft=True, draft_vocabulary=likely)

    def geometry(self, backend: str, plan: Plan) -> Geometry:
        """Returns the geometry that the model's graph will have on `backend`, without writing the graph."""
        return DIALECTS[backend].plan_geometry(self.family.shape, plan)

    def fetch(self) -> None:
        self.checkpoint.weight_files()

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        shape = self.family.shape
        computed: ReferenceLogits | None = None  # of a target

        def build(writer: GraphWriter) -> Written:
            nonlocal computed
            tensors = self.checkpoint.open_tensors(report)
            dialect = DIALECTS[files.backend](writer, shape, plan)
            net: Net = dialect
            if self._taps:
                net = CaptureHiddenStates(dialect, writer, shape, self._taps)
            if plan.precision in ("int6", "int4"):
                sequences = calibration_tokens(text, shape.vocabulary, plan.context)
                net = NumpyDialect(net, shape, sequences, calibrates=True)
            length = min(REFERENCE_LENGTH, dialect.geometry.short_rope_length or plan.context)
            if not plan.is_draft:
                net = computed = ReferenceLogits(net, shape, sample_tokens(text, shape.vocabulary, length))
            elif net is dialect and plan.precision != "fp32":  # which fits its attention to float16
                net = NumpyDialect(net, shape, [sample_tokens(text, shape.vocabulary, min(length, _DRAFT_SAMPLE))])
            if self.vision:
                net = WithImages(net, self.vision)
            with np.errstate(over="ignore", invalid="ignore"):  # an overflow shows in the reference values
                self.family.build(net, tensors)
            if computed:
                self._check_range(computed, plan, dialect)

            if self.checkpoint.quantization and plan.precision.startswith("int"):
                self._report_rounding(
                    files, plan, self.checkpoint.quantization, tensors.prequantized, writer.kept_weights
                )
            if dialect.paged and not plan.is_draft:
                self.last_layers = dialect.paged.last_layers
            reference = computed.reference if computed else None
            return Written.by(dialect, tensors.parameters, reference)

        graph = files.write(self.checkpoint, plan.precision, build)
        graph = msgspec.structs.replace(graph, sharing_layers=shape.layers - graph.geometry.all_layers)
        return checked_target(files.folder, graph, computed, files.announce) if computed else graph

    def _check_range(self, computed: ReferenceLogits, plan: Plan, dialect: Dialect) -> None:
        """Raises an error if the numpy pass overflowed, or if its activations exceed a float16 graph's range.

        The CPU runs a float16 graph mostly in float32, so running the graph would miss an overflow.
        """
        source = self.checkpoint.source
        if computed.reference is None:
            raise ForedraftError(
                f"{source} overflows on plain text even in float32. Check its weights, or fetch it again."
            )
        narrows_residual = isinstance(dialect, OrtGpuDialect) and dialect.narrows_residual
        peak = max(computed.peak, computed.residual_peak if narrows_residual else 0)
        if dialect.geometry.cache_type == "float16" and peak > _LARGEST_FLOAT16:
            finding = f"its activations reach {peak:.3g}, and float16 ends at {_LARGEST_FLOAT16}"
            raise PrecisionError(source, plan.precision, finding, overflowed=True)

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


def fast_precision(checkpoint: Checkpoint) -> str | None:
    """Returns the precision for a scratch bundle that runs full batches: int8, or None for a pre-quantized checkpoint.

    Arithmetic bounds such batches, so fewer bits would be no faster.
    """
    return None if checkpoint.quantization else "int8"
