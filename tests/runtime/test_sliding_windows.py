"""Sliding layers keep only their window, in a context that is long enough for that to save memory."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

from families import from_config, tiny_config
from foredraft import Generator
from foredraft.engines.bundle import geometry
from foredraft.engines.bundle.memory_plan import plan_memory
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from support import (
    VOCABULARY,
    assert_right,
    check_tree_passes,
    interrupted,
    make_bundle,
    save_checkpoint,
    target_of,
    together,
)

CONTEXT = 1536
IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=CONTEXT).tolist()


@functools.cache
def long_model(family):
    return from_config(tiny_config(family, max_position_embeddings=CONTEXT))


def export(folder, family, precision="fp32", drafted=False, **settings):
    checkpoint = save_checkpoint(folder / "in", long_model(family))
    return make_bundle(folder / "out", checkpoint, checkpoint if drafted else None, precision, **settings)


@pytest.mark.matrix(
    quick="^(cpu-cpu|cuda-cuda)-gemma4", ci="cpu|^cuda-cuda|^(cuda|tensorrt)-[a-z]+-gemma4|legacy.*mistral"
)
@pytest.mark.parametrize("family", ["gemma4_text", "mistral"])  # the second has no other layers
@pytest.mark.parametrize(
    ("exported_for", "runs_on"),
    [
        ("cpu", "cpu"),
        ("cuda", "cuda"),
        ("cuda", "webgpu"),
        ("tensorrt", "tensorrt"),
        ("tensorrt-legacy", "tensorrt"),
        ("tensorrt-legacy", "cpu"),
    ],
)
def test_prefill_trees_a_reused_prefix_and_a_batch_match_transformers(request, tmp_path, family, exported_for, runs_on):
    model, bundle = long_model(family), export(tmp_path, family, backend=exported_for)
    own = open_bundle(bundle).manifest.target.geometry
    assert 3 * own.sliding.kept < own.capacity
    if runs_on == "tensorrt":
        request.getfixturevalue("stand_in")()
        build_engines(bundle)
    elif runs_on != "cpu":
        request.getfixturevalue({"cuda": "stand_in_cuda", "webgpu": "software_webgpu"}[runs_on])
    options = {"max_tokens": 6, "logprobs": 0, "speculate": "lookup", "draft_tokens": 2}
    with Generator(bundle, runs_on, max_batch=2, cache_tokens=2 * CONTEXT) as generator:
        first = IDS[:600]
        assert_right(model, first, generator.generate(first, **options))
        longer = first + IDS[900:1400]
        assert_right(model, longer, generator.generate(longer, **options))
        rewritten = first[:-4] + IDS[700:709]  # far behind the window by now
        prompts = [rewritten, IDS[300:800]]
        results = together(generator, [(prompt, options) for prompt in prompts])
        assert results[0].stats.reused_tokens == len(first) - 4
        for prompt, result in zip(prompts, results, strict=True):
            assert_right(model, prompt, result)
        backend = target_of(generator)
        assert check_tree_passes(backend, model, np.random.default_rng(1), 5, 3, tie=1e-3, prompt=500) < 1e-3


@pytest.mark.matrix(quick="gemma3")
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_dropping_tokens_changes_no_bit(tmp_path, monkeypatch, family):
    options = {"max_tokens": 450, "logprobs": 1, "temperature": 0.9, "seed": 2}
    with Generator(export(tmp_path / "windows", family, "int6", drafted=True), threads=1) as generator:
        drafted = generator.generate(IDS[:200], speculate="model", draft_tokens=4, **options)
        assert target_of(generator).states.resumable(0, 400) < 400
    monkeypatch.setattr(geometry, "_SLIDING_COPIES", 99)
    with Generator(export(tmp_path / "whole", family, "int6"), threads=1) as generator:
        assert generator.generate(IDS[:200], speculate="off", **options).logprobs == drafted.logprobs
    assert 0 < drafted.stats.accepted < drafted.stats.drafted


def resident(array):
    """The bytes in memory of the mapping that holds it."""
    for first, end, size in re.findall(
        r"^(\w+)-(\w+) .*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(first, 16) <= array.ctypes.data < int(end, 16):
            return 1024 * int(size)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_the_cpu_gives_the_pages_behind_the_window_back(tmp_path):
    bundle = export(tmp_path, "mistral")
    manifest = open_bundle(bundle).manifest
    own = manifest.target.geometry
    whole = own.capacity * own.sliding_geometry.slot_bytes
    with Generator(bundle, threads=1, max_batch=1) as generator:
        tensors = target_of(generator).caches[0]._sliding.array
        before = resident(tensors)
        generator.generate(IDS[:-4], max_tokens=3)
        assert 0 < resident(tensors) - before <= 1.3 * own.state_bytes < whole / 3
    assert plan_memory(manifest)["target"].cache == 3 * own.state_bytes < whole


def test_a_short_context_keeps_everything_and_reuses_any_prefix(family_bundles):
    assert open_bundle(family_bundles("gemma3_text")).manifest.target.geometry.sliding is None
    with Generator(family_bundles("gemma4_text"), threads=1) as generator:
        generator.generate(IDS[:370], max_tokens=2)
        result = generator.generate([*IDS[:150], 5], max_tokens=4, logprobs=0)  # in another sequence slot
    assert result.stats.reused_tokens == 150
    assert_right(long_model("gemma4_text"), [*IDS[:150], 5], result)


@pytest.mark.slow
def test_after_an_interrupt_anywhere_the_next_answer_is_right(tmp_path):
    prompts = [IDS[:400], IDS[:396] + IDS[500:750]]
    options = {"max_tokens": 2, "logprobs": 1, "speculate": "off"}
    with Generator(export(tmp_path, "mistral", backend="cuda"), "cpu", threads=1, max_batch=1) as generator:
        expected = [generator.generate(prompt, **options).token_ids for prompt in prompts]
        nth = 1
        while interrupted(lambda: generator.generate([5, *IDS[:600]], **options), ("engines/states/*.py",), nth):
            assert [generator.generate(prompt, **options).token_ids for prompt in prompts] == expected, nth
            nth += 7
    assert nth > 100
