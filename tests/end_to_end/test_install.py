"""The package as users get it: built, and installed away from the checkout."""

import configparser
import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from manual import documented, documented_section

from foredraft import Generator
from foredraft.engines.kernels.compiler import LIBRARY
from foredraft.engines.kernels.library import variants
from foredraft.runtime.server.settings import GRACE
from heads import medusa
from servers import client_for, serving
from support import CHECKOUT, HELLO

pytestmark = pytest.mark.install

NOT_SHIPPED = ("tests", "benchmarks", "examples", "platforms", "setup.py")
PRESENT = "import importlib.util as u, sys; print(*[n for n in sys.argv[1:] if u.find_spec(n)])"


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PIP_COMPILE"] = "0"  # most of what is installed is never imported
    done = subprocess.run([str(part) for part in command], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def run_pip(python, command, wheel, *flags, cwd):
    """Runs a `pip` command of the manual, with the wheel in place of the checkout that it was built from."""
    words = [f"foredraft{word[1:]} @ {wheel.as_uri()}" if word.startswith(".[") else word for word in command]
    return run(python, "-m", *words, *flags, cwd=cwd)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh repository, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("install") / "repository"
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "build", "--outdir", repository.parent / "dist", cwd=repository)  # by way of an sdist
    return next((repository.parent / "dist").glob("*.whl"))


def package_files(packed):
    return {name for name in packed.namelist() if ".dist-info/" not in name}


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, wheel):
    kinds = "*.py", "py.typed", "*.txt", "*.jsonl", "*.jinja", "engines/cuda_kernels/*"
    tracked = run("git", "ls-files", *kinds, cwd=repository).split()
    expected = {f"foredraft/{name}" for name in tracked if not name.startswith(NOT_SHIPPED)}
    expected.add(f"foredraft/engines/kernels/{LIBRARY}")
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    assert package_files(zipfile.ZipFile(wheel)) == expected


@pytest.mark.exhaustive
def test_each_platforms_wheel_has_its_tag_and_a_library_for_that_processor(repository, wheel):
    def processor(library):
        """The file's format, and the number by which that format names the processor."""
        if library.startswith(b"MZ"):
            return "PE", struct.unpack_from("<H", library, struct.unpack_from("<I", library, 0x3C)[0] + 4)[0]
        kind, layout, offset = {b"\x7fELF": ("ELF", "<H", 18), b"\xcf\xfa\xed\xfe": ("Mach-O", "<I", 4)}[library[:4]]
        return kind, struct.unpack_from(layout, library, offset)[0]

    run(sys.executable, "platforms/wheels.py", cwd=repository)
    with zipfile.ZipFile(wheel) as native:
        portable = package_files(native) - {f"foredraft/engines/kernels/{LIBRARY}"}
    found = {}
    for path in (repository / "dist").iterdir():
        tag = path.stem.rpartition("-")[2]
        with zipfile.ZipFile(path) as packed:
            (library,) = package_files(packed) - portable
            (metadata,) = (name for name in packed.namelist() if name.endswith(".dist-info/WHEEL"))
            assert portable < package_files(packed)
            assert re.findall("Tag: (.*)", packed.read(metadata).decode()) == [f"py3-none-{tag}"]
            found[tag] = (library.removeprefix("foredraft/engines/kernels/"), *processor(packed.read(library)))
    assert found == {
        "manylinux_2_17_x86_64": ("kernels.so", "ELF", 62),
        "manylinux_2_17_aarch64": ("kernels.so", "ELF", 183),
        "win_amd64": ("kernels.dll", "PE", 0x8664),
        "macosx_14_0_arm64": ("kernels.so", "Mach-O", 0x0100000C),
    }


def test_a_git_url_installs_what_the_wheel_holds(repository, wheel, tmp_path):
    url = repository.as_uri().replace("file://", "git+file://localhost")  # older pips refuse one that has no host
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", ".", f"foredraft @ {url}", cwd=tmp_path)
    with zipfile.ZipFile(wheel) as packed:
        expected = {name: packed.read(name) for name in packed.namelist() if not name.endswith("/RECORD")}
    assert [name for name, content in expected.items() if (tmp_path / name).read_bytes() != content] == []


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The programs of a fresh one. Its tests only add to it, and the first needs it empty."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", ".", cwd=folder)
    return folder / "bin"


def test_cpu_alone_generates_and_export_adds_no_torch(environment, wheel, bundles, checkpoints, model, tmp_path):
    python, command = environment / "python", environment / "foredraft"
    with Generator(bundles["int8"]) as generator:
        expected = generator.generate(HELLO, max_tokens=12).token_ids

    def install(pip_command):
        run_pip(python, pip_command, wheel, cwd=tmp_path)
        names = [
            "torch",
            "transformers",
            "onnx",
            "onnxruntime",
            "prompt_toolkit",
            "cli",
            "engines",
            "exporter",
            "runtime",
        ]
        return run(python, "-c", PRESENT, *names, cwd=tmp_path).split()

    def generate(bundle, speculate="model"):
        flags = ["--json", "--max-tokens", 12, "--speculate", speculate]
        return json.loads(run(command, "run", bundle, "Hello", *flags, cwd=tmp_path))["token_ids"]

    export = [command, "export", checkpoints[0], "--draft", checkpoints[1], "--precision", "int8", "-o", "bundle"]
    assert install(documented('pip install ".[cpu]"')) == ["onnxruntime"]
    assert generate(bundles["int8"]) == expected
    assert variants()[0] in run(command, "inspect", bundles["int8"], cwd=tmp_path)
    assert "ok" in run(command, "verify", bundles["int8"], cwd=tmp_path)
    run(command, "bench", bundles["int8"], "--max-tokens", 8, "--report", "report.html", cwd=tmp_path)
    for needing in (export, [command, "tune", *export[2:]]):
        assert 'pip install ".[export]"' in run(*needing, cwd=tmp_path, status=1)

    assert install(documented('pip install ".[cpu,export]"')) == ["onnx", "onnxruntime", "prompt_toolkit"]
    run(*export, cwd=tmp_path)
    assert generate("bundle") == expected
    distill = [command, "distill", checkpoints[0], "--prompts", "prompts.txt", "-o", "drafter"]
    assert 'pip install ".[distill]"' in run(*distill, cwd=tmp_path, status=1)
    medusa(tmp_path / "pickled", model)
    run(*export[:3], "--draft", "pickled", "--precision", "int8", "-o", "headed", cwd=tmp_path)
    assert generate("headed", "head") == expected


def test_pyinstaller_freezes_an_application_with_its_kernels(environment, wheel, bundles, tmp_path, monkeypatch):
    """The environment has the exporter's packages, which the application must not take along."""
    for command in (
        documented('pip install ".[cpu,export]"'),
        documented('pip install ".[cpu,serve]"'),
        documented('pip install ".[cpu,serve]" pyinstaller'),
    ):
        run_pip(environment / "python", command, wheel, cwd=tmp_path)
    shutil.copy(Path(__file__).with_name("frozen_app.py"), tmp_path / "app.py")
    (tmp_path / "torch.py").touch()  # as if it were installed
    monkeypatch.setenv("PYINSTALLER_CONFIG_DIR", str(tmp_path / "pyinstaller"))
    program, *arguments = documented("pyinstaller app.py")
    run(environment / program, *arguments, cwd=tmp_path)

    frozen = json.loads(run(tmp_path / "dist" / "app" / "app", bundles["int8"], "frozen.log", cwd=tmp_path))
    installed = json.loads(run(environment / "python", "app.py", bundles["int8"], "installed.log", cwd=tmp_path))
    assert installed.pop("exporter") == ["onnx", "safetensors", "huggingface_hub", "torch"]
    assert frozen.pop("exporter") == []
    assert frozen == installed and frozen["variant"] == variants()[0]
    plain, referring = map(json.loads, frozen["answers"])
    assert plain in ({"ok": True}, {"ok": False}) and re.fullmatch("[A-Z]{3}", referring["code"])
    assert (tmp_path / "frozen.log").read_text() == "started\n"  # once: no child process was the application again


@pytest.mark.usefixtures("rtx")
def test_the_deployment_pages_install_for_a_build_machine_resolves(wheel, tmp_path):
    """A dry run against the tests' own environment, which already has TensorRT-RTX. Installing it again is slow."""
    command = documented('pip install ".[cpu,export,tensorrt-rtx]"')
    output = run_pip(sys.executable, command, wheel, "--dry-run", "--no-index", cwd=tmp_path)
    assert {"onnxruntime", "onnx", "tensorrt-rtx"} <= set(re.findall(r"already satisfied: ([\w-]+)", output))


def test_without_a_compiler_the_build_asks_for_one(repository, monkeypatch):
    def requirements():
        hook = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
        return run(sys.executable, "-c", hook, cwd=repository).splitlines()[-1]

    monkeypatch.delenv("CC", raising=False)
    assert requirements() == "[]"
    monkeypatch.setenv("PATH", "")
    assert "ziglang" in requirements()


def test_the_deployment_pages_offline_install_serves_by_its_units_command(repository, bundles, tmp_path, monkeypatch):
    """With a compiler that fails, which stops the build unless the user does without the kernels."""
    monkeypatch.setenv("CC", "false")
    collecting, installing, unit = documented_section("deployment.md", "Offline, as a service")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    refusal = run("pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ".", cwd=repository, status=1)
    assert "kernels could not be compiled" in refusal and "FOREDRAFT_KERNELS=off" in refusal
    collecting = collecting.replace("wheels", shlex.quote(str(tmp_path / "wheels")))
    run("bash", "-ec", f"FOREDRAFT_KERNELS=off {collecting}", cwd=repository)
    shutil.copytree(bundles["int8"], tmp_path / "bundle")

    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # so that pip knows of no other place to look
    run("bash", "-ec", installing, cwd=tmp_path)

    parsed = configparser.ConfigParser()
    parsed.read_string(unit.replace("/opt/foredraft", str(tmp_path)))
    assert parsed["Service"].getint("TimeoutStopSec") > GRACE
    program, verb, *arguments = shlex.split(parsed["Service"]["ExecStart"])
    assert verb == "serve"
    assert "The kernels were not compiled" in run(program, "inspect", "bundle", cwd=tmp_path)
    with serving(tmp_path / "log", *arguments, program=[program]) as (process, url), client_for(url) as client:
        assert client.responses.create(model="any", input="Hello", max_output_tokens=5).usage.output_tokens == 5
        process.terminate()
        assert process.wait(60) == 0
    assert "runs without Foredraft's kernels" in (tmp_path / "log").read_text()
