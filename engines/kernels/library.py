"""Loading the compiled kernels, and choosing between them and onnxruntime's standard operators."""

import ctypes
import hashlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count, takewhile
from typing import Any, NamedTuple

import msgspec

from ...errors import ForedraftError, install_hint
from ..bundle.manifest import Graph, Manifest
from .compiler import FOLDER, LIBRARY, has_variants

VARIABLE = "FOREDRAFT_KERNELS"

_OFF = "off"
TURNED_OFF = f"{VARIABLE} is {_OFF}."
_REFERENCE = "scalar"  # slower than the standard operators, so it runs only if it is asked for
_registering = threading.Lock()


class Choice(NamedTuple):
    variant: str | None
    reason: str | None = None  # why none


_WRONG_PROCESSOR = Choice(None, "The kernels need AVX2 or Arm's dot product, and this processor has neither.")


def variants() -> list[str]:
    """Those that this processor runs, fastest first. Raises OSError if the library can't be loaded."""
    return list(_load()[1])


def has_library() -> bool:
    """Whether the kernels can run here, whatever FOREDRAFT_KERNELS says."""
    try:
        return bool(variants())
    except OSError:
        return False


def is_turned_off() -> bool:
    return os.environ.get(VARIABLE) == _OFF


def choose() -> Choice:
    wanted = os.environ.get(VARIABLE)
    if is_turned_off():
        return Choice(None, TURNED_OFF)
    try:
        offered = variants()
    except OSError as error:
        if not has_variants():
            return _WRONG_PROCESSOR
        cause = (
            f"can't be loaded ({error}) and must be compiled again"
            if (FOLDER / LIBRARY).exists()
            else "were not compiled"
        )
        return Choice(None, f"The kernels {cause}, which installing does. {install_hint('cpu')}")
    if wanted and wanted not in offered:
        raise ForedraftError(
            f"{VARIABLE} is {wanted!r}, which this processor can't run. Unset it, or choose one of: "
            f"{', '.join([*offered, _OFF])}."
        )
    if not wanted and offered == [_REFERENCE]:
        return _WRONG_PROCESSOR
    return Choice(wanted or offered[0])


def choose_for(graph: Graph) -> Choice:
    if graph.has_kernels:
        return choose()
    if graph.needs_float32_cache:
        return Choice(None, "The model's keys or values need float32, and the kernels keep them in float16.")
    if graph.quantizes_activations:
        return Choice(None, "The bundle is from before the kernels. Export it again to gain them.")
    return Choice(None, "The kernels are for quantized graphs that were exported for `cpu`.")


def warn_if_missing(graph: Graph) -> None:
    """For a graph that is being loaded, unless the user or the exporter chose the standard operators."""
    is_chosen = graph.needs_float32_cache or is_turned_off()
    if graph.quantizes_activations and not is_chosen and (reason := choose_for(graph).reason):
        logging.getLogger("foredraft").warning(
            "%s runs without Foredraft's kernels: up to four times slower, and its text may differ. %s",
            graph.source,
            reason,
        )


def manifest_as_run(manifest: Manifest) -> Manifest:
    """With the graphs that the CPU is given on this machine. A head has pages only if its target has."""
    graphs: dict[str, Graph] = {}
    for role, graph in manifest.graphs.items():
        is_left_out = graph.head and graph.paging and not graphs["target"].geometry.paging
        is_chosen = not (graph.is_on_kernels or is_left_out) and choose_for(graph).variant
        graphs[role] = graph.on_kernels() if is_chosen else graph
    return msgspec.structs.replace(manifest, **graphs)


def as_planned(manifest: Manifest) -> Manifest:
    """As `manifest_as_run`, for estimating memory."""
    graphs = {role: graph.at_exported_context() for role, graph in manifest.graphs.items()}
    return manifest_as_run(msgspec.structs.replace(manifest, **graphs))


def register(options: Any) -> None:
    """Gives the operators to the session that these `onnxruntime.SessionOptions` are about to open."""
    library, offered = _load()
    with _registering:
        library.foredraft_choose_variant(ctypes.c_size_t(offered.index(choose().variant or offered[0])))
        options.register_custom_ops_library(str(FOLDER / LIBRARY))


@contextmanager
def with_packing_hook(hook: object) -> Iterator[None]:
    """Around opening a session on this thread. See `Packing` in operators.h."""
    try:
        loaded().foredraft_set_packing_hook(hook)
        yield
    finally:
        loaded().foredraft_set_packing_hook(None)


def fingerprint(variant: str | None) -> str:
    """Of the compiled kernels and one of their variants, which decide how a matrix is packed."""
    return f"{_library_digest()} {variant}"


@cache
def _library_digest() -> str:
    return hashlib.sha256((FOLDER / LIBRARY).read_bytes()).hexdigest()


def register_hosted(options: Any, host: int) -> None:
    """As `register`, for the operators of the `Host` at this address. See hosted_operators.c."""
    with _registering:
        loaded().foredraft_choose_host(ctypes.c_void_p(host))
        options.register_custom_ops_library(str(FOLDER / LIBRARY))


def loaded() -> ctypes.CDLL:
    """Raises OSError if the library can't be loaded."""
    return _load()[0]


@cache
def _load() -> tuple[ctypes.CDLL, tuple[str, ...]]:
    """It stays loaded for the process's life, as every session shares its domain of operators."""
    library = ctypes.CDLL(str(FOLDER / LIBRARY))
    library.foredraft_variant_name.restype = ctypes.c_char_p
    names = (library.foredraft_variant_name(ctypes.c_size_t(index)) for index in count())
    return library, tuple(name.decode() for name in takewhile(bool, names))
