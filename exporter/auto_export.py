"""Finding the bundle for a MODEL argument, exporting it on first use. Importable without the `export` extra."""

import hashlib
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..engines.bundle.manifest import MANIFEST_FILE
from ..engines.bundle.reader import open_bundle, read_manifest
from ..engines.files import change_time
from ..engines.kernels.library import has_library
from ..engines.kernels.shared_weights import possible_names
from ..engines.progress import Announce, Progress
from ..engines.registry import find_backend
from ..engines.trt.build import build_engines, check_support_here, choose_target, site_with_engines
from ..engines.user_cache import cache_folder
from ..errors import ForedraftError, install_hint
from ..runtime.diagnostics.bundle_report import inspect_bundle
from ..runtime.model_cache.entries import Entry
from ..runtime.model_cache.record import HUB_ID, Record, bundle_name, read_record, write_record
from ..version import VERSION
from .settings import DEFAULT_CONTEXT, ExportSettings

_SOURCE_FILES = (
    *("*.json", "**/*.safetensors", "*.pt", "*.bin", "*.jinja", "*/*.jinja", "*.onnx*", "onnx/*"),
    *("README.md", "*LICEN[CS]E*", "NOTICE*"),
)
_EXPORTER_FILES = ("exporter/**/*.py", "exporter/calibration/*.txt", "engines/bundle/*.py", "runtime/text/*.py")


@contextmanager
def importing_exporter(purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ForedraftError(f"{purpose} needs the {error.name} package. {install_hint('export')}") from None


def find_bundle(
    model: str,
    draft: str | None,
    backend: str | None,
    progress: Progress,
    announce: Announce,
    offline: bool = False,
    context: int | None = None,
) -> Path:
    """Returns the bundle for `model`: the folder itself, or for a checkpoint, a cached export that is made if need be.

    If `offline`, a Hub id is accepted only if a bundle has been exported from it before. A bundle that is exported here
    holds at least the `context` that is asked for.
    """
    path = Path(model)
    if not _is_checkpoint(model):
        if draft is not None:
            open_bundle(path)
            raise ForedraftError(
                f"{model} is a bundle, whose draft was chosen at export. Leave out `--draft`, or export a new "
                "bundle with it."
            )
        return path

    settings = ExportSettings(model, draft, backend or ExportSettings.backend)
    is_long = context is not None and context > DEFAULT_CONTEXT
    export_once = partial(
        _exported, progress=progress, announce=announce, offline=offline, is_backend_named=bool(backend)
    )
    if not is_long or find_backend(settings.backend).choose:  # which may take a variant with the whole context
        bundle = export_once(settings)
        if not (context and is_long) or context <= inspect_bundle(bundle).models["target"].context:
            return bundle
    return export_once(replace(settings, context=context))


def _exported(
    settings: ExportSettings, progress: Progress, announce: Announce, offline: bool, is_backend_named: bool
) -> Path:
    model = settings.target
    bundle = cache_folder() / _name(settings)
    kind = find_backend(settings.backend)
    if not bundle.exists() or (not offline and _has_newer_source(bundle)):
        if offline:
            _require_local(settings)
        if is_backend_named:
            kind.require()  # before minutes go into a bundle that can't run here
        if kind.compiled:
            check_support_here(*choose_target(()))
        with importing_exporter(f"{model} is not a bundle folder, and exporting it as a checkpoint"):
            from .export import export
        announce(f"{model} is not a bundle: exporting it once, to {bundle}")
        export(settings, bundle, bundle.exists(), progress, announce)
    _keep_record(bundle, settings)
    if kind.compiled and not _has_current_engines(bundle):
        build_engines(bundle, progress=progress)
    return bundle


def is_current(entry: Entry) -> bool:
    """Whether the command that exported this complete cache entry would reuse it, rather than export again."""
    if not (record := entry.record):
        return False
    settings = ExportSettings(record.model, record.draft, record.backend, context=record.context)
    return _name(settings) == entry.path.name and not _has_newer_source(entry.path)


def _name(settings: ExportSettings) -> str:
    model, draft = settings.target, settings.draft
    key = repr([_exporter_digest(), _identity(model), draft and _identity(draft), settings.backend, settings.context])
    return bundle_name(model, hashlib.sha256(key.encode()).hexdigest())


def _keep_record(bundle: Path, settings: ExportSettings) -> None:
    """Records what the bundle was exported from, for `foredraft cache` and `Generator`.

    A failure is ignored: a bundle runs without its record, as it must in a read-only cache folder.
    """

    def absolute(source: str) -> str:
        return str(Path(source).resolve()) if Path(source).is_dir() else source

    with suppress(OSError, ForedraftError):
        earlier = read_record(bundle)
        repacked = possible_names(read_manifest(bundle)).union(earlier.repacked if earlier else ())
        draft = settings.draft and absolute(settings.draft)
        record = Record(absolute(settings.target), draft, settings.backend, settings.context, tuple(sorted(repacked)))
        if record != earlier:
            write_record(bundle, record)


def _has_current_engines(folder: Path) -> bool:
    bundle = open_bundle(folder)
    site = site_with_engines(bundle)
    return site is not None and all(site.candidates(role)[0].form for role in bundle.manifest.graphs)


def _require_local(settings: ExportSettings) -> None:
    """Raises ForedraftError if exporting would need the Hub."""
    for source in filter(None, [settings.target, None if settings.draft_keyword else settings.draft]):
        if Path(source, "config.json").is_file() or _local_base(Path(source)):
            continue
        found = "is no checkpoint on this machine" if Path(source).exists() else "does not exist"
        raise ForedraftError(
            f"{source} {found}, and this command downloads nothing. Name a bundle's folder. For a model on the "
            f"Hugging Face Hub, first run `foredraft export {shlex.quote(settings.target)} -o BUNDLE`."
        )


def _local_base(adapter: Path) -> Path | None:
    """Returns the folder of an adapter's base model, or None if `adapter` is no adapter or names no local folder."""
    try:
        base = json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        return next((folder for folder in (Path(base), adapter / base) if base and folder.is_dir()), None)
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _is_checkpoint(model: str) -> bool:
    """Whether `model` names a checkpoint or an adapter to export, rather than a bundle.

    Anything else is opened as a bundle, which reports what is wrong with it if it isn't one.
    """
    path = Path(model)
    if path.exists():
        has_source = any(any(path.glob(name)) for name in ("config.json", "adapter_config.json", "*.gguf"))
        return has_source and not (path / MANIFEST_FILE).exists()
    if len(path.parts) == 2 and any(path.parent.glob(f"*/{MANIFEST_FILE}")):  # a mistyped name in a folder of bundles
        return False
    return HUB_ID.fullmatch(model) is not None or "-gguf:" in model.lower()


def _identity(source: str) -> object:
    """Returns the part of a cache key that identifies `source`.

    For a Hub id that is the id, so that reuse needs no network. For a folder it is the names, sizes and times of its
    files and of its base model's.
    """
    if not Path(source).is_dir():
        return source
    folders = filter(None, [Path(source), _local_base(Path(source))])
    files = sorted({path for folder in folders for kind in _SOURCE_FILES for path in folder.resolve().glob(kind)})
    # A copy may keep the size and the time of modification, but not that of the last status change.
    stamps = {path: path.stat() for path in files if path.is_file()}
    return [(str(path), each.st_size, each.st_mtime_ns, change_time(path)) for path, each in stamps.items()]


@cache
def _exporter_digest() -> str:
    """Returns a digest of the code and data that decide what an export writes.

    The version alone won't do, since those change between two releases.
    """
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{VERSION} {has_library()}".encode())
    for path in sorted(path for pattern in _EXPORTER_FILES for path in package.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _has_newer_source(bundle: Path) -> bool:
    """True if the Hub's cache has since been given another commit of a model that the bundle was made from."""
    try:
        from .checkpoint.hub import cached_commit
    except ModuleNotFoundError:  # nothing can have been downloaded, or be exported
        return False
    try:
        manifest = open_bundle(bundle).manifest
    except ForedraftError as error:
        raise ForedraftError(f"{error} To do so, run `foredraft cache remove {bundle.name}`, and then this.") from None
    origins = [each for each in (*manifest.origins.values(), *manifest.adapters.values()) if each.commit]
    return any(cached_commit(origin.name) not in (None, origin.commit) for origin in origins)
