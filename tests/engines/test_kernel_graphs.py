"""Bundles on the kernels, and on standard operators where those are missing."""

import dataclasses
import json
from collections import Counter
from contextlib import closing

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

from families import family_cases
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.kernels import compiler, library
from foredraft.engines.registry import BACKENDS
from foredraft.exporter import export
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import (
    HELLO,
    VOCABULARY,
    edit_manifest,
    invoke,
    make_bundle,
    open_target,
    overflowing_model,
    path_to,
    pipeline,
    reference_logits,
    run_chain,
    run_pass,
    save_checkpoint,
    target_of,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
CASES = family_cases(["int6"], ["int8"], ["int4"])


@pytest.mark.matrix(quick="llama-int4|gemma4_text-int6|qwen3_5_moe_text-int8")
@pytest.mark.parametrize(("family", "precision"), CASES)
def test_the_kernels_compute_what_the_standard_operators_do(family_bundles, monkeypatch, family, precision):
    def logprobs(setting):
        monkeypatch.setenv(library.VARIABLE, setting)
        with Generator(family_bundles(family, "cpu", precision), threads=1) as generator:
            return log_softmax(generator.logits(IDS), axis=1)

    standard, ours = logprobs("off"), logprobs("")
    # They round activations in other blocks, and only one rounds its KV cache.
    assert 0 < np.median((np.exp(standard) * (standard - ours)).sum(axis=1)) < 0.003


@pytest.mark.matrix(quick="llama-int8|gemma4_text-int6|qwen3_5_moe_text-int4")
@pytest.mark.parametrize(("family", "precision"), CASES)
def test_a_token_has_the_same_bits_in_any_pass_and_any_place_of_a_tree(family_bundles, family, precision):
    random = np.random.default_rng(1)
    text, rows = [], []
    bundle = family_bundles(family, "cpu", precision)
    with closing(open_target(bundle)) as backend:
        assert backend.limits.takes_trees == (not open_bundle(bundle).manifest.target.geometry.recurrence)
        while len(text) < 300:
            count = int(random.integers(1, 65 if random.integers(4) == 0 else 18))
            tokens, parents = random.integers(VOCABULARY, size=count).tolist(), range(-1, count - 1)
            if backend.limits.takes_trees and count < 18:
                parents = [int(random.integers(max(node - 3, -1), node)) for node in range(count)]
            scores, path = run_pass(backend, len(text), tokens, parents, count), path_to(count - 1, parents)
            rows += [scores.logits(node).copy() for node in path]
            backend.commit(0, len(text), path)
            text += [tokens[node] for node in path]
        alone = [run_chain(backend, place, [token]).logits(0).copy() for place, token in enumerate(text)]
    np.testing.assert_array_equal(rows, alone)


@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
def test_every_variant_gives_the_same_text_and_logprobs_on_any_number_of_threads(bundles, monkeypatch, precision):
    answers = []
    for index, variant in enumerate(library.variants()):
        monkeypatch.setenv(library.VARIABLE, variant)
        assert inspect_bundle(bundles[precision]).models["draft"].kernels == variant
        with Generator(bundles[precision], threads=1 + index % 3) as generator:
            answers.append(generator.generate(IDS[:70], max_tokens=12, temperature=1, seed=0, logprobs=3).logprobs)
    assert len(answers) > 1 and all(answer == answers[0] for answer in answers)


@pytest.mark.parametrize("file", ["target.kernels.onnx", "draft.kernels.onnx"])
def test_a_layer_is_four_products_and_attention(bundles, file):
    nodes = onnx.load(bundles["int4"] / file, load_external_data=False).graph.node
    counts = Counter(node.op_type for node in nodes if node.name.startswith("layer.0/"))
    assert counts == {"Product": 4, "PagedAttention": 1, "Rotation": 1}  # the last serves every layer


def test_the_kernels_take_the_model_s_whole_context_and_memory_follows_what_is_used(tmp_path, monkeypatch):
    model = tiny_model(max_position_embeddings=1 << 20)
    monkeypatch.setattr(export, "DEFAULT_CONTEXT", 128)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "int8")
    assert inspect_bundle(bundle).models["target"].context == 1 << 20
    with Generator(bundle, threads=1) as generator:
        assert generator.context == 1 << 20 and target_of(generator).cache_bytes == 0
        found, expected = (
            log_softmax(each, axis=1) for each in (generator.logits(IDS * 6), reference_logits(model, IDS * 6))
        )
        assert np.median((np.exp(expected) * (expected - found)).sum(axis=1)[-100:]) < 0.003
        slot_bytes = pipeline(generator).bundle.manifest.target.geometry.slot_bytes
        assert target_of(generator).cache_bytes == 15 * 64 * slot_bytes
    monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], free_memory=lambda: 100_000_000))
    with Generator(bundle) as generator:
        assert 80e6 < generator.context * slot_bytes < 90e6
    monkeypatch.setenv(library.VARIABLE, "off")
    with Generator(bundle) as generator:
        assert generator.context == 128


@pytest.fixture
def lacking(request, tmp_path, monkeypatch):
    """Takes the kernels away in some manner. Returns what `inspect` is to say."""
    library._load.cache_clear()
    request.addfinalizer(library._load.cache_clear)
    if request.param == "switched off":
        monkeypatch.setenv(library.VARIABLE, "off")
        return "FOREDRAFT_KERNELS is off."
    if request.param == "an old processor":
        monkeypatch.setattr(library, "variants", lambda: ["scalar"])
        return "need AVX2 or Arm's dot product"
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    if request.param == "not built":
        return "were not compiled, which installing does"
    (tmp_path / compiler.LIBRARY).write_bytes(b"for another system")
    return "can't be loaded"


@pytest.mark.parametrize("lacking", ["switched off", "an old processor", "not built", "unloadable"], indirect=True)
def test_without_the_kernels_a_bundle_runs_on_standard_operators_and_inspect_says_why(bundles, lacking, caplog):
    said = invoke("inspect", bundles["int6"]).output
    assert said.count("standard operators") == 3 and lacking in said
    with Generator(bundles["int6"], threads=1) as generator:
        assert ("runs without Foredraft's kernels" in caplog.text and lacking in caplog.text) != (" is off" in lacking)
        assert not target_of(generator).limits.takes_trees
        plain = generator.generate(HELLO, max_tokens=20, logprobs=1, speculate="off")
        drafted = generator.generate(HELLO, max_tokens=20, logprobs=1, draft_tokens=2)
    assert drafted.logprobs == plain.logprobs and drafted.stats.accepted


def test_inspect_names_the_variant_or_says_why_a_bundle_has_none(bundles, bundle, checkpoints, tmp_path):
    said = invoke("inspect", bundles["int8"]).output
    assert said.count(library.variants()[0]) == 2 and "standard operators" not in said
    assert "are for quantized graphs" in invoke("inspect", bundle).output

    older = make_bundle(tmp_path / "older", checkpoints[0], precision="int8")
    target = json.loads((older / "manifest.json").read_text())["target"]
    edit_manifest(older, target=target | {"companions": {}, "paging": None})
    assert "Export it again to gain them" in invoke("inspect", older).output


def test_a_variant_that_the_processor_lacks_is_refused(bundles, monkeypatch):
    monkeypatch.setenv(library.VARIABLE, "avx1024")
    with pytest.raises(ForedraftError, match=r"FOREDRAFT_KERNELS is 'avx1024'.*scalar, off\."):
        Generator(bundles["int8"])


def test_values_beyond_float16_are_an_error_that_the_standard_operators_avoid(tmp_path, monkeypatch, unchecked_export):
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", overflowing_model()), precision="int8")
    with Generator(bundle) as generator:
        before = generator.logits([5, 6])
        with pytest.raises(ForedraftError, match=r"overflowed.*FOREDRAFT_KERNELS=off"):
            generator.logits([5, 7, 6])
        assert np.array_equal(generator.logits([5, 6]), before)
    monkeypatch.setenv(library.VARIABLE, "off")
    with Generator(bundle) as generator:
        assert np.isfinite(generator.logits([5, 7, 6])).all()
