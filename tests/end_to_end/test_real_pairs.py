"""distilgpt2 as a draft on real weights: for gpt2, and for a model with another tokenizer."""

import numpy as np
import pytest
import transformers
from scipy.special import log_softmax

from foredraft import Generator
from support import make_bundle, reference_logits, reference_tokens

pytestmark = pytest.mark.real

DRAFT = "distilbert/distilgpt2"
SAMPLING = [{}, {"temperature": 0.7, "top_p": 0.9, "seed": 1}]


def assert_drafts_and_changes_nothing(generator, prompt, least_share):
    for sampling in SAMPLING:
        options = sampling | {"max_tokens": 64, "logprobs": 1}
        plain = generator.generate(prompt, speculate="off", **options)
        drafted = generator.generate(prompt, speculate="model", draft_tokens=1, **options)
        assert drafted.logprobs == plain.logprobs == generator.generate(prompt, **options).logprobs
        assert drafted.stats.accepted > least_share * drafted.stats.drafted > 0


def test_gpt2_matches_transformers_and_is_drafted_by_distilgpt2(tmp_path):
    name, prompt = "openai-community/gpt2", "The lighthouse keeper climbed the stairs, and"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(prompt)
    expected = reference_tokens(model, ids, 40)
    with Generator(make_bundle(tmp_path / "fp32", name, DRAFT, draft_precision="int8")) as generator:
        assert generator.generate(prompt, max_tokens=40, speculate="model").token_ids == expected
        logits = generator.logits(ids + expected)
    # All of a row's logits share an offset of up to 300, whose rounding no probability depends on.
    exact = log_softmax(reference_logits(model.double(), ids + expected), axis=1)
    np.testing.assert_allclose(log_softmax(logits, axis=1), exact, atol=1e-3, rtol=0)
    with Generator(make_bundle(tmp_path / "int6", name, DRAFT, "int6", warm=True)) as generator:
        assert (tmp_path / "int6" / "warm-table.json").exists()  # from a model that has no chat template
        assert_drafts_and_changes_nothing(generator, prompt, 0.4)
        rounded = log_softmax(generator.logits(ids + expected), axis=1)
    assert (np.exp(exact) * (exact - rounded)).sum(axis=1).mean() < 0.01


def test_smollm2_is_drafted_by_distilgpt2_through_the_text(tmp_path):
    bundle = make_bundle(tmp_path / "out", "HuggingFaceTB/SmolLM2-360M-Instruct", DRAFT, "int8", context=512)
    with Generator(bundle) as generator:
        question = "What happened in 1969, and why is the café called 月?"
        assert_drafts_and_changes_nothing(generator, [{"role": "user", "content": question}], 0.2)
