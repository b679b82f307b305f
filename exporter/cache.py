"""Finding the bundle for a MODEL argument, exporting it on first use. Importable without the `export` extra."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from ..engines.bundle import open_bundle
from ..engines.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest
from ..errors import ForedraftError, install_hint
from .settings import ExportSettings, Progress

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load_exporter(purpose: str) -> Callable[[ExportSettings, Path, bool, Progress], Manifest]:
    try:
        from .export import export
    except ModuleNotFoundError as error:
        raise ForedraftError(f"{purpose} needs the {error.name} package. {install_hint('export')}") from None
    return export


def find_bundle(model: str, draft: str | None, progress: Progress, announce: Callable[[str], None]) -> Path:
    path = Path(model)
    if not _is_checkpoint(model):
        if draft is not None:
            open_bundle(path)
            raise ForedraftError(
                f"{model} is a bundle, whose draft was chosen at export. Leave out `--draft`, or export a new "
                "bundle with it."
            )
        return path

    key = repr([FORMAT_VERSION, _identity(model), draft and _identity(draft)])
    label = re.sub(r"[^\w.-]", "_", path.resolve().name, flags=re.ASCII)[:64]
    bundle = cache_folder() / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if not bundle.exists():
        export = load_exporter(f"{model} is not a bundle folder, and exporting it as a checkpoint")
        announce(f"{model} is not a bundle: exporting it once, to {bundle}")
        export(ExportSettings(model, draft), bundle, False, progress)
    return bundle


def cache_folder() -> Path:
    if chosen := os.environ.get("FOREDRAFT_CACHE"):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "foredraft"


def _is_checkpoint(model: str) -> bool:
    """Anything else is opened as a bundle, which says what is wrong with it if it isn't one."""
    path = Path(model)
    if path.exists():
        return (path / "config.json").is_file() and not (path / MANIFEST_FILE).exists()
    return _HUB_ID.fullmatch(model) is not None


def _identity(source: str) -> object:
    """A Hub id stands for itself, so that reuse needs no network. A folder changes when its files do."""
    folder = Path(source)
    if not folder.is_dir():
        return source
    files = [path for kind in ("*.json", "*.safetensors", "*.jinja", "*/*.jinja") for path in folder.glob(kind)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
    return str(folder.resolve()), sorted(stamps)
