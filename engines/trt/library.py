"""Finding TensorRT, of which there are two: classic `tensorrt`, and `tensorrt-rtx`."""

import logging
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import msgspec

from ...errors import ForedraftError, install_hint, is_jetson, memory_hint
from .. import cuda

CLASSIC = "tensorrt"
RTX = "tensorrt-rtx"

LOG = logging.getLogger("foredraft.tensorrt")
LOG.addHandler(logging.NullHandler())

_LEVELS = {"VERBOSE": logging.DEBUG, "INFO": logging.INFO, "WARNING": logging.WARNING}
_OLDEST = {CLASSIC: (10, 3), RTX: (1, 6)}
_OLDEST_FOR_OPSET_24 = (10, 15)


class Target(msgspec.Struct, frozen=True):
    """The TensorRT library and version that an engine runs with, and the GPUs that it runs on."""

    library: str
    version: str
    sm: tuple[int, ...]
    gpu: str | None = None  # set if it was built on, and so for, one model of GPU

    def only(self, sm: Iterable[int]) -> "Target":
        """Returns a copy of this target that is for these compute capabilities alone."""
        return msgspec.structs.replace(self, sm=tuple(sm))

    def covers(self, other: "Target") -> bool:
        return self.only(other.sm) == other and set(self.sm) >= set(other.sm)

    def __str__(self) -> str:
        gpus = f"{self.gpu} ({self.capabilities})" if self.gpu else self.capabilities
        return f"{self.library} {self.version} for {gpus}"

    @property
    def capabilities(self) -> str:
        return f"sm {','.join(map(str, self.sm))}"

    @property
    def label(self) -> str:
        """The target's description in a form that suits a file name."""
        return re.sub(r"[^a-z0-9.]+", "-", str(self).lower()).strip("-")


class Library:
    """An imported TensorRT, classic or RTX, with its logger.

    TensorRT keeps the first logger that it is given, so each library has only one instance.
    """

    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module = module
        self.version = str(module.__version__)
        self.is_rtx = name == RTX
        self.notes: deque[str] = deque(maxlen=1000)  # its latest log messages, other than verbose ones and errors
        self._errors: deque[str] = deque(maxlen=3)
        library = self

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                level = _LEVELS.get(severity.name, logging.ERROR)
                LOG.log(level, "%s", message)
                if level > logging.DEBUG:
                    (library._errors if level == logging.ERROR else library.notes).append(message)

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def named_targets(self) -> list[int]:
        """The compute capabilities that it can build for without such a GPU. Classic TensorRT has none."""
        names = self.module.ComputeCapability.__members__ if self.is_rtx else ()
        return sorted(int(name[2:]) for name in names if re.fullmatch(r"SM\d+", name))

    def target_for(self, gpu: cuda.Gpu) -> Target:
        """Returns the target for this GPU: its compute capability if the library names that, else its model."""
        return Target(self.name, self.version, (gpu.sm,), None if gpu.sm in self.named_targets else gpu.name)

    def checked(self, result: Any, action: str, remedy: str) -> Any:
        """Returns `result`, or raises ForedraftError if it is False or None, which is how TensorRT reports a failure.

        The message has the cause that TensorRT told its logger, and `remedy` unless that cause is a lack of memory.
        """
        try:
            if result is None or result is False:
                said = " ".join(" ".join(self._errors).split()).rstrip(".")
                raise ForedraftError(
                    f"{self} cannot {action}{f': {said}' if said else ''}. {memory_hint(said) or remedy}"
                )
            return result
        finally:
            self._errors.clear()

    def start(self, kind: str) -> Any:
        """Returns a new `Builder` or `Runtime`, as `kind` names.

        Where CUDA doesn't start it returns None, for `checked`.
        """
        try:
            return getattr(self.module, kind)(self.logger)
        except TypeError:  # how the bindings report that TensorRT made none
            return None

    def check_version(self, backend: str) -> None:
        found = version_numbers(self.version)[:2]
        if found < _OLDEST[self.name]:
            oldest = ".".join(map(str, _OLDEST[self.name]))
            remedy = "Upgrade to JetPack 6.1 or later." if is_jetson() else "Upgrade it."
            raise ForedraftError(f"Foredraft needs {self.name} {oldest} or later, and found {self.version}. {remedy}")
        if backend == "tensorrt" and not self.is_rtx and found < _OLDEST_FOR_OPSET_24:
            raise ForedraftError(
                f"The bundle was exported for TensorRT {'.'.join(map(str, _OLDEST_FOR_OPSET_24))} or later, and this "
                f"is {self}. Export it again with `--backend tensorrt-legacy`."
            )


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def unsupported_hint(gpu: cuda.Gpu) -> str:
    """The remedy where TensorRT-RTX can't serve a GPU."""
    return (
        f"TensorRT-RTX may not support {gpu.name} (sm {gpu.sm}). Classic TensorRT serves data-center GPUs. "
        f"{install_hint(CLASSIC)} An H100 also runs `pip install 'tensorrt-rtx==1.6.*'`, and no later version."
    )


def installed() -> list[str]:
    """Returns the names of the installed TensorRT libraries, or raises ForedraftError if there is none.

    It doesn't import them, since a process can load only one.
    """
    modules = {name: name.replace("-", "_") for name in (CLASSIC, RTX)}
    present = [
        name
        for name, module in modules.items()
        if (sys.modules[module] if module in sys.modules else find_spec(module)) is not None
    ]
    if not present and is_jetson():
        raise ForedraftError(f"This Python finds no TensorRT. {install_hint(CLASSIC)}")
    if not present:
        raise ForedraftError(
            f"TensorRT is not installed. {install_hint(RTX)} For a data-center GPU the extra is `{CLASSIC}`, and so it "
            "is for a Jetson, which brings its own TensorRT: there, make the environment with `--system-site-packages`."
        )
    return present


def load(preferred: Collection[str] = ()) -> Library:
    """Imports one of the `preferred` TensorRT libraries if it is installed, and else whichever is."""
    if is_jetson():  # TensorRT-RTX supports no Jetson
        preferred = [CLASSIC]
    name = min(installed(), key=lambda name: name not in preferred)
    try:
        return _library(name, import_module(name.replace("-", "_")))
    except (ImportError, OSError) as error:
        raise ForedraftError(f"{name} is installed, and does not load ({error}). {install_hint(name)}") from None


def require_tensorrt() -> cuda.Gpu:
    return cuda.find_gpu(installed()[0])


@cache
def _library(name: str, module: Any) -> Library:
    return Library(name, module)
