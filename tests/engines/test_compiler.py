"""Choosing the C compiler and the kernels' variants, on each platform."""

from types import SimpleNamespace

import pytest

from foredraft.engines.kernels import compiler


def pretend_to_be(monkeypatch, system):
    monkeypatch.setattr(compiler, "sys", SimpleNamespace(platform=system))


@pytest.mark.parametrize(
    ("system", "named", "command"),
    [
        ("win32", r"C:\tools\llvm\clang.exe", [r"C:\tools\llvm\clang.exe"]),
        ("win32", r'"C:\Program Files\zig\zig.exe" cc', [r"C:\Program Files\zig\zig.exe", "cc"]),
        ("win32", r"\\server\tools\clang.exe -IC:\new", [r"\\server\tools\clang.exe", r"-IC:\new"]),
        ("linux", "ccache gcc-12", ["ccache", "gcc-12"]),
        ("linux", r"/opt/my\ tools/gcc -m64", ["/opt/my tools/gcc", "-m64"]),
    ],
)
def test_cc_is_split_as_the_platforms_users_write_it(monkeypatch, system, named, command):
    pretend_to_be(monkeypatch, system)
    monkeypatch.setenv("CC", named)
    assert compiler.own_compiler() == command


def test_cc_may_be_a_path_with_spaces_and_no_quotes(tmp_path, monkeypatch):
    program = tmp_path / "Program Files" / "clang.exe"
    program.parent.mkdir()
    program.touch(0o755)
    monkeypatch.setenv("CC", str(program))
    assert compiler.own_compiler() == [str(program)]


@pytest.mark.parametrize(("python", "variant"), [("win-arm64", "arm_dot"), ("win-amd64", "avx2"), ("win32", None)])
def test_on_windows_the_kernels_are_compiled_for_pythons_own_architecture(tmp_path, monkeypatch, python, variant):
    """A machine with an Arm processor runs all three Pythons."""
    commands = []
    pretend_to_be(monkeypatch, "win32")
    monkeypatch.setattr(compiler.platform, "machine", lambda: "ARM64")
    monkeypatch.setattr(compiler.sysconfig, "get_platform", lambda: python)
    monkeypatch.setattr(compiler.subprocess, "check_call", commands.append)
    compiler.build_library(tmp_path / "kernels.dll", ["cc"])
    compiled = {word.removeprefix("-DVARIANT=") for command in commands for word in command}
    assert compiled & {"arm_dot", "avx2"} == {variant} - {None}
    assert compiler.has_variants() == bool(variant)


@pytest.mark.exhaustive
def test_the_kernels_link_for_windows_on_arm_and_ask_windows_for_the_processors_features(tmp_path):
    zig = [*compiler.ZIG, "-target", "aarch64-windows-gnu"]
    compiler.build_library(tmp_path / "kernels.dll", zig, "arm64")
    assert all(name in (tmp_path / "kernels.dll").read_bytes() for name in (b"IsProcessorFeaturePresent", b"arm_dot"))
