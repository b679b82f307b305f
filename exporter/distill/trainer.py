"""Fitting a drafter to the target's distributions, for as long as there is time."""

import copy
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...engines.progress import Announce
from .run_state import RunState, Text
from .student import Batch, Student, TargetInfo
from .teacher import Answered, Teacher

_RATE = 0.005  # at a width of 576, and less for wider models
_WARM_UP = 20  # steps
_COOL_DOWN = 0.7  # of the run, over which the rate falls to nothing
_DEEPER = 0.7  # what each further guess counts, against the one before
_STATE_WEIGHT = 3.0  # of the error in the estimated state, beside that in its distribution
_MOST_EPOCHS = 12  # more only learn the answers by heart
_EXAMS = 10
_SAVE_SECONDS = 120
_MOST_READ = 4  # times a step's answer tokens, with prompts and padding


class Training:
    def __init__(self, student: Student, target_info: TargetInfo, teacher: Teacher, run_state: RunState) -> None:
        self._student = student
        self._target_info = target_info
        self._teacher = teacher
        self._run_state = run_state
        self._rate = _RATE * min((576 / target_info.shape.width) ** 0.5, 1)
        matrices, vectors = ([p for p in student.parameters() if p.ndim == count] for count in (2, 1))
        self._optimizers = [
            # In as few steps as a user has time for, Muon gets a quarter more guesses accepted than AdamW.
            torch.optim.Muon(matrices, self._rate, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(vectors, self._rate, weight_decay=0),
        ]
        self._state: dict[str, Any] = {"steps": 0, "seconds": 0.0, "exams": 0, "score": 0.0, "best": None}
        if saved := run_state.training():
            student.load_state_dict(saved.pop("student"))
            for optimizer, state in zip(self._optimizers, saved.pop("optimizers"), strict=True):
                optimizer.load_state_dict(state)
            self._state = saved

    def run(
        self,
        texts: Sequence[Text],
        held_out: Sequence[Text],
        seconds: float,
        report: Callable[[float], None],
        announce: Announce,
    ) -> float:
        """Leaves the student as it was at its best, and returns its held-out tokens a step."""
        state = self._state
        groups = self._grouped(texts)
        saved_at = now = time.monotonic()
        while state["exams"] <= _EXAMS:
            done = min(max(state["seconds"] / max(seconds, 1e-9), state["steps"] / (_MOST_EPOCHS * len(groups))), 1)
            report(done)
            try:
                if done * _EXAMS >= state["exams"]:
                    announce(f"{done:4.0%}, step {state['steps']}: {self._examine(held_out)}")
                    state["exams"] = int(done * _EXAMS) + 1
                else:
                    epoch, place = divmod(state["steps"], len(groups))
                    self._step(random.Random(epoch).sample(groups, len(groups))[place], done)
                    state["steps"] += 1
            except KeyboardInterrupt:
                self._save()
                raise
            before = now
            now = time.monotonic()
            state["seconds"] += now - before
            if now - saved_at > _SAVE_SECONDS:
                self._save()
                saved_at = now
        self._save()
        self._student.load_state_dict(state["best"])
        return float(state["score"])

    def _step(self, texts: Sequence[Text], done: float) -> None:
        batch = self._batch(texts)
        target_info = self._target_info
        losses = []
        finals = batch.states[:, :, -1]
        with self._teacher.device.autocast():
            for depth, estimate in enumerate(self._student.guess(batch)):
                if not (real := batch.reaches(depth)).any():
                    break
                ours = estimate[real].float()
                theirs = batch.at(finals, depth + 1)[real].float()
                target_probs = self._teacher.capped(self._logits(theirs)).softmax(-1)
                loss = functional.cross_entropy(self._logits(ours), target_probs)
                losses.append(
                    _DEEPER**depth * (loss + _STATE_WEIGHT * (ours - theirs).square().mean() / target_info.spread)
                )
        torch.stack(losses).sum().backward()
        if torch.nn.utils.clip_grad_norm_(self._student.parameters(), 1.0).isfinite():
            for optimizer in self._optimizers:
                share = min((self._state["steps"] + 1) / _WARM_UP, 1, (1 - done) / _COOL_DOWN)
                optimizer.param_groups[0]["lr"] = self._rate * share
                with self._teacher.device.optimizing():
                    optimizer.step()
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def _examine(self, texts: Sequence[Text]) -> str:
        """How a chain of greedy guesses would fare from each token of these answers."""
        hits: list[Tensor] = []
        with torch.no_grad(), self._teacher.device.autocast():
            for batch in map(self._batch, self._grouped(texts)):
                right = [batch.reaches(0)]
                for depth, estimate in enumerate(self._student.guess(batch)):
                    guessed = self._target_info.vocabulary[self._logits(estimate).argmax(-1)]
                    right.append(right[-1] & batch.reaches(depth) & (guessed == batch.at(batch.tokens, depth + 2)))
                hits.append(torch.stack(right).sum((1, 2)))
        counts = torch.stack(hits).sum(0)
        shares = (counts / counts[0]).tolist()
        if sum(shares) >= self._state["score"]:
            self._state |= {"score": sum(shares), "best": copy.deepcopy(self._student.state_dict())}
        accepted = ", ".join(f"{share:.0%}" for share in shares[1:])
        return f"held-out guesses accepted by depth {accepted}: {sum(shares):.2f} tokens a step"

    def _logits(self, states: Tensor) -> Tensor:
        head = self._target_info.head
        return (states.to(head.dtype) @ head.T).float()

    def _batch(self, texts: Sequence[Text]) -> Batch:
        """The target reads again what there was no room on disk for."""
        answers = [
            Answered(
                t.tokens, t.prompt, self._run_state.states(*t.states) if t.states else self._teacher.read(t.tokens)
            )
            for t in texts
        ]
        return Batch.of(answers, self._teacher.device.place)

    def _grouped(self, texts: Sequence[Text]) -> list[list[Text]]:
        """Into steps, with little padding."""
        most = self._teacher.device.step_tokens
        groups = list[list[Text]]([[]])
        for text in sorted(texts, key=lambda t: (t.prompt.bit_length() > 7, (len(t.tokens) - t.prompt) // 16, _mix(t))):
            group = [*groups[-1], text]
            answer = max(len(t.tokens) - t.prompt for t in group)
            whole = max(len(t.tokens) for t in group)
            if len(group) > 1 and len(group) * max(answer, whole / _MOST_READ) > most:
                groups.append([])
            groups[-1].append(text)
        return groups

    def _save(self) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        self._run_state.save_training(self._state | {"student": self._student.state_dict(), "optimizers": optimizers})


def _mix(text: Text) -> int:
    """Keeps texts of one batch of answers, which are alike, out of one step."""
    return int(text.tokens.sum()) % 1009
