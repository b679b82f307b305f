"""Pre-quantized checkpoints, against what their own libraries unpack."""

import copy
import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from families import tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.quantization import quantize
from quantizers import APART, FORMATS, write, write_apart
from support import VOCABULARY, edit_json, invoke, make_bundle, reference_logits, save_checkpoint, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
QUICK = "compressed, w4a16 asymmetric"
WRITTEN_APART = [name for name in FORMATS if name.startswith(("awq", "gptq"))]
INTEGERS = [name for name in FORMATS if "fp8" not in name]
NOT_ON_TENSORRT = ("gptq, v2 in groups of 32", "gptq, int8")


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A format's checkpoint, and the model that its library makes of that."""
    folder = tmp_path_factory.mktemp("quantized")
    model = tiny_model(hidden_size=128, intermediate_size=192, initializer_range=0.08)
    # So that no precision rounds it: the bundle then differs from the library's model only if a layer's weights do.
    model.lm_head.weight.data = (
        torch.eye(128).repeat(3, 1)[:VOCABULARY]
        * torch.tensor([1.0, -1, 0.5]).repeat_interleave(128)[:VOCABULARY, None]
    )
    original = save_checkpoint(folder / "original", model)

    @functools.cache
    def in_format(name):
        if name not in WRITTEN_APART:
            write(original, folder, name)
        elif not APART.exists():
            pytest.skip("needs the libraries that `make test` installs")
        elif not (folder / name).exists():
            write_apart(original, folder, WRITTEN_APART)
        unpacked = copy.deepcopy(model)
        unpacked.load_state_dict(torch.load(folder / f"{name}.pt"), strict=False)
        return folder / name, unpacked

    return in_format


def error_of(bundle, model, backend=None):
    with Generator(bundle, backend, threads=1) as generator:
        return np.abs(generator.logits(IDS) - reference_logits(model, IDS)).max()


@pytest.mark.matrix(quick=f"{QUICK}|^fp8")
@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_the_librarys_to_the_last_bit(quantized, tmp_path, name):
    folder, model = quantized(name)
    tensors = Checkpoint(str(folder)).open_tensors(lambda share: None)
    for layer, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            np.testing.assert_array_equal(tensors.linear(layer, *module.weight.shape).weight, module.weight.detach())
    assert error_of(make_bundle(tmp_path / "out", folder), model) < 1e-3


@pytest.mark.matrix(quick=f"{QUICK}-(cpu|cuda)", ci=f"{QUICK}-|-(cpu|cuda|tensorrt)$")
@pytest.mark.parametrize("backend", ["cpu", "cuda", "webgpu", "tensorrt", "tensorrt-legacy"])
@pytest.mark.parametrize("name", INTEGERS)
def test_a_backend_keeps_the_integers_or_says_that_it_cannot(quantized, tmp_path, request, monkeypatch, name, backend):
    folder, model = quantized(name)
    rounded = []  # the rows of each matrix that is quantized by us
    for function in ("blocked", "rotated_int8"):
        real = getattr(quantize, function)
        monkeypatch.setattr(
            quantize, function, lambda w, *a, real=real, **k: rounded.append(len(w)) or real(w, *a, **k)
        )
    bits = 8 if "int8" in name or "w8" in name else 4
    flags = ["--precision", "int8"] if bits == 8 and backend.startswith("tensorrt") else []  # where it is no default
    said = " ".join(invoke("export", folder, "--backend", backend, *flags, "-o", tmp_path / "out").stderr.split())
    assert open_bundle(tmp_path / "out").manifest.target.precision == f"int{bits}"
    if backend.startswith("tensorrt") and name in NOT_ON_TENSORRT:
        assert "100% of the GPTQ" in said and f"rounded again, since int{bits} on the {backend} backend" in said
        return
    assert "are kept as they are" in said and set(rounded) == {VOCABULARY}

    if backend == "webgpu":
        request.getfixturevalue("software_webgpu")
    if backend.startswith("tensorrt"):
        request.getfixturevalue("stand_in")(classic="10.3.0" if "legacy" in backend else None)
        build_engines(tmp_path / "out")
    # What remains is float16's rounding, or that of int8 activations. Rounding int4 again makes it above 0.5.
    error = error_of(tmp_path / "out", model, "cpu" if backend == "cuda" else None)
    assert error < (0.15 if backend == "cpu" else 0.03)


@pytest.mark.matrix(quick=f"stand-in-{QUICK}$|real", ci="awq|activation order|w8a16")
@pytest.mark.parametrize("name", INTEGERS)
def test_the_cuda_kernels_multiply_the_kept_integers(cuda_kernels, quantized, tmp_path, name):
    folder, model = quantized(name)
    bundle = make_bundle(tmp_path / "out", folder, precision=None, backend="cuda")
    assert not open_bundle(bundle).manifest.target.paging.inexact and error_of(bundle, model) < 0.03


@pytest.mark.matrix(quick=QUICK)
@pytest.mark.parametrize("name", [QUICK, "gptq", "compressed, w8a16", "gptq, int8 asymmetric by channel"])
@pytest.mark.parametrize("kernels", ["", "off"])
def test_on_the_cpu_a_tokens_logits_have_the_same_bits_in_a_pass_of_any_width(
    quantized, tmp_path, monkeypatch, kernels, name
):
    monkeypatch.setenv("FOREDRAFT_KERNELS", kernels)
    options = {"max_tokens": 30, "logprobs": 3}
    folder, _ = quantized(name)
    with Generator(make_bundle(tmp_path / "out", folder, folder, precision=None), threads=2) as generator:
        plain = generator.generate(IDS[:9], speculate="off", **options)
        for count in (1, 2, 4, 7):
            drafted = generator.generate(IDS[:9], draft_tokens=count, **options)
            assert drafted.logprobs == plain.logprobs and drafted.stats.accepted


def test_rounding_again_is_announced_with_a_finer_precision(quantized, tmp_path):
    for name, flags, finer in ((QUICK, ["--precision", "int8"], "fp32"), ("fp8", ["--precision", "int4"], "int8")):
        said = " ".join(invoke("export", quantized(name)[0], *flags, "-o", tmp_path / "out", "--force").stderr.split())
        assert "100% of the" in said and "are rounded again" in said and f"`--precision {finer}` stays closer" in said


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "qwen2", "gemma3_text"])
def test_joined_layers_biases_and_tied_heads(tmp_path, family):
    model = tiny_family(family)
    write(save_checkpoint(tmp_path / "original", model), tmp_path, "compressed, w8a16")
    model = copy.deepcopy(model)
    model.load_state_dict(torch.load(tmp_path / "compressed, w8a16.pt"), strict=False)
    assert error_of(make_bundle(tmp_path / "out", tmp_path / "compressed, w8a16"), model) < 1e-3
    said = invoke("export", tmp_path / "compressed, w8a16", "--backend", "cuda", "-o", tmp_path / "kept").stderr
    assert "are kept as they are" in " ".join(said.split())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, r"\(bitsandbytes\), and only AWQ.*original"),
        ({"load_in_8bit": True}, r"\(bitsandbytes\)"),
        ({"group_size": 64, "bits": 4}, r"\(unnamed method\)"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version=gemv"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format=marlin"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "format=nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {"a": 1}}, "transform"),
        ({"quant_method": "gptq", "bits": "four"}, "bits.*config.json"),
    ],
    ids=range(9),
)
def test_other_formats_are_refused_by_name_without_their_weights(checkpoint, tmp_path, config, message):
    edit_json(checkpoint / "config.json", quantization_config=config)
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", checkpoint)


@pytest.mark.parametrize("part", ["weight_scale", "weight_zero_point", "weight_packed"])
def test_a_tensor_that_does_not_fit_its_layer_is_named(quantized, tmp_path, part):
    folder = shutil.copytree(quantized(QUICK)[0], tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors")
    name = f"model.layers.1.mlp.up_proj.{part}"
    save_file(tensors | {name: tensors[name][:-1].clone()}, folder / "model.safetensors")
    with pytest.raises(ForedraftError, match=f"{name} .* has shape"):
        make_bundle(tmp_path / "out", folder)


def test_packed_weights_without_their_config_are_named(quantized, tmp_path):
    folder = shutil.copytree(quantized(QUICK)[0], tmp_path / "bare")
    edit_json(folder / "config.json", remove=["quantization_config"])
    with pytest.raises(ForedraftError, match=r"q_proj .* is pre-quantized, and its config\.json doesn't say how"):
        make_bundle(tmp_path / "out", folder)


def test_gguf_gets_advice_as_a_file_a_folder_and_a_model_to_run(tmp_path):
    (tmp_path / "model").mkdir()
    (file := tmp_path / "model" / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    for source in (file, file.parent):
        for command in (["export", source, "-o", tmp_path / "out"], ["run", source, "Hello"]):
            assert "GGUF format, which is not read. Name the checkpoint" in invoke(*command, status=1).stderr
