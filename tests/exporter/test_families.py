"""Every native family against transformers, on tiny random weights that transformers saved."""

import json
from contextlib import closing

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

from families import (
    EACH_KIND,
    GRANITE_EXPERTS,
    NEWER_KINDS,
    SETTINGS,
    WINDOW,
    family_cases,
    from_config,
    tiny_config,
    tiny_family,
)
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.ort.gpu_backend import OrtGpuBackend
from foredraft.exporter.families import FAMILIES, read_family
from support import (
    BOUNDS,
    FP16,
    VOCABULARY,
    assert_matches,
    assert_right,
    check_tree_passes,
    edit_json,
    invoke,
    make_bundle,
    open_target,
    reference_logits,
    reference_tokens,
    rounded,
    run_pass,
    save_checkpoint,
    together,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
GPU_DIALECTS = ["tensorrt", "tensorrt-legacy", "cuda"]
every_family = pytest.mark.parametrize("family", FAMILIES)


def worst_difference(backend, model, tie):
    """Over a prefill past the window, trees, single steps, and a chain that is deeper than the window."""
    random = np.random.default_rng(3)
    trees = check_tree_passes(backend, model, random, nodes=WINDOW + 4, rounds=2, tie=tie, prompt=58)
    steps = check_tree_passes(backend, model, random, nodes=1, rounds=6, tie=tie, prompt=WINDOW - 3)
    scores = run_pass(backend, 0, IDS[:40], range(-1, 39), 40)
    chain = np.abs([scores.logits(row) for row in range(40)] - reference_logits(model, IDS[:40])).max()
    return max(trees, steps, chain)


def test_every_family_has_a_tiny_model():
    assert SETTINGS.keys() == FAMILIES.keys()


@pytest.mark.matrix(quick=f"^cpu-|^cuda-({EACH_KIND})")
@every_family
@pytest.mark.parametrize("backend", ["cpu", *GPU_DIALECTS])
def test_prefill_steps_and_trees_match_transformers(family_bundles, family, backend):
    with closing(open_target(family_bundles(family, backend))) as target:
        assert worst_difference(target, tiny_family(family), tie=1e-3) < 1e-3


def check_a_reused_prefix_and_a_batch(bundle, model):
    options = {"max_tokens": 5, "logprobs": 0, "temperature": 0, "speculate": "recycle", "draft_tokens": 2}
    with Generator(bundle, "cpu", threads=1, max_batch=2) as generator:
        first = generator.generate(IDS[:70], **options)
        prompts = [IDS[:70] + first.token_ids + IDS[70:80], IDS[100:]]
        results = together(generator, [(prompt, options) for prompt in prompts])
    assert results[0].stats.reused_tokens >= 74
    for prompt, result in zip([IDS[:70], *prompts], [first, *results], strict=True):
        assert_right(model, prompt, result)


@pytest.mark.matrix(quick="qwen3_5_moe")
@every_family
def test_a_reused_prefix_and_a_batch_match_transformers(family_bundles, family):
    check_a_reused_prefix_and_a_batch(family_bundles(family), tiny_family(family))


@pytest.mark.matrix(quick="gemma3_text-int4", ci="int4|llama|moe_text")
@pytest.mark.parametrize(("family", "precision"), family_cases(["int4"], ["fp16"], ["int8"]))
@pytest.mark.parametrize("backend", GPU_DIALECTS)
def test_a_gpus_narrow_precisions_match_transformers_with_the_same_weights(family_bundles, family, backend, precision):
    with closing(open_target(family_bundles(family, backend, precision, ties=False))) as target:
        assert worst_difference(target, rounded(tiny_family(family, ties=False), backend, precision), tie=FP16) < FP16


@pytest.mark.matrix(ci="fp16|llama|moe_text-int4")
@pytest.mark.parametrize(("family", "precision"), family_cases(["fp16"], ["fp32"], ["int8"], ["int4"]))
def test_webgpu_matches_transformers(software_webgpu, family_bundles, family, precision):
    ties, bound = precision == "fp32", BOUNDS[precision]
    bundle, model = family_bundles(family, "webgpu", precision, ties), tiny_family(family, ties)
    with closing(OrtGpuBackend(bundle, open_bundle(bundle).manifest.target, "webgpu")) as target:
        assert worst_difference(target, rounded(model, "webgpu", precision), tie=bound) < bound


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize(("family", "precision", "bound"), family_cases(("int6", 0.03), ("int8", 0.01), ("int4", 0.2)))
def test_the_cpus_quantized_logits_stay_close(family_bundles, family, precision, bound):
    with Generator(family_bundles(family, "cpu", precision)) as generator:
        ours = log_softmax(generator.logits(IDS), axis=1)
    exact = log_softmax(reference_logits(tiny_family(family), IDS), axis=1)
    assert 0 < (np.exp(exact) * (exact - ours)).sum(axis=1).mean() < bound


@pytest.mark.matrix(quick=EACH_KIND)
@every_family
def test_every_family_drafts_for_itself(tmp_path, family):
    model = tiny_family(family)
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    with Generator(make_bundle(tmp_path / "out", checkpoint, checkpoint)) as generator:
        result = generator.generate(IDS[:5], max_tokens=31, speculate="model", draft_tokens=4)
    assert result.token_ids == reference_tokens(model, IDS[:5], 31)
    assert result.stats.accepted == result.stats.drafted == 24


@pytest.mark.parametrize("family", NEWER_KINDS)
def test_inspect_counts_layers_of_every_kind(family_bundles, family):
    assert (
        f"{family}, {tiny_family(family).config.num_hidden_layers} layers"
        in invoke("inspect", family_bundles(family)).stdout
    )


@every_family
def test_omitted_settings_have_transformers_defaults(family):
    given = {"layer_types": ["full_attention"] * 32} if family == "granitemoehybrid" else {}  # or they are Mamba
    ours, theirs = read_family({"model_type": family} | given), transformers.AutoConfig.for_model(family, **given)
    if family.startswith("gemma4"):  # whose heads are by layer
        assert (ours.shape.head_size, ours.shape.kv_heads) == (theirs.per_layer_config[5].head_dim, 4)
        theirs = theirs.per_layer_config[0]
    config = getattr(ours, "config", None) or ours._config
    shared = [name for name in config.__struct_fields__ if getattr(config, name) is not None and hasattr(theirs, name)]
    # Qwen's window is stored as None where it is off.
    shared = [name for name in shared if not (name == "sliding_window" and family.startswith("qwen"))]
    assert len(shared) > 8 and {n: getattr(config, n) for n in shared} == {n: getattr(theirs, n) for n in shared}
    assert ours.shape.kv_heads == getattr(theirs, "num_key_value_heads", theirs.num_attention_heads)


LONG = {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 9.0] * 4}
# Each is written over the saved config, without the keys that transformers derives from it.
SPELLINGS = [
    ("mistral", {"sliding_window": None, "head_dim": 16}),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 16}),
    ("qwen2", {"use_sliding_window": False, "max_window_layers": 0}),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "rope_theta": 1e6}),
    ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 0}),
    ("gemma3_text", {"sliding_window_pattern": 2}),
    ("gemma3_text", {"sliding_window_pattern": 3, "rope_theta": 900, "rope_local_base_freq": 50}),
    ("gemma3_text", {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("granitemoehybrid", {"layer_types": ["attention"] * 2, "position_embedding_type": "nope"}),
    ("olmo2", {}),
    ("smollm3", {"no_rope_layer_interval": 4, "use_sliding_window": False}),
    ("smollm3", {"no_rope_layers": [0, 1]}),
    ("phi3", {"partial_rotary_factor": 0.25}),
    ("phi3", {"rope_scaling": {"type": "su", **LONG}, "original_max_position_embeddings": 64}),
    ("phi3", {"rope_scaling": {"type": "longrope", "attention_factor": 1.2, **LONG}}),
    ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "a/b"}}),
    ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
    ("gpt2", {"activation_function": "silu", "scale_attn_by_inverse_layer_idx": False}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
]


@pytest.mark.parametrize(("family", "changes"), SPELLINGS, ids=lambda value: str(value)[:60])
def test_older_spellings_and_other_settings_are_read_as_transformers_reads_them(tmp_path, family, changes):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", tiny_family(family))
    derived = {"rope_parameters", "layer_types", "no_rope_layers", "_sliding_window_pattern"}
    edit_json(checkpoint / "config.json", remove=derived - changes.keys(), **changes)
    assert_matches(checkpoint)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0 is not implemented"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0.*--via optimum"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "names 1 layers, not 3"),
        ("gemma3_text", {"sliding_window": None}, "no `sliding_window`"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "relu"}, "activation_function='relu'"),
        ("gpt2", {"n_head": 5}, "n_head=5"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, r"1 of its 2 layers are Mamba.*350m\.$"),
        ("granitemoehybrid", {"layer_types": None}, "2 of its 2 layers are Mamba"),
        ("granitemoehybrid", {"num_local_experts": 5}, "routed to 0 of 5 experts"),
        ("qwen2", {"use_mrope": True}, "use_mrope"),
        ("qwen2", {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "'chunked_attention'"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, "setting `full_attention`"),
        ("qwen3", {"is_causal": False}, "is_causal=False"),
        ("mistral", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1.0], "long_factor": [1.0]}}, "8 numbers each"),
        ("phi3", {"rope_scaling": {"type": "longrope", "long_mscale": 1.2, **LONG}}, "long_mscale"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "3 channels"),
        ("smollm3", {"no_rope_layers": [1]}, "no entry for layer 1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", tiny_family(family))
    edit_json(checkpoint / "config.json", **changes)
    with pytest.raises(ForedraftError, match=message):
        make_bundle(tmp_path / "out", checkpoint)


@pytest.mark.matrix(quick=EACH_KIND)
@every_family
@pytest.mark.parametrize("tied", [True, False, None], ids=["tied", "untied", "unsaid"])
def test_without_a_head_the_config_or_the_familys_default_decides(tmp_path, family, tied):
    model = from_config(tiny_config(family, tie_word_embeddings=True))
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    edit_json(checkpoint / "config.json", remove=["tie_word_embeddings"] * (tied is None), tie_word_embeddings=tied)
    if tied or (tied is None and transformers.AutoConfig.for_model(family).tie_word_embeddings):
        assert_matches(checkpoint, model)
    else:
        with pytest.raises(ForedraftError, match=r"no tensor lm_head\.weight"):
            make_bundle(tmp_path / "out", checkpoint)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_from_a_multimodal_checkpoint_that_omits_its_defaults(tmp_path, prefix):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 7, "vocab_size": VOCABULARY}
    text = sizes | {"sliding_window": WINDOW, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=json.loads(json.dumps(text)) | {"initializer_range": 0.15},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = from_config(config, transformers.AutoModelForImageTextToText)
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    edit_json(checkpoint / "config.json", remove=["tie_word_embeddings"], text_config=text)
    tensors = load_file(checkpoint / "model.safetensors")
    [saved] = [name.removesuffix("embed_tokens.weight") for name in tensors if name.endswith("embed_tokens.weight")]
    save_file({name.replace(saved, prefix): data for name, data in tensors.items()}, checkpoint / "model.safetensors")
    assert_matches(checkpoint, model, context=256)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma4": ("gemma4_text", _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2}),
    "mistral3": ("ministral3", _VISION | {"head_dim": 8, "image_size": 8, "patch_size": 4}),
    "qwen3_5": ("qwen3_5_text", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_language_model_of_a_multimodal_checkpoint(tmp_path, wrapper):
    family, vision = WRAPPERS[wrapper]
    text = tiny_config(family, pad_token_id=0).to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(vision))
    model = from_config(config, transformers.AutoModelForImageTextToText)
    assert_matches(save_checkpoint(tmp_path / "checkpoint", model), model)


@pytest.mark.parametrize("backend", GPU_DIALECTS)
def test_gemmas_residual_stream_may_be_beyond_float16(tmp_path, backend):
    model = from_config(tiny_config("gemma3_text"))
    model.model.layers[0].post_feedforward_layernorm.weight.data += 2e5
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "fp16", backend=backend)
    with Generator(bundle, "cpu") as generator:
        np.testing.assert_allclose(generator.logits(IDS), reference_logits(model, IDS), atol=FP16, rtol=0)


def test_granite_4_with_experts_beside_its_mlp(tmp_path):
    model = from_config(tiny_config("granitemoehybrid", **GRANITE_EXPERTS))
    assert_matches(save_checkpoint(tmp_path / "checkpoint", model), model)


def test_gpt2_as_first_published_with_no_prefix_and_stored_masks(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", tiny_family("gpt2"))
    tensors = {name.removeprefix("transformer."): t for name, t in load_file(checkpoint / "model.safetensors").items()}
    tensors |= {"h.0.attn.bias": np.tri(384, dtype=np.uint8), "h.0.attn.masked_bias": np.full(1, -1e4, np.float32)}
    save_file(tensors, checkpoint / "model.safetensors")
    assert_matches(checkpoint, tiny_family("gpt2"), context=150)
