"""Exporting a target's image encoder into a bundle, or finding the reason why the bundle reads text only."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ...engines.backend import Floats
from ...engines.bundle.image_sizing import Budget
from ...engines.bundle.manifest import KERNELS
from ...engines.bundle.vision import FEATURES, ROLE, Vision
from ...engines.kernels.library import has_library
from ...engines.ort.providers import calling, import_onnxruntime, open_session
from ...engines.registry import find_backend
from ...engines.vision.reference import MOST_ERROR, relative_error
from ...errors import ForedraftError, TemplateError
from ...runtime.text.chat_template import IMAGE_PART, Chat
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tokenizer_files import TextFiles
from ..errors import TooLargeError, UnsupportedError
from ..graph import kernel_fusion, kernel_nodes
from ..graph.writer import GraphWriter
from ..layers.basic import Shape
from ..model_files import GraphFiles, Report
from . import VISION_FAMILIES
from .encoder import ENCODERS
from .family import VisionFamily, VisionSource

# The default limit on an image's tokens, where a checkpoint allows more, as Qwen's do with 16,384. An encoder's time
# grows with the square of their number.
DEFAULT_IMAGE_TOKENS = 2048

_PROCESSOR = "processor_config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"


class NoVisionError(Exception):
    """A checkpoint's image encoder can't be exported. The message gives the reason, as a part of a sentence."""


class VisionExport:
    def __init__(self, checkpoint: Checkpoint, shape: Shape, text: TextFiles, most_tokens: int | None) -> None:
        """Reads and checks the checkpoint's vision settings. Raises NoVisionError if the encoder can't be exported.

        Call it once the weights have been fetched.
        """
        self._checkpoint = checkpoint
        self._kind = str(checkpoint.outer_config.get("model_type"))
        if self._kind not in VISION_FAMILIES:
            raise NoVisionError(f"the vision of {self._kind!r} is not implemented, only {', '.join(VISION_FAMILIES)}")
        source = VisionSource(
            checkpoint.outer_config, checkpoint.config, _processing(checkpoint), shape, text.tokenizer
        )
        try:
            self.family: VisionFamily = VISION_FAMILIES[self._kind](source)
            source.spelling(self.family.framing.placeholder)
            _check_template(text, source.spelling(self.family.framing.marker))
        except UnsupportedError as error:
            raise NoVisionError(str(error)) from None
        except msgspec.ValidationError as error:
            raise NoVisionError(f"its vision has a setting that is not implemented ({error})") from None
        if not any(name.endswith(self.family.mark) for name in checkpoint.open_tensors(lambda share: None).names):
            raise NoVisionError("the checkpoint lacks the weights of its image encoder")
        self._own_sizing = self.family.sizing
        self._is_default = most_tokens is None
        if most_tokens or isinstance(self._own_sizing, Budget):
            self.family.sizing = self._own_sizing.within(most_tokens or DEFAULT_IMAGE_TOKENS)

    def write(self, files: GraphFiles, target_precision: str, report: Report) -> Vision:
        """Writes the encoder's files, and returns its entry for the manifest.

        The encoder is quantized where the target is, unless that changes its features for a sample picture too much.
        """
        source = self._checkpoint.source
        if self._is_default and self.family.sizing != self._own_sizing:
            files.announce(
                f"Note: an image of more than {DEFAULT_IMAGE_TOKENS} tokens will be scaled down. {source} takes up to "
                f"{self._own_sizing.most_view_tokens}, which `--image-tokens` allows."
            )
        reference = self._reference(files.folder, report)
        for precision in _precisions(files.backend, target_precision):
            try:
                vision = self._write(files.folder, files.backend, precision, report)
            except TooLargeError:
                continue
            if reference is None or precision == "bf16":  # which the CPU can't run
                break
            error = relative_error(_sample_features(files.folder, vision), reference)
            if error < MOST_ERROR / 2:
                break
            files.announce(f"Note: in {precision}, the image encoder of {source} is off by {error:.0%}.")
        if reference is None:
            return vision
        name = f"{ROLE}.reference.json"
        (files.folder / name).write_bytes(msgspec.json.encode(reference.astype(np.float64).round(5).tolist()))
        return replace(vision, reference=name)

    def _reference(self, folder: Path, report: Report) -> Floats | None:
        """Returns the float32 encoder's features for the sample picture, or None if onnxruntime is not installed."""
        try:
            import_onnxruntime()
        except ForedraftError:
            return None
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            features = _sample_features(Path(scratch), self._write(Path(scratch), "cpu", "fp32", report))
        if not np.isfinite(features).all():
            raise ForedraftError(
                f"The image encoder of {self._checkpoint.source} overflows even in float32. Check its weights, or "
                "export it with `--text-only`."
            )
        return features

    def _write(self, folder: Path, backend: str, precision: str, report: Report) -> Vision:
        family = self.family
        tensors = self._checkpoint.open_tensors(report)
        graph, weights = f"{ROLE}.onnx", f"{ROLE}.weights"
        with (folder / weights).open("wb") as file:
            writer = GraphWriter(file, weights)
            encoder = ENCODERS[backend](writer, precision, family.patch)
            try:
                writer.rename(family.build(encoder, tensors), FEATURES)
                tensors.refuse_unmerged_vision()
            except TooLargeError:
                raise
            except ForedraftError as error:
                raise ForedraftError(f"{error} `--text-only` leaves the image encoder out.") from None
        vision = Vision(
            family=self._kind,
            parameters=tensors.parameters,
            precision=precision,
            graph=graph,
            weights=weights,
            patch=family.patch,
            width=family.geometry.width,
            sizing=family.sizing,
            resample=family.processing.resample,
            framing=family.framing,
            variants={name: f"{ROLE}.{name}.onnx" for name in writer.variants},
        )
        (folder / f"{ROLE}.{KERNELS}.onnx").unlink(missing_ok=True)  # of a precision that was tried before
        for name, path in vision.variants.items():
            variant, opsets = writer.variant(name), encoder.opsets
            variant.prune([FEATURES])
            if name == KERNELS:
                variant.rewrite(lambda nodes: kernel_fusion.fuse(nodes, {FEATURES}))
                opsets = opsets | {kernel_nodes.DOMAIN: 1}
            variant.save(folder / path, vision.inputs, [vision.output], opsets)
        writer.prune([FEATURES])
        writer.save(folder / graph, vision.inputs, [vision.output], encoder.opsets)
        return vision


def _processing(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings of the checkpoint's image processor.

    transformers 5 saves them among the processor's, and transformers 4 in a file of their own.
    """
    for files in checkpoint.text_sources:
        found = files.read_json(_PROCESSOR).get("image_processor") or files.read_json(_IMAGE_PROCESSOR)
        if isinstance(found, dict) and found:
            return _without_nulls(found)
    raise NoVisionError(f"the checkpoint has no {_IMAGE_PROCESSOR}, which says how to prepare an image")


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in given.items()}


def _check_template(text: TextFiles, marker: str) -> None:
    try:
        written = text.template.render(Chat([{"role": "user", "content": [IMAGE_PART]}]))
    except TemplateError:
        written = ""
    if written.count(marker) != 1:
        raise NoVisionError("the checkpoint has no chat template that takes images")


def _precisions(backend: str, target: str) -> list[str]:
    """Returns the precisions to try in turn for the encoder, given the target's.

    Arithmetic bounds an encoder's time, so fewer than 8 bits would be no faster.
    """
    kind = find_backend(backend)
    quantized = ["int8"] if target.startswith("int") and "int8" not in kind.slow_precisions else []
    narrow = [] if kind.on_host or target == "fp32" else ["bf16" if target == "bf16" else "fp16"]
    return [*quantized, *narrow, "fp32"]


def _sample_features(folder: Path, vision: Vision) -> Floats:
    """Runs the encoder on the sample picture, and returns its features.

    It uses one thread, so that the bits are the same on any machine of this kind.
    """
    kernels = vision.variants.get(KERNELS) if has_library() else None
    with calling("run", "the image encoder"):
        path = folder / (kernels or vision.graph)
        session = open_session(path, "cpu", 1, on_kernels=bool(kernels), prepacks=False, keeps_memory=False)
        features: Floats = session.run(None, vision.inputs_for(vision.sample_pixels))[0][0]
    return features
