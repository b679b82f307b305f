"""DSpark: the branches that its graph follows, on every backend, and decoding with them."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from families import tiny_family
from foredraft import Generator
from foredraft.engines.bundle.geometry import TOP_K
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.trt.build import build_engines
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.token_sequence import TokenSequence
from heads import BLOCK, branch_difference, check_head, deep_model, dspark, dspark_flat
from support import (
    backends_of,
    make_bundle,
    pipeline,
    reference_tokens,
    save_checkpoint,
    sequence_of,
    tiny_model,
    together,
)

PROMPT = [1, 2, 3, 0, 2, 4, 1]


def guesses_after(generator, tokens):
    """A function from a path to the drafter's scores."""
    sequence, tokens = sequence_of(generator), TokenSequence(tokens)
    run(sequence.target.prefill(tokens))
    return lambda path: run(sequence.proposer.neural.scores(tokens, path))


def check_branches(generator, reference):
    """Along the greedy path and the likeliest others, as the reference finds them. Returns the largest error."""
    head, scores_of = pipeline(generator).bundle.manifest.head, guesses_after(generator, PROMPT)
    beam, worst = [(1.0, ())], 0.0
    for _ in range(head.guesses):
        longer, ends = [], set()
        for chance, path in beam:
            expected = reference(PROMPT, path)
            best = np.argsort(-expected.logits)[: head.candidates]
            shares = np.exp(expected.logits[best]) / np.exp(expected.logits[best]).sum()
            longer += [(chance * share, (*path, int(token))) for share, token in zip(shares, best, strict=True)]
            if path[-1:] not in ends:  # a recurrent bias is that of the first branch to end in the token
                worst = max(worst, branch_difference(scores_of(path), expected))
            ends.add(path[-1:])
        beam = [longer[0], *sorted(longer[1:], reverse=True)[: head.branches - 1]]
    assert scores_of(beam[0][1]) is None
    return worst


def check_own_guesses(generator, reference):
    """Where rounding may choose other branches: along the drafter's greedy path, and after its second best guess."""
    scores_of = guesses_after(generator, PROMPT)
    paths, path = [(scores_of(()).top_ids.item(0, 1),)], ()
    while scores := scores_of(path):
        paths.append(path)
        path += (scores.top_ids.item(0, 0),)
    assert len(path) >= BLOCK - 1
    return max(branch_difference(scores_of(path), reference(PROMPT, path)) for path in paths)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    """The target, a head with a recurrent bias, and its reference, which holds on the graph's branches alone."""
    folder = tmp_path_factory.mktemp("recurrent")
    reference = dspark(folder / "head", deep_model(), markov_head_type="rnn")
    return save_checkpoint(folder / "target", deep_model()), folder / "head", reference


@pytest.mark.parametrize("variant", ["dspark", "dspark, gated"])
def test_the_likeliest_paths_get_their_bias_at_every_depth(head_bundles, variant):
    bundle, reference = head_bundles(variant)
    with Generator(bundle, threads=1) as generator:
        assert check_branches(generator, reference) < 1e-3


def test_a_token_from_far_down_is_promoted(tmp_path):
    """With a bias that outweighs the logits, most guesses are not among the top logits that a pass returns."""
    reference = dspark(tmp_path / "head", deep_model(), reduced=False, strength=30)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", deep_model()), tmp_path / "head")
    path, ranks = (), []
    with Generator(bundle, threads=1) as generator:
        scores_of = guesses_after(generator, PROMPT)
        while scores := scores_of(path):
            expected, guess = reference(PROMPT, path), scores.top_ids.item(0, 0)
            assert guess == expected.logits.argmax()
            ranks.append((expected.unbiased > expected.unbiased[guess]).sum())
            path += (guess,)
    assert max(ranks[1:]) > TOP_K


@pytest.mark.matrix(quick="cpu", ci="cpu")
@pytest.mark.parametrize("backend", ["cpu", "cuda", "webgpu", "tensorrt"])
def test_a_recurrent_bias_follows_each_branch(request, recurrent, tmp_path, backend):
    *checkpoints, reference = recurrent
    bundle = runnable(request, backend, make_bundle(tmp_path / "out", *checkpoints, backend=backend), tmp_path)
    with Generator(bundle) as generator:
        assert check_branches(generator, reference) < 1e-3


def runnable(request, backend, bundle, folder):
    """Puts in place what runs the backend here. `cuda` then has its standard operators."""
    if backend == "tensorrt":
        request.getfixturevalue("stand_in")()
        build_engines(bundle := shutil.copytree(bundle, folder / "built"))
    elif backend != "cpu":
        request.getfixturevalue({"cuda": "stand_in_cuda", "webgpu": "software_webgpu"}[backend])
    return bundle


@pytest.mark.matrix(ci="(cuda|webgpu)-fp32-dspark, deepspec")
@pytest.mark.parametrize("variant", ["dspark", "dspark, deepspec", "dspark, gated"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", ["cuda", "webgpu", "tensorrt"])
def test_a_gpu_follows_the_same_branches(request, head_bundles, tmp_path, backend, precision, variant):
    bundle, reference = head_bundles(variant, backend, precision)
    bound = 1e-3 if precision == "fp32" else 0.12
    with Generator(runnable(request, backend, bundle, tmp_path)) as generator:
        assert check_head(generator, reference, steps=2) < bound
        assert (check_branches if precision == "fp32" else check_own_guesses)(generator, reference) < bound
        drafted = generator.generate(PROMPT, max_tokens=6, speculate="head", draft_tokens=6)
        assert drafted.token_ids == reference_tokens(deep_model(), PROMPT, 6) and drafted.stats.drafted
        assert not any(backend.last_pass().fallback for backend in backends_of(generator))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_gpu_drafts_with_a_quantized_bias(request, head_bundles, tmp_path, backend):
    bundle = runnable(request, backend, head_bundles("dspark", backend, "int4")[0], tmp_path)
    with Generator(bundle) as generator:
        plain = generator.generate(PROMPT, max_tokens=5, speculate="off")
        drafted = generator.generate(PROMPT, max_tokens=5, speculate="head", draft_tokens=4)
    assert drafted.token_ids == plain.token_ids and drafted.stats.drafted


@pytest.mark.matrix(ci="real")
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("variant", ["dspark", "dspark, deepspec", "dspark, gated"])
def test_the_cuda_kernels_follow_them_too(cuda_kernels, head_bundles, variant, precision):
    bundle, reference = head_bundles(variant, "cuda", precision)
    with Generator(bundle) as generator:
        assert all(backend.limits.copies for backend in backends_of(generator))
        assert check_own_guesses(generator, reference) < (0.12 if precision == "fp16" else 0.3)
        plain, drafted = (generator.generate(PROMPT, max_tokens=4, speculate=name) for name in ("off", "head"))
    assert drafted.token_ids == plain.token_ids


def test_the_bias_is_trimmed_with_the_draft_vocabulary(tmp_path, monkeypatch):
    """For Liquid's layout and a recurrent target, on the CPU's kernels."""
    target = tiny_family("lfm2")
    whole = dspark_flat(tmp_path / "head", target, "liquid")
    kept = np.arange(target.config.vocab_size) % 3 > 0
    monkeypatch.setattr("foredraft.exporter.heads.export.likely_tokens", lambda *_: np.flatnonzero(kept))

    def reference(tokens, path):
        expected = whole(tokens, path)
        return expected._replace(logits=np.where(kept, expected.logits, np.nan))

    bundle = make_bundle(
        tmp_path / "out", save_checkpoint(tmp_path / "in", target), tmp_path / "head", "int8", draft_precision="int8"
    )
    assert open_bundle(bundle).manifest.draft.has_kernels
    with Generator(bundle, threads=1) as generator:
        assert check_own_guesses(generator, reference) < 0.3


@pytest.mark.matrix(quick="int6", ci="int6")
@pytest.mark.parametrize("precision", ["fp32", "int6"])
def test_the_output_is_that_of_plain_decoding_to_the_end_of_the_context(tmp_path, precision):
    """The target has so few tokens that a random head is often right."""
    target = tiny_model(seed=1, vocab_size=5, max_position_embeddings=48)
    letters = Tokenizer(models.WordLevel(dict(zip("abcde", range(5), strict=True)), "a"))
    dspark(tmp_path / "head", target)
    checkpoint = save_checkpoint(tmp_path / "in", target, letters)
    calls = [(PROMPT, {}), (PROMPT[:3], {"temperature": 0.9, "seed": 5, "repetition_penalty": 1.3}), ([2], {})]
    with Generator(make_bundle(tmp_path / "out", checkpoint, tmp_path / "head", precision), threads=1) as generator:
        plain = [generator.generate(prompt, speculate="off", **options).token_ids for prompt, options in calls]
        for drafting in ({"speculate": "head", "draft_tokens": 12}, {}):
            results = together(generator, [(prompt, options | drafting) for prompt, options in calls])
            assert [result.token_ids for result in results] == plain
            assert not drafting or all(0 < result.stats.accepted < result.stats.drafted for result in results)
    assert len(PROMPT) + len(plain[0]) == 48
