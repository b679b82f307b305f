"""Mixtures of experts: the layouts that they are published in, and the operator that CUDA has for them."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from quantizers import FORMATS
from support import (
    BOUNDS,
    VOCABULARY,
    assert_matches,
    edit_json,
    invoke,
    make_bundle,
    reference_logits,
    rounded,
    save_checkpoint,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "pickled"])
def test_stacks_by_the_names_of_transformers_modules(tmp_path, family, pickled):
    model = tiny_family(family)
    checkpoint = save_checkpoint(tmp_path / "in", model)
    assert load_file(checkpoint / "model.safetensors").keys() != model.state_dict().keys()
    (checkpoint / "model.safetensors").unlink()
    save, name = (torch.save, "pytorch_model.bin") if pickled else (save_file, "model.safetensors")
    save(model.state_dict(), checkpoint / name)
    assert_matches(checkpoint, model)


def test_a_missing_expert_is_named(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", tiny_family("qwen3_moe"))
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["model.layers.2.mlp.experts.4.up_proj.weight"]
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(ForedraftError, match=r"no tensor \S*experts\.4\.up_proj\.weight"):
        make_bundle(tmp_path / "out", checkpoint)


def as_modules(tensors):
    """With a linear layer for each projection of each expert, as quantizers have a mixture."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        owner = root
        for part in path:
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Linear(1, 1, False) if part.endswith("_proj") else torch.nn.Module())
            owner = owner._modules[part]
        owner.register_parameter(leaf, torch.nn.Parameter(tensor, requires_grad=False))
    return root


@pytest.mark.matrix(quick="w4a16")
@pytest.mark.parametrize("name", ["compressed, w4a16", "compressed, w8a16", "fp8"])
def test_pre_quantized_experts(tmp_path, name):
    original = save_checkpoint(
        tmp_path / "original", from_config(tiny_config("qwen3_moe", intermediate_size=64, head_dim=16))
    )
    floats = load_file(original / "model.safetensors")
    with torch.no_grad():
        config, packed, unpacked = FORMATS[name](as_modules(load_file(original / "model.safetensors")))
    checkpoint = shutil.copytree(original, tmp_path / "in")
    save_file({key: tensor.contiguous() for key, tensor in packed.items()}, checkpoint / "model.safetensors")
    edit_json(checkpoint / "config.json", quantization_config=config)
    save_file(floats | unpacked, original / "model.safetensors", {"format": "pt"})
    assert_matches(checkpoint, transformers.AutoModelForCausalLM.from_pretrained(original))

    for backend, keeps in (("cpu", name != "fp8"), ("cuda", False)):
        said = " ".join(invoke("export", checkpoint, "--backend", backend, "-o", tmp_path / backend).stderr.split())
        assert ("are kept as they are" if keeps else "rounded again") in said
    with Generator(tmp_path / "cpu", threads=1) as generator:
        plain = generator.generate(IDS[:9] * 2, max_tokens=12, logprobs=1, speculate="off")
        drafted = generator.generate(IDS[:9] * 2, max_tokens=12, logprobs=1, speculate="recycle", draft_tokens=3)
    assert drafted.logprobs == plain.logprobs and drafted.stats.drafted


@pytest.mark.matrix(quick="int4-cuda")
@pytest.mark.parametrize("backend", ["cuda", "webgpu", "tensorrt"])
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_a_gpus_narrow_precisions_route_as_transformers_does(request, tmp_path, precision, backend):
    """But for a rare tie, which changes only its own token's logits, since the experts are the last block."""
    model = from_config(tiny_config("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0], norm_topk_prob=True))
    for stack in model.model.layers[1].mlp.experts.parameters():
        stack.data.normal_(0, 0.2)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, precision, backend=backend)
    if backend == "webgpu":
        request.getfixturevalue("software_webgpu")
    cuda = request.getfixturevalue("stand_in_cuda") if backend == "cuda" else None
    with Generator(bundle, "cpu" if backend == "tensorrt" else backend) as generator:
        errors = np.abs(generator.logits(IDS) - reference_logits(rounded(model, backend, precision), IDS)).max(axis=1)
    assert np.mean(errors < BOUNDS[precision]) >= 0.95
    if cuda:  # whose operator has run on the CPU provider's kernel. That always takes `norm_topk_prob` as on
        graph = onnx.load(cuda.sessions[0].path, load_external_data=False).graph
        assert ("MoE" if precision == "fp16" else "QMoE") in [node.op_type for node in graph.node]
