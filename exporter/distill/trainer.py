"""Fitting a drafter to the target's distributions, for as long as there is time."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engines.progress import Announce
from .device import Device
from .kept_states import KeptStates
from .packing import ROW, alone, packed
from .run_state import RunState, Text
from .student import DEPTH, Batch, Student, TargetInfo

_RATE = 0.003  # at a width of 576, and less for wider models
_WARM_UP = 20  # steps
_COOL_DOWN = 0.7  # of the run, over which the rate falls to nothing
_STATE_WEIGHT = 8.0  # of the error in the estimated state, beside that in its distribution
_MOST_EPOCHS = 12  # more only learn the answers by heart
_EXAMS = 4
_SAVE_SECONDS = 120
_LEAST_STEPS = 32  # in an epoch, if there are rows for so many
_BYTES_A_CHANNEL = 1024  # about what a step takes of a GPU's memory, for each slot and channel, with room to spare


class _Effort(NamedTuple):
    """What a step of training spends. A CPU runs out of time, and a GPU out of texts."""

    rows: int  # at most
    deeper: float  # the share of a depth's rows that go on to the next
    weight: float  # of each depth's loss, against the one before
    tokens: int  # of the vocabulary, which are scored
    iterations: int  # of Muon, which on a CPU takes as long as a thousand slots


_ON_CPU = _Effort(rows=8, deeper=0.35, weight=0.4, tokens=2048, iterations=3)
_ON_GPU = _Effort(rows=64, deeper=1.0, weight=0.7, tokens=8192, iterations=5)


class Training:
    """Trains a student on the target's texts, and saves its progress so that a run can resume.

    No step waits for the device, so a GPU has the next one queued while it computes.
    """

    def __init__(
        self, student: Student, target_info: TargetInfo, states: KeptStates, device: Device, run_state: RunState
    ) -> None:
        self._student = student
        self._target_info = target_info
        self._states = states
        self._device = device
        self._run_state = run_state
        self._effort = _ON_GPU if device.is_gpu else _ON_CPU
        # A softmax ignores what all rows share, which in GPT-2 would use up the digits of bfloat16. A cap doesn't.
        head = target_info.head.float()
        self._head = (head if target_info.shape.logit_cap else head - head.mean(0)).to(device.floats)
        self._rate = _RATE * min((576 / target_info.shape.width) ** 0.5, 1)
        self._parameters = [each for each in student.parameters() if each.requires_grad]
        matrices, vectors = ([p for p in self._parameters if p.ndim == count] for count in (2, 1))
        self._optimizers = [
            # In as few steps as a user has time for, Muon gets a quarter more guesses accepted than AdamW.
            torch.optim.Muon(
                matrices, self._rate, momentum=0.9, ns_steps=self._effort.iterations, adjust_lr_fn="match_rms_adamw"
            ),
            torch.optim.AdamW(vectors, self._rate, weight_decay=0),
        ]
        self._state: dict[str, Any] = {"steps": 0, "slots": 0, "seconds": 0.0, "exams": 0, "score": 0.0, "best": None}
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
        """Trains until time or the epochs run out, and returns the best tokens a step on the held-out texts.

        The student is left with the weights that got that score.
        """
        state = self._state
        slots = sum(text.slots for text in texts)
        rows = self._rows(slots)
        batches = packed(texts, self._states.of, rows, skipped=state["slots"])
        saved_at = now = time.monotonic()
        while state["exams"] < _EXAMS:
            done = min(max(state["seconds"] / max(seconds, 1e-9), state["slots"] / (_MOST_EPOCHS * slots)), 1)
            report(done)
            try:
                if int(done * _EXAMS) > state["exams"]:
                    announce(f"{done:4.0%}, epoch {state['slots'] / slots:.1f}: {self._examine(held_out)}")
                    state["exams"] = int(done * _EXAMS)
                else:
                    self._step(next(batches), done)
                    state |= {"steps": state["steps"] + 1, "slots": state["slots"] + rows[0] * ROW}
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

    def _rows(self, slots: int) -> tuple[int, ...]:
        """Returns how many rows a step of training has at each depth, given the texts' total of `slots`."""
        fitting = self._device.free_bytes // (ROW * self._target_info.shape.width * _BYTES_A_CHANNEL)
        rows = max(min(self._effort.rows, slots // (ROW * _LEAST_STEPS), fitting), 1)
        return tuple(math.ceil(rows * self._effort.deeper**depth) for depth in range(DEPTH))

    def _step(self, batch: Batch, done: float) -> None:
        finals = batch.states[:, :, -1]
        head = self._head[self._scored_tokens(batch)]
        logits = finals.to(head.dtype) @ head.T
        if cap := self._target_info.shape.logit_cap:
            logits = cap * (logits / cap).tanh()
        wanted = logits.softmax(-1) @ head
        losses = []
        with self._device.autocast():
            estimates = [*self._student.guess(batch)]
        for depth, ours in enumerate(estimate.float() for estimate in estimates):
            # The gradient of the cross-entropy is the head's mean row under our distribution, less that under the
            # target's. Written so, no tensor of the vocabulary's size is kept, or computed in float32.
            expected = (ours.detach().to(head.dtype) @ head.T).softmax(-1) @ head
            gradient = expected.float() - batch.ahead(wanted, depth + 1, depth)
            error = (ours - batch.ahead(finals, depth + 1, depth)).square().mean(-1) / self._target_info.spread
            loss = ((ours * gradient).sum(-1) + _STATE_WEIGHT * error) * batch.reaches(depth)
            losses.append(self._effort.weight**depth * loss.mean())
        torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for parameter in self._parameters:
            parameter.grad.nan_to_num_(0.0, 0.0, 0.0)  # skipping such a step would take a wait for the device
        share = min((self._state["steps"] + 1) / _WARM_UP, 1, (1 - done) / _COOL_DOWN)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._rate * share
            with self._device.optimizing():
                optimizer.step()
            optimizer.zero_grad()

    def _scored_tokens(self, batch: Batch) -> Tensor:
        """Chooses the rows of the output layer that a step scores.

        They are those of the batch's own tokens, and others at random, the commoner the likelier.
        """
        vocabulary = self._target_info.vocabulary
        chance = torch.Generator(vocabulary.device).manual_seed(self._state["steps"])
        ranks = (self._target_info.counts + 0.1) * torch.rand(len(vocabulary), generator=chance, device=chance.device)
        own = torch.searchsorted(vocabulary, batch.tokens.flatten()).clamp(max=len(vocabulary) - 1)
        return ranks.index_fill(0, own, math.inf).topk(min(self._effort.tokens, len(ranks))).indices

    def _examine(self, texts: Sequence[Text]) -> str:
        """Scores a chain of greedy guesses from each token of these answers, and returns a line that reports it.

        If the score is the best so far, the student's weights are kept as the best.
        """
        hits: list[Tensor] = []
        with torch.no_grad(), self._device.autocast():
            for text in texts:
                batch = alone(text, self._states.of(text), DEPTH)
                answer = slice(text.prompt - 1 - text.first, None)
                right = [batch.reaches(0)[0, answer]]
                for depth, estimate in enumerate(self._student.guess(batch)):
                    guessed = self._target_info.vocabulary[(estimate[0, answer] @ self._head.T).argmax(-1)]
                    is_right = guessed == batch.ahead(batch.tokens, depth + 1, depth)[0, answer]
                    right.append(right[-1] & batch.reaches(depth)[0, answer] & is_right)
                hits.append(torch.stack(right).sum(1))
        counts = torch.stack(hits).sum(0)
        shares = (counts / counts[0]).tolist()
        if sum(shares) >= self._state["score"]:
            self._state |= {"score": sum(shares), "best": copy.deepcopy(self._student.state_dict())}
        accepted = ", ".join(f"{share:.1%}" for share in shares[1:])
        return f"held-out guesses accepted by depth {accepted}: {sum(shares):.2f} tokens a step"

    def _save(self) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        self._run_state.save_training(self._state | {"student": self._student.state_dict(), "optimizers": optimizers})
