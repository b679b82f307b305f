"""`foredraft build -o`: bundles without their ONNX files. Engines are really compiled, and run on the stand-ins."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from foredraft import ForedraftError, Generator, create_app
from foredraft.engines.trt.store import EngineStore
from foredraft.exporter.shipping import ship
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from foredraft.runtime.diagnostics.verify import run
from servers import client_for, running
from support import HELLO, invoke, make_bundle, reference_tokens

PROMPT = list(range(3, 43))
BACK = "[Gg]o back to the full bundle"


@pytest.fixture(autouse=True)
def world(stand_in):
    return stand_in()


@pytest.fixture
def full(built_bundles, tmp_path):
    return shutil.copytree(built_bundles(), tmp_path / "full")


@pytest.fixture
def shipped(full, tmp_path):
    ship(full, tmp_path / "můj model [1] 漢")
    return tmp_path / "můj model [1] 漢"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def kinds_in(folder):
    """The names of its files, with an engine's own part left out."""
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return sorted(re.sub(r"\.tensorrt.*\.", ".", name) for name in names)


ENGINES = ["engines/draft.engine", "engines/draft.json", "engines/target.engine", "engines/target.json"]
SHIPPED = ["chat_template.default.jinja", *ENGINES, "manifest.json", "target.reference.json", "tokenizer.json"]


@pytest.mark.slow
def test_it_holds_the_engines_asked_for_and_no_onnx_file(full, tmp_path):
    manifest, out = (full / "manifest.json").read_bytes(), tmp_path / "out"
    result = invoke("build", full, "--sm", "89", "-o", out)
    assert result.stdout == "" and f"Wrote {out}" in result.stderr
    assert kinds_in(out) == SHIPPED
    report = inspect_bundle(out)
    assert (report.format_version, report.shipped) == (6, True)
    assert [engine.target.sm for engine in report.engines] == [(89,), (89,)]
    assert len(inspect_bundle(full).engines) == 4 and (full / "manifest.json").read_bytes() == manifest


def test_inspect_counts_engines_in_its_sizes(full, shipped):
    for bundle in (full, shipped):
        files = json.loads(invoke("inspect", bundle, "--json").stdout)["files"]
        records = {bundle / "manifest.json", *bundle.glob("engines/*.json")}
        on_disk = [path for path in bundle.rglob("*") if path.is_file() and path not in records]
        assert files == {str(path.relative_to(bundle)): path.stat().st_size for path in on_disk}
    assert re.search(r"5 files, .* of engines.*\nShipped", invoke("inspect", shipped).stdout)
    assert inspect_bundle(shipped).memory_total == inspect_bundle(full).memory_total


@pytest.mark.slow
def test_it_runs_verifies_measures_and_serves_without_the_full_bundle(full, shipped, model, generator, monkeypatch):
    monkeypatch.setattr(run, "check_distributions", lambda bench: [])  # the slowest check, and it reads no file
    shutil.rmtree(full)
    expected = generator.generate(HELLO, max_tokens=6)
    assert json.loads(invoke("run", shipped, "Hello", "--max-tokens", 6, "--json").stdout)["text"] == expected.text
    checks = json.loads(invoke("verify", shipped, "--json").stdout)["checks"]
    assert {check["status"] for check in checks if check["name"] in ("checksums", "reference")} == {"passed"}
    invoke("bench", shipped, "--max-tokens", 3, "--per-task", 1, "--repeats", 1)
    with Generator(shipped, max_batch=2) as opened, running(create_app(opened)) as url:
        assert opened.generate(PROMPT, max_tokens=9, draft_tokens=3).token_ids == reference_tokens(model, PROMPT, 9)
        with client_for(f"{url}/v1") as client:
            reply = client.chat.completions.create(model="any", messages=HELLO, max_tokens=6)
    assert reply.choices[0].message.content == expected.text


def test_what_needs_the_weights_says_to_go_back(shipped, stand_in, tmp_path):
    before = contents(tmp_path)
    assert invoke("build", shipped).stderr.count("up to date") == 2
    for flags in (["--force"], ["--sm", "89"], ["--sm", "89", "-o", tmp_path / "again"]):
        assert re.search(f"without the weights.*{BACK}", invoke("build", shipped, *flags, status=1).stderr)
    backends = inspect_bundle(shipped).backends
    for name in ("cpu", "cuda", "webgpu", "tensorrt-legacy"):
        with pytest.raises(ForedraftError, match=BACK) as error:
            Generator(shipped, name)
        assert backends[name].reason == str(error.value) and "pip" not in str(error.value)
    for machine in ({"sm": 120}, {"version": "1.9.0.1"}, {"classic": "11.4.0"}):
        stand_in(**machine)
        command = re.escape(f"`foredraft build FULL_BUNDLE -o '{shipped}' --force`")
        with pytest.raises(ForedraftError, match=f"needs one built with .*It has one built with .*{BACK}.*{command}"):
            Generator(shipped)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("pattern", ["draft.*.engine", "draft.*.json", "*"])
def test_a_lost_engine_is_named(shipped, pattern):
    for path in (shipped / "engines").glob(pattern):
        path.unlink()
    for opener in (Generator, inspect_bundle):
        with pytest.raises(ForedraftError, match=f"(draft|target).*{BACK}"):
            opener(shipped)


def test_a_shipped_bundle_can_be_shipped_on(shipped, tmp_path):
    ship(shipped, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(shipped)


@pytest.mark.slow
def test_a_read_only_bundle_is_built_into_the_folder_alone(full, tmp_path, stand_in, monkeypatch):
    def prepare(store, prepare=EngineStore.prepare):  # root ignores a folder's mode
        if store.folder.parent == full:
            raise OSError(errno.EROFS, "Read-only file system")
        prepare(store)

    monkeypatch.setattr(EngineStore, "prepare", prepare)
    for path in full.rglob("*.*"):
        path.chmod(0o444)
    before = contents(full)
    ship(full, tmp_path / "copied")
    stand_in("11.4.0")  # which also keeps timings
    assert "with `-o FOLDER`" in invoke("build", full, status=1).stderr
    assert [outcome.built for outcome in ship(full, tmp_path / "built")] == [True, True]
    assert contents(full) == before and kinds_in(tmp_path / "built") == kinds_in(tmp_path / "copied") == SHIPPED
    Generator(tmp_path / "built").close()


@pytest.mark.parametrize("force", [False, True])
def test_a_place_that_would_lose_files_is_refused(full, shipped, tmp_path, force):
    (tmp_path / "link").symlink_to(full)
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "file").touch()
    (shipped / "notes.txt").touch()
    before = contents(tmp_path)
    inside = [full, full / "engines", full / "new" / "deeper", tmp_path / "link", tmp_path / "link" / "new"]
    places = dict.fromkeys(inside, "the bundle itself or lies inside")
    places |= {shipped: "such as notes.txt", tmp_path: "not part of a bundle", tmp_path / "file": "is a file"}
    for place, message in places.items():
        with pytest.raises(ForedraftError, match=message):
            ship(full, place, force=force)
    with pytest.raises(ForedraftError, match="Cannot write"):
        ship(full, tmp_path / "loop" / "new", force=force)
    assert contents(tmp_path) == before


def test_force_replaces_an_earlier_one_and_a_failure_leaves_it_whole(full, shipped, checkpoints, tmp_path, monkeypatch):
    before = contents(shipped)
    assert "already holds a bundle. Add `--force`" in invoke("build", full, "-o", shipped, status=1).stderr
    alone = make_bundle(tmp_path / "alone", checkpoints[0], backend="tensorrt")

    def no_space(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(shutil, "copyfile", no_space)
        assert re.search("No space left.*disk space", invoke("build", alone, "-o", shipped, "--force", status=1).stderr)
    assert contents(shipped) == before and not list(tmp_path.glob(".*"))
    invoke("build", alone, "-o", shipped, "--force")
    assert kinds_in(shipped) == [name for name in SHIPPED if "draft" not in name]


KILLED = """
import os, pathlib, signal, sys
sys.modules.update(dict.fromkeys(["cuda", "filelock", "ml_dtypes", "onnx", "onnxruntime", "safetensors", "torch"]))
from foredraft.cli import main
if os.environ["DIE"]:
    pathlib.Path.write_bytes = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_a_kill_leaves_no_bundle_and_the_base_install_is_enough(full, tmp_path):
    command = [sys.executable, "-c", KILLED, "build", full, "--sm", "86", "-o", tmp_path / "out"]
    assert subprocess.run(command, env=os.environ | {"DIE": "1"}).returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".out.partial/new/engines/*.engine"))
    assert list(tmp_path.rglob("manifest.json")) == [full / "manifest.json"] and not (tmp_path / "out").exists()
    subprocess.run(command, env=os.environ | {"DIE": ""}, check=True)
    assert kinds_in(tmp_path / "out") == SHIPPED and not list(tmp_path.glob(".*"))


def test_a_bundle_that_needs_no_engines_is_not_shipped(bundles, tmp_path):
    assert "needs no engines" in invoke("build", bundles["int8"], "-o", tmp_path / "out", status=1).stderr
    assert not list(tmp_path.iterdir())


def engines_of(bundle):
    return sorted((engine.form, engine.target.sm) for engine in inspect_bundle(bundle).engines)


@pytest.fixture
def build_machine(stand_in, checkpoints, tmp_path):
    """A bundle with no draft, on a machine whose GPU the engines are not for."""
    stand_in(sm=80, every_form=True)
    return make_bundle(tmp_path / "bundle", checkpoints[0], None, None, backend="tensorrt")


@pytest.mark.slow
def test_what_is_shipped_depends_on_the_command_alone(build_machine, tmp_path):
    invoke("build", build_machine, "--sm", "80,86,89,120,121")
    assert "up to date" not in invoke("build", build_machine, "--sm", "89,120", "-o", tmp_path / "ship").stderr
    assert engines_of(tmp_path / "ship") == [("in-place", (89, 120)), ("read-only", (89, 120))]
    shown = invoke("inspect", tmp_path / "ship").stdout
    assert "sm 89,120, in-place form" in shown and "sm 89,120, read-only form" in shown
    invoke("build", build_machine, "--sm", "89,120", "--form", "in-place", "-o", tmp_path / "ship", "--force")
    assert engines_of(tmp_path / "ship") == [("in-place", (89, 120))]
    assert "up to date" in invoke("build", tmp_path / "ship", "--sm", "89").stderr
    refused = invoke("build", build_machine, "--sm", "86,89", "--form", "in-place", status=1).stderr
    assert "Leave out `--form`" in refused


def test_each_group_of_gpus_gets_the_forms_that_suit_it_in_one_bundle(build_machine, stand_in, tmp_path):
    built = json.loads(invoke("build", build_machine, "--sm", "75,86,89,120", "-o", tmp_path / "ship", "--json").stdout)
    assert [(each["form"], each["target"]["sm"], each["built"]) for each in built["engines"]] == [
        ("read-only", [75], True),
        ("read-only", [86, 89, 120], True),
        ("in-place", [89, 120], True),
    ]
    assert built["trials"] == {} and inspect_bundle(tmp_path / "ship").models["target"].precision == "fp16"
    for sm, forms in ((75, ["read-only"]), (120, ["in-place", "read-only"])):
        world = stand_in(sm=sm)
        Generator(tmp_path / "ship").close()
        assert [record.form for record in world.trials] == forms


def test_inspect_judges_another_device(shipped, rtx, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)  # it needs none
    needed = inspect_bundle(shipped).memory_total
    device = json.loads(invoke("inspect", shipped, "--sm", "8.6", "--memory", f"{needed}B", "--json").stdout)["device"]
    assert (device["runs"], device["memory_needed"], device["oldest_driver"]) == (True, needed, "580")
    shown = invoke("inspect", shipped, "--sm", "86").stdout
    assert re.search(f"sm 86: it would run there.*tensorrt-rtx {rtx.__version__}.*driver no older than 580", shown)
    small = invoke("inspect", shipped, "--sm", "86", "--memory", f"{needed - 1}B", status=1)
    assert "would not run there" in small.stdout and re.search("`--memory` allows .* export again", small.stderr)
    other = invoke("inspect", shipped, "--sm", "89", "--json", status=1)
    assert not json.loads(other.stdout)["device"]["runs"]
    assert re.search("lacks engines for sm 89. It has some for sm 86.*FULL_BUNDLE.*--sm 89", other.stderr)
    assert "one compute capability" in invoke("inspect", shipped, "--sm", "86,89", status=2).stderr


@pytest.mark.parametrize(
    ("backend", "precision", "flags", "status", "said"),
    [
        ("cuda", "fp16", ["--sm", "120", "--memory", "1GB"], 0, "driver no older than 580"),
        ("cuda", "fp16", ["--sm", "121"], 1, "no kernels for sm 121"),
        ("cuda", "bf16", ["--sm", "75"], 1, "has no bf16"),
        ("webgpu", "fp16", ["--sm", "61"], 0, "it would run there"),
        ("tensorrt", "fp16", ["--sm", "89"], 1, "lacks engines for sm 89"),
        ("cpu", "fp32", ["--sm", "89"], 1, "uses no GPU"),
        ("cpu", "fp32", ["--memory", "1GB"], 0, "it would run there"),
        ("cpu", "fp32", ["--memory", "0B"], 1, "`--memory` allows 0 kB"),
    ],
)
def test_inspect_judges_a_device_for_every_backend(gpu_bundles, backend, precision, flags, status, said):
    assert said in invoke("inspect", gpu_bundles(backend, precision), *flags, status=status).output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classic", "sm", "driver"), [("10.3.0", 87, "JetPack"), ("10.3.0", 86, "525"), ("11.4.0", 86, "580")]
)
def test_the_oldest_driver_follows_classic_tensorrts_version(stand_in, built_bundles, classic, sm, driver):
    stand_in(classic, sm=sm)
    assert driver in inspect_bundle(built_bundles("tensorrt-legacy", library=(classic, sm)), sm).device.oldest_driver
