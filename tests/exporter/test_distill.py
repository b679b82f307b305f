"""`foredraft distill`, on tiny models."""

import collections
import contextlib
import copy
import itertools
import json
import random
import re
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from families import EACH_KIND, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.engines.progress import no_progress
from foredraft.exporter import trained_prompts
from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.checkpoint.tokenizer_files import gather_text_files
from foredraft.exporter.distill import kept_states, packing, prompts, teacher, trainer
from foredraft.exporter.distill import run as distilling
from foredraft.exporter.distill.answering import Job, answer
from foredraft.exporter.distill.device import HOST, Device, choose_device
from foredraft.exporter.distill.run_state import RunState, Text
from foredraft.exporter.distill.settings import KINDS, DistillSettings
from foredraft.exporter.distill.student import WINDOW
from foredraft.exporter.families import FAMILIES
from foredraft.exporter.native import NativeModel
from foredraft.runtime.text.questions import Question
from heads import check_head, eagle3_reference, hidden_states, medusa, medusa_reference, speculators
from quantizers import write
from support import edit_json, invoke, make_bundle, reference_tokens, save_checkpoint, skip_without_gpu, tiny_model


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, unchecked_export):
    """In short rows, as the texts are. Export's check has its own tests, and would take much of the time."""
    monkeypatch.setattr(distilling, "choose_device", lambda: HOST)
    monkeypatch.setattr(distilling, "choose_backend", lambda: ("cpu", None))
    for module in (packing, trainer):
        monkeypatch.setattr(module, "ROW", 64)


@pytest.fixture(scope="module")
def pupil():
    """Its next token depends mostly on the last, as a trained model's does, and it is sure of itself."""
    model = tiny_model(initializer_range=0.04)
    model.model.embed_tokens.weight.data *= 8
    model.lm_head.weight.data *= 30
    return model


@pytest.fixture(scope="module")
def target(tmp_path_factory, pupil):
    return save_checkpoint(tmp_path_factory.mktemp("distill") / "target", pupil)


def texts(seed, count):
    chance = random.Random(seed)
    return [
        "".join(chance.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=chance.randint(3, 9))) for _ in range(count)
    ]


@pytest.fixture
def run(target, tmp_path, monkeypatch):
    """A short run, which ends when its prompts do."""
    monkeypatch.setattr(prompts, "_ROUNDS", 2)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 2)
    (tmp_path / "prompts.txt").write_text("\n".join(texts(0, 12)))

    def run(output="out", force=False, announce=print, **changes):
        settings = {"target": str(target), "prompts": tmp_path / "prompts.txt", "max_tokens": 8, "raw": True} | changes
        distilling.distill(DistillSettings(**settings), tmp_path / output, force, announce=announce)
        return load_file(next((tmp_path / output).glob("*.safetensors")))

    return run


def stop_at(monkeypatch, owner, method, nth):
    """Ctrl-C, once. Returns the list that counts the calls."""
    calls, real = [], getattr(owner, method)

    def stopping(*arguments):
        calls.append(1)
        if len(calls) == nth:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, method, stopping)
    return calls


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_acceptance_rises_well_above_an_untrained_drafters(target, pupil, tmp_path, monkeypatch, kind, record_property):
    (tmp_path / "prompts.txt").write_text("\n".join(texts(0, 150)))
    monkeypatch.setattr(prompts, "_ROUNDS", 2)
    monkeypatch.setattr(trainer, "_LEAST_STEPS", 16)

    def tokens_a_step(name):
        flags = ["--prompts", tmp_path / "prompts.txt", "--kind", kind, "--max-tokens", 16, "--raw"]
        said = invoke("distill", target, *flags, "-o", tmp_path / name)
        assert said.stdout == "" and "held-out guesses accepted" in said.stderr and "foredraft export" in said.stderr
        bundle = make_bundle(tmp_path / f"{name} bundle", target, tmp_path / name)
        with Generator(bundle, threads=1) as generator:
            results = [generator.generate(t, max_tokens=30, speculate="head", draft_tokens=3) for t in texts(1, 8)]
            assert results[0].token_ids == generator.generate(texts(1, 1)[0], max_tokens=30, speculate="off").token_ids
        return sum(r.stats.new_tokens - 1 for r in results) / sum(r.stats.target_steps for r in results)

    trained = tokens_a_step("trained")
    monkeypatch.setattr(trainer.Training, "_step", lambda *arguments: None)
    monkeypatch.setattr(distilling.Eagle3, "_start_attention", lambda self: None)  # which copies without training
    record_property("tokens_a_step", (untrained := tokens_a_step("untrained"), trained))
    assert untrained < 1.15 and trained > 1.7
    assert sorted(path.suffix for path in (tmp_path / "trained").iterdir()) == [".json", ".safetensors", ".txt"]


def test_a_distilled_eagle3_is_the_same_in_training_in_speculators_and_in_its_graph(
    run, target, pupil, tmp_path, monkeypatch
):
    students, finish = [], distilling.Eagle3.files
    monkeypatch.setattr(distilling.Eagle3, "files", lambda self: students.append(self) or finish(self))
    stored = run()
    (student,) = students
    student.load_state_dict({name: stored[name].float() for name in student.state_dict()})
    head, taps = stored["lm_head.weight"].float(), student.taps(2)
    assert_same(stored["embed_tokens.weight"], pupil.model.embed_tokens.weight.bfloat16())

    @torch.no_grad()
    def in_training(tokens, path):
        whole = [*tokens, *path, 0, 0, 0, 0]
        states = torch.stack(unnormed_states(pupil, whole[:-1]), 2)
        batch = packing.alone(Text(0, len(tokens), 0, False, torch.tensor(whole)), states[0], 3)
        return (head @ [*student.guess(batch)][len(path)][0, len(tokens) - 2]).numpy()

    with Generator(make_bundle(tmp_path / "bundle", target, tmp_path / "out"), threads=1) as generator:
        assert check_head(generator, in_training, pause=WINDOW, parents=[-1, 0, -1]) < 1e-3

    config = json.loads((tmp_path / "out" / "config.json").read_text())["speculators_config"]
    config["verifier"]["name_or_path"] = str(target)
    edit_json(tmp_path / "out" / "config.json", speculators_config=config)
    package = speculators().models
    settings = package.Eagle3SpeculatorConfig.from_pretrained(tmp_path / "out")
    settings.transformer_layer_config._attn_implementation = "sdpa"
    theirs = package.Eagle3DraftModel.from_pretrained(tmp_path / "out", config=settings).float()
    reference = eagle3_reference(theirs, pupil, taps, np.arange(len(head)), unnormed_states)
    np.testing.assert_allclose(reference([5, 6, 7, 8], (9, 10)), in_training([5, 6, 7, 8], (9, 10)), atol=0.1)


def unnormed_states(model, tokens):
    """As transformers', but the last is from before the final norm."""
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        return [*hidden_states(model, tokens)[:-1], *last]


def test_distilled_medusa_heads_are_the_papers_and_score_only_the_tokens_they_know(
    run, target, pupil, tmp_path, monkeypatch
):
    monkeypatch.setattr(distilling, "_LEAST_VOCABULARY", 1)
    stored = run(kind="medusa")
    known, reference = stored["0.1.weight"].any(1).numpy(), medusa_reference(stored, pupil)
    assert known.sum() == 256
    with Generator(make_bundle(tmp_path / "bundle", target, tmp_path / "out"), threads=1) as generator:
        expected = lambda *arguments: np.where(known, reference(*arguments), np.nan)  # noqa: E731
        assert check_head(generator, expected, parents=[-1, 0, -1]) < 1e-3


def check_answers(folder, model, backend, error, exact=False):
    """More jobs than sequences, with a shared start, a prompt of several pages, and answers that end early."""
    checkpoint = save_checkpoint(folder / "checkpoint", model)
    native = NativeModel(Checkpoint(str(checkpoint)))
    taps = [0, 1, native.family.shape.layers + 1]
    asked = [[4, 5, *range(20 * row + 10, 20 * row + 10 + length)] for row, length in enumerate([1, 6, 130, 3])]
    settings, scratch = DistillSettings(str(checkpoint)), folder / "scratch"
    if exact:
        alone = [reference_tokens(model, prompt, 6) for prompt in asked]
    else:
        bundle = make_bundle(
            folder / "bundle", checkpoint, None, "int8", backend=backend, taps=tuple(taps), context=160
        )
        with Generator(bundle, threads=1, max_batch=1) as generator:
            alone = [generator.generate(ids, max_tokens=6, speculate="off", temperature=0).token_ids for ids in asked]
    end = alone[1][3]
    with (
        mock.patch.object(teacher, "_sequences", lambda *arguments: 3),
        teacher.open_teacher(native, settings, taps, 160, backend, scratch, no_progress, print) as target,
    ):
        assert target.is_on_gpu == (backend == "cuda")
        jobs = (Job(number, ids, 6, 0.0) for number, ids in enumerate(asked))
        found = {
            job.number: (tokens, target.states(seq_id, range(len(job.ids) // 2, len(tokens) - 1), HOST.place))
            for job, tokens, seq_id in answer(target, jobs, [end], lambda: True)
        }
        tokens, states = found[2]
        assert (target.read(tokens, len(asked[2]) // 2, HOST.place) - states).norm() <= 0.01 * states.norm()
    assert not scratch.exists()
    for number, (prompt, expected) in enumerate(zip(asked, alone, strict=True)):
        tokens, states = found[number]
        assert tokens == [*prompt, *expected[: expected.index(end) + 1 if end in expected else None]]
        theirs = hidden_states(model, tokens[:-1])
        wanted = torch.stack([theirs[0], theirs[1], theirs[-1]], 2)[0, len(prompt) // 2 :]
        if exact:
            torch.testing.assert_close(states.float(), wanted, rtol=0.01, atol=1e-3)  # stored in bfloat16
        assert ((states - wanted).norm(dim=(0, 2)) / wanted.norm(dim=(0, 2))).max() < error


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_answered_as_each_prompt_would_be_alone(tmp_path, family):
    check_answers(tmp_path, tiny_family(family, ties=False), "cpu", error=0.1)


@pytest.mark.matrix(quick="llama", ci="gpt2")
@pytest.mark.parametrize("family", FAMILIES)
def test_in_floats_on_the_standard_operators_answers_and_states_are_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(teacher, "fast_precision", lambda checkpoint: "fp32")
    check_answers(tmp_path, tiny_family(family), "cpu", error=0.01, exact=True)


@pytest.mark.matrix(ci="llama")
@pytest.mark.parametrize("family", EACH_KIND.split("|"))
def test_a_batch_is_answered_on_the_cuda_kernels(tmp_path, cuda_kernels, family):
    check_answers(tmp_path, tiny_family(family, ties=False), "cuda", error=0.1)


def test_where_the_cuda_kernels_cannot_run_the_target_answers_on_the_cpu(run, stand_in_cuda, monkeypatch):
    monkeypatch.setattr(distilling, "choose_backend", teacher.choose_backend)
    notes = []
    run(announce=notes.append)
    said = " ".join(notes)
    assert "torch sees no GPU" in said and "kernels can't run it here" in said and "Answering on cpu" in said


@pytest.mark.gpu
@pytest.mark.real
def test_ten_minutes_of_a_gpu_give_a_head_that_guesses_seven_first_tokens_in_ten(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    skip_without_gpu("cuda")
    if not choose_device().is_gpu:
        pytest.skip("needs torch's build for CUDA")
    said = invoke("distill", "HuggingFaceTB/SmolLM2-360M-Instruct", "--minutes", 10, "-o", tmp_path / "head").stderr
    assert "Answering on cuda" in said
    assert max(map(float, re.findall(r"accepted by depth ([\d.]+)%", said))) >= 70


def test_a_step_of_training_never_waits_for_its_device(run, monkeypatch):
    """These operators need a tensor's values on the host."""
    seen, step = set(), trainer.Training._step

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            is_counter = func is torch.ops.aten._local_scalar_dense.default and any(args[0] is each for each in steps)
            is_masked = func is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool
            seen.add("masked" if is_masked else "counter" if is_counter else func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def watched(self, *arguments):
        steps[:] = [state["step"] for state in self._optimizers[1].state.values()]  # AdamW keeps them on the host
        with Operators() if self._state["steps"] == 1 else contextlib.nullcontext():
            step(self, *arguments)

    steps = []
    monkeypatch.setattr(trainer, "_ON_CPU", trainer._ON_GPU)
    monkeypatch.setattr(trainer.Training, "_step", watched)
    run()
    assert "topk" in seen and not seen & {"_local_scalar_dense", "nonzero", "masked", "masked_select", "_unique2"}


@pytest.mark.parametrize("kind", ["chat", "base", "adapter", "quantized"])
@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's
def test_a_target_writes_its_own_prompts(checkpoint, model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(prompts, "_MOST_OWN", 4)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 1)
    flags, embedding = [], model.model.embed_tokens.weight
    if kind == "base":
        edit_json(checkpoint / "tokenizer_config.json", remove=["chat_template"])
    if kind == "adapter":
        config = peft.LoraConfig(r=4, target_modules=["embed_tokens"], init_lora_weights=False)
        (adapted := peft.get_peft_model(copy.deepcopy(model), config)).save_pretrained(tmp_path / "lora")
        flags, embedding = ["--adapter", tmp_path / "lora"], adapted.merge_and_unload().model.embed_tokens.weight
    if kind == "quantized":
        write(checkpoint, tmp_path, "compressed, w8a16")
        checkpoint = tmp_path / "compressed, w8a16"
    said = invoke("distill", checkpoint, *flags, "--max-tokens", 8, "-o", tmp_path / "head").stderr
    assert "prompts of its own" in said and ("--adapter" in said) == bool(flags)
    stored = load_file(tmp_path / "head" / "model.safetensors")["embed_tokens.weight"]
    torch.testing.assert_close(stored, embedding.bfloat16())


def test_a_held_out_prompt_that_is_nearly_a_trained_one_is_not_scored():
    def asking(*words):
        return Text(0, len(words) + 9, 0, False, torch.tensor([*range(100, 109), *words, 7, 7]))

    trained = [asking(1, 2, 3, 4, 5), asking(11, 12, 13)]
    held_out = [asking(1, 2, 3, 4, 6), asking(1, 2, 21, 22)]
    assert [text.prompt for text in distilling._without_near_copies(held_out, trained)] == [13]


@pytest.mark.parametrize(("owner", "method", "nth"), [(RunState, "add", 9), (trainer.Training, "_step", 5)])
def test_an_interrupted_run_resumes_to_the_same_drafter(run, tmp_path, monkeypatch, owner, method, nth):
    calls = stop_at(monkeypatch, owner, method, nth)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["unfinished"]
    resumed, in_two_runs = run(), len(calls)
    assert_same(resumed, run("whole"))
    assert in_two_runs == len(calls) - in_two_runs + 1  # only what was stopped is done again


def test_another_run_is_not_resumed_and_nothing_is_lost_without_force(run, checkpoints, tmp_path, monkeypatch):
    stop_at(monkeypatch, trainer.Training, "_step", 1)
    with pytest.raises(KeyboardInterrupt):
        run()
    for changes, what in [
        ({"kind": "medusa"}, "kind"),
        ({"raw": False}, "prompts"),
        ({"target": str(checkpoints[0])}, "target"),
    ]:
        with pytest.raises(ForedraftError, match=f"differs in its {what}.*--force"):
            run(**changes)
    with (
        FileLock(tmp_path / "out" / "unfinished" / "lock"),
        pytest.raises(ForedraftError, match="Another distillation"),
    ):
        run(force=True)
    for name in ("training.pt", "answers-0.safetensors", "ledger.json"):
        (tmp_path / "out" / "unfinished" / name).write_bytes(b"damaged")
        with pytest.raises(ForedraftError, match=f"Cannot resume from .*{name}.*--force"):
            run()
    older = {"plan": {"target": "", "kind": "eagle3", "prompts": "", "max_tokens": 8}, "batches": 1}
    (tmp_path / "out" / "unfinished" / "ledger.json").write_text(json.dumps(older))
    with pytest.raises(ForedraftError, match=r"of another release.*--force"):
        run()
    run(force=True)
    with pytest.raises(ForedraftError, match="already holds a drafter"):
        run()
    run(force=True, kind="medusa")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "medusa_lm_head.safetensors",
        "trained_prompts.txt",
    ]
    for place, message in [(checkpoints[0], "didn't write"), (tmp_path / "prompts.txt", "is a file")]:
        with pytest.raises(ForedraftError, match=message):
            run(place, force=True)


def test_states_beyond_the_disk_limit_are_computed_again(run, tmp_path, monkeypatch):
    geometry, finish = [], RunState.finish

    def measuring(self, *arguments):
        files = [load_file(path) for path in self._folder.glob("answers-*")]
        geometry.append(
            sum(tensor.nbytes for file in files for name, tensor in file.items() if name.endswith("states"))
        )
        finish(self, *arguments)

    monkeypatch.setattr(RunState, "finish", measuring)
    ample = run("ample")
    monkeypatch.setattr(kept_states, "_HOST_SHARE", 0)
    assert_same(ample, run("tight", disk=30_000))
    assert geometry[0] > 100_000 and 20_000 < geometry[1] <= 30_000


@pytest.mark.parametrize("floats", [torch.float32, torch.bfloat16], ids=str)
def test_every_product_is_in_the_devices_type(run, monkeypatch, floats):
    """On a CPU without bfloat16, one in that type would take most of the time."""
    monkeypatch.setattr(distilling, "choose_device", lambda: Device(HOST.place, floats))
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 1)
    seen = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                seen.add(args[0].dtype)
            return func(*args, **kwargs or {})

    train = trainer.Training.run  # a drafter's first weights are computed once before it, in float32
    monkeypatch.setattr(trainer.Training, "run", lambda *arguments: seen.discard(torch.float32) or train(*arguments))
    with Products():
        run()
    assert seen == {floats}


def test_the_time_budget_ends_both_stages(run, monkeypatch):
    """Each look at the clock takes a second."""
    ticks = itertools.count()
    monkeypatch.setattr(prompts, "_ROUNDS", 100)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 10_000)
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(ticks))})
    for module in ("run", "trainer"):
        monkeypatch.setattr(f"foredraft.exporter.distill.{module}.time", clock)
    with pytest.raises(ForedraftError, match=r"too few to train on.*more `--minutes`"):
        run(minutes=0.05)
    run(minutes=1)
    assert 60 <= next(ticks) <= 72


def test_held_out_prompts_are_answered_once_and_greedily_and_never_trained_on(target, tmp_path):
    native = NativeModel(Checkpoint(str(target)))
    text = gather_text_files(native.checkpoint, with_defaults=False)
    for count in (2, 21, 150):
        (tmp_path / "prompts.txt").write_text("\n".join(texts(0, count)))
        asked = prompts.Prompts(DistillSettings("", tmp_path / "prompts.txt"), text, native.family.shape, print)
        jobs = [*asked.jobs(done=())]
        answers = collections.Counter((tuple(job.ids), job.held_out, job.temperature > 0) for job in jobs)
        assert len(answers) == count and len(jobs) == asked.count
        assert {(*key[1:], times) for key, times in answers.items()} == {
            (True, False, 1),
            (False, True, prompts._ROUNDS),
        }


def test_an_epoch_has_each_slot_once_and_no_guess_reaches_into_another_text():
    lengths = [3, 200, 20, 70, 32]  # 320 slots
    tokens = [torch.arange(length) + 1000 * number for number, length in enumerate(lengths)]
    given = [Text(number, 1, 0, False, each) for number, each in enumerate(tokens)]
    batches = packing.packed(given, lambda text: text.tokens[:-1, None, None], (5, 3, 2))
    for batch in itertools.islice(batches, 2):
        assert sorted(batch.tokens.flatten().tolist()) == torch.cat([each[1:] for each in tokens]).tolist()
        assert (batch.states[:, :, 0, 0] + 1 == batch.tokens).all()
        for depth in range(3):
            steps = batch.ahead(batch.tokens, depth + 1, depth) - batch.ahead(batch.tokens, 0, depth)
            assert torch.equal(batch.reaches(depth), steps == depth + 1)


def test_bad_input_is_refused_before_any_work(target, pupil, tmp_path):
    def refusal(model, *flags, status=1):
        return invoke(
            "distill", model, "--prompts", tmp_path / "p.txt", "-o", tmp_path / "out", *flags, status=status
        ).stderr

    assert "Cannot read" in refusal(target)
    (tmp_path / "p.txt").write_text(f"Same\nSame\n{'long ' * 200}\n")
    assert "1 different prompt(s) of up to 376 tokens" in refusal(target)
    medusa(tmp_path / "head", pupil)
    assert "a drafter already" in refusal(tmp_path / "head")
    for flags in (
        ["--minutes", "0"],
        ["--minutes", "nan"],
        ["--disk", "much"],
        ["--kind", "dflash"],
        ["--raw", "--system", "x"],
    ):
        assert "Usage" in refusal(target, *flags, status=2)
    assert not (tmp_path / "out").exists()


def test_the_score_says_what_it_rests_on_and_the_prompts_are_recorded(run, target, tmp_path):
    settings = DistillSettings(str(target), tmp_path / "prompts.txt", max_tokens=8, raw=True, kind="medusa")
    score = distilling.distill(settings, tmp_path / "out")
    assert (score.answers, score.tokens, score.overlap) == (1, 8, 0)
    assert "on 1 held-out answer(s) of 8 tokens" in str(score) and "too few" in str(score)
    assert "1 of them answered a prompt that it was trained on" in str(score._replace(overlap=1))
    expected = {trained_prompts.fingerprint(Question("", text)) for text in texts(0, 12)}
    assert trained_prompts.read(tmp_path / "out") == expected
