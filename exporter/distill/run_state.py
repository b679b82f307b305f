"""What a distillation has done so far, in a folder inside its output. Every file appears whole or not at all."""

import shutil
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

UNFINISHED = "unfinished"
FORMAT = 2  # of the files in that folder
_FILE_BYTES = 128 << 20  # of answers, which are saved once they take so much
_RESULTS = ("config.json", "model.safetensors", "medusa_lm_head.safetensors", trained_prompts.FILE)
_START_OVER = "Add `--force` to start over, or name another folder with `-o`."


class Plan(msgspec.Struct, frozen=True):
    """What identifies a distillation. A run resumes an unfinished one only if all these fields agree."""

    target: str  # a digest of its weights
    kind: str
    prompts: str  # a digest of their tokens
    max_tokens: int
    format: int = 1


class Ledger(msgspec.Struct):
    plan: Plan
    files: int = 0  # of answers
    seconds: float = 0.0  # spent on answering
    answered: bool = False  # the answering is over


class Text(NamedTuple):
    """A prompt and its answer. It has hidden states from slot `first` up to its last token."""

    number: int  # of its job
    prompt: int  # the prompt's length in tokens
    first: int
    held_out: bool
    tokens: Tensor

    @property
    def slots(self) -> int:
        """How many states it has."""
        return len(self.tokens) - 1 - self.first


class RunState:
    def __init__(self, destination: Path, plan: Plan, disk: int) -> None:
        """Loads any unfinished run in `destination`. States are saved while the answers take less than `disk` bytes."""
        self._destination = destination
        self._folder = destination / UNFINISHED
        self._ledger = self._folder / "ledger.json"
        self._training = self._folder / "training.pt"
        self.scratch = self._folder / "target"  # for a bundle, which each run exports again
        self.ledger = Ledger(plan)
        if self._ledger.exists():
            with _reading(self._ledger):
                self.ledger = msgspec.json.decode(self._ledger.read_bytes(), type=Ledger)
        if self.ledger.plan.format != plan.format:
            raise ForedraftError(
                f"{destination} holds an unfinished run of another release, which can still finish it. {_START_OVER}"
            )
        for field in Plan.__struct_fields__:
            if getattr(self.ledger.plan, field) != getattr(plan, field):
                raise ForedraftError(
                    f"{destination} holds an unfinished run that differs in its {field.replace('_', ' ')}. To resume "
                    f"it, repeat its command. {_START_OVER}"
                )
        for path in self._folder.glob("*.partial"):
            _remove(path)
        self.texts: dict[int, Text] = {}  # by number
        self._files: dict[int, Path] = {}  # of those whose states are on disk
        self._unsaved: dict[str, Tensor] = {}
        self._unsaved_bytes = 0
        self._room = disk
        for path in map(self._answers, range(self.ledger.files)):
            self._load(path)

    def add(self, text: Text, states: Tensor) -> None:
        """Records a text, and its states if there is room on disk. They are written by the next `save_answers`."""
        added = {f"{text.number}.tokens": torch.cat([torch.tensor(text[1:-1]), text.tokens]).int()}
        if states.nbytes <= min(self._room, shutil.disk_usage(self._folder).free // 2 - self._unsaved_bytes):
            self._room -= states.nbytes
            self._unsaved_bytes += states.nbytes
            added[f"{text.number}.states"] = states.cpu()
        self._unsaved |= added
        self.texts[text.number] = text

    @property
    def has_a_file_to_save(self) -> bool:
        return self._unsaved_bytes >= _FILE_BYTES

    def save_answers(self) -> None:
        """Writes the texts that were added since the last save, and then the ledger."""
        if self._unsaved:
            write_atomically(path := self._answers(self.ledger.files), save(self._unsaved))
            self._note_states(path, self._unsaved)
            self._unsaved = {}
            self._unsaved_bytes = 0
            self.ledger.files += 1
        write_atomically(self._ledger, msgspec.json.encode(self.ledger))

    def states(self, text: Text) -> Tensor | None:
        """Reads the text's hidden states from disk. None if they are not there, as when there was no room."""
        if path := self._files.get(text.number):
            with _reading(path), safe_open(path, "pt") as file:
                return file.get_tensor(f"{text.number}.states")
        return None

    def save_training(self, state: dict[str, Any]) -> None:
        partial = self._training.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(state, file)
        partial.replace(self._training)

    def training(self) -> dict[str, Any]:
        """Returns the state that `save_training` last wrote, or an empty dict before the first save."""
        with _reading(self._training):
            return dict(torch.load(self._training, "cpu", weights_only=True)) if self._training.exists() else {}

    def finish(self, config: dict[str, Any], name: str, tensors: dict[str, Tensor], prompts: bytes) -> None:
        """Writes the finished drafter to the destination, and removes the run's folder.

        Only now is an earlier drafter there removed.
        """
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

    def _answers(self, number: int) -> Path:
        return self._folder / f"answers-{number}.safetensors"

    def _load(self, path: Path) -> None:
        with _reading(path), safe_open(path, "pt") as file:
            self._room -= path.stat().st_size
            self._note_states(path, names := file.keys())
            for name in names:
                number, _, kind = name.partition(".")
                if kind == "tokens":
                    row = file.get_tensor(name).long()
                    prompt, first, held_out = row[:3].tolist()
                    self.texts[int(number)] = Text(int(number), prompt, first, bool(held_out), row[3:])

    def _note_states(self, path: Path, names: Iterable[str]) -> None:
        self._files |= {int(name.partition(".")[0]): path for name in names if name.endswith(".states")}


@contextmanager
def open_run_state(destination: Path, plan: Plan, disk: int, force: bool) -> Iterator[RunState]:
    folder = destination / UNFINISHED
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            for path in folder.iterdir() if force else ():
                if path.name != "lock":
                    _remove(path)
            yield RunState(destination, plan, disk)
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


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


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
