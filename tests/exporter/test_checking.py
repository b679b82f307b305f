"""Export holds a target to its reference values, on models with the traits that ruin a narrow type."""

import numpy as np
import pytest
import torch

from families import EACH_KIND, SETTINGS, from_config, tiny_config
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.bundle.reference import read_reference
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.checking import check, pieces
from foredraft.exporter.dialects.cpu.dialect import CpuDialect
from foredraft.exporter.export import export
from foredraft.exporter.layers import float16_fit
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from support import VOCABULARY, invoke, make_bundle, reference_logits, save_checkpoint, tiny_model, together

IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=380).tolist()


def with_trait(trait, head_size=64):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    settings = {"head_dim": head_size, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.08}
    family = {"key norm": "qwen3", "no rope": "smollm3"}.get(trait, "llama")
    settings |= {"no_rope_layers": [0, 0], "use_sliding_window": False} if trait == "no rope" else {}
    model = from_config(tiny_config(family, attention_bias=True, rope_parameters=rope, **settings)).requires_grad_(
        False
    )
    attention = model.model.layers[0].self_attn
    slow = [head_size // 2 - 1, head_size - 1]
    if trait in ("key bias", "no rope", "key norm"):
        attention.k_proj.bias[slow], attention.q_proj.bias[slow] = 400.0, 100.0
        attention.k_proj.weight[slow] *= 0.02
        if trait == "key norm":
            attention.k_norm.weight *= 70
            attention.q_norm.weight *= 10
    elif trait == "value bias":
        attention.o_proj.bias -= attention.o_proj.weight.sum(1) * 1000
        attention.v_proj.bias += 1000
    elif trait == "one tiny value channel":
        attention.v_proj.weight[:20] *= 1e-9
        attention.v_proj.bias[:20] = 0
        attention.o_proj.weight[:, :20] *= 1e9
    else:
        first, second = (
            (attention.v_proj, attention.o_proj) if "values" in trait else (attention.k_proj, attention.q_proj)
        )
        factor = 1e-9 if "tiny" in trait else 1e6
        first.weight *= factor
        first.bias *= factor
        second.weight /= factor
        second.bias /= 1 if "values" in trait else factor
    return model


def error_of(bundle, model, backend=None):
    with Generator(bundle, backend, threads=1) as generator:
        found, expected = generator.logits(IDS), reference_logits(model, IDS)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def exported(folder, model, **settings):
    """The bundle, and export's notes. `verify` must pass it."""
    notes = []
    export(
        ExportSettings(str(save_checkpoint(folder / "in", model)), **settings), folder / "out", announce=notes.append
    )
    if open_bundle(folder / "out").manifest.target.precision != "bf16":
        assert verify_bundle(folder / "out", "cpu", 1, quick=True).passed
    return folder / "out", " ".join(notes)


TRAITS = ["key bias", "no rope", "key norm", "value bias", "tiny values", "huge values", "tiny keys", "huge keys"]


@pytest.mark.parametrize(("trait", "head_size"), [*((trait, 64) for trait in TRAITS), ("key bias", 40)])
def test_the_kernels_are_as_accurate_as_the_standard_operators(tmp_path, monkeypatch, trait, head_size):
    model = with_trait(trait, head_size)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "int6")
    on_kernels = error_of(bundle, model)
    with Generator(bundle, threads=1) as generator:
        calls = [(IDS[:count], {"max_tokens": 9, "logprobs": 1}) for count in (5, 70)]
        alone = [generator.generate(ids, speculate="off", cache_salt="a", **options).logprobs for ids, options in calls]
        drafted = together(
            generator, [(ids, given | {"speculate": "recycle", "draft_tokens": 5}) for ids, given in calls]
        )
        assert [result.logprobs for result in drafted] == alone
    monkeypatch.setenv("FOREDRAFT_KERNELS", "off")
    assert on_kernels < min(1.2 * error_of(bundle, model), 0.15)


@pytest.mark.matrix(quick="webgpu-key bias|tensorrt-key bias")
@pytest.mark.parametrize("trait", [trait for trait in TRAITS if trait != "key norm"])
@pytest.mark.parametrize("backend", ["webgpu", "tensorrt", "tensorrt-legacy"])
def test_a_gpus_float16_is_accurate_too(tmp_path, request, backend, trait):
    """WebGPU's software adapter really computes in float16. The CPU runs the others, with a float16 KV cache."""
    if backend == "webgpu":
        request.getfixturevalue("software_webgpu")
    model = with_trait(trait)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "fp16", backend=backend)
    assert error_of(bundle, model, backend if backend == "webgpu" else "cpu") < 0.01


@pytest.mark.slow
def test_tensorrt_compiles_a_layer_with_centred_keys(rtx, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", with_trait("key bias"))
    bundle = make_bundle(tmp_path / "out", checkpoint, None, "fp16", backend="tensorrt")
    assert {outcome.record.form for outcome in build_engines(bundle, [89])} == {"in-place", "read-only"}


def test_a_draft_is_fitted_too(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", with_trait("key bias"))
    with Generator(
        make_bundle(tmp_path / "out", checkpoint, checkpoint, draft_precision="int8"), threads=1
    ) as generator:
        stats = generator.generate(IDS[:40], max_tokens=60, draft_tokens=1).stats
    assert stats.accepted > 0.7 * stats.drafted


def test_keys_that_float16_would_harm_keep_a_float32_cache(tmp_path, monkeypatch, caplog):
    """Although the bundle would be within its limits on the kernels too."""
    monkeypatch.setattr(float16_fit, "key_centre", lambda *arguments: None)  # as if no centre could be found
    bundle, notes = exported(tmp_path, with_trait("key bias"))
    assert "need float32" in notes and "it again" not in notes and not list(bundle.glob("*kernels*"))
    assert "keys or values need float32" in invoke("inspect", bundle).stdout and not caplog.records


@pytest.mark.parametrize(("backend", "expected"), [("cpu", "fp32"), ("cuda", "bf16"), ("webgpu", "fp32")])
def test_what_cannot_be_fitted_gets_a_finer_precision(tmp_path, backend, expected):
    bundle, notes = exported(tmp_path, with_trait("one tiny value channel"), backend=backend)
    assert open_bundle(bundle).manifest.target.precision == expected and f"again, in {expected}" in notes


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_layers_that_are_to_blame_are_the_first_to_stay_in_floats(tmp_path, backend):
    model = tiny_model(num_hidden_layers=3, initializer_range=0.08)
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 300
    attention.o_proj.weight.data *= 4
    model.lm_head.weight.data *= 3
    bundle, notes = exported(tmp_path, model, backend=backend, precision="int6" if backend == "cpu" else "int4")
    assert "of 1 of 3 layers in floats" in notes and notes.count("it again") == 1
    if backend == "cpu":
        assert verify_bundle(bundle, threads=1).passed and open_bundle(bundle).manifest.target.has_kernels


@pytest.mark.parametrize(("backend", "expected"), [("cuda", "bf16"), ("tensorrt", "fp16")])
def test_massive_activations_get_more_range_where_the_residual_stream_is_float16(tmp_path, backend, expected):
    model = tiny_model(mlp_bias=True, attention_bias=True)
    first = model.model.layers[0]
    first.self_attn.o_proj.bias.data[0] = first.mlp.down_proj.bias.data[0] = 6e4
    bundle, notes = exported(tmp_path, model, backend=backend, precision="fp16")
    assert open_bundle(bundle).manifest.target.precision == expected
    assert ("activations reach 1.2e+05" in notes and "was not checked" in notes) == (expected == "bf16")


def test_a_graph_that_is_wrong_in_every_precision_is_refused(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuDialect, "_mlp", lambda self, x, block: x)
    said = invoke("export", checkpoint, "-o", tmp_path / "out", status=1).stderr
    assert "is wrong in fp32" in said and "No precision is finer" in said and not (tmp_path / "out").exists()


def test_a_model_that_overflows_float32_is_refused(tmp_path):
    model = tiny_model()
    model.model.norm.weight.data = torch.full((64,), 3e38)
    with pytest.raises(ForedraftError, match="overflows on plain text even in float32"):
        exported(tmp_path, model)


@pytest.mark.matrix(quick="cpu-gemma4|cuda-qwen3_5_moe|tensorrt-lfm2")
@pytest.mark.parametrize("family", [family for family in SETTINGS if family in EACH_KIND])
@pytest.mark.parametrize(("precision", "backend"), [("int6", "cpu"), ("int8", "cuda"), ("fp16", "tensorrt")])
def test_a_layer_at_a_time_the_check_finds_what_verify_does(family_bundles, monkeypatch, family, precision, backend):
    bundle, opened, open_session = (
        open_bundle(family_bundles(family, backend, precision, False)),
        [],
        pieces.open_session,
    )
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 0)
    monkeypatch.setattr(
        pieces, "open_session", lambda *given, **named: opened.append(1) or open_session(*given, **named)
    )
    graph = bundle.manifest.target
    found = check._compare(bundle.folder, graph.on_kernels() if graph.has_kernels else graph, read_reference(bundle))
    whole = verify_bundle(bundle.folder, "cpu", 1, quick=True).checks[-1].figures
    assert found.mean_kl == pytest.approx(whole["mean_kl"], abs=0 if backend == "cpu" else 1e-4) and len(opened) > 3
