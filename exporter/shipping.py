"""Writing a bundle to ship, which has engines in place of its ONNX files. Importable without the `export` extra."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..engines.bundle.manifest import MANIFEST_FILE
from ..engines.bundle.reader import Bundle, open_bundle
from ..engines.progress import Progress, no_progress
from ..engines.trt.build import Outcome, build_engines, try_engines
from ..engines.trt.store import EngineStore
from ..errors import ForedraftError
from .atomic_folder import staged


def ship(
    folder: Path,
    destination: Path,
    sm: Sequence[int] = (),
    force: bool = False,
    progress: Progress = no_progress,
    form: str | None = None,
) -> list[Outcome]:
    """Builds the bundle's TensorRT engines, and writes them, the text files and a manifest to `destination`.

    If the engines' GPU is here, nothing is written unless they pass their trial.
    """
    manifest = open_bundle(folder).manifest.for_shipping()
    if _is_within(destination, folder):
        raise ForedraftError(
            f"{destination} is the bundle itself or lies inside it, and the bundle must stay whole for later builds. "
            "Name a folder outside it with `-o`."
        )
    with staged(destination, force) as new:
        store = EngineStore(Bundle(new, manifest))
        store.prepare()
        outcomes = build_engines(folder, sm, force, progress, store, form)
        for timings in store.folder.glob("*.timing"):  # they serve only another build
            timings.unlink()
        for name in manifest.files:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, new / name)
        (new / MANIFEST_FILE).write_bytes(manifest.encode())  # last: it is what makes a folder a bundle
        try_engines(new, outcomes)
    return outcomes


def _is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies inside it.

    It compares folders, not their names, since a link or another letter case can give one folder several names.
    """
    resolved = Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
    return any(place.exists() and place.samefile(folder) for place in (resolved, *resolved.parents))
