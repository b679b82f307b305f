"""Compiling the CUDA in this folder with NVRTC, which needs no GPU, and keeping the results in the cache folder."""

import hashlib
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from ...errors import ForedraftError, importing, install_hint
from ..files import write_atomically
from ..user_cache import NO_CACHE, cache_folder

_HEADERS = ("hardware.h", "common.h")
# Without --fmad=false, two kernels could fuse the same source's multiplications and additions differently. Without
# --no-cache, NVRTC could return code from its own cache, which lacks ptxas's report of spills.
_OPTIONS = ("--fmad=false", "--no-cache", "--std=c++17", "--disable-warnings", "--ptxas-options=--verbose")
_DIGEST_BYTES = 32


class Kernel(NamedTuple):
    """A kernel to compile: a source file, the macros that fix its shape, and the settings that its launches share."""

    file: str
    macros: tuple[tuple[str, int], ...]
    threads: int
    shared_bytes: int = 0
    overlaps: bool = True  # it may start while the kernel before it runs

    @classmethod
    def of(cls, file: str, threads: int, shared_bytes: int = 0, /, **macros: int) -> "Kernel":
        return cls(file, tuple((name, int(value)) for name, value in macros.items()), threads, shared_bytes)

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.macros]


@cache
def source_of(file: str) -> str:
    """Returns the text of a CUDA file in this folder, with its quoted `#include`s expanded."""
    text = files(__package__).joinpath(file).read_text("utf-8")
    return re.sub(r'^#include "(.+)"$', lambda found: source_of(found[1]), text, flags=re.MULTILINE)


@cache
def argument_formats(file: str) -> dict[str, str]:
    """The fields of the file's `Arguments`, in order, each with its character for `struct.pack`."""
    body = re.sub(r"//.*", "", source_of(file)).partition("struct Arguments {")[2].partition("}")[0]
    return {
        name: "d" if declaration.split()[0] == "double" else "Q"
        for declaration in body.split(";")
        for name in re.findall(r"(\w+)\s*(?:,|$)", declaration)
    }


def import_nvrtc() -> Any:
    with importing("cuda", "Foredraft's CUDA kernels need cuda-bindings"):
        from cuda.bindings import nvrtc
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:  # its library is not there to load
        raise ForedraftError(f"NVIDIA's compiler NVRTC is not installed. {install_hint('cuda')}") from None
    return nvrtc


def fingerprint() -> str:
    """Returns a hash of all the CUDA sources and of NVRTC's version."""
    names = sorted(entry.name for entry in files(__package__).iterdir() if entry.name.endswith((".cu", ".h")))
    return hashlib.sha256(repr([*map(source_of, names), import_nvrtc().nvrtcVersion()[1:]]).encode()).hexdigest()


def compile_all(kernels: Iterable[Kernel], sm: int) -> dict[Kernel, bytes]:
    """Returns each kernel's machine code, from the cache folder or else compiled.

    NVRTC releases the GIL, so the kernels compile on all cores.
    """
    wanted = list(dict.fromkeys(kernels))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(wanted, pool.map(lambda kernel: _cached(kernel, sm), wanted), strict=True))


def compile_kernel(kernel: Kernel, sm: int) -> tuple[bytes, int]:
    """Compiles a kernel. Returns its machine code, and the bytes that a thread spills from registers to memory.

    Two macros trade registers for speed and change no bit, so they are lowered where registers would spill: RESIDENT,
    the blocks that must fit a processor together, and then AT_ONCE, the reads that a thread has under way.
    """
    code, said = _compile(kernel, sm)
    spilled = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", said)), default=0)
    macros = dict(kernel.macros)
    if not spilled:
        return code, 0
    if macros.get("RESIDENT", 1) > 1:
        macros["RESIDENT"] -= 1
    elif macros.get("AT_ONCE", 1) > 1:
        macros["AT_ONCE"] //= 2
    else:
        return code, spilled
    return compile_kernel(kernel._replace(macros=tuple(macros.items())), sm)


def _compile(kernel: Kernel, sm: int) -> tuple[bytes, str]:
    """Runs NVRTC once. Returns the machine code and the compiler's log."""
    nvrtc = import_nvrtc()
    given = [option.encode() for option in (f"-arch=sm_{sm}", *_OPTIONS, *kernel.definitions)]
    _, program = nvrtc.nvrtcCreateProgram(_whole_source(kernel).encode(), kernel.file.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(given), given)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        said = log.rstrip(b"\0").decode(errors="replace").strip()
        if status:
            raise ForedraftError(
                f"NVRTC cannot compile {kernel.file} for sm {sm} ({status.name}): {' '.join(said.split())[:500]} "
                "Upgrade nvidia-cuda-nvrtc if this GPU is newer than it."
            )
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _whole_source(kernel: Kernel) -> str:
    return "".join(map(source_of, (*_HEADERS, kernel.file)))


def _cached(kernel: Kernel, sm: int) -> bytes:
    """Returns a kernel's machine code from the cache folder, compiling and storing it if it isn't there.

    Each file starts with its content's digest, since the driver would run damaged code.
    """
    subject = [_whole_source(kernel), kernel.macros, sm, _OPTIONS, import_nvrtc().nvrtcVersion()[1:]]
    name = f"cuda-kernels/{hashlib.sha256(repr(subject).encode()).hexdigest()[:32]}"
    with suppress(*NO_CACHE):
        stored = (cache_folder() / name).read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    code, _ = compile_kernel(kernel, sm)
    with suppress(*NO_CACHE):
        path = cache_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(code).digest() + code)
    return code
