"""Each family's vision against transformers, on tiny random weights, on every backend."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from foredraft import ForedraftError, Generator
from foredraft.engines.trt.build import build_engines
from support import BOUNDS, edit_json, invoke, make_bundle
from vision import IMAGE, OPTIONS, VISION, check_a_conversation, difference, picture, save_multimodal, user

CHAT = [user(picture(50, 37), "What is this?")]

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


@pytest.mark.exhaustive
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


@pytest.mark.slow
def test_a_shipped_bundle_has_the_encoder_as_an_engine(stand_in, vision_bundles, tmp_path):
    stand_in()
    bundle = shutil.copytree(vision_bundles("smolvlm", "tensorrt"), tmp_path / "bundle")
    invoke("build", bundle, "-o", tmp_path / "ship")
    assert not [path for path in (tmp_path / "ship").iterdir() if path.suffix in (".onnx", ".weights")]
    with Generator(tmp_path / "ship") as generator:
        assert difference("smolvlm", CHAT, generator.generate(CHAT, **OPTIONS)) < 1e-3


def exported(checkpoint, *flags):
    bundle = checkpoint.with_name("out")
    said = invoke("export", checkpoint, "-o", bundle, "--draft", "none", "--precision", "fp32", "--no-warm", *flags)
    return bundle, " ".join(said.stderr.split())


def _without_the_encoder(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "config.json", model_type="llava"), "'llava' is not implemented"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", chat_template="{{ bos_token }}"), "takes images"),
        (_without_the_encoder, "lacks the weights of its image encoder"),
    ],
    ids=["processor", "family", "template", "weights"],
)
def test_vision_is_never_dropped_in_silence(tmp_path, change, reason):
    change(checkpoint := save_multimodal(tmp_path / "in", "smolvlm"))
    bundle, said = exported(checkpoint)
    assert "will read text only" in said and reason in said
    assert reason in json.loads(invoke("inspect", bundle, "--json").stdout)["why_no_vision"]
    with Generator(bundle, threads=1) as generator, pytest.raises(ForedraftError, match=reason):
        generator.generate(CHAT)


def test_text_only_leaves_the_encoder_out(vision_bundles, tmp_path):
    bundle, _ = exported(save_multimodal(tmp_path / "in", "smolvlm"), "--text-only")
    assert not [*bundle.glob("vision*")]
    assert "Images: no" in invoke("inspect", bundle).stdout
    assert "Images: yes" in invoke("inspect", vision_bundles("smolvlm")).stdout


def test_image_tokens_bounds_what_an_image_takes(tmp_path):
    bundle, _ = exported(save_multimodal(tmp_path / "in", "qwen3_vl"), "--image-tokens", 12)
    with Generator(bundle, threads=1) as generator:
        assert generator.tokenize([user(picture(400, 300))]).count(IMAGE) == 4 * 3


@pytest.mark.slow
def test_verify_checks_the_encoder(tmp_path):
    bundle = make_bundle(tmp_path / "out", save_multimodal(tmp_path / "in", "smolvlm"), None, "int8")
    checks = {each["name"]: each for each in json.loads(invoke("verify", bundle, "--json").stdout)["checks"]}
    assert 0 < checks["image encoder"]["figures"]["relative_error"] < 0.1
