"""A model whose graph comes from Optimum: a folder that it exported earlier, or a checkpoint that it traces now."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

from ...engines.bundle.manifest import Graph
from ...engines.ort.providers import PROVIDERS, import_onnxruntime
from ...errors import ForedraftError
from ..calibration.activations import sample_tokens
from ..calibration.reference_logits import summarize
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tokenizer_files import TextFiles
from ..families.loading import Size
from ..graph.dialect import Plan
from ..layers.rope import rope_section
from ..model_files import GraphFiles, Report
from ..settings import ExportSettings
from . import tracing
from .adapter import wrap
from .check import check_graph
from .reader import ForeignGraph

_PRECISIONS = {"float32": "fp32", "float16": "fp16"}
_SAMPLE = 80  # tokens: more than one pass


class _Config(msgspec.Struct, frozen=True):
    vocab_size: Size
    max_position_embeddings: Size | None = None
    n_positions: Size | None = None
    max_seq_len: Size | None = None


class TracedModel:
    def __init__(self, checkpoint: Checkpoint, exported: Path | None) -> None:
        self.checkpoint = checkpoint
        with checkpoint.explaining():
            if checkpoint.adapter or checkpoint.quantization:
                raise ForedraftError(
                    "a graph from Optimum takes neither an adapter nor pre-quantized weights. Leave out `--via`, or "
                    "export a plain checkpoint."
                )
            self._config = config = msgspec.convert(checkpoint.config, _Config)
            self.max_positions = (
                config.max_position_embeddings or config.n_positions or config.max_seq_len or sys.maxsize
            )
            rope = rope_section(checkpoint.config)
            if rope["rope_type"] in ("longrope", "su"):  # the trace holds the short factors
                self.max_positions = msgspec.convert(rope.get("original_max_position_embeddings", 4096), Size)
            self._exported = ForeignGraph(exported) if exported else None
            if exported:
                self._refuse_misread_rope()
            else:
                tracing.require_support(checkpoint)
            import_onnxruntime()  # for `check_graph`

    def plan(self, settings: ExportSettings, role: str, context: int, text: TextFiles) -> Plan:
        source = self.checkpoint.source
        if settings.backend not in PROVIDERS:
            raise ForedraftError(
                f"The graph of {source} is Optimum's, which runs on onnxruntime only. Choose another `--backend`: "
                f"{', '.join(PROVIDERS)}."
            )
        precision = _PRECISIONS[self._exported.float_type] if self._exported else "fp32"
        flag, asked = (
            ("precision", settings.precision) if role == "target" else ("draft-precision", settings.draft_precision)
        )
        if asked not in (None, precision):
            raise ForedraftError(
                f"The graph of {source} is Optimum's, which is taken in its own {precision} and can't become {asked}. "
                f"Leave out `--{flag}`."
            )
        return Plan(precision, context)

    def fetch(self) -> None:
        if not self._exported:
            self.checkpoint.weight_files()

    def write(self, files: GraphFiles, plan: Plan, text: TextFiles, report: Report) -> Graph:
        sample = sample_tokens(text, self._config.vocab_size, min(_SAMPLE, plan.context))
        with self.checkpoint.explaining():
            # Beside the bundle, since the system's temporary folder may be too small for a model.
            with tempfile.TemporaryDirectory(dir=files.folder) as scratch:
                expected = None if self._exported else tracing.trace(self.checkpoint, Path(scratch), sample)
                report(0.7)
                inner = self._exported or ForeignGraph(Path(scratch, "model.onnx"))
                vocabulary = inner.vocabulary or self._config.vocab_size
                reference = summarize(sample, [expected]) if expected is not None and files.role == "target" else None
                graph = files.write(
                    self.checkpoint,
                    plan.precision,
                    lambda writer: replace(wrap(writer, inner, vocabulary, plan.context), reference=reference),
                )
            report(0.8)
            graph = msgspec.structs.replace(graph, traced=True)
            check_graph(files.folder, graph, sample, expected, reference)
        return graph

    def _refuse_misread_rope(self) -> None:
        """Raises ForedraftError if Optimum traced the graph with other RoPE settings than the checkpoint's.

        Optimum saves the config as it understood it, so a misreading shows as two values for one setting.
        """
        config = self.checkpoint.config
        if not str(config.get("transformers_version")).startswith("4."):
            return
        for name, meant in tracing.older_spelling(config).items():
            if config.get(name, meant) != meant:
                raise ForedraftError(
                    f"Optimum traced it with {name}={config[name]}, where its `rope_parameters` say {meant}. Export "
                    "the checkpoint with `foredraft export --via optimum`, which reads them."
                )
