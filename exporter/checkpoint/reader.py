"""A Hugging Face checkpoint: its config, which files hold its weights, and any adapter on top."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec

from ...engines.bundle.manifest import Origin
from ...engines.bundle.reader import listed_files
from ...errors import ForedraftError, gguf_refusal
from ..errors import UnsupportedError
from .config import head_kind, language_config
from .lora import Adapter
from .prequantized import Quantization, read_quantization
from .repository import Repository
from .weights import Tensors

_INDEX = ".index.json"
# The weight files to look for, most preferred first. A model's are in the same order as in transformers.
_MODEL_FILES = ("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
_HEAD_FILES = ("medusa_lm_head.safetensors", *_MODEL_FILES[:2], "medusa_lm_head.pt", *_MODEL_FILES[2:])


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Named(msgspec.Struct):
    transformers_weights: str | None = None


class Checkpoint:
    def __init__(self, files: Repository | str, is_draft: bool = False) -> None:
        """Reads the checkpoint's config. Weights are not fetched until `weight_files` is called."""
        self.files = files = files if isinstance(files, Repository) else Repository(files)
        self.source = source = files.source
        self.name = files.name
        self.folder = files.folder
        if not self.files.has("config.json"):
            if not self.files.on_hub and any(self.folder.glob("*.gguf")):
                raise gguf_refusal(source)
            found = "is already a bundle" if listed_files(self.folder) else "has no config.json"
            raise ForedraftError(f"{source} {found}. Name a Hugging Face checkpoint, by id or folder.")
        self.outer_config = self.files.read_json("config.json")
        self.config = language_config(self.outer_config)
        self.model_type = str(self.config.get("model_type"))
        has_tokenizer = self.files.has("tokenizer.json") or self.files.has("tokenizer_config.json")
        self.head_kind = head_kind(self.outer_config, is_draft, has_tokenizer)
        self.adapter: Adapter | None = None

    def adapt(self, adapter: Adapter) -> None:
        """Merges `adapter` into all weights that are read from now on, and takes its vocabulary if it added tokens."""
        self.adapter = adapter
        if adapter.vocabulary:
            self.config = self.config | {"vocab_size": adapter.vocabulary}

    @property
    def has_vision(self) -> bool:
        return isinstance(self.outer_config.get("vision_config"), dict)

    @property
    def text_sources(self) -> list[Repository]:
        """Where its tokenizer, templates and generation config are looked for, in order."""
        return [self.adapter.files, self.files] if self.adapter else [self.files]

    @cached_property
    def quantization(self) -> Quantization | None:
        """The checkpoint's pre-quantized format, or None. Raises ForedraftError for a format that can't be read."""
        with self.explaining():
            for config in (self.outer_config, self.config):
                if given := config.get("quantization_config") or config.get("quantization"):
                    return read_quantization(given)
        return None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A context that re-raises refusals and config errors as "Cannot export <model>: ...".

        An UnsupportedError for lack of a native family keeps its type and gets no remedy, so that the caller can add
        one.
        """
        try:
            yield
        except UnsupportedError as error:
            if self.head_kind:
                raise ForedraftError(
                    f"Cannot export {self.source}: {error}. Choose another drafter, or train one with "
                    "`foredraft distill`."
                ) from None
            raise UnsupportedError(f"Cannot export {self.source}: {error}.") from None
        except ForedraftError as error:
            raise ForedraftError(f"Cannot export {self.source}: {error}") from None
        except (msgspec.ValidationError, OverflowError) as error:
            raise ForedraftError(f"Cannot export {self.source}: {error}. Correct its config.json.") from None

    @property
    def has_weights(self) -> bool:
        """Whether the checkpoint has weight files, as far as can be told without a download. True for a Hub id."""
        return self.files.on_hub or any(map(self.files.has, self._candidates))

    def find_weights(self) -> str | None:
        """The name of the file that holds its weights, or that lists their shards."""
        return self.files.first_of(self._candidates)

    def weight_files(self) -> list[Path]:
        """Returns the paths of the weight files, after downloading them if need be."""
        return self._weight_files

    def open_tensors(self, on_progress: Callable[[float], None]) -> Tensors:
        return Tensors(self.source, self.weight_files(), on_progress, self.quantization, self.adapter)

    def origin(self) -> Origin:
        """Returns the record of where the checkpoint came from. For a local folder, this reads every weight."""
        if self.has_weights:
            return self.files.origin(self.weight_files())
        return self.files.origin(path for path in self.folder.glob("**/*.onnx*") if path.is_file())

    @property
    def _candidates(self) -> tuple[str, ...]:
        if named := self.files.parse("config.json", _Named, self.outer_config).transformers_weights:
            return (self._inside(named, "config.json"),)
        return _HEAD_FILES if self.head_kind else _MODEL_FILES

    @cached_property
    def _weight_files(self) -> list[Path]:
        name = self.find_weights()
        if name is None:
            raise self._without_weights()
        if not name.endswith(_INDEX):
            return self.files.fetch([name])
        self.files.fetch([name])
        shards = set(self.files.parse(name, _Index).weight_map.values())
        if not shards:
            raise ForedraftError(f"{self.folder / name} lists no weights. Fetch the checkpoint again.")
        return self.files.fetch([self._inside(shard, name) for shard in sorted(shards)])

    def _inside(self, name: str, named_in: str) -> str:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name or len(name) > 255:
            raise ForedraftError(
                f"{self.folder / named_in} names {name[:80]!r}, which is no file in its folder. Correct it, or fetch "
                "the checkpoint again."
            )
        return name

    def _without_weights(self) -> ForedraftError:
        present = self.files.list_files()
        if any(name.endswith(".gguf") for name in present):
            return gguf_refusal(self.source)
        remedy = f"Weights are read from {', '.join(self._candidates)}: fetch the file, or rename it."
        if self.files.on_hub and any(name.endswith(".onnx") for name in present):
            remedy = f"To export its ONNX graph, run `hf download {self.source} --local-dir FOLDER` and name that."
        return ForedraftError(f"{self.source} has no {self._candidates[0]}. {remedy}")
