"""Compiling the C in this folder. `setup.py` runs this file by itself, so it imports nothing of the package."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY = "kernels.dll" if sys.platform == "win32" else "kernels.so"
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]  # or it would compile for this processor alone

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_X86 = {
    "avx512_vnni": [*_AVX512, "-mavx512vnni"],
    "avx_vnni": [*_AVX2, "-mavxvnni"],
    "avx512": _AVX512,
    "avx2": _AVX2,
}
_ARMV8_2 = "-march=armv8.2-a"
_ARM = {"arm_i8mm": [f"{_ARMV8_2}+dotprod+i8mm"], "arm_dot": [f"{_ARMV8_2}+dotprod"]}
_VARIANTS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
_FLAGS = ["-std=c11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]
_FOR_EACH_VARIANT = ("product.c", "attention.c", "recurrence.c", "masked_attention.c")
_OPERATORS = (
    "operators.c",
    "product_operator.c",
    "batch_operators.c",
    "masked_attention_operator.c",
    "hosted_operators.c",
    "memory.c",
)


def _own_machine() -> str:
    """The architecture of this Python. On Windows on Arm, that may be x86-64 although the machine's is not."""
    return sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine().lower()


def has_variants() -> bool:
    """True if there are kernels for this kind of machine."""
    return _own_machine() in _VARIANTS


def own_compiler() -> list[str] | None:
    """The command of the compiler that CC names, or else of the machine's own if that is recent enough.

    On Windows only CC counts, since GCC misaligns AVX's vectors there.
    """
    if named := os.environ.get("CC"):
        return _split_command(named)
    if sys.platform == "win32" or not shutil.which("cc"):
        return None
    flags = [flag for own in _VARIANTS.get(_own_machine(), {}).values() for flag in own]
    trial = ["cc", *_FLAGS, *flags, "-DVARIANT=trial", "-fsyntax-only", str(FOLDER / "product.c")]
    return None if subprocess.run(trial, capture_output=True, check=False).returncode else ["cc"]


def _split_command(command: str) -> list[str]:
    """A program's path may have spaces and no quotes. On Windows, a backslash in it escapes nothing."""
    if shutil.which(command):
        return [command]
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def build_library(output: Path, compiler: Sequence[str], machine: str = "") -> None:
    """Builds the library that onnxruntime loads. A cross compiler needs its `machine`, such as `aarch64`."""
    build(output, compiler, [FOLDER / name for name in _OPERATORS], machine=machine, shared=True)


def build(
    output: Path,
    compiler: Sequence[str],
    sources: Sequence[Path],
    flags: Sequence[str] = (),
    machine: str = "",
    shared: bool = False,
) -> None:
    """Links `sources` with every variant of the kernels. Raises OSError or CalledProcessError."""
    variants = _VARIANTS.get(machine or _own_machine(), {}) | {"scalar": ["-DSCALAR"]}
    baseline = "-mcpu=baseline" if "ziglang" in compiler else _ARMV8_2  # Zig takes no -march for Arm
    units = [
        [f"-DVARIANT={name}", *(flag.replace(_ARMV8_2, baseline) for flag in own), str(FOLDER / source)]
        for name, own in variants.items()
        for source in _FOR_EACH_VARIANT
    ]
    units += [[str(source)] for source in (FOLDER / "dispatch.c", *sources)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [str(Path(scratch, f"{index}.o")) for index in range(len(units))]
        commands = [
            [*compiler, *_FLAGS, *flags, *unit, "-c", "-o", name] for unit, name in zip(units, objects, strict=True)
        ]
        list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([*compiler, *flags, *objects, *["-shared"] * shared, "-lm", "-o", str(output)])
