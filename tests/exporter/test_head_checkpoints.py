"""Reading a drafter's checkpoint: what is refused, and pickles."""

import io
import json
import os
import pickle
import random
import shutil
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft import ForedraftError, Generator
from foredraft.exporter.checkpoint import hub
from foredraft.exporter.checkpoint.weights import Tensors
from heads import VARIANTS, check_head, deep_model, eagle3_midlayer, medusa
from support import edit_json, make_bundle, reference_tokens, save_checkpoint, tiny_model

OURS = "hidden size 64, 7 layers, 272 tokens"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("deep") / "target", deep_model())


def read_all(path):
    tensors = Tensors("it", [path], lambda share: None)
    types = ("BF16", "F16", "F32", "I64", "BOOL")
    return {name: tensors.read(name, *tensors.shape(name), types=types) for name in tensors.names}


def rewritten(path, **members):
    """The archive with other content for the members whose names end so."""
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in content.items():
            archive.writestr(name, next((new for end, new in members.items() if name.endswith(end)), data))
    return path


@pytest.mark.parametrize(
    ("variant", "other", "theirs"),
    [
        ("eagle3", {"hidden_size": 32}, "hidden size 32, at least 6 layers, 272 tokens"),
        ("eagle3", {"num_hidden_layers": 9}, "hidden size 64, at least 8 layers, 272 tokens"),
        ("eagle3, midlayer", {"vocab_size": 280}, "hidden size 64, at least 3 layers, 280 tokens"),
        ("dflash", {"num_hidden_layers": 6}, "hidden size 64, 6 layers, 272 tokens"),
        ("dflash, speculators", {"hidden_size": 32}, "hidden size 32, at least 4 layers, 272 tokens"),
        ("medusa", {"hidden_size": 32}, "hidden size 32, 272 tokens"),
        ("medusa", {"vocab_size": 280}, "hidden size 64, 280 tokens"),
    ],
)
def test_a_drafter_for_another_target_is_refused_with_both_shapes(target, tmp_path, variant, other, theirs):
    VARIANTS[variant](tmp_path / "head", tiny_model(**{"num_hidden_layers": 7} | other))
    with pytest.raises(ForedraftError, match=f"made for a target with {theirs}, and .* has {OURS}.*foredraft distill"):
        make_bundle(tmp_path / "out", target, tmp_path / "head")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("eagle3", {"speculators_model_type": "peagle"}, "kind 'peagle' are not implemented. Choose another"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [-1, 2, 3]}, ">= 0.*Correct its config.json"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, r"fc.weight .* has shape \[64, 192\]"),
        ("eagle3", {"transformer_layer_config": 3}, "Correct its config.json"),
        ("eagle3, normed", {"fc_norm": False}, "doesn't account for, such as fc_norm"),
        ("eagle3, midlayer", {"model_type": "deepseek_v3"}, "its layers are 'deepseek_v3'"),
        ("eagle3, midlayer", {"eagle_config": {"use_aux_hidden_state": False}}, "not implemented"),
        ("dflash", {"dflash_config": {}}, "mask_token_id"),
        ("dflash", {"dflash_config": {"mask_token_id": 272}}, "outside its vocabulary"),
        ("dflash", {"conv_kernel_size": 2}, "missing required field `conv_group_size`"),
        ("dflash", {"block_size": 65}, "a pass takes 64"),
        ("dspark", {"markov_head_type": "lstm"}, "'lstm' is not implemented, only vanilla, gated, rnn. Choose another"),
        ("dspark", {"markov_rank": 8}, r"markov_w1.weight .* has shape \[272, 24\]"),
        ("dspark, gated", {"markov_head_type": "vanilla"}, "doesn't account for, such as markov_head.gate_proj"),
        ("dspark, deepspec", {"kv_lora_rank": 8}, "its layers are"),
        ("dspark, liquid", {"dflash_config": {"mask_token_id": 3, "num_target_layers": 9}}, "with .* 9 layers"),
    ],
)
def test_a_config_that_is_wrong_or_beyond_us_is_refused(target, tmp_path, variant, changes, message):
    VARIANTS[variant](tmp_path / "head", deep_model())
    edit_json(tmp_path / "head" / "config.json", **changes)
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", target, tmp_path / "head")


@pytest.mark.parametrize("shift", [1000, -1000, "twice"])
def test_a_token_map_must_fit_the_vocabulary(target, tmp_path, shift):
    eagle3_midlayer(tmp_path / "head", deep_model(), pickled=False)
    tensors = load_file(path := tmp_path / "head" / "model.safetensors")
    tensors["d2t"] = torch.cat(
        [tensors["d2t"][:1], tensors["d2t"][:1] - 1 if shift == "twice" else torch.tensor([shift]), tensors["d2t"][2:]]
    )
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    with pytest.raises(ForedraftError, match="d2t"):
        make_bundle(tmp_path / "out", target, tmp_path / "head")


def test_a_drafter_is_no_target_and_needs_a_native_one_and_weights(target, tmp_path):
    medusa(head := tmp_path / "head", deep_model())
    with pytest.raises(ForedraftError, match=r"is a drafter \(medusa\).*--draft"):
        make_bundle(tmp_path / "out", head)
    with pytest.raises(ForedraftError, match="without `--via`"):
        make_bundle(tmp_path / "out", target, head, via="optimum")
    (head / "medusa_lm_head.pt").unlink()
    with pytest.raises(ForedraftError, match=r"read from .*medusa_lm_head\.pt"):
        make_bundle(tmp_path / "out", target, head)


def test_a_checkpoint_with_medusa_heads_inside_is_target_and_drafter(target, tmp_path):
    medusa(both := shutil.copytree(target, tmp_path / "both"), deep_model(), prefix="medusa_head.")
    with Generator(make_bundle(tmp_path / "out", both, both)) as generator:
        result = generator.generate([4, 5], max_tokens=6, speculate="head")
    assert result.token_ids == reference_tokens(deep_model(), [4, 5], 6) and result.stats.drafted


def test_a_pickled_drafter_is_fetched_from_the_hub(target, tmp_path, monkeypatch):
    medusa(remote := tmp_path / "remote", deep_model())
    (snapshot := tmp_path / "snapshot").mkdir()

    def download(repository, revision, allow_patterns):
        for name in set(allow_patterns) & {path.name for path in remote.iterdir()}:
            shutil.copy(remote / name, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, revision: snapshot / name)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: [path.name for path in remote.iterdir()])
    manifest = json.loads((make_bundle(tmp_path / "out", target, "owner/heads") / "manifest.json").read_text())
    assert manifest["draft"]["head"] == {"kind": "medusa", "guesses": 4}


@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (4, True), (2, False)])
def test_every_kind_of_tensor_is_read_as_torch_saved_it(tmp_path, protocol, zipped):
    whole = torch.randn(6, 8)
    tensors = OrderedDict(
        plain=whole,
        view=whole[1:, 2::3].T,
        half=whole.half(),
        brain=whole.bfloat16(),
        ids=torch.arange(5),
        flags=whole > 0,
        scalar=torch.tensor(2.0),
        parameter=torch.nn.Parameter(whole + 1),
    )
    tensors._metadata = {"": {"version": 1}}  # as `state_dict` leaves it
    torch.save(tensors, tmp_path / "weights.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    found = read_all(tmp_path / "weights.pt")
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name].astype(np.float64), tensor.detach().double().numpy(), strict=True)


def test_a_pickle_runs_nothing(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in ({"weight": torch.ones(1), "extra": Intruder()}, torch.nn.Linear(2, 2)):
        torch.save(content, tmp_path / "weights.pt")
        with pytest.raises(ForedraftError, match=r"calls (posix\.mkdir|torch\.nn\..*), which is no tensor"):
            read_all(tmp_path / "weights.pt")
    assert not (tmp_path / "made").exists()


def test_a_file_that_is_no_archive_of_named_tensors_is_refused(tmp_path):
    path = tmp_path / "weights.bin"
    torch.save({"weight": torch.ones(4)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ForedraftError, match="cut short"):
        read_all(path)
    for content, members, message in [
        ({"weight": torch.ones(4)}, {"data/0": b"1234"}, "larger than its storage"),
        ({"weight": torch.ones(1).expand(10**6, 10**6)}, {}, "larger than its storage"),
        ({"weight": torch.ones(4)}, {"byteorder": b"big"}, "big-endian"),
        ({"weight": torch.ones(4)}, {"data.pkl": pickle.dumps([1])}, "as named tensors"),
        ({"state_dict": {"weight": torch.ones(4)}, "epoch": 3}, {}, "as named tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(ForedraftError, match=message):
            read_all(rewritten(path, **members))


def test_a_damaged_pickle_is_read_or_refused_and_never_crashes(tmp_path):
    torch.save({"a": torch.ones(3, 4), "b": torch.arange(5)}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        intact = archive.read("archive/data.pkl")
    chance, refused = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(intact)
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        (tmp_path / "weights.pt").write_bytes(buffer.getvalue())
        try:
            read_all(rewritten(tmp_path / "weights.pt", **{"data.pkl": bytes(damaged)}))
        except ForedraftError:
            refused += 1
    assert refused > 200


@pytest.mark.matrix(quick="phi3")
@pytest.mark.parametrize(
    "traits",
    [
        {"model_type": "phi3", "partial_rotary_factor": 0.75, "num_hidden_layers": 7, "vocab_size": 273},
        {"model_type": "qwen3", "attention_bias": True, "head_dim": 128, "intermediate_size": 9},
        {"model_type": "deepseek_v3", "num_key_value_heads": 4, "layer_types": ["linear_attention"] * 7},
        {
            "rope_scaling": {"type": "mrope", "rope_theta": 300.0, "mrope_section": [2, 2, 2]},
            "sliding_window": 2,
            "vocab_size": 265,
        },
    ],
    ids=lambda traits: traits.get("model_type", "mrope"),
)
def test_the_tensors_decide_where_a_config_has_its_targets_traits(target, tmp_path, traits):
    reference = eagle3_midlayer(tmp_path / "head", deep_model(), architectures=["LlamaForCausalLMEagle3"], **traits)
    with Generator(make_bundle(tmp_path / "out", target, tmp_path / "head"), threads=1) as generator:
        assert check_head(generator, reference, parents=[-1, 0, -1]) < 1e-3


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"architectures": ["Gemma4DSparkModel"], "markov_rank": 256}, "DSpark for Gemma 4"),
        ({"architectures": ["DFlashDraftModel"], "dflash_config": {"projector_type": "domino"}}, "Domino"),
        ({"architectures": ["DFlash3DraftModel"], "dflash_config": {}}, "dflash3draftmodel"),
        ({"architectures": ["PEagleDraftModel"], "draft_vocab_size": 64}, "P-EAGLE"),
        ({"architectures": ["NewDraftModel"], "draft_vocab_size": 64}, "newdraftmodel"),
        ({"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}, "EAGLE 1 or 2"),
        ({"architectures": ["EagleLlamaForCausalLM"]}, "EAGLE 1 or 2"),
        ({"model_type": "gemma5_assistant"}, "assistant, but for Gemma 4"),
        ({"model_type": "mlp_speculator"}, "MLP speculator"),
        ({"hydra_num_heads": 4}, "Hydra"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_that_we_lack_is_named_from_its_config_alone(target, tmp_path, config, kind):
    (tmp_path / "head").mkdir()
    edit_json(shutil.copy(target / "config.json", tmp_path / "head" / "config.json"), **config)
    with pytest.raises(ForedraftError, match=f"drafters of kind '{kind}' are not implemented"):
        make_bundle(tmp_path / "out", target, tmp_path / "head")
