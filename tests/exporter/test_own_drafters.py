"""The drafters that models ship with, against their references: Qwen's MTP head, Gemma's assistant, DFlash 2."""

import shutil

import pytest
import transformers

from families import from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.families import read_family
from foredraft.exporter.heads.assistant import Assistant
from foredraft.exporter.heads.base import TargetSpec
from foredraft.exporter.settings import ExportSettings
from foredraft.exporter.tune.candidates import plan_candidates
from heads import VARIANTS, assistant, check_head, deep_model, with_mtp
from support import backends_of, edit_json, invoke, make_bundle, reference_tokens, save_checkpoint, together

PROMPT = list(range(3, 12))


def target(family):
    """transformers takes the head's kind of norm from the last layer, which in every release attends."""
    return from_config(tiny_config(family, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]))


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp") / "checkpoint"
    return folder, with_mtp(folder, target("qwen3_5_text"))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_it_drafts_with_no_flag_as_transformers_does(tmp_path, family):
    model = target(family)
    reference = with_mtp(tmp_path / "in", model, prefix="model.language_model.")
    edit_json(
        tmp_path / "in" / "config.json", model_type=family.removesuffix("_text"), text_config=model.config.to_dict()
    )
    result = invoke("export", tmp_path / "in", "--precision", "fp32", "-o", tmp_path / "out")
    assert "holds an MTP head" in result.stderr and open_bundle(tmp_path / "out").manifest.head.kind == "mtp"
    with Generator(tmp_path / "out", threads=1) as generator:
        assert check_head(generator, reference, steps=3) < 1e-3
        answer = generator.generate(PROMPT, max_tokens=12, speculate="head", draft_tokens=2)
    assert answer.token_ids == reference_tokens(model, PROMPT, 12) and answer.stats.drafted


@pytest.mark.matrix(quick="gemma4_text-{}|unified.*False", ci="gemma4_text")
@pytest.mark.parametrize("settings", [{}, {"use_ordered_embeddings": False, "tie_word_embeddings": False}], ids=str)
@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_an_assistant_drafts_as_transformers_does(tmp_path, family, settings):
    model = tiny_family(family)
    reference = assistant(tmp_path / "head", model, **settings)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), tmp_path / "head")
    with Generator(bundle, threads=1) as generator:
        assert check_head(generator, reference, steps=3) < 1e-3
        answer = generator.generate(PROMPT, max_tokens=12, speculate="head", draft_tokens=3)
    assert answer.token_ids == reference_tokens(model, PROMPT, 12) and answer.stats.drafted


@pytest.mark.parametrize("kind", ["gemma4_assistant", "gemma4_unified_assistant"])
def test_an_assistants_omitted_settings_have_transformers_defaults(kind):
    text = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    theirs = transformers.AutoConfig.for_model(kind, text_config=dict(text))
    ours = Assistant("head", {"model_type": kind, "text_config": text}, read_family({"model_type": "llama"}).shape)
    assert ours.target_spec == TargetSpec(theirs.backbone_hidden_size, theirs.text_config.vocab_size)
    assert ours._family.config.sliding_window == theirs.text_config.sliding_window


def test_an_assistant_for_another_target_is_refused(checkpoints, tmp_path):
    assistant(tmp_path / "head", tiny_family("gemma4_text"))
    with pytest.raises(ForedraftError, match=r"keys and values of a Gemma 4.*Name the target"):
        make_bundle(tmp_path / "out", checkpoints[0], tmp_path / "head")


def checkpoints_with(kind, folder):
    """The target's folder, the draft's and the reference."""
    if kind == "mtp":
        return folder / "in", None, with_mtp(folder / "in", target("qwen3_5_text"))
    model, make = (tiny_family("gemma4_text"), assistant) if kind == "assistant" else (deep_model(), VARIANTS[kind])
    return save_checkpoint(folder / "in", model), folder / "head", make(folder / "head", model)


@pytest.mark.matrix(quick="cuda", ci="webgpu|mtp")
@pytest.mark.parametrize("backend", ["cuda", "webgpu", "tensorrt"])
@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash, second"])
def test_each_drafts_on_a_gpu(request, tmp_path, backend, kind):
    world = request.getfixturevalue({"cuda": "stand_in_cuda", "webgpu": "software_webgpu"}.get(backend, "stand_in"))
    checkpoint, draft, reference = checkpoints_with(kind, tmp_path)
    bundle = make_bundle(tmp_path / "out", checkpoint, draft, backend=backend)
    if backend == "tensorrt":
        world()
        build_engines(bundle)
    with Generator(bundle) as generator:
        assert check_head(generator, reference, steps=3) < 1e-3
        assert not any(backend.last_pass().fallback for backend in backends_of(generator))


@pytest.mark.matrix(quick="int6")
@pytest.mark.parametrize("kind", ["mtp", "assistant", "dflash, second"])
@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
def test_each_leaves_a_quantized_targets_bits_alone(tmp_path, kind, precision):
    checkpoint, draft, _ = checkpoints_with(kind, tmp_path)
    options = {"max_tokens": 16, "logprobs": 1, "temperature": 0.8, "seed": 1}
    with Generator(make_bundle(tmp_path / "out", checkpoint, draft, precision), threads=1) as generator:
        plain = generator.generate(PROMPT, speculate="off", **options).logprobs
        results = together(generator, [(PROMPT, options | {"speculate": "head", "draft_tokens": n}) for n in (1, 3)])
    assert [result.logprobs for result in results] == [plain] * 2 and all(result.stats.drafted for result in results)


def test_another_draft_or_none_takes_its_place(with_head, tmp_path):
    plain = save_checkpoint(tmp_path / "plain", target("qwen3_5_text"))
    assert open_bundle(make_bundle(tmp_path / "none", with_head[0], "none")).manifest.draft is None
    assert open_bundle(make_bundle(tmp_path / "other", with_head[0], plain)).manifest.draft.family == "qwen3_5_text"
    named = make_bundle(tmp_path / "named", with_head[0], "mtp", draft_precision="int8")
    assert (open_bundle(named).manifest.draft.precision, open_bundle(named).manifest.head.kind) == ("int8", "mtp")


def test_a_fine_tune_that_dropped_the_head_has_no_draft(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", target("qwen3_5_text"))
    edit_json(checkpoint / "config.json", mtp_num_hidden_layers=1)
    assert open_bundle(make_bundle(tmp_path / "out", checkpoint)).manifest.draft is None
    with pytest.raises(ForedraftError, match="holds no MTP head"):
        make_bundle(tmp_path / "asked", checkpoint, "mtp")


def test_a_checkpoint_in_a_folder_called_none_is_still_a_draft(checkpoints, tmp_path, monkeypatch):
    shutil.copytree(checkpoints[1], tmp_path / "none")
    monkeypatch.chdir(tmp_path)
    assert open_bundle(make_bundle(tmp_path / "out", checkpoints[0], "none")).manifest.draft.source == "none"


def test_tune_tries_it_beside_the_drafts_that_are_named(with_head, checkpoints):
    planned = plan_candidates(ExportSettings(str(with_head[0])), [str(checkpoints[1])], ["int8"])
    assert [settings.draft for settings in planned] == ["none", str(checkpoints[1]), "mtp"]


def test_tune_needs_no_draft_but_that(with_head, checkpoints):
    assert [each.draft for each in plan_candidates(ExportSettings(str(with_head[0])), [], ["int8"])] == ["none", "mtp"]
    with pytest.raises(ForedraftError, match=r"nothing to compare\. Name a `--draft`"):
        plan_candidates(ExportSettings(str(checkpoints[0])), [], [])
