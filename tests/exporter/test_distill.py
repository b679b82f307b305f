"""`foredraft distill`, on tiny models."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from families import EACH_KIND, tiny_family
from foredraft import ForedraftError, Generator
from foredraft.exporter import trained_prompts
from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.distill import prompts, trainer
from foredraft.exporter.distill import run as distilling
from foredraft.exporter.distill.device import Device
from foredraft.exporter.distill.run_state import RunState
from foredraft.exporter.distill.settings import KINDS, DistillSettings
from foredraft.exporter.distill.student import Batch
from foredraft.exporter.distill.teacher import Teacher
from foredraft.exporter.families import FAMILIES
from foredraft.exporter.native import NativeModel
from foredraft.runtime.text.questions import Question
from heads import check_head, eagle3_reference, hidden_states, medusa, medusa_reference, speculators
from support import edit_json, invoke, make_bundle, reference_tokens, save_checkpoint, tiny_model

CPU = Device(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(distilling, "choose_device", lambda: CPU)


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
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 10)
    (tmp_path / "prompts.txt").write_text("\n".join(texts(0, 12)))

    def run(output="out", force=False, **changes):
        settings = {"target": str(target), "prompts": tmp_path / "prompts.txt", "max_tokens": 8, "raw": True} | changes
        distilling.distill(DistillSettings(**settings), tmp_path / output, force)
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
    monkeypatch.setattr(Device, "step_tokens", 400)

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
    student._target_info.embedding[:] = stored["embed_tokens.weight"]

    @torch.no_grad()
    def in_training(tokens, path):
        whole = [*tokens, *path, 0, 0, 0, 0]
        states = torch.stack(unnormed_states(pupil, whole[:-1]), 2)
        batch = Batch(
            torch.tensor([whole]), states, torch.tensor([[len(tokens) - 2]]), torch.tensor([[len(whole) - 1]])
        )
        return (head @ [*student.guess(batch)][len(path)][0, 0]).numpy()

    with Generator(make_bundle(tmp_path / "bundle", target, tmp_path / "out"), threads=1) as generator:
        assert check_head(generator, in_training, parents=[-1, 0, -1]) < 1e-3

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


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_answered_as_each_prompt_would_be_alone(tmp_path, family):
    """With a shared start, padding, and rows that end early. A window or a bias would see padding, and gets none."""
    model = tiny_family(family)
    native = NativeModel(Checkpoint(str(save_checkpoint(tmp_path, model))))
    lengths = [3, 3, 3] if getattr(model.config, "sliding_window", None) or family == "lfm2" else [1, 6, 3]
    asked = [[4, 5, *range(20 * row + 10, 20 * row + 10 + length)] for row, length in enumerate(lengths)]
    alone = [reference_tokens(model, prompt, 12) for prompt in asked]
    end = alone[1][3]
    answers = Teacher(native, [0, 1], CPU, [end]).answer(asked, [True] * 3, 12, lambda: True)
    for prompt, expected, answer in zip(asked, alone, answers, strict=True):
        tokens = [*prompt, *expected[: expected.index(end) + 1 if end in expected else None]]
        assert (answer.tokens.tolist(), answer.prompt) == (tokens, len(prompt))
        states = hidden_states(model, tokens[:-1])
        wanted = torch.stack([states[0], states[1], states[-1]], 2)[0]
        torch.testing.assert_close(answer.states.float(), wanted, rtol=0.01, atol=1e-3)  # stored in bfloat16


@pytest.mark.parametrize(("owner", "method", "nth"), [(RunState, "add", 2), (trainer.Training, "_step", 5)])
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
    assert_same(run("ample"), run("tight", disk=30_000), tolerance=0.01)
    assert geometry[0] > 100_000 and 20_000 < geometry[1] <= 30_000


@pytest.mark.parametrize("floats", [torch.float32, torch.bfloat16], ids=str)
def test_every_product_is_in_the_devices_type(run, monkeypatch, floats):
    """On a CPU without bfloat16, one in that type would take most of the time."""
    monkeypatch.setattr(distilling, "choose_device", lambda: Device(CPU.place, floats))
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 1)
    seen = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                seen.add(args[0].dtype)
            return func(*args, **kwargs or {})

    with Products():
        run()
    assert seen == {floats}


def test_the_time_budget_ends_both_stages(run, monkeypatch):
    """Each look at the clock takes a second."""
    ticks = itertools.count()
    monkeypatch.setattr(prompts, "_ROUNDS", 100)
    monkeypatch.setattr(trainer, "_MOST_EPOCHS", 10_000)
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(ticks))})
    for module in ("run", "trainer", "run_state"):
        monkeypatch.setattr(f"foredraft.exporter.distill.{module}.time", clock)
    with pytest.raises(ForedraftError, match=r"too few to train on.*more `--minutes`"):
        run(minutes=0.05)
    run(minutes=1)
    assert 60 <= next(ticks) <= 72


def test_held_out_prompts_are_never_trained_on_and_batches_keep_their_size():
    chance = random.Random(0)
    for _ in range(30):
        lengths = sorted(chance.choices(range(1, 300), k=chance.randint(2, 700)))
        asked = [prompts.Asked([index] * length, chance.random() < 0.1) for index, length in enumerate(lengths)]
        batches = [*prompts.plan_batches(asked, 50, limit := chance.randint(10, 50_000))]
        assert all(len(batch) == 1 or len(batch) * (len(batch[-1].ids) + 50) <= limit for batch in batches)
        counts = np.bincount([prompt.ids[0] for batch in batches for prompt in batch])
        assert counts.tolist() == [1 if prompt.held_out else prompts._ROUNDS for prompt in asked]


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
