"""A Hugging Face checkpoint: finding it, and reading its files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ...engines.bundle.reader import listed_files
from ...errors import ForedraftError
from ..errors import UnsupportedError
from . import hub
from .config import head_kind, language_config
from .weights import Tensors

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HEAD_FILES = ("medusa_lm_head.safetensors", _WHOLE, "medusa_lm_head.pt", "pytorch_model.bin")  # by preference
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Checkpoint:
    def __init__(self, source: str, revision: str | None = None, is_draft: bool = False) -> None:
        """`source` is a folder or a Hub id. Weights are not fetched until `weight_files` is called."""
        if not source:  # as an unset shell variable gives; as a path it would be the current folder
            raise ForedraftError("A model's name is empty. Name a Hugging Face id or a checkpoint folder.")
        self.source = source
        self._on_hub = not Path(source).is_dir()
        if self._on_hub and Path(source).exists():
            raise ForedraftError(f"{source} is a file. Name the checkpoint folder that holds config.json.")
        if revision is not None and not self._on_hub:
            raise ForedraftError(
                f"{source} is a folder, and only a model on the Hugging Face Hub has revisions. Leave out the "
                "revision, or name the model by its id."
            )
        self.folder = hub.fetch_small_files(source, revision) if self._on_hub else Path(source)
        # Recorded in the bundle, which should not carry the build machine's paths around.
        self.name = source if self._on_hub else self.folder.resolve().name.encode(errors="replace").decode()
        if revision:
            self.name += f"@{revision}"

        if not (self.folder / "config.json").is_file():
            found = "is already a bundle" if listed_files(self.folder) else "has no config.json"
            raise ForedraftError(f"{source} {found}. Name a Hugging Face checkpoint, by id or folder.")
        self.outer_config = self.read_json("config.json")
        self.config = language_config(self.outer_config)
        self.model_type = str(self.config.get("model_type"))
        self.head_kind = head_kind(self.outer_config, is_draft)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Names the model in a refusal, and adds the remedy where it has none."""
        try:
            yield
        except UnsupportedError as error:
            if self.head_kind:
                raise ForedraftError(
                    f"Cannot export {self.source}: {error}. Choose another drafter, or train one with "
                    "`foredraft distill`."
                ) from None
            raise UnsupportedError(
                f"Cannot export {self.source}: {error}. Optimum may have it: try `foredraft export --via optimum`."
            ) from None
        except ForedraftError as error:
            raise ForedraftError(f"Cannot export {self.source}: {error}") from None
        except msgspec.ValidationError as error:
            raise ForedraftError(f"Cannot export {self.source}: {error}. Correct its config.json.") from None

    @property
    def has_weights(self) -> bool:
        """As far as can be told without a download."""
        return self._on_hub or any((self.folder / name).is_file() for name in (_WHOLE, _INDEX))

    def read_text(self, name: str) -> str | None:
        """None if the file is absent."""
        path = self.folder / name
        try:
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data))
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise ForedraftError(f"Cannot read {path} ({error}). Check that it is readable UTF-8.") from None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the file is absent."""
        text = self.read_text(name)
        try:
            return {} if text is None else msgspec.convert(json.loads(text), dict[str, Any])
        except (ValueError, msgspec.ValidationError) as error:
            raise ForedraftError(
                f"{self.folder / name} is not a JSON object ({error}). Correct it, or fetch the checkpoint again."
            ) from None

    def weight_files(self) -> list[Path]:
        """Downloads them first if need be."""
        shards = self.read_json(_INDEX).get("weight_map")
        names = [_WHOLE]
        if isinstance(shards, dict) and not (self.folder / _WHOLE).is_file():
            names = sorted({str(name) for name in shards.values()})
        if self.head_kind and (name := self._head_file()):
            names = [name]
        if self._on_hub:
            hub.fetch_weights(self.source, self.folder, names)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise ForedraftError(f"{self.source} has no {missing[0]}. {self._remedy_for(missing[0])}")
        return [self.folder / name for name in names]

    def open_tensors(self, on_progress: Callable[[float], None]) -> Tensors:
        return Tensors(self.source, self.weight_files(), on_progress)

    def _head_file(self) -> str | None:
        """One that was downloaded before needs no network."""
        present = [name for name in _HEAD_FILES if (self.folder / name).is_file()]
        if self._on_hub and not present:
            present = hub.list_files(self.source, self.folder)
        return next((name for name in _HEAD_FILES if name in present), None)

    def _remedy_for(self, missing: str) -> str:
        present = hub.list_files(self.source, self.folder) if self._on_hub else [p.name for p in self.folder.iterdir()]
        pickles = sorted(name for name in present if name.endswith(_PICKLES) and name != "training_args.bin")
        if self.head_kind:
            return f"A drafter's weights are read from {', '.join(_HEAD_FILES)}: fetch the file, or rename it."
        if missing == _WHOLE and pickles:
            return (
                f"Its weights are pickled ({pickles[0]}), and a pickle is not read, since it can run code. If you "
                "trust it, convert it with transformers: `AutoModelForCausalLM.from_pretrained(MODEL)"
                ".save_pretrained(FOLDER)`, and likewise its `AutoTokenizer`."
            )
        if self._on_hub and any(name.endswith(".onnx") for name in present):
            return f"To export its ONNX graph, run `hf download {self.source} --local-dir FOLDER` and name that folder."
        return "Only safetensors weights are read: fetch the missing file, or name the checkpoint that has them."
