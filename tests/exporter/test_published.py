"""Checkpoints as they are published: tokenizer configs, generation configs and weight layouts, against transformers."""

import copy
import hashlib
import json
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.checkpoint.tokenizer_files import gather_text_files
from foredraft.exporter.export import open_models
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.diagnostics.verify import distribution
from support import (
    assert_matches,
    byte_tokenizer,
    edit_json,
    invoke,
    make_bundle,
    reference_tokens,
    save_checkpoint,
    tiny_model,
)

TEXTS = ["a b", " a", "<s>a</s>b <new> a<turn>b", "a <eot> b<pad>", "b  <turn> a\n<extra>"]
PROMPT = list(range(40, 70))


def sentencepiece():
    """As Llama 2's file: the normalizer puts a space mark before every piece of text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a", "▁b"]
    model = models.BPE(
        {p: n for n, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], fuse_unk=True, byte_fallback=True
    )
    inner = tokenizers.Tokenizer(model)
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return inner


def split_first():
    """As Qwen's file, where the byte-level step is one of a sequence."""
    inner = byte_tokenizer()
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), inner.pre_tokenizer])
    return inner


def listed(**tokens):
    return {"added_tokens_decoder": {index[1:]: token for index, token in tokens.items()}}


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>", "unk_token": "</s>"}
TOKENIZERS = {
    "listed tokens": (
        byte_tokenizer,
        listed(_266={"content": "<turn>", "special": True}, _265={"content": "<new>"}),
        {},
    ),
    "a listed token strips": (byte_tokenizer, listed(_2={"content": "<eot>", "lstrip": True, "rstrip": True}), {}),
    "named tokens": (
        byte_tokenizer,
        {"eos_token": "<turn>", "pad_token": {"__type": "AddedToken", "content": "<pad>"}},
        {},
    ),
    "additional tokens": (byte_tokenizer, {"additional_special_tokens": ["<turn>", "<extra>"]}, {}),
    "extra tokens by name": (byte_tokenizer, {"extra_special_tokens": {"turn_token": "<turn>"}}, {}),
    "older files": (
        byte_tokenizer,
        {"eos_token": "</s>"},
        {"added_tokens.json": {"<new>": 265, "<turn>": 266}, "special_tokens_map.json": {"eos_token": "<turn>"}},
    ),
    "split special tokens": (byte_tokenizer, {"split_special_tokens": True}, {}),
    "bos is the file's to add": (byte_tokenizer, {"add_bos_token": False, "add_eos_token": True}, {}),
    "byte-level prefix": (byte_tokenizer, GPT2 | {"add_prefix_space": True}, {}),
    "a prefix in a sequence": (split_first, GPT2 | {"add_prefix_space": True}, {}),
    "a prefix that the class ignores": (byte_tokenizer, {"add_prefix_space": True}, {}),
    "llama": (sentencepiece, LLAMA, {}),
    "llama, legacy": (sentencepiece, LLAMA | {"legacy": True}, {}),
    "llama, no prefix": (sentencepiece, LLAMA | {"legacy": False, "add_prefix_space": False}, {}),
    "llama's class on bytes": (byte_tokenizer, LLAMA, {}),
    "mistral keeps its file": (sentencepiece, LLAMA | {"legacy": False}, {"config.json": {"model_type": "mistral"}}),
}


@pytest.mark.parametrize("variant", TOKENIZERS)
def test_the_tokenizer_is_transformers(checkpoint, variant):
    make, config, files = TOKENIZERS[variant]
    make().save(str(checkpoint / "tokenizer.json"))
    edit_json(checkpoint / "tokenizer_config.json", **config)
    for name, content in files.items():
        (checkpoint / name).write_text(json.dumps(content))
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ours = gather_text_files(Checkpoint(str(checkpoint)))
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.tokenizer.encode(text, add_special_tokens=False) == ids, text
        assert ours.tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.tokenizer.encode("a", add_special_tokens=True) == theirs.encode("a")
    assert ours.settings.special_tokens.get("eos_token") == theirs.eos_token


def test_a_tokenizer_that_no_config_changes_is_copied_as_it_is(checkpoints, bundles):
    assert (bundles["fp32"] / "tokenizer.json").read_text() == (checkpoints[0] / "tokenizer.json").read_text()


def generation_configs(plain):
    """Each changes the `plain` tokens."""
    return {
        "penalty": {"repetition_penalty": 1.5},
        "length": {"max_new_tokens": 7},
        "total length": {"max_length": len(PROMPT) + 5},
        "suppressed": {"suppress_tokens": plain[:6:2], "begin_suppress_tokens": plain[1:30]},
        "bad words": {"bad_words_ids": [[PROMPT[-1], plain[0], plain[1]], plain[5:7]]},
        "no repeats": {"no_repeat_ngram_size": 1},
        "no repeated pairs": {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(9, 272))},
        "least new tokens": {"eos_token_id": plain[2], "min_new_tokens": 9},
        "least length": {"eos_token_id": plain[2], "min_length": len(PROMPT) + 3},
    }


@pytest.mark.matrix(quick="penalty|pairs")
@pytest.mark.parametrize("variant", generation_configs([0] * 30))
def test_generation_defaults_apply_as_in_transformers_with_and_without_drafts(model, checkpoints, checkpoint, variant):
    plain = reference_tokens(model, PROMPT, 40)
    edit_json(
        checkpoint / "generation_config.json",
        **{"max_new_tokens": None if "total" in variant else 40} | generation_configs(plain)[variant],
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    expected = theirs.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    assert expected not in (plain, plain[:3])
    bundle = make_bundle(checkpoint.parent / "out", checkpoint, checkpoints[1])
    with Generator(bundle, threads=1) as generator:
        for options in ({"speculate": "off"}, {"draft_tokens": 4}, {"speculate": "lookup"}):
            assert generator.generate(PROMPT, **options).token_ids == expected
        sampled = [generator.generate(PROMPT, temperature=1, seed=2, draft_tokens=n).token_ids for n in (0, 3)]
        assert sampled[0] == sampled[1]
        if variant == "penalty":
            assert generator.generate(PROMPT, repetition_penalty=1).token_ids == plain


def test_stop_strings_and_the_default_top_k(checkpoint, generator, tmp_path):
    text = generator.generate("the", max_tokens=30).text
    stop = next(letter for letter in text[4:] if letter.isalnum())
    edit_json(checkpoint / "generation_config.json", stop_strings=stop, do_sample=True, max_length=384)
    with Generator(make_bundle(tmp_path / "out", checkpoint)) as stopping:
        assert stopping.generate("the", temperature=0).text == text.partition(stop)[0]
        assert stopping.generate("the", temperature=0, stop=[], max_tokens=30).text == text
    assert invoke("run", tmp_path / "out", "the", "--raw", "--temperature", 0).stdout == text.partition(stop)[0] + "\n"
    shown = invoke("inspect", tmp_path / "out").stdout
    assert "top_k 50" in shown and f"Other defaults: stop ({stop!r},)\n" in shown


@pytest.mark.slow
def test_a_bundle_with_every_default_passes_verify(checkpoint, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(distribution, "SAMPLES", 600)
    defaults = {"repetition_penalty": 3.0, "stop_strings": list("abcdefgh"), "max_new_tokens": 1, "do_sample": True}
    edit_json(checkpoint / "generation_config.json", **defaults, suppress_tokens=list(range(100, 200)))
    invoke("verify", make_bundle(tmp_path / "out", checkpoint, checkpoints[1]))


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"sequence_bias": [[[5], 1.0]]}, {"typical_p": 0.5}], ids=str)
def test_a_default_that_is_not_implemented_is_refused_by_name_unless_ignored(checkpoint, tmp_path, setting):
    (checkpoint / "generation_config.json").unlink()  # so that config.json is read for them
    edit_json(checkpoint / "config.json", do_sample=True, **setting)
    said = invoke("export", checkpoint, "-o", tmp_path / "out", status=1).stderr
    assert f"{min(setting)}=" in said and "--ignore-generation-config" in said
    invoke("export", checkpoint, "-o", tmp_path / "out", "--ignore-generation-config")
    assert open_bundle(tmp_path / "out").manifest.text.sampling.temperature == 0


def pickled_in_shards(tensors, folder):
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))


def views_of_one_storage(tensors, folder):
    parts = torch.cat([tensor.flatten() for tensor in tensors.values()]).split([t.numel() for t in tensors.values()])
    views = {name: part.view(tensors[name].shape) for name, part in zip(tensors, parts, strict=True)}
    torch.save(views, folder / "pytorch_model.bin")


def named_by_the_config(tensors, folder):
    save_file(tensors, folder / "weights.safetensors")
    edit_json(folder / "config.json", transformers_weights="weights.safetensors")


def renamed(change):
    return lambda tensors, folder: save_file({change(k): v for k, v in tensors.items()}, folder / "model.safetensors")


def with_buffers(tensors, folder):
    buffers = {f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(8) for name in ("inv_freq", "cos_cached")}
    save_file(tensors | buffers | {"v_head.summary.weight": torch.ones(1, 64)}, folder / "model.safetensors")


LAYOUTS = {
    "pickled": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "pickled before torch 1.6": lambda tensors, folder: torch.save(
        tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
    "pickled in shards": pickled_in_shards,
    "views of one storage": views_of_one_storage,
    "named by the config": named_by_the_config,
    "float64": lambda tensors, folder: save_file(
        {k: v.double() for k, v in tensors.items()}, folder / "model.safetensors"
    ),
    "the head alone, of a tie": renamed(lambda name: name.replace("model.embed_tokens", "lm_head")),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "compiled": renamed(lambda name: f"_orig_mod.{name}"),
    "buffers and another head": with_buffers,
}


@pytest.mark.matrix(quick="shards|alone")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_export_however_they_were_saved(tmp_path, layout):
    folder = save_checkpoint(tmp_path / "checkpoint", model := tiny_model(tie_word_embeddings=True))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    LAYOUTS[layout](tensors, folder)
    assert_matches(folder, model)


def test_a_pointer_and_a_shard_outside_the_folder_are_named(checkpoint, tmp_path):
    (checkpoint / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ForedraftError, match=r"model\.safetensors is a Git LFS pointer.*git lfs pull"):
        make_bundle(tmp_path / "out", checkpoint)
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(ForedraftError, match=r"index\.json names '\.\./model\.safetensors', which is no file in"):
        make_bundle(tmp_path / "out", checkpoint)


def places(value):
    """Each container within `value`, with each of its keys."""
    for key in list(value)[:40] if isinstance(value, dict) else range(min(len(value), 3)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.matrix(quick="generation")
@pytest.mark.parametrize(
    "name",
    ["config", "generation_config", "tokenizer_config", "special_tokens_map", "tokenizer", "model.safetensors.index"],
)
def test_json_that_is_malformed_in_any_way_gets_one_message_that_names_the_file(model, tmp_path, name):
    folder = save_checkpoint(tmp_path / "checkpoint", model, max_shard_size="200KB")
    edit_json(
        folder / "generation_config.json",
        do_sample=True,
        top_k=5,
        bad_words_ids=[[4]],
        stop_strings=["a"],
        eos_token_id=1,
    )
    edit_json(folder / "tokenizer_config.json", **listed(_265={"content": "<new>"}), additional_special_tokens=["<b>"])
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}, "pad_token": "<s>"}')
    path = folder / f"{name}.json"
    intact, chance = json.loads(path.read_text()), random.Random(0)
    texts = ["", "[]", "null", "{", "[" * 100_000, '{"a": "\\ud800"}', '{"a": ' + "9" * 5000 + "}"]
    for _ in range(60):
        container, key = chance.choice(list(places(damaged := copy.deepcopy(intact))))
        container[key] = chance.choice([None, True, -1, 0, 2**70, 1e999, "", "x", "\0", [], [[]], ["x"], {}, {"a": []}])
        texts.append(json.dumps(damaged))
    refused = 0
    for text in texts:
        path.write_text(text)
        try:
            make_bundle(tmp_path / "out", folder, force=True)
        except ForedraftError as error:
            refused += 1
            is_another_model = name == "config" and "Cannot export" in str(error)
            assert path.name in str(error) or is_another_model or "has no x" in str(error), text[:2000]
    assert refused > 15


def test_the_manifest_and_inspect_give_each_folders_digest_and_the_label(checkpoint, checkpoints, tmp_path):
    invoke("export", checkpoint, "--draft", checkpoints[1], "--label", "výroba 7", "-o", tmp_path / "out")
    listing = "".join(f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.name}\n" for p in sorted(checkpoint.iterdir()))
    digest = f"sha256:{hashlib.sha256(listing.encode()).hexdigest()}"
    manifest = open_bundle(tmp_path / "out").manifest
    assert (
        manifest.label == "výroba 7" and manifest.origins["target"].digest == digest != manifest.origins["draft"].digest
    )
    shown = invoke("inspect", tmp_path / "out").stdout
    assert "Label: výroba 7" in shown and f"The target: checkpoint, digest {digest}" in shown
    assert "printable" in invoke("export", checkpoint, "--label", "a\x1b", "-o", tmp_path / "bad", status=1).stderr


@pytest.mark.parametrize(
    ("backend", "is_advised"), [("cpu", True), ("cuda", True), ("tensorrt", False), ("tensorrt-legacy", False)]
)
def test_optimum_is_advised_only_where_it_can_work(checkpoint, backend, is_advised):
    edit_json(checkpoint / "config.json", model_type="gpt_neox")
    with pytest.raises(ForedraftError, match=r"'gpt_neox' is not supported") as refusal:
        open_models(ExportSettings(str(checkpoint), backend=backend))
    assert ("--via optimum" in str(refusal.value)) == is_advised


def test_no_control_character_from_a_checkpoint_reaches_the_terminal(checkpoint, tmp_path):
    escape = "\x1b]0;title\x07\x9b2J"
    folder = shutil.move(checkpoint, tmp_path / f"model{escape}")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('" + escape + "') }}")
    shown = invoke("export", folder, "-o", tmp_path / "out", color=True).output
    shown += invoke("run", tmp_path / "out", "Hello", status=1, color=True).output
    shown += invoke("chat", folder, input="Hello\n", status=1, color=True).output
    shown += invoke("inspect", tmp_path / "out", color=True).output
    shown += invoke("inspect", tmp_path / "out", "--json", color=True).output
    assert shown.count("title") >= 6 and not {"\x1b", "\x07", "\x9b"} & set(shown)
