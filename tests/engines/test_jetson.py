"""What a Jetson's user is told to install and to run. No Jetson is used: its kernel's name and its Python are faked."""

import re
import shutil
import sys
import types

import pytest
import tomllib
from packaging.requirements import Requirement

from foredraft import ForedraftError, Generator, errors
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.settings import ExportSettings
from support import CHECKOUT, invoke

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
JETPACK_6 = {"platform_release": "5.15.148-tegra", "python_version": "3.10"}
JETPACK_7 = {"platform_release": "6.8.12-tegra", "python_version": "3.12"}
DESKTOP = {"platform_release": "5.15.0-91-generic", "python_version": "3.10"}
USELESS = r"tensorrt-rtx\]|\[cpu\]|\[cuda\]|\[webgpu\]|--backend cpu|nvidia-smi"


@pytest.fixture
def jetpack_6(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: JETPACK_6["platform_release"])
    monkeypatch.setattr(errors, "sys", types.SimpleNamespace(version_info=(3, 10, 12)))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


def refusal(call, *arguments):
    with pytest.raises(ForedraftError) as error:
        call(*arguments)
    assert not re.search(USELESS, str(error.value))
    return str(error.value)


@pytest.mark.parametrize(
    ("machine", "takes_tensorrt", "takes_cuda_13"),
    [(JETPACK_6, False, False), (JETPACK_7, False, True), (DESKTOP, True, True)],
)
def test_the_tensorrt_extra_leaves_jetpacks_own_alone(machine, takes_tensorrt, takes_cuda_13):
    listed = map(Requirement, PROJECT["optional-dependencies"]["tensorrt"])
    needed = [each for each in listed if not each.marker or each.marker.evaluate(machine)]
    assert ("tensorrt" in {each.name for each in needed}) == takes_tensorrt
    assert all("13.0" in each.specifier for each in needed if each.name == "cuda-bindings") == takes_cuda_13


@pytest.mark.parametrize(("exported_for", "backend"), [("cpu", "cpu"), ("cuda", "cuda"), ("cuda", "webgpu")])
def test_onnxruntime_is_not_advised_on_python_3_10(gpu_bundles, exported_for, backend, request):
    bundle = gpu_bundles(exported_for, "fp32")
    request.getfixturevalue("jetpack_6")
    assert re.search(r"Python 3\.11 or later.*--backend tensorrt-legacy", refusal(Generator, bundle, backend))


@pytest.mark.parametrize("missing", [("tensorrt", "tensorrt_rtx"), ("cuda.bindings",)])
def test_a_missing_tensorrt_or_binding_leads_to_jetpacks(stand_in, gpu_bundles, jetpack_6, monkeypatch, missing):
    stand_in("10.3.0", name="Orin", sm=87)
    for name in missing:
        monkeypatch.setitem(sys.modules, name, None)
    for call in (Generator, build_engines):
        message = refusal(call, gpu_bundles("tensorrt-legacy", "fp16"))
        assert re.search(r"--system-site-packages.*--upgrade pip.*\[tensorrt\]", message)


def test_an_old_jetpack_and_another_gpu(stand_in, gpu_bundles, jetpack_6):
    bundle = gpu_bundles("tensorrt-legacy", "fp16")
    stand_in("8.6.2", name="Orin", sm=87)
    assert "JetPack 6.1 or later" in refusal(build_engines, bundle)
    stand_in("10.3.0", name="Orin", sm=87)
    assert "Leave out `--sm`" in refusal(build_engines, bundle, [86])


def test_a_gpu_that_does_not_start(stand_in, gpu_bundles, jetpack_6):
    from stand_in_driver import RESULT

    driver = stand_in("10.3.0", name="Orin", sm=87).driver
    driver.faults = {("cuInit", nth): RESULT.CUDA_ERROR_NO_DEVICE for nth in (1, 2)}
    for call in (Generator, build_engines):
        assert "`video` and `render` groups" in refusal(call, gpu_bundles("tensorrt-legacy", "fp16"))


@pytest.mark.slow
def test_a_legacy_bundle_is_to_be_built_on_the_device(stand_in, checkpoints, tmp_path):
    bundle = tmp_path / "my bundle"
    advice = invoke("export", checkpoints[0], "--backend", "tensorrt-legacy", "-o", bundle).stderr
    assert re.search(f"copy it to the Jetson.* there: foredraft build '{re.escape(str(bundle))}'", advice)
    stand_in()
    assert "no Jetson loads these engines" in invoke("build", bundle).stderr
    stand_in("10.3.0", name="Orin", sm=87)
    assert "Jetson" not in invoke("build", bundle).stderr


@pytest.mark.slow
def test_int4_experts_build_on_jetpack_6(stand_in, family_bundles, tmp_path):
    """The stand-in's parser refuses blocks in a tensor of three axes, as TensorRT 10.3 to 10.6 do."""
    stand_in("10.3.0", name="Orin", sm=87)
    bundle = shutil.copytree(family_bundles("qwen3_moe", "tensorrt-legacy", "int4"), tmp_path / "bundle")
    assert [outcome.built for outcome in build_engines(bundle)] == [True]


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-legacy"])
def test_no_default_on_tensorrt_is_int8(backend):
    settings = ExportSettings("model", backend=backend)
    for role in ("target", "draft"):
        assert [settings.native_precision(role, own) for own in (None, "int8", "int4")] == ["fp16", "fp16", "int4"]
    assert ExportSettings("model", backend=backend, precision="int8").native_precision("target", "int8") == "int8"
