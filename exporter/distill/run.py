"""Has the target answer prompts for half of the time, and trains a drafter on the answers for the rest."""

import hashlib
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from ...engines.progress import Announce, Progress, no_progress
from ...errors import ForedraftError
from ...runtime.text.questions import read_questions
from .. import trained_prompts
from ..checkpoint.tokenizer_files import gather_text_files
from ..errors import UnsupportedError
from ..native import NativeModel
from ..refusals import open_checkpoint
from ..settings import DEFAULT_DRAFT_VOCABULARY
from .device import choose_device
from .eagle3 import Eagle3
from .medusa import Medusa
from .prompts import Asked, plan_batches, read_prompts
from .run_state import Plan, RunState, Text, check_destination, open_run_state
from .settings import DistillSettings
from .student import TargetInfo
from .teacher import Teacher
from .trainer import Training

STUDENTS: dict[str, type[Eagle3 | Medusa]] = {"eagle3": Eagle3, "medusa": Medusa}

_ANSWERING = 0.5  # of the time, at most
_COVERED = 0.98  # of the answers' tokens, by those that the drafter can guess
_LEAST_VOCABULARY = 1024
_ENOUGH_HELD_OUT = 10  # answers
_SAMPLED = 32  # texts, for the sizes of the final state


class Score(NamedTuple):
    """Of the checkpoint that did best on the held-out answers."""

    tokens_per_step: float
    answers: int
    tokens: int  # in those
    overlap: int  # how many of them answer a prompt that it was also trained on

    def __str__(self) -> str:
        said = (
            f"{self.tokens_per_step:.2f} tokens a target step, on {self.answers} held-out answer(s) of "
            f"{self.tokens:,} tokens, which also chose the checkpoint."
        )
        if self.overlap:
            said += f" {self.overlap} of them answered a prompt that it was trained on."
        if self.answers < _ENOUGH_HELD_OUT:
            said += " That is too few to go by: run `foredraft bench` on other prompts."
        return said


def distill(
    settings: DistillSettings,
    destination: Path,
    force: bool = False,
    progress: Progress = no_progress,
    announce: Announce = lambda message: None,
) -> Score:
    """Goes on from an unfinished run."""
    target = _open_target(settings)
    text = gather_text_files(target.checkpoint, with_defaults=False)
    shape = target.family.shape
    kind = STUDENTS[settings.kind]
    questions = read_questions(settings.prompts)
    prompts = read_prompts(questions, settings, text, shape, announce)
    digest = hashlib.sha256(repr(prompts).encode()).hexdigest()
    check_destination(destination, force)  # before the weights download
    plan = Plan(_sampled_digest(target.checkpoint.weight_files()), settings.kind, digest, settings.max_tokens)
    with open_run_state(destination, plan, force) as state:
        device = choose_device()
        verb = "Resuming" if state.ledger.batches else "Distilling"
        announce(f"{verb} on {device}, from {len(prompts)} prompts.")
        try:
            teacher = Teacher(target, kind.taps(shape.layers), device, text.settings.end_tokens)
            _answer(teacher, prompts, state, settings, progress)
            texts, held_out = _split([*state.texts()])
            state.ledger.answered = True
            state.save_ledger()
            count = _answer_tokens(texts)
            announce(f"Training on {len(texts)} answers of {count:,} tokens, with {len(held_out)} held out.")

            target_info = _target_info(target, teacher, texts)
            torch.manual_seed(0)
            student = kind(target_info).to(device.place)
            seconds = 60 * settings.minutes - state.ledger.seconds
            with progress("Training") as report:
                score = Training(student, target_info, teacher, state).run(texts, held_out, seconds, report, announce)
        except torch.OutOfMemoryError:
            raise ForedraftError(
                f"{device} is out of memory. Free some and run the same command again, or to distill on the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            ) from None
        config, name, tensors = student.files()
        state.finish(config, name, tensors, trained_prompts.encode(questions))
    seen = set(map(_prompt_of, texts))
    return Score(score, len(held_out), _answer_tokens(held_out), sum(_prompt_of(each) in seen for each in held_out))


def _open_target(settings: DistillSettings) -> NativeModel:
    checkpoint = open_checkpoint(settings.target, settings.revision)
    if checkpoint.head_kind:
        raise ForedraftError(f"{settings.target} is a drafter already. Name the model to make one for.")
    if checkpoint.adapter or checkpoint.quantization:
        raise ForedraftError(
            f"{settings.target} is an adapter or is pre-quantized, and distilling reads plain checkpoints. Name the "
            "model that it was made from: a drafter for that one works with both."
        )
    try:
        return NativeModel(checkpoint)
    except UnsupportedError:
        raise ForedraftError(
            f"{settings.target} has no native family as it is configured, so its graph could not give a drafter its "
            "hidden states. Use a smaller model as its `--draft`."
        ) from None


def _sampled_digest(files: Sequence[Path]) -> str:
    """Tells a model from its fine-tunes without reading it all."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _answer(
    teacher: Teacher, prompts: list[Asked], state: RunState, settings: DistillSettings, progress: Progress
) -> None:
    ledger = state.ledger
    seconds = 60 * settings.minutes * _ANSWERING
    if ledger.answered:
        return
    ledger.batch_tokens = ledger.batch_tokens or teacher.device.batch_bytes // teacher.token_bytes
    batches = [*plan_batches(prompts, settings.max_tokens, ledger.batch_tokens)]
    with progress("Answering") as report:
        began = time.monotonic()

        def go_on() -> bool:
            share = (ledger.seconds + time.monotonic() - began) / seconds
            report(max(min(share, 1), ledger.batches / len(batches)))
            return share < 1

        for batch in islice(batches, ledger.batches, None):
            began = time.monotonic()
            if not go_on():
                break
            torch.manual_seed(ledger.batches)
            held_out = [prompt.held_out for prompt in batch]
            answers = teacher.answer([prompt.ids for prompt in batch], held_out, settings.max_tokens, go_on)
            state.add(zip(answers, held_out, strict=False), settings.disk, began)
        report(1.0)


def _prompt_of(text: Text) -> tuple[int, ...]:
    return tuple(text.tokens[: text.prompt].tolist())


def _answer_tokens(texts: Sequence[Text]) -> int:
    return sum(len(text.tokens) - text.prompt for text in texts)


def _split(texts: list[Text]) -> tuple[list[Text], list[Text]]:
    """Those to train on, and those to hold out. The first token of an answer is never guessed."""
    usable = [text for text in texts if len(text.tokens) - text.prompt > 1]
    trained = [text for text in usable if not text.held_out]
    held_out = [text for text in usable if text.held_out]
    if trained and not held_out:  # time ended before their turn
        held_out = [trained.pop()]
    if not trained:
        raise ForedraftError(
            f"The target gave {len(usable)} answer(s) of two tokens or more, which is too few to train on. Run the "
            "same command with more `--minutes`, or start over with prompts that it answers at length."
        )
    return trained, held_out


def _target_info(target: NativeModel, teacher: Teacher, texts: Sequence[Text]) -> TargetInfo:
    shape = target.family.shape
    counts = torch.bincount(torch.cat([text.tokens[text.prompt :] for text in texts]), minlength=shape.vocabulary)
    ranked = counts.argsort(descending=True, stable=True)
    needed = int((counts[ranked].cumsum(0) < _COVERED * counts.sum()).sum()) + 1
    size = min(max(needed + -needed % 256, _LEAST_VOCABULARY), DEFAULT_DRAFT_VOCABULARY)
    vocabulary = ranked[:size].sort().values.to(teacher.device.place)
    sampled = texts[:: -(-len(texts) // _SAMPLED)]
    finals = torch.cat([teacher.read(text.tokens)[text.prompt - 1 :, -1] for text in sampled]).float()
    lengths = sorted(len(text.tokens) for text in texts)
    return TargetInfo(
        target=target.checkpoint.name,
        shape=shape,
        embedding=teacher.embedding,
        head=teacher.head[vocabulary],
        vocabulary=vocabulary,
        scale=finals.square().mean(0).sqrt(),
        spread=float(finals.var(0).mean()) or 1.0,
        window=lengths[len(lengths) * 3 // 4],
    )
