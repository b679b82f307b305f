"""Exporting a target, and a draft for it, to a bundle."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
from threadpoolctl import threadpool_limits

from ..engines.bundle.manifest import (
    LICENSES_FOLDER,
    MANIFEST_FILE,
    FileRecord,
    Manifest,
    Origin,
    TextSettings,
)
from ..engines.bundle.reader import Bundle, record_file
from ..engines.bundle.vision import ROLE as VISION
from ..engines.files import link_or_copy
from ..engines.ort.providers import PROVIDERS
from ..engines.progress import Announce, Progress, no_progress
from ..errors import ForedraftError
from ..version import VERSION
from . import warming
from .atomic_folder import staged
from .checking.precisions import next_attempt
from .checkpoint import lora
from .checkpoint.licenses import copy_license
from .checkpoint.reader import Checkpoint
from .checkpoint.repository import Repository
from .checkpoint.tokenizer_files import TextFiles, gather_text_files, read_tokenizer
from .cross_tokenizer import measure_translation
from .errors import PrecisionError, UnsupportedError
from .graph.dialect import Plan
from .heads.export import HeadModel, pair_with_head, pair_with_own_head
from .model_files import GraphFiles, Model
from .native import NativeModel, fast_precision
from .refusals import open_checkpoint
from .settings import DEFAULT_CONTEXT, NO_DRAFT, OWN_DRAFT, ExportSettings
from .via_optimum.export import TracedModel
from .via_optimum.reader import find_graph
from .vision.export import NoVisionError, VisionExport

_DRAFT_TOKENIZER = "draft.tokenizer.json"
_LONGEST_LABEL = 200


def export(
    settings: ExportSettings,
    destination: Path,
    force: bool = False,
    progress: Progress = no_progress,
    announce: Announce = lambda message: None,
    same_target: Bundle | None = None,
) -> Manifest:
    """Exports the target and any draft to a bundle at `destination`, and returns its manifest.

    A target that is wrong in its precision is exported again in a finer one. `same_target` is a bundle that was
    exported with the same settings but for the draft, and whose target's files can be reused.
    """
    while True:
        try:
            return _export(settings, destination, force, progress, announce, same_target)
        except PrecisionError as fault:
            settings, how = next_attempt(settings, fault)
            announce(f"Note: {fault} Exporting it again, {how}.")


def _export(
    settings: ExportSettings,
    destination: Path,
    force: bool,
    progress: Progress,
    announce: Announce,
    same_target: Bundle | None,
) -> Manifest:
    lender = same_target
    # A BLAS sums in an order that depends on its threads, which would change weights and reference values.
    with staged(destination, force) as folder, threadpool_limits(1, "blas"):
        # Whatever can be refused without the weights is refused before they download.
        _check_label(settings.label)
        models = open_models(settings)
        target = models["target"].checkpoint
        if target.files.has(lora.CONFIG) and not target.adapter:
            announce(f"Note: {target.source} also holds an adapter. To merge that, add `--adapter {target.source}`.")
        text = gather_text_files(target, with_defaults=not settings.ignore_generation_config)
        context = _context(settings, models["target"])
        whole_context = settings.context or models["target"].max_positions
        texts = {"target": text}
        contexts = {"target": (context, whole_context)}  # of the standard graph, and of a paged variant
        contents = dict(text.contents)
        if isinstance(draft := models.get("draft"), HeadModel):
            texts["draft"] = text
            contexts["draft"] = contexts["target"]
            same_target = None  # which keeps no hidden states
        elif draft:
            texts["draft"] = text
            lengths = contexts["target"]
            tokenizer = read_tokenizer(draft.checkpoint)
            if tokenizer.differs_from(text.tokenizer):
                contents[_DRAFT_TOKENIZER] = tokenizer.definition
                texts["draft"] = gather_text_files(draft.checkpoint, with_defaults=False)
                translation = measure_translation(text.tokenizer, tokenizer)
                lengths = translation.draft_context(context), translation.draft_context(whole_context)
                announce(translation.note(draft.checkpoint.source, min(lengths[0], draft.max_positions), context))
            contexts["draft"] = min(lengths[0], draft.max_positions), min(lengths[1], draft.max_positions)
        for role, model in models.items():
            _plan(model, settings, role, contexts[role], texts[role])
        for model in reversed(models.values()):  # a head's weights may show that it is for another target
            model.fetch()
        if settings.draft is None and (paired := pair_with_own_head(models["target"])):
            announce(f"Note: {target.source} holds an MTP head, which will draft. `--draft {NO_DRAFT}` leaves it out.")
            models = paired
            texts["draft"] = text
            contexts["draft"] = contexts["target"]
            models["draft"].fetch()
            same_target = None
        encoder, why_no_vision = _add_vision(models["target"], settings, text, announce)
        plans = {role: _plan(model, settings, role, contexts[role], texts[role]) for role, model in models.items()}

        notes: list[str] = []
        licensed = partial(_with_license, folder / LICENSES_FOLDER, notes.append)
        adapters = {
            role: licensed(f"{role}-adapter", adapter.files, adapter.origin())
            for role, model in models.items()
            if (adapter := model.checkpoint.adapter)
        }
        origins = {}
        graphs = {}
        known = {}
        vision = None
        if same_target:
            vision = same_target.manifest.vision
            graphs["target"] = same_target.manifest.target
            origins["target"] = licensed("target", target.files, same_target.manifest.origins["target"])
            lent = graphs["target"].files + (vision.files if vision else [])
            known = {name: same_target.manifest.files[name] for name in lent}
            for name in known:
                link_or_copy(same_target.folder / name, folder / name)
            del models["target"]
        for role, model in models.items():
            with progress(f"{role.capitalize()}: {model.checkpoint.name}, {plans[role].precision}") as report:
                files = GraphFiles(folder, role, settings.backend, notes.append)
                graphs[role] = model.write(files, plans[role], texts[role], report)
                checkpoint = model.checkpoint
                is_own_head = role == "draft" and checkpoint is target
                origins[role] = (
                    origins["target"] if is_own_head else licensed(role, checkpoint.files, checkpoint.origin())
                )
                report(1.0)
        if encoder and not vision:
            with progress("Image encoder") as report:
                files = GraphFiles(folder, VISION, settings.backend, notes.append)
                vision = encoder.write(files, graphs["target"].precision, report)
                report(1.0)
        for note in notes:  # now, since a progress bar would overwrite them
            announce(note)
        if _DRAFT_TOKENIZER in contents:
            graphs["draft"] = msgspec.structs.replace(graphs["draft"], tokenizer=_DRAFT_TOKENIZER)
        for name, content in contents.items():
            (folder / name).write_bytes(content.encode())
        manifest = Manifest(
            created_by=f"foredraft {VERSION}",
            label=settings.label,
            backend=settings.backend,
            target=graphs["target"],
            draft=graphs.get("draft"),
            vision=vision,
            why_no_vision=why_no_vision,
            origins=origins,
            adapters=adapters,
            text=_within_context(text.settings, whole_context if graphs["target"].paging else context),
            files=_record_files(folder, known, progress),
        )
        if lender:
            manifest = warming.with_table_of(lender, Bundle(folder, manifest))
        elif settings.warm and isinstance(models["target"], NativeModel):
            on_cpu = replace(settings, draft=NO_DRAFT, backend="cpu", precision=fast_precision(target))
            on_cpu = replace(on_cpu, text_only=True, warm=False)
            manifest = warming.warmed(Bundle(folder, manifest), partial(export, on_cpu), progress, announce)
        (folder / MANIFEST_FILE).write_bytes(manifest.encode())  # last: it is what makes a folder a bundle
    return manifest


def open_models(settings: ExportSettings) -> dict[str, Model]:
    """Opens the target and any draft, and returns them by role.

    `settings.via` applies to whichever has no native family. Where both have one, it applies to the target.
    """
    checkpoints = {"target": open_checkpoint(settings.target, settings.revision, adapter=settings.adapter)}
    if kind := checkpoints["target"].head_kind:
        raise ForedraftError(
            f"{settings.target} is a drafter ({kind}), which can't write text by itself. Name the model that it was "
            "trained for, and give this as `--draft`."
        )
    if settings.draft_keyword == OWN_DRAFT:
        if paired := pair_with_own_head(_open_model(checkpoints["target"], settings)):
            return paired
        raise ForedraftError(f"{settings.target} holds no MTP head that can draft. Name another `--draft`, or none.")
    if settings.draft is not None and not settings.draft_keyword:
        checkpoints["draft"] = open_checkpoint(settings.draft, settings.draft_revision, is_draft=True)
        if checkpoints["draft"].head_kind:
            return pair_with_head(checkpoints["target"], checkpoints["draft"], settings)
    models = {role: _open_model(checkpoint, settings) for role, checkpoint in checkpoints.items()}
    if settings.via and all(isinstance(model, NativeModel) for model in models.values()):
        models["target"] = TracedModel(checkpoints["target"], None)
    return models


def _open_model(checkpoint: Checkpoint, settings: ExportSettings) -> Model:
    if not checkpoint.has_weights and (graph := find_graph(checkpoint.folder)):
        return TracedModel(checkpoint, graph)
    try:
        return NativeModel(checkpoint, settings.taps)
    except UnsupportedError as error:
        if settings.via:
            return TracedModel(checkpoint, None)
        if graph := find_graph(checkpoint.folder):
            return TracedModel(checkpoint, graph)
        raise UnsupportedError(f"{error} {_without_a_family(checkpoint, settings.backend)}") from None


def _without_a_family(checkpoint: Checkpoint, backend: str) -> str:
    """Returns the remedy for a checkpoint that has no native family. It suggests Optimum only where that can work."""
    if backend not in PROVIDERS:
        return f"The {backend} backend needs a native family: choose a model of one, or export for `--backend cuda`."
    if checkpoint.adapter or checkpoint.quantization:
        return "An adapter or pre-quantized weights need a native family: export a plain checkpoint, or choose another."
    return "Optimum may have it: try `foredraft export --via optimum`."


def _add_vision(
    target: Model, settings: ExportSettings, text: TextFiles, announce: Announce
) -> tuple[VisionExport | None, str | None]:
    """Sets the target up to take images, and returns (its encoder, None).

    Returns (None, the reason) if the checkpoint has vision that is left out, and (None, None) if it has no vision.
    """
    checkpoint = target.checkpoint
    if not checkpoint.has_vision:
        return None, None
    if settings.text_only:
        return None, "it was exported with `--text-only`"
    try:
        if not isinstance(target, NativeModel):
            raise NoVisionError("a graph from Optimum takes no images")
        encoder = VisionExport(checkpoint, target.family.shape, text, settings.image_tokens)
    except NoVisionError as reason:
        announce(f"Note: the bundle will read text only, since {reason}.")
        return None, str(reason)
    target.vision = encoder.family
    return encoder, None


def _check_label(label: str | None) -> None:
    if label is not None and not (0 < len(label) <= _LONGEST_LABEL and label.isprintable()):
        raise ForedraftError(
            f"The label is not valid: expected 1 to {_LONGEST_LABEL} printable characters on one line."
        )


def _within_context(text: TextSettings, context: int) -> TextSettings:
    """Returns the settings without a `max_length` that the context enforces anyway, as it does for most checkpoints."""
    if (text.generation.max_length or 0) < context:
        return text
    return msgspec.structs.replace(text, generation=msgspec.structs.replace(text.generation, max_length=None))


def _plan(model: Model, settings: ExportSettings, role: str, contexts: tuple[int, int], text: TextFiles) -> Plan:
    standard, paged = (model.plan(settings, role, context, text) for context in contexts)
    return replace(standard, paged_context=paged.context)


def _context(settings: ExportSettings, target: Model) -> int:
    longest = target.max_positions
    context = settings.context or min(longest, DEFAULT_CONTEXT)
    if context > longest:
        raise ForedraftError(
            f"A context of {context} is more than the {longest} positions of {target.checkpoint.source}. Use "
            f"`--context {longest}` or less."
        )
    return context


def _with_license(licenses: Path, announce: Announce, name: str, files: Repository, origin: Origin) -> Origin:
    """Copies the licence files of `files` to `licenses / name`, and returns `origin` with the licence's name."""
    return msgspec.structs.replace(origin, license=copy_license(files, licenses / name, announce))


def _record_files(folder: Path, known: dict[str, FileRecord], progress: Progress) -> dict[str, FileRecord]:
    files = {}
    with progress("Checksums") as report:
        names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        for name in names:
            files[name] = known.get(name) or record_file(folder / name)
            report(len(files) / len(names))
    return files
