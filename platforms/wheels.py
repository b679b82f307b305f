"""`make wheels`: builds a wheel with kernels for each platform, on one machine, with Zig as the cross compiler."""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from wheel.wheelfile import WheelFile

CHECKOUT = Path(__file__).resolve().parents[1]

_NOT_SOURCE = (".*", "build", "dist", "*.egg-info", "__pycache__", "*.weights", "*.safetensors")
_compiler = runpy.run_path(str(CHECKOUT / "engines" / "kernels" / "compiler.py"))


class Platform(NamedTuple):
    tag: str
    zig_target: str  # with the oldest system that the tag promises
    library: str = "kernels.so"


PLATFORMS = {
    "linux-x86_64": Platform("manylinux_2_17_x86_64", "x86_64-linux-gnu.2.17"),
    "linux-arm": Platform("manylinux_2_17_aarch64", "aarch64-linux-gnu.2.17"),
    "windows": Platform("win_amd64", "x86_64-windows-gnu", "kernels.dll"),
    "macos": Platform("macosx_14_0_arm64", "aarch64-macos.14.0"),
}


def zig_for(platform: Platform) -> list[str]:
    """The command that compiles C for the platform, without debugging information."""
    return [*_compiler["ZIG"], "-target", platform.zig_target, "-g0", "-s"]


def build_wheels(names: list[str], folder: Path) -> list[Path]:
    """Builds the package once without kernels, and adds each platform's library to a copy of that wheel."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # From a copy, so that nothing is written to the checkout and no earlier build's files get in.
        source = shutil.copytree(CHECKOUT, Path(scratch, "source"), ignore=shutil.ignore_patterns(*_NOT_SOURCE))
        command = [sys.executable, "-m", "build", "--quiet", "--wheel", "--outdir", scratch, str(source)]
        subprocess.run(command, env=os.environ | {"FOREDRAFT_KERNELS": "off"}, check=True, stdout=subprocess.DEVNULL)
        (plain,) = Path(scratch).glob("*.whl")
        return [_with_kernels(plain, PLATFORMS[name], folder) for name in names]


def _with_kernels(plain: Path, platform: Platform, folder: Path) -> Path:
    library = plain.with_name(platform.library)
    _compiler["build_library"](library, zig_for(platform), platform.zig_target.partition("-")[0])
    path = folder / plain.name.replace("-any.whl", f"-{platform.tag}.whl")
    with zipfile.ZipFile(plain) as source, WheelFile(path, "w") as wheel:
        wheel.write(library, f"foredraft/engines/kernels/{platform.library}")
        for member in source.infolist():
            content = source.read(member)
            if member.filename.endswith(".dist-info/WHEEL"):
                content = re.sub(rb"(?m)^Tag: .*$", f"Tag: py3-none-{platform.tag}".encode(), content)
                content = content.replace(b"Root-Is-Purelib: true", b"Root-Is-Purelib: false")
            if not member.filename.endswith(".dist-info/RECORD"):  # which `WheelFile` writes anew
                wheel.writestr(member, content)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PLATFORMS, action="append", help="one platform; may be repeated")
    args = parser.parse_args()
    for path in build_wheels(args.only or list(PLATFORMS), CHECKOUT / "dist"):
        with zipfile.ZipFile(path) as wheel:
            print(f"{path.relative_to(CHECKOUT)}: {len(wheel.namelist())} files, {path.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
