"""Compiles the CPU's kernels. Everything else about the package is in pyproject.toml."""

import os
import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

compiler = runpy.run_path("engines/kernels/compiler.py")


class BuildKernels(build_ext):
    """A plain shared library, which onnxruntime loads and Python doesn't import."""

    def get_ext_filename(self, name: str) -> str:
        return str(Path(*name.split(".")).with_name(compiler["LIBRARY"]))

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        try:
            compiler["build_library"](output, compiler["own_compiler"]() or compiler["ZIG"])
        except (OSError, subprocess.CalledProcessError) as error:
            # pip shows nothing of a build that succeeds, so only a failure can tell the user.
            raise CompileError(
                f"Foredraft's kernels could not be compiled ({error}). Set CC to GCC 11 or Clang 12 or later, or unset "
                "it. Or install with FOREDRAFT_KERNELS=off: `cpu` bundles then run up to four times slower."
            ) from error


class WithoutThisFile(build_py):
    """It lies at the top of the checkout, which is the package."""

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, package_dir)  # type: ignore[no-untyped-call]
        return [module for module in modules if module[:2] != ("foredraft", "setup")]


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if compiler["has_variants"]() and os.environ.get("FOREDRAFT_KERNELS") != "off":
    sources = sorted(path.as_posix() for path in Path("engines/kernels").glob("*.[ch]"))
    setup(
        ext_modules=[Extension("foredraft.engines.kernels.kernels", sources)],
        cmdclass={"build_py": WithoutThisFile, "build_ext": BuildKernels, "bdist_wheel": ForAnyPython},
        setup_requires=[] if compiler["own_compiler"]() else ["ziglang>=0.13"],  # a C compiler, for the build alone
    )
else:
    setup(cmdclass={"build_py": WithoutThisFile})
