"""The head that a Qwen3.5 checkpoint holds, against transformers' `MtpModel`."""

import shutil

import pytest

from families import from_config, tiny_config
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.settings import ExportSettings
from foredraft.exporter.tune.candidates import plan_candidates
from heads import check_head, with_mtp
from support import edit_json, invoke, make_bundle, reference_tokens, save_checkpoint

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


@pytest.mark.matrix(quick="cuda")
@pytest.mark.parametrize("backend", ["cuda", "webgpu", "tensorrt"])
def test_it_drafts_on_a_gpu(request, with_head, tmp_path, backend):
    world = request.getfixturevalue({"cuda": "stand_in_cuda", "webgpu": "software_webgpu"}.get(backend, "stand_in"))
    bundle = make_bundle(tmp_path / "out", with_head[0], backend=backend)
    if backend == "tensorrt":
        world()
        build_engines(bundle)
    with Generator(bundle) as generator:
        assert check_head(generator, with_head[1], steps=3) < 1e-3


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
