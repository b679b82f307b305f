"""A Python for each platform, in a folder of its own: Arm Linux under qemu, Windows under Wine, and this one."""

import os
import shlex
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from wheels import CHECKOUT, PLATFORMS, zig_for

HOME = CHECKOUT / ".platforms"

_PYTHON = "3.11"


class Emulator(ABC):
    name: str  # in `wheels.PLATFORMS`
    programs: Sequence[str]  # that this machine must have
    debian_packages = ""  # which bring those
    conda_platform: str
    conda_packages: Sequence[str] = ()
    uv_platform: str
    site_packages: str
    torch: str | None = None  # a release with no CUDA in its wheel. None where `make test` runs the tests

    def __init__(self) -> None:
        self.folder = HOME / self.name
        self.prefix = self.folder / "python"

    @abstractmethod
    def python(self) -> list[str]:
        """The command that starts its Python."""

    def environment(self) -> dict[str, str]:
        """The variables to start it with. It finds no compiler, and has a cache folder of its own."""
        own = {"CC": "false", "FOREDRAFT_CACHE": str(self.folder / "cache"), "OPENBLAS_NUM_THREADS": "1"}
        return {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))} | own

    def run(self, *arguments: object, **settings: object) -> subprocess.CompletedProcess:
        """Runs its Python with these arguments. The `settings` are for `subprocess.run`."""
        return subprocess.run([*self.python(), *map(str, arguments)], env=self.environment(), **settings)

    def set_up(self) -> None:
        """Fetches its Python from conda-forge, unless an earlier run has."""
        if missing := [name for name in (*self.programs, "micromamba") if not shutil.which(name)]:
            sys.exit(f"{missing[0]} is missing. Install micromamba{self.debian_packages}.")
        if not (done := self.folder / "ready").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--channel", "conda-forge"]
            create += ["--platform", self.conda_platform, "--prefix", str(self.prefix)]
            subprocess.run([*create, f"python={_PYTHON}", *self.conda_packages], check=True)
            self._complete()
            done.touch()

    def install(self, wheel: Path, extras: str, *packages: str) -> None:
        """This machine fetches what the wheel needs, which is quicker. The platform's own pip installs the wheel."""
        fetch = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary", ":all:"]
        fetch += ["--python-version", _PYTHON, "--python-platform", self.uv_platform]
        subprocess.run(
            [*fetch, "--target", self.prefix / self.site_packages, f"{wheel}[{extras}]", "pip", *packages], check=True
        )
        self.run(
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--no-compile",
            "--root-user-action=ignore",
            "--no-warn-script-location",
            "--force-reinstall",
            wheel,
            check=True,
        )

    def _complete(self) -> None:  # noqa: B027
        """Adds what the emulator needs beside a new Python."""


class Linux(Emulator):
    """This machine itself, with a Python of its own for the wheel."""

    name = "linux-x86_64"
    programs = ()
    conda_platform = "linux-64"
    uv_platform = "x86_64-manylinux_2_35"
    site_packages = f"lib/python{_PYTHON}/site-packages"

    def python(self) -> list[str]:
        return [str(self.prefix / "bin" / "python")]


class ArmLinux(Emulator):
    name = "linux-arm"
    programs = ("qemu-aarch64", "/usr/aarch64-linux-gnu/lib/ld-linux-aarch64.so.1")
    debian_packages = ", and Debian's qemu-user and libc6-dev-arm64-cross"
    conda_platform = "linux-aarch64"
    conda_packages = ("libstdcxx",)
    uv_platform = "aarch64-manylinux_2_35"
    site_packages = f"lib/python{_PYTHON}/site-packages"
    torch = "torch==2.9.1"

    def python(self) -> list[str]:
        return [str(self.prefix / "bin" / "emulated")]

    def _complete(self) -> None:
        """A script becomes `sys.executable`, so that child processes are emulated too."""
        root = shutil.copytree("/usr/aarch64-linux-gnu/lib", self.folder / "root" / "lib", symlinks=True).parent
        (root / "proc").mkdir()  # onnxruntime crashes on an x86 processor's description
        core = "Features\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0b\n"
        cores = (f"processor\t: {number}\n{core}\n" for number in range(os.cpu_count() or 1))
        (root / "proc" / "cpuinfo").write_text("".join(cores))
        (script,) = self.python()
        qemu = ["qemu-aarch64", "-L", root, "-E", f"LD_LIBRARY_PATH={self.prefix / 'lib'}", "-0", script]
        command = shlex.join(map(str, [*qemu, self.prefix / "bin" / "python"]))
        Path(script).write_text(f'#!/bin/sh\nexport QEMU_CPU="${{QEMU_CPU:-cortex-a76}}"\nexec {command} "$@"\n')
        Path(script).chmod(0o755)


class Windows(Emulator):
    name = "windows"
    programs = ("wine",)
    debian_packages = ", and Debian's wine and wine64"
    conda_platform = "win-64"
    uv_platform = "x86_64-pc-windows-msvc"
    site_packages = "Lib/site-packages"
    torch = "torch==2.13.0"

    def python(self) -> list[str]:
        """Under Wine, Python starts only if its standard streams are pipes or a terminal."""
        piped = 'set -o pipefail; true | wine "$@" 2> >(cat >&2) | cat'
        return ["bash", "-c", piped, "wine", str(self.prefix / "python.exe")]

    def environment(self) -> dict[str, str]:
        """Python's own C runtime takes the place of Wine's, on which numpy aborts."""
        native = "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b"
        return super().environment() | {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEDEBUG": "-all",
            "KMP_AFFINITY": "disabled",  # or torch asks for the NUMA layout, which Wine does not know
            "WINEDLLOVERRIDES": f"mscoree,mshtml=;winedbg.exe=d;{native}",
        }

    def _complete(self) -> None:
        source, library = Path(__file__).with_name("process_prng.c"), self.prefix / "bcryptprimitives.dll"
        subprocess.run([*zig_for(PLATFORMS[self.name]), "-shared", source, "-ladvapi32", "-o", library], check=True)


EMULATORS = {kind.name: kind for kind in (Linux, Windows, ArmLinux)}
