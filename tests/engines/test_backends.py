"""One suite for every way to run a GPU's graph. `pytest -m gpu` runs it on the real GPU, if there is one."""

import shutil
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import log_softmax

from families import NEWER_KINDS, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.trt.build import build_engines
from foredraft.exporter.settings import EXPORT_BACKENDS
from support import (
    BOUNDS,
    VOCABULARY,
    check_tree_passes,
    make_bundle,
    overflowing_model,
    reference_logits,
    rounded,
    save_checkpoint,
    skip_without_gpu,
    target_of,
    together,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=384).tolist()
TF32 = 0.05  # TensorRT-RTX multiplies float32 with 10 bits of mantissa, whatever it is told


@dataclass(frozen=True)
class Platform:
    exported_for: str
    runs_on: str
    simulated: str | None = None  # what takes the GPU's place
    precision: str = "fp32"
    kernels: bool = True  # else FOREDRAFT_KERNELS is off

    def __str__(self):
        operators = "" if self.kernels else " on standard operators"
        return f"{self.exported_for} on {self.simulated or 'a real GPU'} in {self.precision}{operators}"

    def bound(self, precision=None):
        """The largest difference in a logit that rounding explains."""
        precision = precision or self.precision
        is_tf32 = precision == "fp32" and self.runs_on.startswith("tensorrt") and not self.simulated
        return TF32 if is_tf32 else BOUNDS[precision]

    @property
    def is_exact(self):
        return self.bound() == BOUNDS["fp32"]

    def as_held(self, model):
        return rounded(model, self.exported_for, self.precision)

    def assert_greedy(self, model, prompt, tokens, count):
        """They are transformers' own. Where rounding is coarser than float32's, one may be a near tie with its own."""
        rows = reference_logits(model, prompt + tokens)[len(prompt) - 1 : -1]
        margins = rows.max(axis=1) - rows[range(len(tokens)), tokens]
        assert len(tokens) == count and margins.max() <= (0 if self.is_exact else self.bound())

    def assert_logprobs(self, model, prompt, result):
        rows = log_softmax(reference_logits(model, prompt + result.token_ids)[len(prompt) - 1 : -1], axis=1)
        expected = rows[range(len(rows)), result.token_ids]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=self.bound())


SHIPPED_PRECISIONS = {
    "tensorrt": ("fp16", "int4"),
    "tensorrt-legacy": ("fp16", "int4"),
    "cuda": ("int8", "fp16", "int4"),
    "webgpu": ("int8", "fp16", "int4"),
}
PLATFORMS = [
    Platform("tensorrt", "tensorrt", "stand-in RTX"),
    pytest.param(Platform("tensorrt-legacy", "tensorrt-legacy", "stand-in 10.3"), marks=pytest.mark.slow),
    Platform("cuda", "cuda", "stand-in provider"),
    pytest.param(Platform("cuda", "cuda", "stand-in provider", "int8"), marks=pytest.mark.slow),
    Platform("cuda", "webgpu", "software Vulkan"),
    Platform("cuda", "cpu", "the CPU"),
    *(
        pytest.param(Platform(name, name, None, precision), marks=pytest.mark.gpu)
        for name, shipped in SHIPPED_PRECISIONS.items()
        for precision in (*shipped, "fp32")
    ),
    pytest.param(Platform("cuda", "cuda", None, "int8", kernels=False), marks=pytest.mark.gpu),
]
IN_FP32 = pytest.mark.parametrize(  # for a test that chooses its own precision
    "platform",
    [each for each in PLATFORMS if getattr(each, "values", [each])[0].precision == "fp32"],
    ids=str,
    indirect=True,
)


@pytest.fixture(params=PLATFORMS, ids=str)
def platform(request, tmp_path_factory, monkeypatch):
    chosen, world = request.param, None
    if chosen.simulated is None:
        skip_without_gpu(chosen.runs_on)
        monkeypatch.setenv("FOREDRAFT_KERNELS", "" if chosen.kernels else "off")
        monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))  # so a trial runs once
    elif chosen.runs_on == "webgpu":
        request.getfixturevalue("software_webgpu")
    elif chosen.runs_on == "cuda":
        request.getfixturevalue("stand_in_cuda")  # test_paged_models.py has the kernels on their stand-in
    elif chosen.runs_on != "cpu":
        world = request.getfixturevalue("stand_in")(classic="10.3.0" if "10.3" in chosen.simulated else None)
    yield chosen
    assert not (world and world.leaks)


@pytest.fixture
def opened(platform, gpu_bundles, built_bundles):
    """Opens the tiny pair in a precision, or a bundle of the test's own."""
    compiled = platform.runs_on.startswith("tensorrt")

    def open_generator(precision=platform.precision, bundle=None, **settings):
        if bundle and compiled:
            build_engines(bundle)
        elif compiled:
            bundle = built_bundles(platform.exported_for, precision, platform.simulated)
        bundle = bundle or gpu_bundles(platform.exported_for, precision)
        return stack.enter_context(Generator(bundle, platform.runs_on, **settings))

    with ExitStack() as stack:
        yield open_generator


@pytest.fixture
def held(platform, model):
    """The tiny target, with the weights that the platform's precision holds."""
    return platform.as_held(model)


@IN_FP32
@pytest.mark.matrix(quick="cuda on", ci="^tensorrt on|real")
def test_trees_and_commits_match_transformers_in_every_precision(platform, opened, model):
    lacks_bf16 = platform.exported_for == "cuda" and platform.simulated  # as the CPU provider does
    for precision in EXPORT_BACKENDS["webgpu" if lacks_bf16 else platform.runs_on]:
        with opened(precision) as generator:
            reference, bound = rounded(model, platform.exported_for, precision), platform.bound(precision)
            random = np.random.default_rng(5)
            worst = check_tree_passes(target_of(generator), reference, random, 9, 3, tie=bound, prompt=40)
            assert worst < bound, precision


@pytest.mark.matrix(quick="-4$")
@pytest.mark.parametrize("nodes", [1, 4, 17, 64])
def test_trees_of_every_bucket_across_a_change_of_span(platform, opened, held, nodes):
    backend, random, bound = target_of(opened()), np.random.default_rng(nodes), platform.bound()
    assert check_tree_passes(backend, held, random, nodes, 4, tie=bound, prompt=190 if nodes < 17 else 250) < bound


def test_speculation_gives_transformers_greedy_tokens(platform, opened, held):
    on_gpu = opened()
    for options in ({"speculate": "off"}, {}, {"speculate": "model"}, {"draft_tokens": 3}, {"draft_tokens": 7}):
        result = on_gpu.generate(IDS[:20], max_tokens=40, **options)
        platform.assert_greedy(held, IDS[:20], result.token_ids, 40)
    assert 0 < result.stats.accepted < result.stats.drafted


def test_sampling_penalties_and_logprobs_read_the_whole_logits(platform, opened, held, generator):
    options = {"max_tokens": 16, "temperature": 0.9, "seed": 4, "repetition_penalty": 1.3, "logprobs": 2}
    on_gpu = opened()
    result = on_gpu.generate(IDS[:9], draft_tokens=3, **options)
    assert result.token_ids != on_gpu.generate(IDS[:9], max_tokens=16).token_ids
    platform.assert_logprobs(held, IDS[:9], result)
    if platform.is_exact:
        assert result.token_ids == generator.generate(IDS[:9], speculate="off", **options).token_ids


def test_a_long_prompt_to_the_end_of_the_context_and_back(platform, opened, held):
    on_gpu = opened()
    result = on_gpu.generate(IDS[:372], draft_tokens=5)
    platform.assert_greedy(held, IDS[:372], result.token_ids, 12)
    assert result.finish_reason == "length"
    for prompt in (IDS[:130] + IDS[200:380], IDS[:383], IDS[:3]):  # over the leftovers of the call before
        result = on_gpu.generate(prompt, max_tokens=4, draft_tokens=2)
        platform.assert_greedy(held, prompt, result.token_ids, min(4, 384 - len(prompt)))
        assert result.stats.reused_tokens >= 2
    np.testing.assert_allclose(on_gpu.logits(IDS[:70]), reference_logits(held, IDS[:70]), atol=platform.bound(), rtol=0)


def test_concurrent_requests_share_passes_and_get_their_own_tokens(platform, opened, held):
    prompts = [IDS[:length] + IDS[200 + length : 205 + length] for length in (3, 40, 150, 42, 9)]
    calls = [(prompt, {"max_tokens": 6 + 4 * index, "draft_tokens": index}) for index, prompt in enumerate(prompts)]
    on_gpu, sizes = opened(max_batch=3), []
    target = target_of(on_gpu)
    target.forward = lambda passes, forward=target.forward: sizes.append(len(passes)) or forward(passes)
    for (prompt, options), result in zip(calls, together(on_gpu, calls), strict=True):
        platform.assert_greedy(held, prompt, result.token_ids, options["max_tokens"])
    assert max(sizes) == (1 if platform.runs_on == "cpu" else 3)


@pytest.mark.matrix(quick="real", ci="Vulkan.*smolvlm|smolvlm.*Vulkan")
@IN_FP32
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma4"])
def test_images_through_rejections_a_reused_prefix_and_a_batch(platform, opened, vision_bundles, tmp_path, family):
    from vision import check_a_conversation

    bundle = shutil.copytree(vision_bundles(family, platform.exported_for, "fp16", ties=False), tmp_path / "bundle")
    assert check_a_conversation(opened(bundle=bundle, max_batch=3), family, ties=False) < platform.bound("fp16")


@pytest.mark.matrix(quick="provider in fp32-qwen3_5_moe|real", ci="^tensorrt on|in fp32-qwen3_5_moe|provider|Vulkan")
@pytest.mark.parametrize("family", NEWER_KINDS)
def test_each_kind_of_layer_through_rejections_a_reused_prefix_and_a_batch(platform, opened, tmp_path, family):
    model = tiny_family(family, ties=platform.is_exact)
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    bundle = make_bundle(tmp_path / "out", checkpoint, None, platform.precision, backend=platform.exported_for)
    on_gpu, held = opened(bundle=bundle, max_batch=3), platform.as_held(model)

    def answer(prompts, draft_tokens):
        options = {"max_tokens": 7, "logprobs": 0, "speculate": "lookup", "draft_tokens": draft_tokens}
        calls = [(prompt, options | {"max_tokens": 7 - 2 * index}) for index, prompt in enumerate(prompts)]
        results = together(on_gpu, calls)
        for (prompt, asked), result in zip(calls, results, strict=True):
            platform.assert_greedy(held, prompt, result.token_ids, asked["max_tokens"])
            platform.assert_logprobs(held, prompt, result)
        return results

    prompt = [*range(3, VOCABULARY), 3]  # so that `lookup` always has a guess, and a wrong one
    (first,) = answer([prompt], 3)
    assert first.stats.accepted < first.stats.drafted
    (second,) = answer([prompt[:-3] + IDS[:9]], 2)
    assert second.stats.reused_tokens == len(prompt) - 3
    answer([prompt[:-3] + IDS[:12], IDS[:9] * 2, IDS[9:12] * 3], 3)
    answer([prompt[:-1]], 1)


@IN_FP32
@pytest.mark.matrix(quick="RTX|provider|CPU|real")
def test_an_overflow_in_a_batch_fails_its_own_request_alone(platform, opened, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", overflowing_model())
    bundle = make_bundle(tmp_path / "out", checkpoint, None, "fp16", backend=platform.exported_for)
    on_gpu = opened(bundle=bundle, max_batch=3)
    calls = [(prompt, {"max_tokens": 4, "speculate": "off"}) for prompt in ([5, 6], [9, 7, 8], [10, 6])]
    expected = [result.token_ids for result in together(on_gpu, calls[::2])]
    first, failed, last = together(on_gpu, calls)
    assert "not finite" in str(failed) and [first.token_ids, last.token_ids] == expected
    later = together(on_gpu, [([11 + index], {"max_tokens": 2}) for index in range(3)])
    assert [len(result.token_ids) for result in later] == [2, 2, 2]  # no lane is left poisoned


def test_another_thread_may_generate(platform, opened, held):
    on_gpu, results = opened(), []
    thread = threading.Thread(target=lambda: results.append(on_gpu.generate([5, 6], max_tokens=6, draft_tokens=2)))
    thread.start()
    thread.join()
    platform.assert_greedy(held, [5, 6], results[0].token_ids, 6)


@IN_FP32
def test_overflow_in_float16_suggests_bf16_and_poisons_nothing(platform, opened, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", overflowing_model())
    on_gpu = opened(bundle=make_bundle(tmp_path / "out", checkpoint, None, "fp16", backend=platform.exported_for))
    before = on_gpu.logits([5, 6])
    with pytest.raises(ForedraftError, match=r"target model's logits are not finite.*bf16"):
        on_gpu.generate([5, 6, 8, 9, 7, 10], max_tokens=2)
    np.testing.assert_array_equal(on_gpu.logits([5, 6]), before)  # with the overflow's slot hidden, not gone
