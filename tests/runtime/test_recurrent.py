"""Models with a recurrent state: taking guesses back, saved states, and a recurrent model as the draft."""

import copy
import gc
import weakref
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from families import from_config, tiny_config, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.backend import ForwardInput
from foredraft.engines.bundle import memory_plan
from foredraft.engines.bundle.geometry import MOST_UNSETTLED
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.paged.host_pages import HostRecurrentStates
from foredraft.engines.states.recurrent import RecurrentStates
from foredraft.runtime.diagnostics.bench.forward_latency import time_passes
from foredraft.runtime.diagnostics.verify.run import verify_bundle
from support import (
    VOCABULARY,
    backends_of,
    byte_tokenizer,
    interrupted,
    make_bundle,
    open_target,
    reference_tokens,
    save_checkpoint,
    target_of,
    together,
)

IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=384).tolist()


def blurred(model, noise=0.015):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1))
    return model


def pair(folder, model, precision, draft_tokenizer=None):
    target = save_checkpoint(folder / "target", model)
    draft = save_checkpoint(folder / "draft", blurred(model), draft_tokenizer)
    return make_bundle(folder / "bundle", target, draft, precision, draft_precision="int8")


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    return pair(tmp_path_factory.mktemp("hybrids"), tiny_family("qwen3_5_text"), "int6")


def count_rows(backend):
    """The list gets the rows of each pass."""
    rows, forward = [], backend.forward
    backend.forward = lambda passes: rows.append(sum(len(part.tokens) for part in passes.values())) or forward(passes)
    return rows


def cold(bundle, prompt, **options):
    with Generator(bundle, threads=1, max_batch=1) as generator:
        return generator.generate(prompt, speculate="off", logprobs=1, **options).logprobs


@pytest.mark.matrix(ci="greedy-qwen3_5_moe|seeded-qwen3_5_text|seeded-lfm2")
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "lfm2"])
@pytest.mark.parametrize("temperature", [0, 0.9], ids=["greedy", "seeded"])
def test_2000_tokens_keep_every_bit_of_plain_decoding(tmp_path, family, temperature):
    bundle = pair(tmp_path, from_config(tiny_config(family, max_position_embeddings=2048)), "int6")
    options = {"temperature": temperature, "seed": 3, "max_tokens": 2000, "logprobs": 1}
    with Generator(bundle, threads=1) as generator:
        plain = generator.generate(IDS[:20], speculate="off", **options)
        drafted = generator.generate(IDS[:20], speculate="model", draft_tokens=3, **options)
    assert drafted.logprobs == plain.logprobs and len(plain.token_ids) == 2000
    assert 100 < drafted.stats.accepted < drafted.stats.drafted - 100


def test_a_rejection_costs_neither_model_another_pass(hybrids):
    with Generator(hybrids, threads=1) as generator:
        target, draft = map(count_rows, backends_of(generator))
        stats = generator.generate(IDS[:100], max_tokens=60, speculate="model", draft_tokens=4).stats
    assert 0 < stats.accepted < stats.drafted
    assert len(target) == 2 + stats.target_steps and sum(target) == 100 + stats.target_steps + stats.drafted
    assert sum(draft) <= 100 + stats.target_steps + stats.drafted


def test_a_recurrent_draft_with_another_tokenizer_is_not_run_from_its_start_again(tmp_path):
    bundle = pair(tmp_path, tiny_family("lfm2"), "fp32", byte_tokenizer(reverse=True))
    prompt = "the thin man ran in the rain, and then in the sun. " * 3
    with Generator(bundle, threads=1) as generator:
        expected = generator.generate(prompt, max_tokens=30, speculate="off").token_ids
        rows = count_rows(backends_of(generator)[1])
        assert generator.generate(prompt, max_tokens=30, speculate="model", draft_tokens=2).token_ids == expected
    assert rows[0] == 64 and max(rows[2:]) < 10


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_conversation_resumes_from_its_saved_states(hybrids, max_batch):
    with Generator(hybrids, threads=1, max_batch=max_batch) as generator:
        draft_rows = count_rows(backends_of(generator)[1])

        def reused(prompt):
            draft_rows.clear()
            result = generator.generate(prompt, max_tokens=12, logprobs=1, speculate="model", draft_tokens=2)
            assert result.logprobs == cold(hybrids, prompt, max_tokens=12)
            assert sum(draft_rows) < len(prompt) - result.stats.reused_tokens + 45
            return result.stats.reused_tokens, result.token_ids

        first = IDS[:100]
        _, answer = reused(first)
        assert reused(first)[0] == 99  # asked again
        second = first + answer + IDS[100:140]
        assert reused(second)[0] >= 111
        edited = first + answer + IDS[250:300]
        assert reused(edited)[0] >= 111
        assert reused(edited[:-5] + IDS[200:240])[0] == len(edited) - 5  # the template dropped its `<think>`


def test_a_system_prompt_is_reused_once_two_prompts_have_shared_it(hybrids):
    prompts = [IDS[:70] + IDS[first : first + 60] for first in (100, 170, 240, 310)]
    with Generator(hybrids, threads=1, max_batch=1) as generator:
        results = [generator.generate(prompt, max_tokens=4, logprobs=1) for prompt in prompts]
    assert [result.stats.reused_tokens for result in results] == [0, 0, 70, 70]
    assert results[-1].logprobs == cold(hybrids, prompts[-1], max_tokens=4)


@pytest.mark.matrix(quick="int4-qwen3_5_moe")
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "lfm2"])
@pytest.mark.parametrize("precision", ["int8", "int6", "int4"])
def test_a_request_has_the_same_bits_in_a_batch(tmp_path, family, precision):
    bundle = pair(tmp_path, tiny_family(family), precision)
    prompts = [IDS[:90] + IDS[100 + 9 * index : 101 + 12 * index] for index in range(6)]
    calls = [(p, {"max_tokens": 20, "logprobs": 1, "draft_tokens": index % 4}) for index, p in enumerate(prompts)]
    with Generator(bundle, threads=1, max_batch=1) as generator:
        alone = [generator.generate(p, max_tokens=20, logprobs=1, speculate="off").logprobs for p in prompts]
    with Generator(bundle, threads=1, max_batch=4) as generator:  # whose KV caches overflow, so that some wait
        assert [result.logprobs for result in together(generator, calls)] == alone


def test_after_an_interrupt_anywhere_the_next_answer_is_right(hybrids):
    files = ("engines/states/*.py", "engines/backend.py", "runtime/decoding/save_points.py")
    files += ("engines/paged/*.py", "runtime/decoding/model_runner.py")
    prompts = [IDS[:40] + IDS[first : first + 12] for first in (50, 70)]
    options = {"max_tokens": 4, "speculate": "model", "draft_tokens": 2, "logprobs": 1}
    expected = [cold(hybrids, prompt, max_tokens=4) for prompt in prompts]
    with Generator(hybrids, threads=1, max_batch=1) as generator:
        nth = 1
        while interrupted(lambda: generator.generate(prompts[0], **options), files, nth):
            assert [generator.generate(prompt, **options).logprobs for prompt in prompts] == expected, nth
            nth += 17
    assert nth > 500


class _Tokens:
    """Buffers whose state is the very tokens that it has seen."""

    class Saved(list):
        __hash__ = object.__hash__

    def __init__(self):
        self.live, self.saved = {}, weakref.WeakSet()

    def save(self, seq_id, rows):
        self.saved.add(saved := self.Saved(map(list, self.live[seq_id])))
        return saved

    def restore(self, seq_id, saved):
        self.live[seq_id] = list(map(list, saved or ([], [])))


@pytest.mark.parametrize("seed", range(5))
def test_any_pass_that_may_start_finds_exactly_the_tokens_before_it(seed):
    random, buffers = np.random.default_rng(seed), _Tokens()
    states, texts = RecurrentStates(SimpleNamespace(spare_saves=2), buffers, None), [[], [], []]
    for number in range(600):
        seq_id, other = random.permutation(3)[:2].tolist()
        wanted = max(len(texts[seq_id]) - int(random.choice([0, 0, 0, 1, 3, 20, 70])), 0)
        start = states.resumable(seq_id, wanted)
        assert start <= wanted
        if random.random() < 0.1:
            states.share(seq_id, other, start)
            texts[other] = texts[seq_id][:start]
            assert states.resumable(other, start) == start
        tokens = [(number, row) for row in range(random.integers(1, 40))]
        part = ForwardInput.chain(start, tokens)._replace(num_guesses=int(random.integers(50)))
        replay = states.begin(seq_id, part)
        folded, kept = buffers.live[seq_id]
        rows = kept[: replay.replayed] + tokens
        assert folded + rows == texts[seq_id][:start] + tokens
        buffers.live[seq_id] = [folded + rows[: replay.folded], rows[replay.folded :][:MOST_UNSETTLED]]
        states.finish(seq_id, part, replay)
        texts[seq_id][start:] = tokens
        if random.random() < 0.3:
            states.save(seq_id, len(texts[seq_id]))
        assert len(buffers.saved) <= 3 + 2


def test_the_memory_plan_counts_the_states_and_closing_frees_them(hybrids):
    manifest = open_bundle(hybrids).manifest
    geometry = manifest.target.geometry
    with Generator(hybrids, threads=1) as generator:
        generator.generate(IDS[:50], max_tokens=2)
        (state,) = target_of(generator)._recurrent.read(0, range(0))
        assert state.nbytes == geometry.state_bytes > 0
        watched = weakref.ref(state)
        del state
    gc.collect()
    assert watched() is None
    plans = memory_plan.plan_memory(manifest)
    assert plans["target"].cache == geometry.capacity * geometry.slot_bytes + 4 * geometry.state_bytes
    with pytest.raises(ForedraftError, match=r"recurrent states.* of 8 requests.*Lower `max_batch`"):
        memory_plan.check_caches_fit(manifest, memory_plan.total_memory(plans, False) + 1000, geometry.context, 8)


def test_a_draft_longer_than_can_be_taken_back_is_refused(hybrids):
    with Generator(hybrids, threads=1) as generator:
        result = generator.generate(IDS[:9], max_tokens=70, speculate="model", draft_tokens=31, logprobs=1)
        assert result.logprobs == cold(hybrids, IDS[:9], max_tokens=70)
        with pytest.raises(ForedraftError, match="31"):
            generator.generate(IDS[:9], draft_tokens=32)


def test_an_overflow_leaves_no_trace_in_the_state(tmp_path):
    model = from_config(tiny_config("qwen3_5_text"))
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[7, 0] = 10
    model.model.layers[0].linear_attn.in_proj_qkv.weight.data[:, 0] = 3e38
    model.model.layers[0].input_layernorm.weight.data[0] = 1
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None)
    with Generator(bundle) as generator:
        with pytest.raises(ForedraftError, match="not finite"):
            generator.generate([5, 6, 8, 7, 9], max_tokens=2)
        assert generator.generate([5, 6, 8], max_tokens=3).token_ids == reference_tokens(model, [5, 6, 8], 3)


def test_passes_are_timed_after_each_length(hybrids):
    with closing(open_target(hybrids)) as backend:
        costs = time_passes({"target": backend}, [100, 5], repeats=2)
    assert [len(each["target"]) for each in costs] == [8, 8]


def fold_everything(monkeypatch):
    resume = HostRecurrentStates.resume

    def folding(self, seq_id, resumed):
        resume(self, seq_id, resumed._replace(folded=resumed.folded + rows[seq_id] - resumed.settled))

    def noting(self, seq_id, part, begin=RecurrentStates.begin):
        rows[seq_id] = part.start + len(part.tokens)
        return begin(self, seq_id, part)

    rows = {}
    monkeypatch.setattr(RecurrentStates, "begin", noting)
    monkeypatch.setattr(HostRecurrentStates, "resume", folding)


def lose_accepted_guesses(monkeypatch):
    begin = RecurrentStates.begin

    def forgetful(self, seq_id, part):
        replay = begin(self, seq_id, part)
        if replay.replayed:
            layers = self._geometry.recurrence
            recent = self._buffers.read(seq_id, range(0))[0].view(np.float32)
            recent[layers.history * layers.width : (layers.history + MOST_UNSETTLED) * layers.width] = 0
        return replay

    monkeypatch.setattr(RecurrentStates, "begin", forgetful)


def never_restore_a_saved_state(monkeypatch):
    restore = HostRecurrentStates.restore
    monkeypatch.setattr(
        HostRecurrentStates, "restore", lambda self, seq_id, saved: saved is None and restore(self, seq_id, None)
    )


@pytest.mark.parametrize("fault", [fold_everything, lose_accepted_guesses, never_restore_a_saved_state])
def test_verify_catches_a_state_that_is_not_rolled_back(family_bundles, monkeypatch, fault):
    for stage in ("check_distributions", "check_batch", "check_answers"):  # which come later, and take seconds
        monkeypatch.setattr(f"foredraft.runtime.diagnostics.verify.run.{stage}", lambda *arguments: [])
    bundle = family_bundles("qwen3_5_text", "cpu", "int6")
    assert "state" in [check.name for check in verify_bundle(bundle).checks if check.status == "passed"]
    fault(monkeypatch)
    assert verify_bundle(bundle).cause.startswith("The recurrent state or sliding window is not rolled back")
