"""The exported graph against transformers, on tiny random weights."""

from contextlib import closing

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from scipy.special import log_softmax

from families import family_cases
from foredraft import Generator
from foredraft.engines.bundle import graph_io
from foredraft.engines.bundle.reader import open_bundle
from support import (
    TINY,
    VOCABULARY,
    assert_matches,
    check_tree_passes,
    edit_json,
    make_bundle,
    open_target,
    reference_logits,
    run_pass,
    save_checkpoint,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()  # three prefill chunks
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 96}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"num_key_value_heads": 4},
        {"num_key_value_heads": 1},
        {"tie_word_embeddings": True},
        {"head_dim": 32},
        {"head_dim": 20, "attention_bias": True},
        {"hidden_size": 24, "intermediate_size": 51},
        {"attention_bias": True, "mlp_bias": True},
        {"rms_norm_eps": 1e-2, "num_hidden_layers": 1},
    ],
    ids=str,
)
def test_logits_and_greedy_tokens_match_transformers(tmp_path, config):
    assert_matches(save_checkpoint(tmp_path / "checkpoint", tiny_model(**config)))


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 500},
        {"rope_theta": 500.0, "rope_scaling": None},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 8.0, "attention_factor": 1.3}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    ],
    ids=str,
)
def test_every_spelling_of_rope_is_read_as_transformers_reads_it(checkpoint, tmp_path, rope):
    edit_json(checkpoint / "config.json", remove={"rope_parameters"} - rope.keys(), **rope)
    assert_matches(checkpoint)


def test_a_disabled_window_is_ignored(checkpoint, tmp_path, model):
    edit_json(checkpoint / "config.json", sliding_window=8, use_sliding_window=False)
    assert_matches(checkpoint, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_shards_in_each_float_type(tmp_path, dtype):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", tiny_model().to(dtype), max_shard_size="60KB")
    assert len(list(checkpoint.glob("*.safetensors"))) > 2
    assert_matches(checkpoint)


def test_a_nested_text_config_with_omitted_defaults(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TINY),
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        image_token_index=VOCABULARY,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    edit_json(checkpoint / "config.json", text_config={"model_type": "llama", **TINY})
    assert_matches(checkpoint, model)


@pytest.mark.parametrize("seed", range(12))
def test_every_node_of_a_tree_matches_transformers(bundles, model, seed):
    with closing(open_target(bundles["fp32"])) as backend:
        assert check_tree_passes(backend, model, np.random.default_rng(seed), nodes=1 + seed, rounds=4) < 1e-3


def test_a_tree_in_an_empty_cache_takes_its_positions_from_the_caller(bundles, model):
    with closing(open_target(bundles["fp32"])) as backend:
        scores = run_pass(backend, 0, [5, 6, 7, 8], [-1, 0, 0, 2], 4)
        np.testing.assert_allclose(scores.logits(3), reference_logits(model, [5, 7, 8])[-1], atol=1e-3, rtol=0)


@pytest.mark.matrix(quick="llama-int6", ci="int6|llama")
@pytest.mark.parametrize(("family", "precision"), family_cases(["int6"], ["int8"], ["int4"], ["fp32"]))
def test_on_standard_operators_a_token_has_the_same_logits_in_a_pass_of_any_width(
    family_bundles, standard_operators, family, precision
):
    random = np.random.default_rng(1)
    ids = random.integers(VOCABULARY, size=384).tolist()

    def in_passes(backend, width):
        rows = []
        while tokens := ids[len(rows) :][: width()]:
            scores = run_pass(backend, len(rows), tokens, range(-1, len(tokens) - 1), len(tokens))
            rows += [scores.logits(row).copy() for row in range(len(tokens))]
        return np.array(rows)

    with closing(open_target(family_bundles(family, "cpu", precision))) as backend:
        alone = in_passes(backend, lambda: 1)
        for width in range(2, 65):
            np.testing.assert_array_equal(in_passes(backend, lambda width=width: width), alone)
        np.testing.assert_array_equal(in_passes(backend, lambda: random.integers(1, 12)), alone)


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.003), ("int6", 0.012), ("int4", 0.1)])
@pytest.mark.parametrize("config", [{}, {"hidden_size": 40, "intermediate_size": 51, "mlp_bias": True}], ids=str)
def test_quantized_logits_stay_close(tmp_path, precision, bound, config):
    model = tiny_model(**config)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "checkpoint", model), precision=precision)
    with Generator(bundle) as generator:
        ours = log_softmax(generator.logits(IDS), axis=1)
    exact = log_softmax(reference_logits(model, IDS), axis=1)
    assert 0 < (np.exp(exact) * (exact - ours)).sum(axis=1).mean() < bound


@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
def test_all_zero_rows_quantize_to_zero(tmp_path, precision):
    model = tiny_model()
    model.model.embed_tokens.weight.data[7] = 0
    model.lm_head.weight.data[9] = 0
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "checkpoint", model), precision=precision)
    with Generator(bundle) as generator:
        logits = generator.logits([7, 8])
    assert not logits[0].any() and logits[1].any() and logits[1, 9] == 0


def test_the_batch_axis_gives_each_request_its_own_cache_row(bundles, model):
    graph = open_bundle(bundles["fp32"]).manifest.target
    session = onnxruntime.InferenceSession(str(bundles["fp32"] / graph.graph))
    caches = {t.name: np.zeros((2, *t.shape[1:]), np.float32) for t in graph.inputs if t.name.startswith("past")}
    sequences = [[5, 6, 7], [8, 9]]
    for slots in ([0, 0], [1, 0], [2, 1]):  # the second request falls a token behind
        index = np.array(slots)
        feed = {
            graph_io.TOKENS: np.array([[sequence[slot]] for sequence, slot in zip(sequences, slots, strict=True)]),
            graph_io.POSITIONS: index[:, None],
            graph_io.MASK: np.where(np.arange(64) <= index[:, None, None, None], 0, graph_io.HIDDEN).astype("f"),
            graph_io.WRITE_INDEX: index,
            graph_io.LOGIT_ROWS: np.array([0, 1]),
        }
        logits, _, _, *present = session.run(None, feed | caches)
        caches = dict(zip(caches, present, strict=True))
    np.testing.assert_allclose(logits, [reference_logits(model, s)[-1] for s in sequences], atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
def test_graphs_are_valid_onnx_with_the_tensors_that_the_manifest_lists(bundles, precision):
    for graph in open_bundle(bundles[precision]).manifest.graphs.values():
        path = str(bundles[precision] / graph.graph)
        onnx.checker.check_model(path)
        session = onnxruntime.InferenceSession(path)
        assert [(t.name, tuple(t.shape)) for t in session.get_inputs()] == [(t.name, t.shape) for t in graph.inputs]
        assert [t.name for t in session.get_outputs()] == [t.name for t in graph.outputs]


def test_caches_are_bound_once_and_updated_in_place(bundles, monkeypatch):
    bound = []
    for method in ("bind_input", "bind_output"):
        original = getattr(onnxruntime.IOBinding, method)

        def record(self, name, *rest, original=original):
            bound.append((name, rest[-1]))
            original(self, name, *rest)

        monkeypatch.setattr(onnxruntime.IOBinding, method, record)

    with closing(open_target(bundles["fp32"])) as backend:
        addresses = dict(bound)
        assert addresses["past.1.value"] == addresses["present.1.value"] == backend.caches[0].tensors[3].ctypes.data
        run_pass(backend, 0, [5, 6, 7, 8], [-1, 0, 1, 2], 1)
        before = np.array(backend.caches[0].tensors)
        run_pass(backend, 2, [9], [-1], 1)  # a rollback
        changed = np.flatnonzero((backend.caches[0].tensors != before).any(axis=(0, 1, 2, 4)))
        assert changed.tolist() == [2, 3]  # the token, and attention's padding row

        assert len(set(bound)) == len(dict(bound))  # no tensor ever changed its address
        assert sum(name.startswith("past") for name, _ in bound) == 4
        count = len(bound)
        run_pass(backend, 3, [9], [-1], 1)
        assert len(bound) == count
