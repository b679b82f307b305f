"""Whole models on Foredraft's CUDA kernels: against transformers, and bit for bit in every kind of pass.

Each test runs on the stand-ins, and with `-m gpu` on a real GPU.
"""

import numpy as np
import onnx
import pytest

from families import NEWER_KINDS, family_cases, from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.backend import ForwardInput
from foredraft.engines.bundle.manifest import PAGED
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.paged import models
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from heads import KINDS, assistant, check_head, with_mtp
from support import (
    BOUNDS,
    VOCABULARY,
    backends_of,
    check_tree_passes,
    make_bundle,
    overflowing_model,
    path_to,
    pipeline,
    reference_logits,
    rounded,
    save_checkpoint,
    target_of,
    together,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=384).tolist()
TREE = [-1, 0, 0, 1, 2, 2, -1, 6, 3]
RECURRENT = ("lfm2", "qwen3_5_text", "qwen3_5_moe_text")
HEADS = [*KINDS, "eagle3, two qwen3 layers", "dflash, second of two"]
CASES = family_cases(["fp16"], ["int4"], ["int8"], ["bf16"])


def logits_of(backend, passes):
    """By sequence."""
    scores = backend.forward(passes)
    return {key: np.array([scores[key].logits(row) for row in range(part.num_logits)]) for key, part in passes.items()}


def check_bits(backend):
    """One text in wide passes, and then in a prefill, single rows, a tree, a batch, and another's shared pages."""
    expected = np.vstack(
        [logits_of(backend, {0: ForwardInput.chain(at, IDS[at : at + 50], 50)})[0] for at in range(0, 200, 50)]
    )

    def check(found, positions):
        np.testing.assert_array_equal(found, expected[positions])

    check(logits_of(backend, {1: ForwardInput.chain(0, IDS[:189])})[1], [188])
    path = path_to(5, TREE)
    tokens = [IDS[189 + path.index(node)] if node in path else node for node in range(len(TREE))]
    backend.copy(0, 2, 70)
    found = logits_of(
        backend,
        {
            2: ForwardInput.chain(70, IDS[70:73], 3),
            1: ForwardInput(189, tokens, TREE, len(TREE)),
            3: ForwardInput.chain(0, IDS[:140]),
        },
    )
    check(found[1][path], [189, 190, 191])
    check(found[2], [70, 71, 72])
    check(found[3], [139])
    backend.commit(1, 189, path)
    check(logits_of(backend, {1: ForwardInput.chain(192, IDS[192:193])})[1], [192])
    logits_of(backend, {2: ForwardInput.chain(60, [0] * 9)})  # into pages that sequence 0 has too
    check(logits_of(backend, {0: ForwardInput.chain(199, IDS[199:200])})[0], [199])


@pytest.mark.matrix(quick="stand-in-llama-int4|real", ci="llama|(gemma4_text|gpt2|lfm2|olmo3|phi3|qwen3|moe_text)-fp16")
@pytest.mark.parametrize(("family", "precision"), CASES)
def test_each_family_matches_transformers_and_keeps_every_bit(cuda_kernels, family_bundles, family, precision):
    model, bundle = tiny_family(family, ties=False), family_bundles(family, "cuda", precision, ties=False)
    with Generator(bundle, max_batch=4) as generator:
        backend, bound = target_of(generator), BOUNDS[precision]
        held = rounded(model, "cuda", precision)
        assert check_tree_passes(backend, held, np.random.default_rng(1), 7, 2, tie=bound, prompt=61) < bound
        assert backend.last_pass().captured
        assert pipeline(generator).bundle.manifest.target.keeps_bits == (family not in RECURRENT)
        if family not in RECURRENT:
            check_bits(backend)


@pytest.mark.parametrize(("family", "launches"), [("llama", 5), ("qwen2", 5), ("qwen3", 6)])
@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_a_layer_is_five_launches_or_six_with_norms_of_heads(tmp_path, family, precision, launches):
    counts = []
    for layers in (2, 3):
        model = from_config(tiny_config(family, num_hidden_layers=layers))
        checkpoint = save_checkpoint(tmp_path / f"{layers}", model)
        bundle = make_bundle(tmp_path / f"{layers}.out", checkpoint, None, precision, backend="cuda")
        graph = open_bundle(bundle).manifest.target.auxiliaries[PAGED]
        nodes = onnx.load(bundle / graph, load_external_data=False).graph.node
        counts.append(len(nodes))
        assert precision == "int4" or {node.domain for node in nodes} == {"foredraft"}
    assert counts[1] - counts[0] == launches


@pytest.mark.matrix(quick="stand-in-int8|real", ci="bf16")
@pytest.mark.parametrize("precision", ["int8", "int4", "fp16", "bf16"])
def test_speculation_and_other_clients_change_no_bit(cuda_kernels, gpu_bundles, precision):
    options = {"max_tokens": 10, "temperature": 0.9, "seed": 3, "logprobs": 2}
    prompts = [IDS[:70], IDS[:66] + IDS[80:83], IDS[100:103]]
    with Generator(gpu_bundles("cuda", precision)) as generator:
        plain = [generator.generate(prompt, speculate="off", **options) for prompt in prompts]
        pipeline(generator).forget()
        ways = [{"speculate": "model", "draft_tokens": 6}, {}, {"draft_tokens": 3}]
        results = together(generator, [(prompt, options | way) for prompt, way in zip(prompts, ways, strict=True)])
        assert [(each.token_ids, each.logprobs) for each in results] == [(one.token_ids, one.logprobs) for one in plain]
        assert 0 < results[0].stats.accepted < results[0].stats.drafted
        assert all(backend.last_pass().captured for backend in backends_of(generator))


@pytest.mark.matrix(quick="stand-in-eagle3-fp16|real", ci="dflash|medusa")
@pytest.mark.parametrize(("variant", "precision"), [*((name, "fp16") for name in HEADS), ("eagle3", "bf16")])
def test_a_head_reads_its_target_s_pages(cuda_kernels, head_bundles, variant, precision):
    bundle, reference = head_bundles(variant, "cuda", precision)
    with Generator(bundle) as generator:
        assert all(backend.limits.copies for backend in backends_of(generator))
        assert check_head(generator, reference, steps=3) < BOUNDS[precision]


@pytest.mark.slow
def test_gemma_s_assistant_attends_to_its_target_s_pages(cuda_kernels, tmp_path):
    model = tiny_family("gemma4_text", ties=False)
    reference = assistant(tmp_path / "head", model, use_ordered_embeddings=False, tie_word_embeddings=False)
    target = save_checkpoint(tmp_path / "in", model)
    with Generator(make_bundle(tmp_path / "out", target, tmp_path / "head", "fp16", backend="cuda")) as generator:
        assert all(backend.limits.copies for backend in backends_of(generator))
        assert check_head(generator, reference, steps=3) < BOUNDS["fp16"]


@pytest.mark.matrix(ci="real")
def test_an_assistant_with_clustered_embeddings_drafts_for_an_int4_target(cuda_kernels, tmp_path):
    model = tiny_family("gemma4_text", ties=False)
    target = save_checkpoint(tmp_path / "in", model)
    assistant(tmp_path / "clustered", model)
    with Generator(
        make_bundle(tmp_path / "other", target, tmp_path / "clustered", "int4", backend="cuda")
    ) as generator:
        result = generator.generate(IDS[:9], max_tokens=5, speculate="head", draft_tokens=2)
        assert result.stats.drafted and result.token_ids == generator.generate(IDS[:9], max_tokens=5).token_ids


@pytest.mark.slow
def test_a_recurrent_model_s_own_head_drafts(cuda_kernels, tmp_path):
    config = tiny_config("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    reference = with_mtp(tmp_path / "in", from_config(config))
    with Generator(make_bundle(tmp_path / "out", tmp_path / "in", None, "fp16", backend="cuda")) as generator:
        assert check_head(generator, reference, steps=3) < BOUNDS["fp16"]


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in NEWER_KINDS if name in RECURRENT])
def test_recurrent_requests_share_passes_and_keep_their_own_states(cuda_kernels, family_bundles, family):
    model = tiny_family(family, ties=False)
    options = {"logprobs": 0, "speculate": "lookup", "draft_tokens": 2}
    prompts = [IDS[:9] * 2, IDS[:150], IDS[9:12] * 3, IDS[:140] + IDS[200:260], IDS[20:22]]
    calls = [(prompt, options | {"max_tokens": 9 - index}) for index, prompt in enumerate(prompts)]
    with Generator(family_bundles(family, "cuda", "fp16", ties=False), max_batch=3) as generator:
        for prompt, result in zip(prompts, together(generator, calls), strict=True):
            rows = reference_logits(model, prompt + result.token_ids)[len(prompt) - 1 : -1]
            expected = rows[range(len(rows)), result.token_ids] - np.log(np.exp(rows).sum(axis=1))
            assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=BOUNDS["fp16"])


def test_an_overflow_fails_its_own_request_alone_and_poisons_no_page(cuda_kernels, tmp_path):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", overflowing_model())
    with Generator(make_bundle(tmp_path / "out", checkpoint, None, "fp16", backend="cuda"), max_batch=3) as generator:
        calls = [(prompt, {"max_tokens": 3, "speculate": "off"}) for prompt in ([5, 6], [9, 7, 8], [10, 6])]
        expected = [result.token_ids for result in together(generator, calls[::2])]
        first, failed, last = together(generator, calls)
        assert isinstance(failed, ForedraftError) and "not finite" in str(failed)
        assert [first.token_ids, last.token_ids] == expected
        assert [result.token_ids for result in together(generator, [calls[0]] * 3)] == expected[:1] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_kernels", ["real"], indirect=True)
@pytest.mark.parametrize("precision", ["int8", "int4", "fp16", "bf16"])
def test_verify_demands_equal_bits_and_passes(cuda_kernels, gpu_bundles, precision):
    verdict = verify_bundle(gpu_bundles("cuda", precision))
    assert verdict.passed and verdict.tie_margin == 0, verdict.cause


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "mistral"])
def test_sliding_layers_give_back_the_pages_before_their_window(cuda_kernels, tmp_path, family, monkeypatch):
    """With a head that reads them, trees across the drop, and prefixes that are reused from saved windows."""
    monkeypatch.setattr(models, "_PROCESSORS_FOR_WIDEST", 1000)  # so that a large GPU drops as early
    fewer = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
    changes = fewer | {"enable_moe_block": False} if family == "gemma4_text" else {"num_hidden_layers": 1}
    model = from_config(tiny_config(family, max_position_embeddings=4096, **changes))
    head = reference = None
    if family == "gemma4_text":
        head = tmp_path / "head"
        reference = assistant(head, model, use_ordered_embeddings=False, tie_word_embeddings=False)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), head, "fp16", backend="cuda")
    prompt, options = (IDS * 2)[:700], {"max_tokens": 4, "logprobs": 0}
    with Generator(bundle) as generator:
        backend, bound = target_of(generator), BOUNDS["fp16"]
        assert check_tree_passes(backend, model, np.random.default_rng(2), 9, 4, tie=bound, prompt=500) < bound
        assert backend.cache.sliding.pages_in_use <= 4
        pipeline(generator).forget()
        plain = generator.generate(prompt, speculate="off", **options)
        longer = [*prompt, *plain.token_ids[:2]]
        again, other = together(generator, [(longer, options | {"max_tokens": 2}), ([*prompt[:-4], 5, 6], options)])
        assert again.logprobs == plain.logprobs[2:] and min(each.stats.reused_tokens for each in (again, other)) > 690
        rows = reference_logits(model, [*prompt[:-4], 5, 6, *other.token_ids])[-5:-1]
        assert (rows.max(axis=1) - rows[range(4), other.token_ids]).max() < bound
        assert not reference or check_head(generator, reference, steps=2, pause=400) < bound
