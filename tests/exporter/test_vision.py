"""Each family's vision against transformers, on tiny random weights, on every backend."""

import shutil

import pytest

from foredraft import Generator
from foredraft.engines.trt.build import build_engines
from support import BOUNDS
from vision import VISION, check_a_conversation

every_family = pytest.mark.parametrize("name", VISION)
# Between them: tiles, multimodal RoPE, features for later layers, and rows that see each other.
EACH_KIND = "smolvlm|qwen3_vl|gemma4$"


@pytest.mark.matrix(quick="^cpu-", ci="^cuda-(qwen3_vl|gemma4$)")
@every_family
@pytest.mark.parametrize("backend", ["cpu", "cuda", "tensorrt", "tensorrt-legacy"])
def test_every_dialect_matches_transformers(vision_bundles, name, backend):
    with Generator(vision_bundles(name, backend), "cpu", threads=1) as generator:
        assert check_a_conversation(generator, name) < 1e-3


@pytest.mark.matrix(quick=EACH_KIND, ci="gemma3")
@every_family
def test_the_cpus_kernels_stay_close(vision_bundles, name):
    with Generator(vision_bundles(name, "cpu", "int8", ties=False), threads=1) as generator:
        assert 0 < check_a_conversation(generator, name, ties=False) < 0.5


@pytest.mark.matrix(ci="qwen3_vl|gemma4$")
@every_family
def test_the_cuda_kernels_match_transformers(cuda_kernels, vision_bundles, name):
    with Generator(vision_bundles(name, "cuda", "fp16", ties=False), max_batch=3) as generator:
        assert check_a_conversation(generator, name, ties=False) < BOUNDS["fp16"]


@pytest.mark.matrix(ci="gemma3")
@every_family
def test_cudas_standard_operators_match_transformers(stand_in_cuda, vision_bundles, name):
    with Generator(vision_bundles(name, "cuda", "fp16", ties=False), max_batch=3) as generator:
        assert check_a_conversation(generator, name, ties=False) < BOUNDS["fp16"]


@pytest.mark.matrix(ci="smolvlm")
@every_family
def test_webgpu_matches_transformers(software_webgpu, vision_bundles, name):
    with Generator(vision_bundles(name, "webgpu"), max_batch=3) as generator:
        assert check_a_conversation(generator, name) < 1e-3


@pytest.mark.matrix(ci="None-(qwen3_vl|gemma3)|10.3.0-smolvlm")
@every_family
@pytest.mark.parametrize(("backend", "classic"), [("tensorrt", None), ("tensorrt-legacy", "10.3.0")])
def test_engines_match_transformers(stand_in, vision_bundles, tmp_path, name, backend, classic):
    world = stand_in(classic)
    bundle = shutil.copytree(vision_bundles(name, backend), tmp_path / "bundle")
    assert [outcome.record.role for outcome in build_engines(bundle)] == ["target", "vision"]
    with Generator(bundle, max_batch=3) as generator:
        assert check_a_conversation(generator, name) < 1e-3
    assert not world.leaks
