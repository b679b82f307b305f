"""Bundles that earlier releases exported and built, run by today's code. Those releases are read from git's history."""

import functools
import importlib
import importlib.util
import io
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from packaging.version import Version

import foredraft
from foredraft import ForedraftError, Generator
from foredraft.engines.trt.build import build_engines
from foredraft.engines.trt.trial import choice
from foredraft.exporter.shipping import ship
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from heads import KINDS, VARIANTS, check_head
from support import (
    BOUNDS,
    CHECKOUT,
    HELLO,
    byte_tokenizer,
    invoke,
    reference_tokens,
    save_checkpoint,
    tiny_model,
    together,
)

RELEASE = "c1f98df4f6f9039e7a6e3a430979c0b695a0d0c0"  # the last commit that wrote only format versions 1 to 4
SECOND_RELEASE = "880b9b9f2eae671ad2f17c9fff9ae8772fde951e"  # format version 5
SURVIVING = {"survives_user_allocation": True}  # both releases set that flag
PROMPT = list(range(3, 43))
# What a bundle was exported for, and what runs it here.
PLATFORMS = [
    ("cpu", "cpu"),
    ("cuda", "cpu"),
    ("webgpu", "webgpu"),
    ("tensorrt", "tensorrt"),
    ("tensorrt-legacy", "tensorrt-legacy"),
    ("cuda", "cuda"),
]


def import_release(commit, package, folder):
    """Gives a function that imports its modules. Its imports are all relative, so it loads beside today's code."""
    archive = subprocess.run(["git", "archive", "--format=zip", commit], cwd=CHECKOUT, capture_output=True)
    assert archive.returncode == 0, f"These tests need git's history: run `git fetch --unshallow`. {archive.stderr}"
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])
    return lambda name: importlib.import_module(f"{package}.{name}")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return import_release(RELEASE, "released", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def second_release(tmp_path_factory):
    return import_release(SECOND_RELEASE, "second_release", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory, checkpoints, model):
    """The checkpoints of a target and its head, and the head's reference."""
    head = tmp_path_factory.mktemp("eagle3") / "head"
    return (checkpoints[0], head), VARIANTS["eagle3"](head, model)


@pytest.fixture(scope="module")
def released_bundles(released, tmp_path_factory):
    """Exports on first use, and builds engines with whichever TensorRT is in place."""

    @functools.cache
    def bundle(sources, backend, precision="fp32"):
        folder = tmp_path_factory.mktemp(backend) / precision
        settings = released("exporter.settings").ExportSettings(
            *map(str, sources), backend=backend, precision=precision
        )
        assert released("exporter.export").export(settings, folder).format_version <= 4
        if backend.startswith("tensorrt"):
            released("engines.trt.build").build_engines(folder)
        return folder

    return bundle


@pytest.fixture(params=PLATFORMS, ids="-on-".join)
def platform(request):
    runs_on = request.param[1]
    if runs_on == "webgpu":
        request.getfixturevalue("software_webgpu")
    if runs_on == "cuda":
        request.getfixturevalue("stand_in_cuda")
    if runs_on.startswith("tensorrt"):
        request.getfixturevalue("stand_in")(
            classic="10.3.0" if runs_on == "tensorrt-legacy" else None, quirks=SURVIVING
        )
    return request.param


@pytest.mark.matrix(quick="on-cpu")
def test_a_target_and_its_draft_give_the_reference_tokens(platform, released_bundles, checkpoints, model):
    exported_for, runs_on = platform
    bundle, expected = released_bundles(checkpoints, exported_for), reference_tokens(model, PROMPT, 16)
    assert inspect_bundle(bundle).backends[runs_on].available
    with Generator(bundle, runs_on, max_batch=2) as generator:
        for options in ({"speculate": "off"}, {}, {"speculate": "model"}, {"speculate": "model", "draft_tokens": 3}):
            result = generator.generate(PROMPT, max_tokens=16, **options)
            assert result.token_ids == expected
        assert 0 < result.stats.accepted < result.stats.drafted

        sampled = {"max_tokens": 8, "temperature": 0.9, "top_k": 20, "seed": 4}  # more than the 8 logits it returns
        plain = generator.generate(PROMPT, speculate="off", **sampled).token_ids
        assert generator.generate(PROMPT, draft_tokens=3, **sampled).token_ids == plain != expected[:8]

        prompts = [PROMPT, PROMPT[:7]]
        results = together(generator, [(prompt, {"max_tokens": 6, "draft_tokens": 2}) for prompt in prompts])
        assert [result.token_ids for result in results] == [reference_tokens(model, prompt, 6) for prompt in prompts]


@pytest.mark.matrix(quick="on-cpu")
def test_an_eagle3_head_drafts_as_its_reference_does(platform, released_bundles, eagle3, model):
    (exported_for, runs_on), (sources, reference) = platform, eagle3
    expected = reference_tokens(model, PROMPT, 8)
    with Generator(released_bundles(sources, exported_for), runs_on) as generator:
        for options in ({"speculate": "head"}, {"speculate": "head", "draft_tokens": 3}):
            result = generator.generate(PROMPT, max_tokens=8, **options)
            assert result.token_ids == expected
        assert result.stats.drafted
        assert check_head(generator, reference, steps=3) < 1e-3


@pytest.mark.parametrize(
    ("version", "backend", "draft"),
    [
        (1, "cpu", None),
        (1, "cpu", "model"),
        (2, "cuda", "model"),
        (2, "tensorrt", "model"),
        (3, "cpu", "another tokenizer"),
        (4, "cpu", "eagle3"),
        (4, "cpu", "dflash"),
        (4, "cpu", "medusa"),
    ],
)
def test_each_released_format_gives_that_releases_greedy_tokens(
    released, checkpoints, model, tmp_path, version, backend, draft
):
    source = checkpoints[1] if draft == "model" else tmp_path / "draft"
    if draft == "another tokenizer":
        save_checkpoint(source, tiny_model(noise=0.015), byte_tokenizer(reverse=True))
    elif draft in KINDS:
        KINDS[draft](source, model)
    bundle = tmp_path / "bundle"
    settings = released("exporter.settings").ExportSettings(str(checkpoints[0]), draft and str(source), backend)
    assert released("exporter.export").export(settings, bundle).format_version == version
    as_written = {path: path.read_bytes() for path in bundle.iterdir()}

    neural = "head" if draft in KINDS else "model"
    calls = [{"speculate": "off"}, {}, {"speculate": neural if draft else "lookup", "draft_tokens": 3}]
    with released("runtime.generator").Generator(bundle, "cpu", 1) as then, Generator(bundle, "cpu", 1) as now:
        for options in calls:
            before = then.generate(HELLO, max_tokens=40, **options)
            after = now.generate(HELLO, max_tokens=40, **options)
            assert (after.token_ids, after.text) == (before.token_ids, before.text) and len(after.token_ids) == 40
    assert after.stats.drafted > 0
    if draft and backend == "cpu":  # a GPU's draft now grows trees, where it made chains
        assert (after.stats.drafted, after.stats.accepted) == (before.stats.drafted, before.stats.accepted)
    assert {path: path.read_bytes() for path in bundle.iterdir()} == as_written


def test_the_second_releases_default_bundle_gives_its_tokens(second_release, checkpoints, tmp_path):
    settings = second_release("exporter.settings").ExportSettings(*map(str, checkpoints))
    assert second_release("exporter.export").export(settings, tmp_path / "out").target.precision == "int6"
    with Generator(tmp_path / "out") as now:
        assert (
            now.generate(PROMPT, max_tokens=16, draft_tokens=3).token_ids
            == now.generate(PROMPT, max_tokens=16, speculate="off").token_ids
        )
        with pytest.MonkeyPatch.context() as patch:  # the release's copy has no compiled kernels
            patch.setenv("FOREDRAFT_KERNELS", "off")
            with (
                second_release("runtime.generator").Generator(tmp_path / "out") as then,
                Generator(tmp_path / "out") as standard,
            ):
                assert np.array_equal(standard.logits(PROMPT), then.logits(PROMPT))


@pytest.mark.slow
def test_the_second_releases_bundle_has_its_bits_on_the_kernels(checkpoints, tmp_path):
    release = import_release(SECOND_RELEASE, "compiled_release", tmp_path / "source")
    compiler = release("engines.kernels.compiler")
    compiler._VARIANTS = {
        name: {own: flags[own] for own in flags if own in ("avx2", "arm_dot")}
        for name, flags in compiler._VARIANTS.items()
    }
    dispatch = compiler.FOLDER / "dispatch.c"  # one variant compiles sooner, and all have the same bits
    dispatch.write_text(re.sub(r"OFFER\(avx(?!2).*", "", dispatch.read_text()))
    compiler.build_library(compiler.FOLDER / compiler.LIBRARY, ["cc"])
    release("exporter.export").export(
        release("exporter.settings").ExportSettings(*map(str, checkpoints)), tmp_path / "out"
    )
    assert inspect_bundle(tmp_path / "out").models["target"].kernels
    calls = [(PROMPT * count, {"max_tokens": 12, "logprobs": 0, "temperature": 1, "seed": 0}) for count in (1, 4)]
    with release("runtime.generator").Generator(tmp_path / "out") as then, Generator(tmp_path / "out") as now:
        assert np.array_equal(now.logits(PROMPT * 4), then.logits(PROMPT * 4))
        assert [each.token_ids for each in together(now, calls)] == [
            then.generate(prompt, **own).token_ids for prompt, own in calls
        ]


def test_the_version_is_past_the_last_releases_and_heads_the_changelog():
    released = subprocess.check_output(["git", "show", f"{SECOND_RELEASE}:pyproject.toml"], cwd=CHECKOUT, text=True)
    assert Version(foredraft.__version__) > Version(re.search(r'^version = "(.*)"', released, re.M)[1])
    assert re.search(r"^## (.*)", (CHECKOUT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == foredraft.__version__
    assert invoke("--version").stdout.split()[-1] == foredraft.__version__


@pytest.mark.parametrize("platform", [*PLATFORMS[:3], PLATFORMS[-1]], ids="-on-".join, indirect=True)
def test_the_default_precision_computes_what_it_did(platform, released, released_bundles, checkpoints):
    exported_for, runs_on = platform
    bundle = released_bundles(checkpoints[:1], exported_for, "int8")
    with released("runtime.generator").Generator(bundle, "cpu") as before, Generator(bundle, runs_on) as now:
        np.testing.assert_allclose(now.logits(PROMPT), before.logits(PROMPT), atol=BOUNDS["int8"], rtol=0)


@pytest.mark.slow
def test_engines_of_another_tensorrt_name_the_command_that_rebuilds_them(
    stand_in, released_bundles, checkpoints, model, tmp_path
):
    stand_in()
    bundle = shutil.copytree(released_bundles(checkpoints, "tensorrt"), tmp_path / "bundle")
    stand_in(version="1.9.0.1")
    with pytest.raises(ForedraftError, match=rf"1\.9\.0\.1.*`foredraft build {re.escape(str(bundle))}`"):
        Generator(bundle)
    build_engines(bundle)
    with Generator(bundle) as generator:
        assert generator.generate(PROMPT, max_tokens=8, draft_tokens=3).token_ids == reference_tokens(model, PROMPT, 8)


@pytest.mark.slow
def test_it_ships_in_a_format_that_the_release_refuses_by_name(
    stand_in, released, released_bundles, checkpoints, model, tmp_path
):
    stand_in()
    ship(shutil.copytree(released_bundles(checkpoints, "tensorrt"), tmp_path / "full"), tmp_path / "shipped")
    with Generator(tmp_path / "shipped") as generator:
        assert generator.generate(PROMPT, max_tokens=8, draft_tokens=3).token_ids == reference_tokens(model, PROMPT, 8)
    with pytest.raises(released("errors").ForedraftError, match=r"format version 6.*Upgrade"):
        released("runtime.generator").Generator(tmp_path / "shipped")


@pytest.fixture
def shipped_by_the_second(second_release, checkpoints, tmp_path):
    """Gives the full bundle and the shipped one, with engines for whichever TensorRT is in place."""

    def bundles(backend):
        settings = second_release("exporter.settings").ExportSettings(str(checkpoints[0]), None, backend, "fp16")
        second_release("exporter.export").export(settings, tmp_path / "full")
        second_release("exporter.shipping").ship(tmp_path / "full", tmp_path / "shipped")
        return tmp_path / "full", tmp_path / "shipped"

    return bundles


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "classic", "sm"), [("tensorrt", None, 89), ("tensorrt-legacy", "10.3.0", 87)])
def test_the_second_releases_engines_give_its_tokens(
    stand_in, second_release, shipped_by_the_second, backend, classic, sm
):
    stand_in(classic, sm=sm, quirks=SURVIVING)
    full, shipped = shipped_by_the_second(backend)
    with second_release("runtime.generator").Generator(shipped) as then:
        expected = then.generate(PROMPT, max_tokens=16, speculate="off").token_ids
    for bundle in (full, shipped):
        with Generator(bundle) as now:
            assert now.generate(PROMPT, max_tokens=16, draft_tokens=3).token_ids == expected
    assert [outcome.built for outcome in build_engines(full)] == [not classic]  # which never had the flag
    assert [engine.form for engine in inspect_bundle(full).engines] == ["read-only" if classic else "in-place"]


def test_an_engine_with_the_flag_that_crashes_is_tried_safely_and_built_again(
    stand_in, shipped_by_the_second, tmp_path, monkeypatch
):
    stand_in()
    full, shipped = shipped_by_the_second("tensorrt")
    assert "earlier release, so build it again" in invoke("inspect", shipped).stdout
    assert "flag that crashes" in invoke("inspect", shipped, "--sm", "86", status=1).stderr
    with monkeypatch.context() as frozen:
        frozen.setattr(choice, "try_in_child", lambda *arguments: None)
        with pytest.raises(ForedraftError, match=r"no Python in which to try it safely.*verify --quick"):
            Generator(full)
    for bundle, remedy in ((full, f"run `foredraft build {full}`"), (shipped, "go back to the full bundle")):
        with pytest.raises(ForedraftError, match=f"earlier release's target engine crashes.*{re.escape(remedy)}"):
            Generator(bundle)
    invoke("build", full)
    assert len(list(full.glob("engines/*"))) == 2
    with Generator(full) as generator:
        assert generator.generate(PROMPT, max_tokens=3).stats.new_tokens == 3
