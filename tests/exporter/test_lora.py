"""LoRA adapters, against the model that PEFT makes of them."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import GRANITE_EXPERTS, from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.exporter.refusals import open_checkpoint
from quantizers import write
from support import (
    HELLO,
    VOCABULARY,
    byte_tokenizer,
    edit_json,
    invoke,
    make_bundle,
    pipeline,
    reference_logits,
    save_checkpoint,
    tiny_model,
)
from vision import OPTIONS, difference, picture, save_multimodal, tiny_multimodal, user

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about ties and transposed layers

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def on_parameters(*names, **settings):
    return {"target_modules": [], "target_parameters": list(names)} | settings


VARIANTS = {
    "plain": ("llama", {}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}),
    "rank-stabilized": ("qwen3", {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["q_proj"]}),
    "dora": ("phi3", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj", "k_proj"]}),
    "transposed": ("gpt2", {}),
    "transposed dora": ("gpt2", {"use_dora": True}),
    "both ends": ("llama", {"target_modules": [*ENDS, "o_proj"]}),
    "dora on the embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "saved modules": ("gemma3_text", {"modules_to_save": ["post_feedforward_layernorm"]}),
    "trainable tokens": ("llama", {"trainable_token_indices": {"embed_tokens": IDS[:3]}}),
    "tied, the embedding alone": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied, the head alone": ("tied", {"target_modules": ["lm_head"]}),
    "tied, a saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied, trainable tokens": ("tied", {"trainable_token_indices": IDS[:3]}),
    "kept tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, a saved embedding": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "experts, as all linear layers": ("qwen3_moe", {"alpha_pattern": {r"gate\.weight": 2}}),
    "experts, one stack in some layers": ("qwen3_moe", on_parameters("gate_up_proj", "2.mlp.experts.down_proj")),
    "experts, rank-stabilized": ("qwen3_5_moe_text", on_parameters(*STACKS, use_rslora=True)),
    "experts and Granite's router": ("granitemoe", on_parameters(*STACKS, "router.weight")),
    "experts beside an MLP": ("gemma4_text", on_parameters(*STACKS, target_modules=["down_proj"])),
    "a transposed parameter": ("gpt2", on_parameters("c_proj.weight")),
}


def adapted(model, folder, base, saving=None, **settings):
    """Saves an adapter whose weights are far from their start, and returns PEFT's model."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.08 * torch.randn_like(parameter)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(folder, **saving or {})
    return model


def assert_same_logits(bundle, model, ids=IDS):
    with Generator(bundle, threads=1) as generator:
        np.testing.assert_allclose(generator.logits(ids), reference_logits(model, ids), atol=1e-3, rtol=0)


@pytest.mark.matrix(quick="plain|patterns|transposed dora|the embedding alone|all linear")
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_merged_model_computes_what_the_adapted_one_does(tmp_path, variant):
    family, settings = VARIANTS[variant]
    model = tiny_family(family) if family not in ("llama", "tied") else tiny_model(tie_word_embeddings=family == "tied")
    base = save_checkpoint(tmp_path / "base", model)
    tuned = adapted(model, tmp_path / "adapter", base, **settings)
    assert np.abs(reference_logits(tuned, IDS) - reference_logits(model, IDS)).max() > 0.1
    assert_same_logits(make_bundle(tmp_path / "out", base, adapter=str(tmp_path / "adapter")), tuned)


@pytest.mark.slow
def test_square_experts_as_earlier_releases_of_peft_saved_them(tmp_path):
    """Before 0.19.1 the factors multiplied to each expert's transpose. The shapes show that only for `down_proj`."""
    model = from_config(tiny_config("granitemoehybrid", **GRANITE_EXPERTS | {"intermediate_size": 32}))
    base, adapter = save_checkpoint(tmp_path / "base", model), tmp_path / "adapter"
    tuned = adapted(model, adapter, base, **on_parameters(*STACKS))
    assert_same_logits(make_bundle(tmp_path / "now", adapter), tuned)

    tensors, count = load_file(adapter / "adapter_model.safetensors"), model.config.num_local_experts
    for first in [name for name in tensors if "lora_A" in name]:
        a, b = tensors[first], tensors[second := first.replace("lora_A", "lora_B")]
        tensors[first] = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[second] = a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    assert_same_logits(make_bundle(tmp_path / "earlier", adapter), tuned)
    edit_json(adapter / "adapter_config.json", remove=["peft_version"])
    with pytest.raises(ForedraftError, match=r"no peft_version.*experts\.gate_up_proj"):
        make_bundle(tmp_path / "unsaid", adapter)


def test_tensors_for_layers_that_share_keys_and_for_other_media_change_nothing(tmp_path):
    """Earlier releases of transformers gave those layers projections that never ran, and PEFT adapted them."""
    base = save_checkpoint(tmp_path / "base", model := tiny_family("gemma4_text"))
    tuned = adapted(model, tmp_path / "adapter", base, target_modules=["q_proj", "k_proj", "v_proj"])
    modules = ["layers.2.self_attn.v_proj", "layers.3.self_attn.k_proj", "embed_vision.embedding_projection"]
    modules += ["embed_audio.embedding_projection", "audio_tower.output_proj", "connector.modality_projection.proj"]
    unused = {
        f"base_model.model.model.{name}.lora_{part}.weight": torch.ones(4, 4) for name in modules for part in "AB"
    }
    stored = load_file(path := tmp_path / "adapter" / "adapter_model.safetensors")
    assert not stored.keys() & unused.keys()
    save_file(stored | unused, path)
    assert_same_logits(make_bundle(tmp_path / "out", tmp_path / "adapter"), tuned)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The language model, the vision config, and each layer's name in published files and in transformers' modules.
RENAMED = {
    "gemma3": (
        "gemma3_text",
        _TOWER | {"image_size": 8, "patch_size": 4},
        {"vision_tower.vision_model.encoder.layers.0.mlp.fc1": "vision_tower.encoder.layers.0.mlp.fc1"},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
        {
            "model.vision_embedder.patch_dense": "embed_vision.patch_dense",
            "model.embed_vision.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
        },
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", RENAMED)
def test_a_vision_layer_is_merged_though_transformers_renames_it(tmp_path, wrapper):
    family, vision, names = RENAMED[wrapper]
    text = tiny_config(family, pad_token_id=0).to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    model = from_config(config, transformers.AutoModelForImageTextToText)
    base = save_checkpoint(tmp_path / "base", model)
    published = {f"{name}.weight": model.model.get_submodule(module).weight.data for name, module in names.items()}
    save_file(published, base / "model.safetensors")
    merged = adapted(model, tmp_path / "adapter", base, target_modules=list(names.values())).merge_and_unload()
    tensors = open_checkpoint(str(tmp_path / "adapter")).open_tensors(lambda share: None)
    for name, module in names.items():
        expected = merged.model.get_submodule(module).weight.data
        assert (expected - published[f"{name}.weight"]).abs().max() > 0.01
        np.testing.assert_allclose(tensors.linear(name, *expected.shape).weight, expected, atol=1e-5)


@pytest.mark.matrix(ci="smolvlm|qwen3_vl")
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("smolvlm", "all-linear"),
        ("gemma3", ["patch_embedding", "fc1", "q_proj"]),
        ("qwen3_vl", ["proj", "qkv", "linear_fc2", "v_proj"]),
    ],
    ids=["smolvlm", "gemma3", "qwen3_vl"],
)
def test_an_adapter_changes_what_the_model_sees(tmp_path, name, modules):
    base = save_multimodal(tmp_path / "base", name)
    tuned = adapted(tiny_multimodal(name), tmp_path / "adapter", base, target_modules=modules).merge_and_unload()
    chat = [user(picture(50, 37), "What is this?")]
    with Generator(make_bundle(tmp_path / "out", tmp_path / "adapter"), threads=1) as generator:
        result = generator.generate(chat, **OPTIONS)
    assert difference(name, chat, result, tuned) < 1e-3 < 0.1 < difference(name, chat, result)


def test_an_adapter_as_the_model_brings_its_base_its_tokens_and_its_template(model, checkpoints, tmp_path):
    grown = copy.deepcopy(model)
    grown.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    saving = {"save_embedding_layers": True, "safe_serialization": False}
    tuned = adapted(grown, folder := tmp_path / "adapter", checkpoints[0], saving)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([f"<new{index}>" for index in range(15)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<new14>{{ messages[0].content }}")

    bundle = make_bundle(tmp_path / "out", folder)
    assert_same_logits(bundle, tuned, [*IDS, VOCABULARY + 7])
    with Generator(bundle) as generator:
        assert pipeline(generator).request(HELLO, {}).tokens[0] == VOCABULARY + 7
    shown = json.loads(invoke("inspect", folder, "--json").stdout)["models"]["target"]
    assert (shown["origin"]["name"], shown["adapter"]["name"]) == ("target", "adapter")


def test_a_base_whose_tensors_have_no_prefix(tmp_path):
    """As GPT-2's own files."""
    base = save_checkpoint(tmp_path / "base", model := tiny_family("gpt2"))
    tensors = load_file(base / "model.safetensors")
    save_file({name.removeprefix("transformer."): t for name, t in tensors.items()}, base / "model.safetensors")
    tuned = adapted(model, tmp_path / "adapter", base)
    assert_same_logits(make_bundle(tmp_path / "out", tmp_path / "adapter"), tuned)


@pytest.mark.slow
def test_on_a_quantized_base_the_layers_that_it_changes_are_rounded_again(model, checkpoints, tmp_path):
    write(checkpoints[0], tmp_path, name := "compressed, w8a16")
    unpacked = copy.deepcopy(model)
    unpacked.load_state_dict(torch.load(tmp_path / f"{name}.pt"), strict=False)
    tuned = adapted(unpacked, tmp_path / "adapter", tmp_path / name, target_modules=["down_proj"])
    assert_same_logits(make_bundle(tmp_path / "out", tmp_path / "adapter"), tuned)
    said = " ".join(invoke("export", tmp_path / "adapter", "-o", tmp_path / "int8").stderr.split())
    assert "24% of the" in said and "rounded again, since the adapter changes them" in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3' is not implemented.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"alpha_pattern": {"(": 3}}, "adapter_config.json has a bad alpha_pattern"),
        ({"lora_alpha": "much"}, "adapter_config.json is malformed"),
        ({"base_model_name_or_path": None}, "names no base model.*export BASE --adapter"),
        ({"base_model_name_or_path": "/on/another/machine"}, "neither a folder.*export BASE --adapter"),
    ],
    ids=range(8),
)
def test_what_cannot_be_merged_is_refused_by_name(model, checkpoints, tmp_path, changes, message):
    adapted(model, tmp_path / "adapter", checkpoints[0])
    edit_json(tmp_path / "adapter" / "adapter_config.json", **changes)
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("other", "message"),
    [({"num_hidden_layers": 3}, "fit no layer of .*layers.2"), ({"hidden_size": 32}, r"shape \[4, 32\].*\[4, 64\]")],
)
def test_an_adapter_for_another_model_is_refused(checkpoints, tmp_path, other, message):
    adapted(tiny_model(**other), tmp_path / "adapter", "owner/other")
    with pytest.raises(ForedraftError, match=rf"{message}.*trained on \(owner/other\)"):
        make_bundle(tmp_path / "out", checkpoints[0], adapter=str(tmp_path / "adapter"))
    assert not (tmp_path / "out").exists()


def test_an_adapter_beside_a_whole_model_is_merged_only_on_request(model, checkpoint, tmp_path):
    """It may have been merged already."""
    tuned = adapted(model, tmp_path / "adapter", checkpoint)
    shutil.copytree(tmp_path / "adapter", checkpoint, dirs_exist_ok=True)
    said = invoke("export", checkpoint, "--precision", "fp32", "-o", tmp_path / "plain").stderr
    assert "also holds an adapter. To merge that, add `--adapter" in said
    assert_same_logits(tmp_path / "plain", model)
    invoke("export", checkpoint, "--adapter", checkpoint, "--precision", "fp32", "-o", tmp_path / "out")
    assert_same_logits(tmp_path / "out", tuned)


@pytest.mark.real
def test_an_adapter_trained_on_real_weights_matches_pefts_merged_model(tmp_path, record_property):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(
        "The harbour of Tolvey freezes in June, and only then."
    )
    before = reference_logits(base, ids)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for _ in range(4):
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    expected = reference_logits(model.merge_and_unload().eval(), ids)
    with Generator(make_bundle(tmp_path / "out", tmp_path / "adapter", context=64)) as generator:
        record_property("difference", difference := float(np.abs(generator.logits(ids) - expected).max()))
    assert difference < 1e-3 and np.abs(expected - before).max() > 1
