"""Has the target answer prompts for part of the time, and trains a drafter on the answers for the rest."""

import hashlib
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...engines.progress import Announce, Progress, no_progress
from ...errors import ForedraftError
from .. import trained_prompts
from ..checkpoint.reader import Checkpoint
from ..checkpoint.tokenizer_files import gather_text_files
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..native import NativeModel
from ..refusals import open_checkpoint
from ..settings import DEFAULT_DRAFT_VOCABULARY
from .answering import answer
from .device import choose_device
from .eagle3 import Eagle3
from .kept_states import KeptStates
from .medusa import Medusa
from .prompts import Prompts
from .run_state import FORMAT, Plan, RunState, Text, check_destination, open_run_state
from .settings import DistillSettings
from .student import WINDOW, TargetInfo
from .teacher import Teacher, choose_backend, open_teacher
from .trainer import Training

STUDENTS: dict[str, type[Eagle3 | Medusa]] = {"eagle3": Eagle3, "medusa": Medusa}

# The share of the time that answering takes at most, by whether it runs on a GPU and whether training does.
_ANSWERING = {(False, False): 0.45, (True, True): 0.6, (False, True): 0.9, (True, False): 0.1}
_SAVE_SECONDS = 60
_WITH_SHARED_START = 8  # one text in so many has the states of what all prompts start with
_NEAR_COPY = 0.6  # the share of two prompts' different tokens that both have
_COVERED = 0.99  # of the texts' tokens, by those that the drafter can guess
_LEAST_VOCABULARY = 8192  # few texts lack many tokens that are common
_ENOUGH_HELD_OUT = 10  # answers
_SAMPLED = 32  # texts, for the sizes of the final state


class Score(NamedTuple):
    """How the best checkpoint of a distillation did on the held-out answers."""

    tokens_per_step: float
    answers: int
    tokens: int  # in those answers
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
    """Trains a head for the target, writes it to `destination`, and returns its score on held-out answers.

    If `destination` holds an unfinished run, that run is resumed.
    """
    target = _open_target(settings)
    text = gather_text_files(target.checkpoint, with_defaults=False)
    shape = target.family.shape
    kind = STUDENTS[settings.kind]
    prompts = Prompts(settings, text, shape, announce)
    backend, why_no_gpu = choose_backend()
    check_destination(destination, force)  # before the weights download
    plan = Plan(_sampled_digest(target.checkpoint), settings.kind, prompts.digest, settings.max_tokens, FORMAT)
    taps = [*kind.taps(shape.layers), shape.layers + 1]
    device = choose_device()
    if device.place.type == "cuda" and why_no_gpu:
        announce(
            f"Note: the target will answer on the CPU, which gives the drafter far less to learn from. {why_no_gpu}"
        )
    if backend == "cuda" and not device.is_gpu:
        announce("Note: training will run on the CPU, since torch sees no GPU. Install its build for CUDA.")
    with (
        open_run_state(destination, plan, settings.disk, force) as state,
        open_teacher(target, settings, taps, prompts.context, backend, state.scratch, progress, announce) as teacher,
    ):
        verb = "Resuming" if state.texts else "Distilling"
        announce(f"{verb} from {prompts}. Answering on {'cuda' if teacher.is_on_gpu else 'cpu'}, training on {device}.")
        try:
            states = KeptStates(state, teacher, device)
            seconds = 60 * settings.minutes
            if not state.ledger.answered:
                share = _ANSWERING[teacher.is_on_gpu, device.is_gpu]
                _answer(teacher, prompts, text.settings.end_tokens, states, state, share * seconds, progress)
            texts, held_out = _split(state.texts.values(), prompts)
            state.ledger.answered = True
            state.save_answers()
            announce(
                f"Training on {len(texts):,} answers of {_answer_tokens(texts):,} tokens, with {len(held_out)} held "
                f"out. They took {state.ledger.seconds:.0f} seconds."
            )

            target_info = _target_info(target, texts, states, device.place)
            torch.manual_seed(0)
            student = kind(target_info).to(device.place)
            training = Training(student, target_info, states, device, state)
            with progress("Training") as report:
                score = training.run(texts, held_out, seconds - state.ledger.seconds, report, announce)
        except torch.OutOfMemoryError:
            raise ForedraftError(
                f"{device} is out of memory. Free some and run the same command again, or to distill on the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing."
            ) from None
        config, name, tensors = student.files()
        state.finish(config, name, tensors, trained_prompts.encode(prompts.questions))
    seen = set(map(_prompt_of, texts))
    return Score(score, len(held_out), _answer_tokens(held_out), sum(_prompt_of(each) in seen for each in held_out))


def _open_target(settings: DistillSettings) -> NativeModel:
    checkpoint = open_checkpoint(settings.target, settings.revision, adapter=settings.adapter)
    if checkpoint.head_kind:
        raise ForedraftError(f"{settings.target} is a drafter already. Name the model to make one for.")
    try:
        return NativeModel(checkpoint)
    except UnsupportedError:
        raise ForedraftError(
            f"{settings.target} has no native family as it is configured, so its graph could not give a drafter its "
            "hidden states. Use a smaller model as its `--draft`."
        ) from None


def _sampled_digest(checkpoint: Checkpoint) -> str:
    """Returns a digest of samples of the weights, which tells a model from its fine-tunes without reading it all."""
    digest = hashlib.sha256()
    if checkpoint.adapter:
        origin = checkpoint.adapter.origin()
        digest.update(str(origin.commit or origin.digest).encode())
    for path in checkpoint.weight_files():
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()


def _answer(
    teacher: Teacher,
    prompts: Prompts,
    end_tokens: Collection[int],
    states: KeptStates,
    state: RunState,
    seconds: float,
    progress: Progress,
) -> None:
    """Has the teacher answer prompts and saves the texts, until the prompts end or all runs have spent `seconds`."""
    ledger = state.ledger
    began = time.monotonic() - ledger.seconds
    saved_at = ledger.seconds
    with progress("Answering") as report:

        def go_on() -> bool:
            ledger.seconds = time.monotonic() - began
            report(max(min(ledger.seconds / seconds, 1), len(state.texts) / prompts.count))
            return ledger.seconds < seconds

        try:
            for job, tokens, seq_id in answer(teacher, prompts.jobs(set(state.texts)), end_tokens, go_on):
                # A drafter sees no further back than its window, and needs few examples of a system prompt.
                is_whole = job.held_out or job.number % _WITH_SHARED_START == 0
                first = max(len(job.ids) - WINDOW, 0 if is_whole else min(prompts.shared, len(job.ids) - 1))
                states.add(Text(job.number, len(job.ids), first, job.held_out, torch.tensor(tokens)), seq_id)
                if state.has_a_file_to_save or ledger.seconds - saved_at > _SAVE_SECONDS:
                    state.save_answers()
                    saved_at = ledger.seconds
        finally:
            state.save_answers()
        report(1.0)
    teacher.forget()


def _prompt_of(text: Text) -> tuple[int, ...]:
    return tuple(text.tokens[: text.prompt].tolist())


def _answer_tokens(texts: Sequence[Text]) -> int:
    return sum(len(text.tokens) - text.prompt for text in texts)


def _split(texts: Collection[Text], prompts: Prompts) -> tuple[list[Text], list[Text]]:
    """Splits the texts into those to train on and those to hold out.

    Answers of one token are dropped, since the first token of an answer is never guessed.
    """
    usable = sorted((text for text in texts if len(text.tokens) - text.prompt > 1), key=lambda text: text.number)
    trained = [text for text in usable if not text.held_out]
    held_out = [text for text in usable if text.held_out]
    if trained and not prompts.questions:
        held_out = _without_near_copies(held_out, trained)
    if trained and not held_out:  # time ended before their turn
        held_out = [trained.pop()]
    if not trained:
        raise ForedraftError(
            f"The target gave {len(usable)} answer(s) of two tokens or more, which is too few to train on. Run the "
            "same command with more `--minutes`, or start over with prompts that it answers at length."
        )
    return trained, held_out


def _without_near_copies(held_out: Sequence[Text], trained: Sequence[Text]) -> list[Text]:
    """Returns the held-out texts whose prompts are not near copies of a prompt that is trained on.

    A target writes some prompts again and again, and a score on those would flatter its drafter.
    """
    prompts = [set(_prompt_of(text)) for text in trained]
    template = set.intersection(*prompts)
    prompts = [prompt - template for prompt in prompts]

    def is_new(own: set[int]) -> bool:
        return not any((both := len(own & other)) >= _NEAR_COPY * (len(own) + len(other) - both) for other in prompts)

    return [text for text in held_out if is_new(set(_prompt_of(text)) - template)]


def _target_info(target: NativeModel, texts: Sequence[Text], states: KeptStates, place: torch.device) -> TargetInfo:
    shape = target.family.shape
    counts = torch.bincount(torch.cat([text.tokens[text.first + 1 :] for text in texts]), minlength=shape.vocabulary)
    ranked = counts.argsort(descending=True, stable=True)
    needed = int((counts[ranked].cumsum(0) < _COVERED * counts.sum()).sum()) + 1
    size = min(max(needed + -needed % 256, _LEAST_VOCABULARY), DEFAULT_DRAFT_VOCABULARY)
    vocabulary = ranked[:size].sort().values
    sampled = texts[:: -(-len(texts) // _SAMPLED)]
    finals = torch.cat([states.of(text)[text.prompt - 1 - text.first :, -1] for text in sampled]).float()
    tensors = target.checkpoint.open_tensors(lambda share: None)
    weights = Weights.of_model(tensors, target.family.table, "model.", tied=True)
    embedding = weights.read(target.family.table, shape.vocabulary, shape.width)
    head = weights.lm_head(shape.vocabulary, shape.width).scaled(shape.logit_scale).weight[vocabulary.numpy()]
    return TargetInfo(
        target=target.checkpoint.name,
        shape=shape,
        embedding=torch.from_numpy(embedding.astype(np.float32)).to(place, torch.bfloat16),
        head=torch.from_numpy(head.astype(np.float32)).to(place),
        vocabulary=vocabulary.to(place),
        counts=counts[vocabulary].to(place),
        scale=finals.square().mean(0).sqrt(),
        spread=float(finals.var(0).mean()) or 1.0,
    )
