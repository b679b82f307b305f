"""A Hugging Face checkpoint: finding it, reading its config, and refusing what can't be exported."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ..engines.bundle import listed_files
from ..errors import ForedraftError
from . import hub
from .families import FAMILIES, Family
from .tensors import Tensors

_INDEX = "model.safetensors.index.json"
_NOT_GENERATIVE = ("Classification", "QuestionAnswering")


class Checkpoint:
    def __init__(self, source: str) -> None:
        """`source` is a folder or a Hub id. Weights are not fetched until `weight_files` is called."""
        if not source:  # as an unset shell variable gives; as a path it would be the current folder
            raise ForedraftError("A model's name is empty. Name a Hugging Face id or a checkpoint folder.")
        self.source = source
        self._on_hub = not Path(source).is_dir()
        if self._on_hub and Path(source).exists():
            raise ForedraftError(f"{source} is a file. Name the checkpoint folder that holds config.json.")
        self.folder = hub.fetch_small_files(source) if self._on_hub else Path(source)
        # Recorded in the bundle, which should not carry the build machine's paths around.
        self.name = source if self._on_hub else self.folder.resolve().name.encode(errors="replace").decode()

        if not (self.folder / "config.json").is_file():
            found = "is already a bundle" if listed_files(self.folder) else "has no config.json"
            raise ForedraftError(f"{source} {found}. Name a Hugging Face checkpoint, by id or folder.")
        self.outer_config = outer = self.read_json("config.json")
        nested = outer.get("text_config")
        self.config = outer
        if isinstance(nested, dict):  # a multimodal checkpoint, of which the language model is exported
            tied = {"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {}
            self.config = nested | tied
        self.model_type = str(self.config.get("model_type"))
        try:
            self.family = self._read_family()
        except (msgspec.ValidationError, ForedraftError) as error:
            remedy = "" if isinstance(error, ForedraftError) else ". Correct its config.json."
            raise ForedraftError(f"Cannot export {source}: {error}{remedy}") from None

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
        names = ["model.safetensors"]
        if isinstance(shards, dict) and not (self.folder / names[0]).is_file():
            names = sorted({str(name) for name in shards.values()})
        if self._on_hub:
            hub.fetch_weights(self.source, self.folder, names)
        for name in names:
            if not (self.folder / name).is_file():
                raise ForedraftError(
                    f"{self.source} has no {name}. Only safetensors weights are read: fetch the missing file, or "
                    "save a .bin checkpoint again with transformers' `save_pretrained`."
                )
        return [self.folder / name for name in names]

    def open_tensors(self, on_progress: Callable[[float], None]) -> Tensors:
        return Tensors(self.source, self.weight_files(), on_progress)

    def _read_family(self) -> Family:
        for config in (self.outer_config, self.config):
            _refuse_unsupported(config)
        if self.model_type not in FAMILIES:
            raise ForedraftError(
                f"its architecture {self.model_type!r} is not supported. Choose a checkpoint whose model_type is "
                f"one of: {', '.join(FAMILIES)}."
            )
        family = FAMILIES[self.model_type](self.config)
        shape = family.shape
        if shape.heads % shape.kv_heads or shape.head_size % 2 or not shape.head_size:
            raise msgspec.ValidationError(
                f"{shape.heads} heads of size {shape.head_size} can't share {shape.kv_heads} key-value heads: "
                "the one count must divide the other, and the size must be even"
            )
        return family


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ForedraftError(
            f"it is pre-quantized ({method or 'unnamed method'}). Export the original checkpoint, and choose the "
            "quantization with `--precision`."
        )
    if config.get("auto_map"):
        raise ForedraftError(
            f"it is a {config.get('model_type')!r} model that needs remote code (`auto_map` in its config), which "
            "is never run. Choose a checkpoint of a standard architecture."
        )
    for architecture in msgspec.convert(config.get("architectures") or [], list[str]):
        if architecture.endswith(_NOT_GENERATIVE):
            raise ForedraftError(f"a {architecture} doesn't generate text. Choose a causal language model.")
