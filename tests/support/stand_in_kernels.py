"""The CUDA kernels on the CPU, for the stand-in driver: gcc compiles their own source against hardware_on_cpu.h."""

import ctypes
import functools
import hashlib
import itertools
import json
import mmap
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from foredraft.engines.cuda_kernels import compiler, launcher

SANITIZE = "FOREDRAFT_TEST_SANITIZER"  # set in a process that has the address sanitizer's library preloaded

_MARK = b'{"kernel"'
_HEADER = Path(__file__).with_name("hardware_on_cpu.h")
_FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-w", "-shared", "-fPIC"]
_FLAGS += ["-nostdinc++", "-fno-exceptions"]  # C++'s headers and library would take a third of the time
_FLAGS += ["-mf16c", "-fcf-protection=none"] if platform.machine() == "x86_64" else []
_FLAGS += ["-fsanitize=address,alignment", "-fno-sanitize-recover"] if os.environ.get(SANITIZE) else []
_STACKS = mmap.mmap(-1, 1024 << 16)
_seeds = itertools.count()


def compile_for_the_host(monkeypatch):
    """In place of machine code, the driver is then given each kernel's name. It is compiled when it first runs."""

    def describe(kernels, sm):
        return {each: json.dumps({"kernel": [each.file, *each.definitions]}).encode() for each in kernels}

    monkeypatch.setattr(launcher, "compile_all", describe)


def is_for_the_host(image):
    return image.startswith(_MARK)


class HostKernel:
    name = "run"
    shared_bytes = 0

    def __init__(self, description):
        self.file, *self._definitions = json.loads(description)["kernel"]
        self.argument_bytes = 8 * len(compiler.argument_formats(self.file))

    def run(self, blocks, threads, argument, view):
        library = _library(self.file, *self._definitions)
        assert ctypes.c_int.in_dll(library, "argument_bytes").value == self.argument_bytes
        stacks = ctypes.byref(ctypes.c_char.from_buffer(_STACKS))
        library.launch(*blocks, threads[0], self.shared_bytes, argument, stacks, next(_seeds))
        return self.file


@functools.cache
def _library(file, *definitions):
    """Kept in the temporary folder by its source's digest, so that workers and later runs share it."""
    source = compiler.source_of("common.h") + compiler.source_of(file)
    digest = hashlib.sha256(repr([source, _HEADER.read_text(), definitions, _FLAGS]).encode()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"foredraft-test-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    assert folder.stat().st_uid == os.getuid()
    path = folder / f"{digest[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (text := Path(scratch, "kernel.cu")).write_text(source)
            command = ["gcc", *_FLAGS, *definitions, f'-DSOURCE="{text}"', "-x", "c++", _HEADER, "-o", f"{text}.so"]
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            subprocess.run(command, check=True, env=environment)
            Path(f"{text}.so").replace(path)
    return ctypes.CDLL(path)
