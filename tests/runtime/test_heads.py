"""Medusa, EAGLE-3 and DFlash: their logits on every backend, and decoding with them."""

import json
import logging
import shutil

import pytest
from tokenizers import Tokenizer, models

from builder_log import cache_copies, kernels_by_profile
from families import tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.trt.build import build_engines
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.tree_runner import TreeRunner
from foredraft.runtime.drafters import heads
from heads import BLOCK, KINDS, VARIANTS, check_head, deep_model, dflash, difference, eagle3, medusa
from support import (
    VOCABULARY,
    SimulatedClock,
    backends_of,
    edit_manifest,
    interrupted,
    invoke,
    make_bundle,
    reference_tokens,
    save_checkpoint,
    sequence_of,
    tiny_model,
    together,
)

PROMPT = [1, 2, 3, 0, 2, 4, 1]


@pytest.fixture(scope="module", params=KINDS)
def lettered(request, tmp_path_factory):
    """Bundles by precision, whose target has so few tokens that a random head is often right."""
    folder, target = tmp_path_factory.mktemp("letters"), tiny_model(seed=1, vocab_size=5, max_position_embeddings=96)
    save_checkpoint(
        folder / "target", target, Tokenizer(models.WordLevel(dict(zip("abcde", range(5), strict=True)), "a"))
    )
    KINDS[request.param](folder / "head", target)
    return {
        name: make_bundle(folder / name, folder / "target", folder / "head", name)
        for name in ("fp32", "int8", "int6", "int4")
    }


@pytest.mark.matrix(quick="dflash$|medusa$|midlayer")
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_the_reference(head_bundles, variant, record_property):
    bundle, reference = head_bundles(variant)
    with Generator(bundle, threads=1) as generator:
        record_property("difference", worst := check_head(generator, reference))
    assert worst < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_heads_stay_close(head_bundles, kind):
    bundle, reference = head_bundles(kind)
    rough = make_bundle(
        bundle.with_name(f"{kind} rough"), *(bundle.with_name(n) for n in ("target", kind)), draft_precision="int8"
    )
    with Generator(rough, threads=1) as generator:
        assert 1e-3 < check_head(generator, reference, steps=3) < 0.3


@pytest.mark.matrix(quick="dflash-fp16")
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-3), ("fp16", 0.12)])
@pytest.mark.parametrize("kind", KINDS)
def test_on_webgpu_logits_match(software_webgpu, head_bundles, kind, precision, bound):
    bundle, reference = head_bundles(kind, "webgpu", precision)
    with Generator(bundle) as generator:
        assert check_head(generator, reference, steps=3) < bound


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_a_head_compiles_at_the_first_try_and_copies_no_cache(rtx, head_bundles, tmp_path, caplog, kind):
    bundle = shutil.copytree(head_bundles(kind, "tensorrt", "fp16")[0], tmp_path / "bundle")
    with caplog.at_level(logging.DEBUG, "foredraft.tensorrt"):
        build_engines(bundle, [89], form="in-place")  # which a head never has
    assert [record.message for record in caplog.records if record.name == "foredraft"] == []
    assert not any(cache_copies(kernels) for kernels in kernels_by_profile(caplog.messages))


@pytest.mark.matrix(ci="fp32")
@pytest.mark.parametrize(
    ("backend", "precision", "bound"), [("tensorrt", "fp32", 1e-3), ("tensorrt-legacy", "fp16", 0.12)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_engines_compile_and_read_the_targets_states_on_the_device(
    stand_in, head_bundles, tmp_path, kind, backend, precision, bound
):
    world, (bundle, reference) = stand_in(), head_bundles(kind, backend, precision)
    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    assert [outcome.built for outcome in build_engines(bundle)] == [True, True]
    with Generator(bundle) as generator:
        assert check_head(generator, reference, steps=3) < bound
        world.driver.copies.clear()
        result = generator.generate(PROMPT, max_tokens=6, speculate="head", draft_tokens=2)
        assert result.token_ids == reference_tokens(deep_model(), PROMPT, 6) and result.stats.drafted
        downloads = {size for direction, size in world.driver.copies if direction == "down"}
        assert 4 * VOCABULARY not in downloads and max(downloads) <= 16 * 800  # the top logits of 16 rows, and no row
    assert not world.leaks


@pytest.mark.parametrize(("family", "make"), [("gpt2", medusa), ("gpt2", dflash), ("gemma3_text", eagle3)])
def test_other_families_give_their_states(tmp_path, family, make):
    """GPT-2's last norm is rescaled for its head, and Gemma scales its embedding and norms each block's output."""
    reference = make(tmp_path / "head", tiny_family(family))
    target = save_checkpoint(tmp_path / "target", tiny_family(family))
    with Generator(make_bundle(tmp_path / "out", target, tmp_path / "head"), threads=1) as generator:
        assert check_head(generator, reference, steps=3) < 1e-3


def test_states_beyond_float16_reach_a_head(tmp_path):
    target = tiny_model(mlp_bias=True, attention_bias=True)
    first = target.model.layers[0]
    first.self_attn.o_proj.bias.data[0] = first.mlp.down_proj.bias.data[0] = 6e4  # and so twice that in their sum
    reference = dflash(tmp_path / "head", target, extras={"mask_token_id": 3, "target_layer_ids": [0]})
    bundle = make_bundle(
        tmp_path / "out", save_checkpoint(tmp_path / "in", target), tmp_path / "head", "fp16", backend="cuda"
    )
    with Generator(bundle, "cpu", threads=1) as generator:
        assert check_head(generator, reference, steps=2) < 0.12


@pytest.mark.matrix(quick="int6-{}")
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "seed": 5, "repetition_penalty": 1.3}], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
def test_the_output_is_that_of_plain_decoding_to_the_end_of_the_context(lettered, precision, sampling):
    with Generator(lettered[precision], threads=1) as generator:
        plain = generator.generate(PROMPT, speculate="off", logprobs=1, **sampling)
        assert len(PROMPT) + len(plain.token_ids) == 96
        for speculate, length in [("head", None), ("head", 1), ("head", 12), ("auto", None), ("auto", 3)]:
            result = generator.generate(PROMPT, speculate=speculate, draft_tokens=length, logprobs=1, **sampling)
            assert result.token_ids == plain.token_ids
            assert result.logprobs == plain.logprobs or precision == "fp32"
            assert (speculate, length) != ("head", 12) or 0 < result.stats.accepted < result.stats.drafted
        lone = generator.generate([2], max_tokens=9, speculate="head", **sampling)
        assert lone.token_ids == generator.generate([2], max_tokens=9, speculate="off", **sampling).token_ids


@pytest.mark.matrix(quick="cpu")
@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_request_of_a_batch_is_drafted_from_its_own_states(head_bundles, request, monkeypatch, kind, backend):
    """The later prompts share a start with the first, which is copied to their KV caches where the backend can."""
    if backend == "webgpu":
        request.getfixturevalue("software_webgpu")
    (bundle, reference), differences = head_bundles(kind, backend), []
    drafter = heads.HEAD_DRAFTERS[kind]
    scores = drafter.scores

    def checked(self, tokens, path):
        if found := (yield from scores(self, tokens, path)):
            differences.append(difference(found, reference(tokens, path)))
        return found

    def checked_by_depth(self, tokens, paths, scores=TreeRunner.scores):
        if found := (yield from scores(self, tokens, paths)):
            differences.extend(difference(found, reference(tokens, path), row) for row, path in enumerate(paths))
        return found

    monkeypatch.setattr(drafter, "scores", checked)
    monkeypatch.setattr(TreeRunner, "scores", checked_by_depth)
    options, start = {"max_tokens": 5, "speculate": "head", "draft_tokens": 8}, list(range(10, 30))
    prompts = [[*start[:12], 7, 8, 9], [*start[:15], 4], [40, 41]]
    with Generator(bundle, threads=1, max_batch=4) as generator:
        generator.generate(start, **options)
        results = together(generator, [(prompt, options) for prompt in prompts])
    assert [r.token_ids for r in results] == [reference_tokens(deep_model(), prompt, 5) for prompt in prompts]
    assert len(differences) > 12 and max(differences) < 1e-3
    assert backend != "cpu" or [r.stats.reused_tokens for r in results] == [12, 15, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_after_an_interrupt_anywhere_the_guesses_are_right(head_bundles, kind):
    bundle, reference = head_bundles(kind)
    with Generator(bundle, threads=1) as generator:
        target, drafter = sequence_of(generator).target, sequence_of(generator).proposer.neural
        for nth in range(1, 1000, 3):
            tokens = [nth % 200, *PROMPT]
            run(target.prefill(tokens))
            stopped = interrupted(
                lambda t=tokens: run(drafter.scores(t, (5, 6))),
                ("runtime/drafters/heads.py", "runtime/decoding/model_runner.py", "runtime/decoding/head_runner.py"),
                nth,
            )
            assert difference(run(drafter.scores(tokens, (5,))), reference(tokens, (5,))) < 1e-3
            if not stopped:
                break
    assert 10 < nth < 900


def test_auto_drafts_with_a_cheap_head_and_rests_a_dear_one(lettered):
    def run(head_cost):
        with Generator(lettered["int6"], threads=1) as generator:
            clock = SimulatedClock(generator, lambda rows: 1 + 0.02 * rows, lambda rows: head_cost)
            head, passes = backends_of(generator)[1], []
            head.forward = lambda *arguments, forward=head.forward: passes.append(1) or forward(*arguments)
            tokens = 0
            for seed in range(6):
                sequence_of(generator).proposer.drafters[
                    "recycle"
                ].forget()  # it would soon know five letters as well as a head
                tokens += generator.generate(PROMPT, temperature=3, seed=seed).stats.new_tokens
            return clock.now / tokens, len(passes) / tokens

    (cheap_time, cheap_passes), (dear_time, dear_passes) = run(0.01), run(3.0)
    assert cheap_passes > 0.15 and dear_passes < 0.03 and cheap_time < dear_time < 1.05


@pytest.mark.parametrize("kind", ["dflash", "medusa"])
def test_a_block_takes_one_pass_a_step_and_makes_trees(head_bundles, kind):
    with Generator(head_bundles(kind)[0], threads=1) as generator:
        clock = SimulatedClock(generator, lambda rows: 0, lambda rows: 1)
        stats = generator.generate(PROMPT, max_tokens=20, speculate="head", draft_tokens=3 * BLOCK).stats
    assert stats.target_steps - 1 <= clock.now <= stats.target_steps and clock.trees


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_take_a_head(head_bundles, tmp_path, kind):
    bundle, _ = head_bundles(kind)
    assert kind in invoke("inspect", bundle).output
    traced = invoke("run", bundle, "Hi", "--trace", "--speculate", "head", "--max-tokens", 5)
    assert "rejected: head" in traced.output
    invoke("bench", bundle, "--per-task", 1, "--repeats", 1, "--max-tokens", 4, "--report", tmp_path / "report.html")
    target, head = bundle.with_name("target"), bundle.with_name(kind)
    invoke("run", target, "Hi", "--draft", head, "--speculate", "head", "--max-tokens", 3)
    flags = ["--draft-precision", "int8", "--max-tokens", 3, "-o", tmp_path / "tuned"]
    assert kind in invoke("tune", target, "--draft", head, *flags).output


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["eagle3, normed", "dflash", "medusa"])
def test_verify_checks_a_head(head_bundles, monkeypatch, variant):
    monkeypatch.setattr("foredraft.runtime.diagnostics.verify.distribution.SAMPLES", 400)
    rows = invoke("verify", head_bundles(variant, precision="int6")[0], "--json").stdout
    checks = {check["name"]: check["status"] for check in json.loads(rows)["checks"]}
    assert {checks[name] for name in ("greedy, head", "seeded, head", "distribution, rejection", "batch")} == {"passed"}


def test_asking_for_the_wrong_kind_of_draft_names_the_right_one(head_bundles, generator):
    with pytest.raises(ForedraftError, match=r"needs a Medusa.*has a draft model. Use speculate='model'"):
        generator.generate(PROMPT, speculate="head")
    with Generator(head_bundles("medusa")[0]) as headed, pytest.raises(ForedraftError, match="Use speculate='head'"):
        headed.generate(PROMPT, speculate="model")


def test_a_head_beside_another_target_is_refused(head_bundles, bundles, tmp_path):
    bundle = shutil.copytree(head_bundles("medusa")[0], tmp_path / "bundle")
    other = json.loads((bundles["fp32"] / "manifest.json").read_text())["target"]
    edit_manifest(bundle, target=other)
    with pytest.raises(ForedraftError, match="contradicts"):
        Generator(bundle)
