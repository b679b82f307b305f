"""What a distillation has done so far, in a folder inside its output. Every file appears whole or not at all."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import msgspec
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ...engines.files import write_atomically
from ...errors import ForedraftError
from ...version import VERSION
from .. import trained_prompts
from .teacher import Answered

UNFINISHED = "unfinished"
_RESULTS = ("config.json", "model.safetensors", "medusa_lm_head.safetensors", trained_prompts.FILE)
_START_OVER = "Add `--force` to start over, or name another folder with `-o`."


class Plan(msgspec.Struct, frozen=True):
    """A run goes on only from one that agrees in all of these."""

    target: str  # a digest of its weights
    kind: str
    prompts: str  # a digest of their tokens
    max_tokens: int


class Ledger(msgspec.Struct):
    plan: Plan
    batch_tokens: int = 0  # fixed by the first run, since it decides which prompts a batch has
    batches: int = 0  # answered
    seconds: float = 0.0  # spent on those
    answered: bool = False  # enough


class Text(NamedTuple):
    """One answer. Its states stay on disk."""

    tokens: Tensor
    prompt: int
    held_out: bool
    states: tuple[Path, str] | None  # a file and a name in it, if there was room


class RunState:
    def __init__(self, destination: Path, plan: Plan) -> None:
        self._destination = destination
        self._folder = destination / UNFINISHED
        self._ledger = self._folder / "ledger.json"
        self._training = self._folder / "training.pt"
        self.ledger = Ledger(plan)
        if self._ledger.exists():
            with _reading(self._ledger):
                self.ledger = msgspec.json.decode(self._ledger.read_bytes(), type=Ledger)
        for field in Plan.__struct_fields__:
            if getattr(self.ledger.plan, field) != getattr(plan, field):
                raise ForedraftError(
                    f"{destination} holds an unfinished run that differs in its {field.replace('_', ' ')}. To resume "
                    f"it, repeat its command. {_START_OVER}"
                )
        for path in self._folder.glob("*.partial"):
            path.unlink()

    def add(self, answers: Iterable[tuple[Answered, bool]], disk: int, began: float) -> None:
        """A batch, each with whether it is held out. States are kept while they all take less than `disk` bytes."""
        used = sum(self._batch(number).stat().st_size for number in range(self.ledger.batches))
        room = min(disk - used, shutil.disk_usage(self._folder).free // 2)
        tensors = {}
        for index, (answer, held_out) in enumerate(answers):
            tensors[f"{index}.tokens"] = torch.cat([torch.tensor([answer.prompt, held_out]), answer.tokens]).int()
            if (room := room - answer.states.nbytes) >= 0:
                tensors[f"{index}.states"] = answer.states.contiguous()
        write_atomically(self._batch(self.ledger.batches), save(tensors))
        self.ledger.batches += 1
        self.ledger.seconds += time.monotonic() - began
        self.save_ledger()

    def save_ledger(self) -> None:
        write_atomically(self._ledger, msgspec.json.encode(self.ledger))

    def texts(self) -> Iterator[Text]:
        for path in map(self._batch, range(self.ledger.batches)):
            with _reading(path), safe_open(path, "pt") as file:
                names = set(file.keys())
                for index in range(sum(name.endswith("tokens") for name in names)):
                    row = file.get_tensor(f"{index}.tokens").long()
                    states = f"{index}.states"
                    yield Text(row[2:], int(row[0]), bool(row[1]), (path, states) if states in names else None)

    def states(self, path: Path, name: str) -> Tensor:
        with _reading(path), safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def save_training(self, state: dict[str, Any]) -> None:
        partial = self._training.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(state, file)
        partial.replace(self._training)

    def training(self) -> dict[str, Any]:
        """Empty before the first save."""
        with _reading(self._training):
            return dict(torch.load(self._training, "cpu", weights_only=True)) if self._training.exists() else {}

    def finish(self, config: dict[str, Any], name: str, tensors: dict[str, Tensor], prompts: bytes) -> None:
        """Only now does an earlier drafter go."""
        stored = {key: value.bfloat16() if value.is_floating_point() else value for key, value in tensors.items()}
        content = save({key: value.detach().cpu().contiguous() for key, value in stored.items()}, {"format": "pt"})
        write_atomically(ready := self._folder / name, content)
        for old in _RESULTS:
            (self._destination / old).unlink(missing_ok=True)
        signed = config | {"distilled_by": f"foredraft {VERSION}"}
        ready.replace(self._destination / name)
        write_atomically(self._destination / trained_prompts.FILE, prompts)
        write_atomically(self._destination / "config.json", msgspec.json.format(msgspec.json.encode(signed)) + b"\n")
        self._ledger.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _batch(self, number: int) -> Path:
        return self._folder / f"answers-{number}.safetensors"


@contextmanager
def open_run_state(destination: Path, plan: Plan, force: bool) -> Iterator[RunState]:
    folder = destination / UNFINISHED
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            for path in folder.iterdir() if force else ():
                if path.name != "lock":
                    path.unlink()
            yield RunState(destination, plan)
    except Timeout:
        raise ForedraftError(f"Another distillation is writing {destination}. Wait for it to finish.") from None
    finally:
        with suppress(OSError):
            folder.rmdir()


def check_destination(destination: Path, force: bool) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise ForedraftError(f"{destination} is a file. Name a new or empty folder with `-o`.")
    present = {path.name for path in destination.iterdir()} - {UNFINISHED}
    resumed = (destination / UNFINISHED / "ledger.json").exists()
    config = destination / "config.json"
    is_drafter = config.is_file() and b'"distilled_by"' in config.read_bytes()
    if others := sorted(present - set(_RESULTS if is_drafter or resumed else ())):
        raise ForedraftError(
            f"{destination} holds files that `distill` didn't write, such as {others[0]}. Name a new or empty folder "
            "with `-o`."
        )
    if present and not (force or resumed):
        raise ForedraftError(f"{destination} already holds a drafter. {_START_OVER}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        RuntimeError,
        EOFError,
        ValueError,
        SafetensorError,
        UnpicklingError,
        msgspec.DecodeError,
    ) as error:
        reason = str(error).partition("\n")[0]
        raise ForedraftError(f"Cannot resume from {path} ({reason}). {_START_OVER}") from None
