"""Long RoPE takes its short factors until a sequence outgrows the original context, and then its long ones."""

import functools
from contextlib import closing

import numpy as np
import pytest

from families import SETTINGS, from_config, tiny_config
from foredraft import Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from heads import KINDS
from support import VOCABULARY, make_bundle, reference_logits, save_checkpoint, together

ORIGINAL = 260  # the draft's context, which on TensorRT's stand-in must hold the widest bucket
IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=300).tolist()


@functools.cache
def phi3():
    rope = {name: value for name, value in SETTINGS["phi3"]["rope_parameters"].items() if name != "factor"}
    return from_config(
        tiny_config("phi3", rope_parameters=rope, original_max_position_embeddings=ORIGINAL, sliding_window=None)
    )


def greedy(prompt, count):
    """With no KV cache, so transformers chooses the factors by the whole length."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(phi3(), tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("phi3") / "in", phi3())


@pytest.mark.matrix(quick="cpu|cuda")
@pytest.mark.parametrize("backend", ["cpu", "cuda", "webgpu", "tensorrt", "tensorrt-legacy"])
def test_logits_and_tokens_are_transformers_before_and_after_the_switch(checkpoint, tmp_path, request, backend):
    bundle = make_bundle(tmp_path / "out", checkpoint, checkpoint, backend=backend)
    if backend.startswith("tensorrt"):
        request.getfixturevalue("stand_in")(classic="10.3.0" if "legacy" in backend else None)
        build_engines(bundle)
    elif backend != "cpu":
        request.getfixturevalue("stand_in_cuda" if backend == "cuda" else "software_webgpu")
    prompts = [IDS[: ORIGINAL - 6], IDS[:20], IDS[: ORIGINAL + 30], IDS[:ORIGINAL]]
    expected = [greedy(prompt, 12) for prompt in prompts]
    with Generator(bundle, max_batch=2) as generator:
        for length in (ORIGINAL, ORIGINAL + 1, 7, 300):
            np.testing.assert_allclose(
                generator.logits(IDS[:length]), reference_logits(phi3(), IDS[:length]), atol=1e-3
            )
        options = {"max_tokens": 12, "draft_tokens": 4}
        results = [generator.generate(prompt, **options) for prompt in prompts]
        assert [result.token_ids for result in results] == expected and results[0].stats.accepted
        assert [result.token_ids for result in together(generator, [(p, options) for p in prompts])] == expected


@pytest.mark.parametrize("draft", [None, "eagle3"])
def test_the_default_precision_keeps_every_bit_across_the_switch(checkpoint, tmp_path, draft):
    if draft:
        KINDS[draft](tmp_path / "head", phi3())
    bundle = make_bundle(tmp_path / "out", checkpoint, draft and tmp_path / "head", "int6")
    options = {"max_tokens": 30, "logprobs": 1, "prompt_logprobs": 0}
    prompts = [IDS[: ORIGINAL - 9], IDS[: ORIGINAL + 9]]
    with closing(Generator(bundle, threads=1)) as generator:
        plain = [generator.generate(prompt, speculate="off", **options) for prompt in prompts]
        drafted = together(generator, [(prompt, options | {"draft_tokens": 3}) for prompt in prompts])
        assert [(r.logprobs, r.prompt_logprobs) for r in drafted] == [(r.logprobs, r.prompt_logprobs) for r in plain]
        later = [*prompts[0], *plain[0].token_ids, 5]
        assert generator.generate(later, max_tokens=1).stats.reused_tokens == len(later) - 2
    assert draft or verify_bundle(bundle, threads=1).passed


def test_a_context_within_the_original_has_no_switch(checkpoint, tmp_path):
    manifest = open_bundle(make_bundle(tmp_path / "out", checkpoint, context=ORIGINAL)).manifest
    assert "long_rope" not in [tensor.name for tensor in manifest.target.inputs]
