"""Finding the bundle for a MODEL argument, exporting it on first use. Importable without the `export` extra."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..engines.bundle.manifest import FORMAT_VERSION, MANIFEST_FILE
from ..engines.bundle.reader import open_bundle
from ..engines.progress import Announce, Progress
from ..engines.registry import find_backend
from ..engines.trt.build import build_engines, check_support_here, choose_target, site_with_engines
from ..engines.user_cache import cache_folder
from ..errors import ForedraftError, install_hint
from .settings import ExportSettings

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SOURCE_FILES = ("*.json", "*.safetensors", "*.pt", "*.bin", "*.jinja", "*/*.jinja", "*.onnx*", "onnx/*")


@contextmanager
def importing_exporter(purpose: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ForedraftError(f"{purpose} needs the {error.name} package. {install_hint('export')}") from None


def find_bundle(
    model: str, draft: str | None, backend: str | None, progress: Progress, announce: Announce, offline: bool = False
) -> Path:
    """If `offline`, a Hub id stands only for a bundle that has been exported from it before."""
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
    variant = [] if settings.backend == ExportSettings.backend else [settings.backend]
    key = repr([FORMAT_VERSION, _identity(model), draft and _identity(draft), *variant])
    label = re.sub(r"[^\w.-]", "_", path.resolve().name, flags=re.ASCII)[:64]
    bundle = cache_folder() / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    kind = find_backend(settings.backend)
    if not bundle.exists():
        if offline:
            _require_local(settings)
        if backend is not None:
            kind.require()  # before minutes go into a bundle that can't run here
        if kind.compiled:
            check_support_here(*choose_target(()))
        with importing_exporter(f"{model} is not a bundle folder, and exporting it as a checkpoint"):
            from .export import export
        announce(f"{model} is not a bundle: exporting it once, to {bundle}")
        export(settings, bundle, False, progress, announce)
    if kind.compiled and not _has_current_engines(bundle):
        build_engines(bundle, progress=progress)
    return bundle


def _has_current_engines(folder: Path) -> bool:
    bundle = open_bundle(folder)
    site = site_with_engines(bundle)
    return site is not None and all(site.candidates(role)[0].form for role in bundle.manifest.graphs)


def _require_local(settings: ExportSettings) -> None:
    """Raises ForedraftError if exporting would need the Hub."""
    for source in filter(None, [settings.target, None if settings.draft_keyword else settings.draft]):
        if Path(source, "config.json").is_file() or _has_local_base(Path(source)):
            continue
        found = "is no checkpoint on this machine" if Path(source).exists() else "does not exist"
        raise ForedraftError(
            f"{source} {found}, and this command downloads nothing. Name a bundle's folder. For a model on the "
            f"Hugging Face Hub, first run `foredraft export {shlex.quote(settings.target)} -o BUNDLE`."
        )


def _has_local_base(adapter: Path) -> bool:
    try:
        base = json.loads((adapter / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        return Path(base).is_dir() or (adapter / base).is_dir()
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _is_checkpoint(model: str) -> bool:
    """Anything else is opened as a bundle, which says what is wrong with it if it isn't one."""
    path = Path(model)
    if path.exists():
        has_source = any(any(path.glob(name)) for name in ("config.json", "adapter_config.json", "*.gguf"))
        return has_source and not (path / MANIFEST_FILE).exists()
    if len(path.parts) == 2 and any(path.parent.glob(f"*/{MANIFEST_FILE}")):  # a slip in a folder of bundles
        return False
    return _HUB_ID.fullmatch(model) is not None or "-gguf:" in model.lower()


def _identity(source: str) -> object:
    """A Hub id stands for itself, so that reuse needs no network. A folder changes when its files do."""
    folder = Path(source)
    if not folder.is_dir():
        return source
    files = [path for kind in _SOURCE_FILES for path in folder.glob(kind)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
    return str(folder.resolve()), sorted(stamps)
