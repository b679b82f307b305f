"""SmolLM2-135M-Instruct, against transformers."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from scipy.special import log_softmax

from foredraft import Generator
from foredraft.runtime.diagnostics.verify.memoized import MemoizedBackend
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from support import check_tree_passes, make_bundle, open_target, pipeline, reference_logits, reference_tokens, run_pass

pytestmark = pytest.mark.real

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Explain in a few sentences why the sea is salty.",
    "Write a Python function that reverses a list.",
    "Summarize: " + "The ferry left the harbour at dawn, and the gulls followed it out to the island. " * 13,
]


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def real_bundles(tmp_path_factory):
    """Each drafted by a copy in another precision, which disagrees with it now and then."""
    folder = tmp_path_factory.mktemp("real")
    return {
        own: make_bundle(folder / own, NAME, NAME, own, warm=own == "int6", draft_precision=draft, context=512)
        for own, draft in (("fp32", "int4"), ("int8", "int4"), ("int6", "int4"), ("int4", "int8"))
    }


@pytest.mark.parametrize("question", QUESTIONS, ids=lambda question: question[:9])
def test_fp32_logits_tokens_and_text_match_transformers(real_bundles, reference, tokenizer, question):
    prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
    expected = reference_tokens(reference, prompt, 48)
    with Generator(real_bundles["fp32"], threads=2) as generator:
        result = generator.generate(chat(question), max_tokens=48, speculate="model")
        logits = generator.logits(prompt + expected)
    assert (result.token_ids, result.stats.prompt_tokens) == (expected, len(prompt))
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    np.testing.assert_allclose(logits, reference_logits(reference, prompt + expected), atol=1e-3, rtol=0)


def test_verify_passes_and_the_default_precision_is_well_within_its_limit(real_bundles):
    checks = {check.name: check for check in verify_bundle(real_bundles["int6"], threads=1).checks}
    assert {check.status for name, check in checks.items() if "auto" not in name} == {"passed"}
    assert 0.001 < checks["reference"].figures["mean_kl"] < 0.02


def test_the_warmed_table_guesses_in_a_first_request(real_bundles):
    rates = {}
    for precision in ("int6", "int8"):  # only the first is warmed
        with Generator(real_bundles[precision], threads=2) as generator:
            stats = generator.generate(chat(QUESTIONS[0]), max_tokens=48, speculate="recycle", draft_tokens=7).stats
        rates[precision] = stats.new_tokens / stats.target_steps
    assert rates["int6"] > 1.1 * rates["int8"]


def test_every_node_of_a_tree_matches_transformers(real_bundles, reference):
    with closing(open_target(real_bundles["fp32"])) as backend:
        assert check_tree_passes(backend, reference, np.random.default_rng(0), nodes=13, rounds=3) < 1e-3


@pytest.mark.matrix(ci="greedy|int6")
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.95, "seed": 1}], ids=["greedy", "seeded"])
def test_speculation_changes_no_bit(real_bundles, precision, sampling):
    """The prompt ends just before slot 256, where attention starts a new block of keys."""
    prompt = chat(QUESTIONS[2][:-170] + "Continue the story.")
    options = sampling | {"max_tokens": 32, "logprobs": 1}
    with Generator(real_bundles[precision], threads=2) as generator:
        # Most of the passes are the draft's, and repeat from one length to the next. The target's are all run.
        models = pipeline(generator).models
        pipeline(generator).decode_with(models | {"draft": MemoizedBackend(models["draft"], "draft")})
        plain = generator.generate(prompt, speculate="off", **options)
        assert plain.stats.prompt_tokens < 256 < plain.stats.prompt_tokens + plain.stats.new_tokens
        for length in (None, *range(1, 9)):
            drafted = generator.generate(prompt, speculate="model", draft_tokens=length, **options)
            assert drafted.logprobs == plain.logprobs and drafted.stats.accepted > 0


def test_a_row_off_the_first_branch_keeps_its_bits_only_in_its_own_vector_lane(real_bundles, standard_operators):
    """Why int8 verifies chains alone on standard operators. 16 is a multiple of every processor's lanes."""
    ids = np.random.default_rng(0).integers(100, 5000, size=42).tolist()
    with closing(open_target(real_bundles["int8"])) as backend:
        run_pass(backend, 0, ids, range(-1, 41), 1)

        def logits(start, siblings):
            tokens = [ids[start], *[7] * siblings, ids[start + 1]]
            return run_pass(backend, start, tokens, [-1] + [0] * (siblings + 1), 1).logits(0).copy()

        rows = [[logits(start, siblings) for siblings in (0, 2, 16)] for start in range(40, 20, -3)]
        assert not backend.limits.takes_trees
    assert all((chain == in_lane).all() for chain, _, in_lane in rows)
    assert any((chain != beside).any() for chain, beside, _ in rows)


@pytest.mark.parametrize("precision", ["int8", "int6"])
def test_a_quantized_model_stays_close_to_fp32(real_bundles, reference, tokenizer, precision):
    prompt = tokenizer.apply_chat_template(chat(QUESTIONS[0]), add_generation_prompt=True)["input_ids"]
    with Generator(real_bundles[precision], threads=2) as generator:
        ids = prompt + generator.generate(prompt, max_tokens=64).token_ids
        ours = log_softmax(generator.logits(ids)[len(prompt) :], axis=1)
    exact = log_softmax(reference_logits(reference, ids)[len(prompt) :], axis=1)
    assert (np.exp(exact) * (exact - ours)).sum(axis=1).mean() < 0.02


@pytest.mark.matrix(ci="tensorrt$|cuda")
@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-legacy", "cuda"])
def test_a_gpus_graph_matches_transformers_on_the_cpu(reference, tmp_path, backend):
    bundle = make_bundle(tmp_path / "out", NAME, None, "fp16", backend=backend, context=512)
    with closing(open_target(bundle)) as target:
        assert (
            check_tree_passes(target, reference, np.random.default_rng(0), nodes=7, rounds=2, tie=0.1, prompt=20) < 0.1
        )


def test_webgpu_gives_the_cpus_greedy_tokens(software_webgpu, real_bundles, tmp_path):
    options = {"max_tokens": 8, "draft_tokens": 3}
    with Generator(real_bundles["fp32"]) as generator:
        expected = generator.generate("The capital of France is", **options).token_ids
    bundle = make_bundle(tmp_path / "out", NAME, NAME, "fp32", draft_precision="int8", backend="webgpu", context=64)
    with Generator(bundle) as generator:
        result = generator.generate("The capital of France is", **options)
    assert result.token_ids == expected and result.stats.accepted > 0
