"""Checkpoints that are refused, and the safety of the destination."""

import errno
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter import atomic_folder
from foredraft.exporter.export import export
from foredraft.exporter.graph.writer import GraphWriter
from foredraft.exporter.quantization import quantize
from foredraft.exporter.refusals import open_checkpoint
from foredraft.exporter.settings import ExportSettings
from support import byte_tokenizer, edit_json, make_bundle, save_checkpoint, tiny_model


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(tmp_path, message, *sources, **settings):
    before = contents(tmp_path)
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", *sources, **settings)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is a recurrent or hybrid"),
        ({"model_type": "lfm2_moe", "conv_L_cache": 3}, "'lfm2_moe' is a recurrent or hybrid"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"]}, "'qwen3_next' is a recurrent or hybrid"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "'t5' is an encoder-decoder"),
        ({"model_type": "gpt_neox"}, "'gpt_neox' is not supported.*llama.*--via optimum"),
        ({"model_type": "own", "auto_map": {"AutoModel": "code.OwnModel"}}, "'own'.*remote code is never run"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"pre-quantized \(gptq\)"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "remote code"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "linear"}, "config.json"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "rope_theta": 1}}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "can't share 3"),
        ({"intermediate_size": 128}, r"gate_proj.weight.*\[160, 64\].*\[128, 64\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "doesn't account for.*model.layers.1"),
        ({"eos_token_id": "end"}, "end tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(checkpoint, tmp_path, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    assert_refused(tmp_path, message, checkpoint)


def config_alone(folder, model_type, architecture, **settings):
    classes = architecture and [architecture]
    transformers.AutoConfig.for_model(model_type, architectures=classes, **settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "architecture", "settings"),
    [
        ("bert", "BertModel", {}),
        ("bert", None, {}),
        ("electra", "ElectraForPreTraining", {}),
        ("mpnet", "MPNetModel", {}),
        ("clip", "CLIPModel", {}),
        ("gemma3_text", "Gemma3TextModel", {"use_bidirectional_attention": True}),
        ("qwen2", "Qwen2ForCausalLM", {"is_causal": False}),
    ],
)
def test_an_encoder_is_refused_by_its_config_and_not_sent_to_optimum(tmp_path, model_type, architecture, settings):
    folder = config_alone(tmp_path / "in", model_type, architecture, **settings)
    assert_refused(tmp_path, r"embedding model.* Choose a causal language model\.$", folder)


@pytest.mark.parametrize(
    ("model_type", "architecture"), [("bloom", "BloomModel"), ("gpt_neox", None), ("mistral", "MistralModel")]
)
def test_a_decoder_saved_as_a_base_class_is_refused_only_if_it_is_pooled(tmp_path, model_type, architecture):
    folder = config_alone(tmp_path / "in", model_type, architecture)
    assert open_checkpoint(str(folder)).model_type == model_type
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))
    assert_refused(tmp_path, "embedding model of sentence-transformers", folder)


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("lm_head.weight", None, "no tensor lm_head.weight.*saved without its head"),
        ("model.norm.weight", np.full(64, np.nan, np.float32), "model.norm.weight.*NaN"),
        ("model.norm.weight", np.ones(64, np.int8), "I8.*pre-quantized"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, np.float32), "q_proj.bias"),
    ],
)
def test_a_bad_tensor_is_named(checkpoint, tmp_path, name, replacement, message):
    tensors = load_file(checkpoint / "model.safetensors") | {name: replacement}
    save_file({key: value for key, value in tensors.items() if value is not None}, checkpoint / "model.safetensors")
    assert_refused(tmp_path, message, checkpoint)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_missing_or_truncated_checkpoint_file(checkpoint, tmp_path, name, fault):
    path = checkpoint / name
    path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:-50])
    assert_refused(tmp_path, name.split(".")[0], checkpoint)


def test_a_missing_shard_is_named(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", tiny_model(), max_shard_size="100KB")
    shard = sorted(checkpoint.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name, checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_windows_editors(checkpoint, checkpoints, tmp_path, encoding):
    for path in checkpoint.glob("*.json"):
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    with Generator(make_bundle(tmp_path / "a", checkpoint)) as edited:
        text = edited.generate("the", max_tokens=9).text
    with Generator(make_bundle(tmp_path / "b", checkpoints[0])) as clean:
        assert text == clean.generate("the", max_tokens=9).text


def test_only_a_draft_with_the_targets_tokenizer_shares_its_ids(checkpoint, tmp_path):
    """Whatever the sizes of their vocabularies."""
    other = save_checkpoint(tmp_path / "other", tiny_model(), byte_tokenizer(reverse=True))
    padded = save_checkpoint(tmp_path / "padded", tiny_model(vocab_size=300))
    for draft, tokenizer in ((other, "draft.tokenizer.json"), (padded, None)):
        manifest = open_bundle(make_bundle(tmp_path / "out", checkpoint, draft, force=True)).manifest
        assert manifest.draft.tokenizer == tokenizer


def test_of_a_draft_with_the_targets_tokenizer_no_other_text_file_is_read(checkpoint, checkpoints, tmp_path):
    edit_json(checkpoint / "generation_config.json", do_sample=True, top_p=7)
    assert open_bundle(make_bundle(tmp_path / "out", checkpoints[0], checkpoint)).manifest.draft


def test_a_draft_may_have_added_tokens_that_the_target_lacks(checkpoint, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<tool>"])
    draft = save_checkpoint(tmp_path / "draft", tiny_model(), tokenizer)
    manifest = open_bundle(make_bundle(tmp_path / "out", checkpoint, draft, draft_precision="int4")).manifest
    assert (manifest.target.precision, manifest.draft.precision) == ("fp32", "int4")


def test_every_end_token_that_the_checkpoint_names_counts(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", eos_token_id=0)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[40, 41])
    edit_json(checkpoint / "tokenizer_config.json", eos_token="<eot>")
    assert open_bundle(make_bundle(tmp_path / "out", checkpoint)).manifest.text.end_tokens == (0, 2, 40, 41)


def test_the_context_is_the_models_or_4096_and_never_more_than_the_models(checkpoint, tmp_path):
    assert_refused(tmp_path, "385 is more than the 384", checkpoint, context=385)
    assert open_bundle(make_bundle(tmp_path / "a", checkpoint)).manifest.target.geometry.context == 384
    edit_json(checkpoint / "config.json", max_position_embeddings=131072)
    assert open_bundle(make_bundle(tmp_path / "b", checkpoint)).manifest.target.geometry.context == 4096


def test_a_pickle_that_cannot_be_read_is_named(checkpoint, tmp_path):
    (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
    assert_refused(tmp_path, r"pickled \(pytorch_model.bin\).*save_pretrained", checkpoint)


def test_a_folder_has_no_revisions(checkpoint, tmp_path):
    assert_refused(tmp_path, "is a folder.*Leave out the revision", checkpoint, revision="v2")
    assert_refused(tmp_path, "is a folder.*Leave out the revision", checkpoint, checkpoint, draft_revision="v2")


def test_the_wrong_kind_of_path(checkpoint, bundle, tmp_path):
    assert_refused(tmp_path, "neither a folder", tmp_path / "nowhere")
    assert_refused(tmp_path, "is a file", checkpoint / "config.json")
    assert_refused(tmp_path, "already a bundle", bundle)


def test_exports_are_reproducible_and_name_no_local_path(checkpoints, bundles, tmp_path):
    again = make_bundle(tmp_path / "out", *checkpoints, precision="int8")
    assert contents(again) == contents(bundles["int8"])
    assert not any(bytes(checkpoints[0].parent) in data for data in contents(again).values())


def test_progress_rises_to_the_end_of_each_stage(checkpoints, tmp_path):
    stages = {}

    @contextmanager
    def progress(stage):
        yield stages.setdefault(stage, []).append

    export(ExportSettings(*map(str, checkpoints)), tmp_path / "out", progress=progress)
    assert list(stages) == ["Target: target, int6", "Draft: draft, int4", "Checksums"]
    assert all(len(shares) > 4 and shares == sorted(shares) and shares[-1] == 1 for shares in stages.values())


def test_int8_weights_cannot_saturate_a_16_bit_sum():
    values, _ = quantize.rotated_int8(np.random.default_rng(0).standard_t(2, (40, 128)).astype(np.float32))
    assert 2 * 255 * np.abs(values.astype(int)).max() <= 2**15 - 1


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", ".hidden"])
def test_a_folder_with_other_files_is_never_replaced(checkpoint, tmp_path, name, force):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(json.dumps({"format": "other", "format_version": 1}))
    assert_refused(tmp_path, f"not part of a bundle, such as {name}", checkpoint, force=force)


def test_a_bundle_is_replaced_only_by_force_and_only_without_other_files(checkpoint, tmp_path):
    (tmp_path / "out").mkdir()
    out = make_bundle(tmp_path / "out", checkpoint, checkpoint)
    assert_refused(tmp_path, "--force", checkpoint)
    (out / "notes.txt").write_text("mine")
    assert_refused(tmp_path, "notes.txt", checkpoint, force=True)
    (out / "notes.txt").unlink()
    make_bundle(out, checkpoint, force=True)
    assert open_bundle(out).manifest.draft is None and not (out / "draft.onnx").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "out"]


def test_destinations_that_cannot_be_a_bundle(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "out").write_text("mine")
    assert_refused(tmp_path, "is a file", checkpoint, force=True)
    with pytest.raises(ForedraftError, match="Cannot write"):
        make_bundle(tmp_path / "out" / "below", checkpoint)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(ForedraftError, match="current folder"):
        make_bundle(Path(), checkpoint)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_full_disk_leaves_everything_as_it_was(checkpoint, tmp_path, monkeypatch, earlier):
    if earlier:
        make_bundle(tmp_path / "out", checkpoint)

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(GraphWriter, "save", full)
    assert_refused(tmp_path, "No space left.*disk space", checkpoint, precision="int8", force=True)


KILLED_EXPORT = """
import os, pathlib, sys
from foredraft.exporter import atomic_folder, export
from foredraft.exporter.settings import ExportSettings

def die(*arguments):
    os._exit(9)  # as abruptly as a kill, on any system

{sabotage}
export.export(ExportSettings(sys.argv[1]), pathlib.Path(sys.argv[2]), force=True)
"""


def kill_export(checkpoint, out, sabotage):
    command = [sys.executable, "-c", KILLED_EXPORT.format(sabotage=sabotage), checkpoint, out]
    assert subprocess.run(command).returncode == 9


@pytest.mark.matrix(quick="True")
@pytest.mark.parametrize("earlier", [False, True])
def test_a_killed_export_leaves_no_false_bundle_and_the_next_one_tidies_up(checkpoint, tmp_path, earlier):
    out = tmp_path / "out"
    before = contents(make_bundle(out, checkpoint)) if earlier else {}
    kill_export(checkpoint, out, "export.record_file = die")
    assert contents(out) == before and out.exists() == earlier
    assert list(tmp_path.rglob("manifest.json")) == ([out / "manifest.json"] if earlier else [])
    make_bundle(out, checkpoint, force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "out"]


@pytest.mark.slow
def test_without_an_atomic_swap_a_kill_between_the_renames_is_undone(checkpoint, tmp_path, monkeypatch):
    out = make_bundle(tmp_path / "out", checkpoint)
    before = contents(out)
    sabotage = (
        "atomic_folder._exchange = lambda *paths: False\n"
        "pathlib.Path.rename = lambda self, to: die() if self.name == 'new' else os.rename(self, to)"
    )
    kill_export(checkpoint, out, sabotage)
    with pytest.raises(ForedraftError, match="already holds a bundle"):
        make_bundle(out, checkpoint)
    assert contents(out) == before
    monkeypatch.setattr(atomic_folder, "_exchange", lambda *paths: False)
    assert open_bundle(make_bundle(out, checkpoint, precision="int4", force=True)).manifest.target.precision == "int4"


def test_a_second_export_to_the_same_place_leaves_the_first_alone(checkpoint, tmp_path):
    with atomic_folder.staged(tmp_path / "out", force=False) as folder:
        (folder / "first").write_text("under way")
        with pytest.raises(ForedraftError, match="Another export"):
            make_bundle(tmp_path / "out", checkpoint)
    assert contents(tmp_path / "out") == {"first": b"under way"}
