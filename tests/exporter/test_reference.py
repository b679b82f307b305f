"""The reference values that export stores."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from families import EACH_KIND, SETTINGS, tiny_family
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.bundle.reference import divergence, read_reference
from foredraft.exporter.calibration import reference_logits as computing
from support import make_bundle, reference_logits, save_checkpoint, tiny_model


def assert_is_transformers(bundle, model):
    reference = read_reference(open_bundle(bundle))
    expected = log_softmax(reference_logits(model, reference.tokens).astype(np.float64), axis=1)
    np.testing.assert_allclose(
        np.take_along_axis(expected, np.array(reference.top_ids), 1), reference.top_logprobs, atol=1e-3
    )
    np.testing.assert_allclose(-np.sort(-expected)[:, :32], reference.top_logprobs, atol=1e-3)
    return reference


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", SETTINGS)
def test_they_are_transformers_own_for_every_family(family_bundles, family):
    assert len(assert_is_transformers(family_bundles(family), tiny_family(family)).tokens) == 288


def test_they_are_the_same_in_every_precision_and_only_for_the_target(bundles, gpu_bundles):
    folders = [*bundles.values(), gpu_bundles("tensorrt", "int4"), gpu_bundles("cuda", "bf16")]
    assert len({(folder / "target.reference.json").read_bytes() for folder in folders}) == 1
    manifest = json.loads((bundles["int8"] / "manifest.json").read_text())
    assert "reference" not in manifest["draft"]


def test_the_head_is_computed_in_blocks_within_the_context(checkpoints, model, tmp_path, monkeypatch):
    monkeypatch.setattr(computing, "_HEAD_ROWS", 25)  # fewer than are kept, and no divisor of the vocabulary
    bundle = make_bundle(tmp_path / "out", checkpoints[0], context=50)
    assert len(assert_is_transformers(bundle, model).tokens) == 50


def test_logits_that_overflow_make_none():
    assert computing.summarize([1], [np.zeros((1, 4)), np.array([[0, np.inf]])]) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_divergence_of_the_top_tokens_is_a_close_lower_bound(seed):
    random = np.random.default_rng(seed)
    logits = 4 * random.standard_normal(500)
    expected, found = log_softmax(logits), log_softmax(logits + 0.5 * random.standard_normal(500))
    top, whole = np.argsort(-expected)[:32], (np.exp(expected) * (expected - found)).sum()
    assert 0.8 * whole < divergence(expected[top], found[top]) <= whole
    assert divergence(expected[top], expected[top]) == 0


@pytest.mark.parametrize("precision", ["int6", "int4"])
def test_a_bundles_bytes_do_not_depend_on_the_threads_of_numpys_blas(tmp_path, unchecked_export, precision):
    model = tiny_model(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
    checkpoint, files = save_checkpoint(tmp_path / "in", model), []
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            bundle = make_bundle(tmp_path / str(threads), checkpoint, None, precision)
        files.append(open_bundle(bundle).manifest.files)
    assert files[0] == files[1]
