"""The schema of a bundle's manifest. docs/bundle-format.md describes it."""

import hashlib
import json
from typing import Annotated, Any, Literal

import msgspec

from . import graph_io
from .geometry import Geometry
from .graph_io import Tensor
from .paging import Paging
from .vision import ROLE as VISION
from .vision import Vision

MANIFEST_FILE = "manifest.json"
CACHE_RECORD_FILE = "cached.json"  # only in a bundle that `run` exported by itself: see `runtime/model_cache`
LICENSES_FOLDER = "licenses"
FORMAT = "foredraft-bundle"
FORMAT_VERSION = 6  # the version that is written. Every earlier one is read too
CHECKSUM = "checksum"  # the key under which a manifest stores its own checksum
CHECKSUM_SINCE = 6
KERNELS = "kernels"  # the auxiliary of a `cpu` graph that is its variant on the operators of `engines/kernels`
PAGED = "paged"  # the auxiliary of a `cuda` graph that is its variant on the operators of `engines/cuda_kernels`


def checksum_of(fields: dict[str, Any]) -> str:
    """Returns the SHA-256 of a manifest's JSON without its checksum. White space and the order of keys don't count."""
    others = {key: value for key, value in fields.items() if key != CHECKSUM}
    return hashlib.sha256(json.dumps(others, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


class FileRecord(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class Activations(msgspec.Struct, frozen=True):
    """Bytes of intermediate results in the widest pass, as the exporter estimates them."""

    fixed: int = 0
    per_slot: int = 0  # further bytes for each slot of the KV cache


class Head(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to run a draft that reads the target's hidden states."""

    kind: Literal["medusa", "eagle3", "dflash", "dspark", "mtp", "assistant"]
    guesses: Annotated[int, msgspec.Meta(ge=1)] = 1  # how many one pass makes
    mask_token: Annotated[int, msgspec.Meta(ge=0)] = 0  # the token that DFlash is given in the place of each guess
    guesses_from_anchor: bool = False  # DFlash's rows score the next token, not their own
    takes_trees: bool = False  # an EAGLE-3 row finds its parent's state by the mask, and not in the slot before
    # how many tokens DFlash 2 ranks for a row, or DSpark for a branch
    candidates: Annotated[int, msgspec.Meta(ge=0)] = 0
    branches: Annotated[int, msgspec.Meta(ge=0)] = 0  # the paths that DSpark's graph follows: `graph_io.split_branches`


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies exactly which files a checkpoint or an adapter had, by a commit or by a digest."""

    name: str
    commit: str | None = None  # on the Hub
    digest: str | None = None  # of a folder: see docs/bundle-format.md
    license: str | None = None  # as its model card names it


class Table(msgspec.Struct, frozen=True):
    """A file of raw floats with a row for each token, which the host looks up."""

    file: str
    dtype: Literal["float16", "float32"]
    width: Annotated[int, msgspec.Meta(ge=1)]


class Graph(msgspec.Struct, frozen=True, omit_defaults=True):
    """One exported model."""

    source: str
    family: str
    parameters: int
    precision: str
    graph: str
    weights: str
    geometry: Geometry
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    activations: Activations = Activations()
    mover: str | None = None  # the file of the graph that moves accepted rows: see `auxiliary_io.mover_inputs`
    traced: bool = False  # by Optimum: it ignores the mask, and so takes chains alone
    tokenizer: str | None = None  # a draft's own, where it is not the target's
    reference: str | None = None  # the file of a target's reference values: see `reference.Reference`
    head: Head | None = None  # set for a draft that is a head, and not a model of its own
    # By name: its variants for providers or kernels, and a GPU's small graphs.
    auxiliaries: dict[str, str] = msgspec.field(default_factory=dict, name="companions")
    table: Table | None = None  # per-layer embeddings, or DFlash 2's codebooks
    sharing_layers: int = 0  # layers that attend to another layer's KV cache, and so are not in the geometry
    needs_float32_cache: bool = False  # if export finds that it does, the bundle has no graph for the kernels
    paging: Paging | None = None  # of its KERNELS or PAGED variant. Format version 5 has the former without pages

    @property
    def quantizes_activations(self) -> bool:
        """Whether the graph quantizes activations, so that a difference in the last bit can become another token.

        Other quantized graphs quantize their weights alone.
        """
        return self.precision.startswith("int") and self.geometry.in_cpu_dialect

    @property
    def keeps_bits(self) -> bool:
        """Whether a token's logits are the same to the last bit in every pass of this variant."""
        paging = self.geometry.paging
        return not paging.inexact if paging and not paging.on_host else self.quantizes_activations

    @property
    def mixes_rows(self) -> bool:
        """Whether a row reads others by their index in the pass, so that no second sequence can share the pass."""
        return self.head is not None and (self.head.kind == "medusa" or self.head.candidates > 0)

    @property
    def has_kernels(self) -> bool:
        return KERNELS in self.auxiliaries

    def at_exported_context(self) -> "Graph":
        """Returns the graph with its paged variant limited to the standard graph's context, for estimating memory.

        A graph that has no paged variant, or already is one, is returned as it is.
        """
        if not self.paging or self.geometry.paging:
            return self
        return msgspec.structs.replace(self, paging=msgspec.structs.replace(self.paging, context=self.geometry.context))

    def on_kernels(self) -> "Graph":
        if self.paging:
            return self._paged(KERNELS)
        return self._variant(
            KERNELS, msgspec.structs.replace(self.geometry, transposes_keys=self.geometry.in_cpu_dialect)
        )

    def on_cuda_kernels(self, widest_prefill: int = 0) -> "Graph":
        return self._paged(PAGED, widest_prefill)

    def _paged(self, name: str, widest_prefill: int = 0) -> "Graph":
        """Returns the paged variant whose file is the auxiliary `name`.

        Its attention keeps no scores, so no activation grows with the context.
        """
        assert self.paging
        geometry = self.geometry.paged(self.paging, widest_prefill)
        activations = Activations(self.activations.fixed * geometry.widest_prefill // self.geometry.widest_prefill)
        return msgspec.structs.replace(self._variant(name, geometry), activations=activations)

    def _variant(self, name: str, geometry: Geometry) -> "Graph":
        tensors = {"inputs": graph_io.inputs(geometry), "outputs": graph_io.outputs(geometry)}
        return msgspec.structs.replace(self, graph=self.auxiliaries[name], geometry=geometry, **tensors)

    @property
    def is_on_kernels(self) -> bool:
        return self.graph == self.auxiliaries.get(KERNELS)

    @property
    def onnx_files(self) -> list[str]:
        """The files of all its graphs and their weights, which a TensorRT engine takes the place of."""
        return [self.graph, self.weights, *filter(None, [self.mover]), *self.auxiliaries.values()]

    @property
    def large_files(self) -> list[str]:
        """The weights and any table: the files whose checksums are checked during loading, and not before."""
        return [self.weights, self.table.file] if self.table else [self.weights]

    @property
    def files(self) -> list[str]:
        table = self.table.file if self.table else None
        return [*self.onnx_files, *filter(None, [table, self.tokenizer, self.reference])]


class SamplingDefaults(msgspec.Struct, frozen=True):
    """The sampling options for a call that leaves them out. The fields' own defaults mean greedy and unfiltered."""

    temperature: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    top_k: Annotated[int, msgspec.Meta(ge=0)] = 0
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0


_Count = Annotated[int, msgspec.Meta(ge=0)]


class BanRules(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tokens that are never chosen. The counts have transformers' names and meanings, and 0 is off."""

    # token sequences that are never completed
    sequences: tuple[Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1)], ...] = ()
    at_start: tuple[_Count, ...] = ()  # banned as the first new token
    no_repeat_ngram_size: _Count = 0
    min_new_tokens: _Count = 0
    min_length: _Count = 0


class GenerationDefaults(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checkpoint's generation defaults that apply to greedy and sampled calls alike."""

    repetition_penalty: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] = 1.0
    stop: tuple[Annotated[str, msgspec.Meta(min_length=1)], ...] = ()
    max_tokens: _Count | None = None
    max_length: _Count | None = None  # of prompt and output, where there is no `max_tokens`
    bans: BanRules | None = None


class TextSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """How the target's text is encoded, framed and ended."""

    tokenizer: str
    chat_templates: dict[str, str]  # template name -> file
    special_tokens: dict[str, str]  # template variable, such as bos_token -> its text
    end_tokens: tuple[int, ...]
    sampling: SamplingDefaults
    generation: GenerationDefaults = GenerationDefaults()
    # Control tokens beside the special ones. By default, they are those that a template spells.
    control_tokens: tuple[str, ...] | None = None
    splits_special_tokens: bool = False  # a special token's spelling is ordinary text everywhere


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    created_by: str
    label: str | None = None  # the user's own
    backend: str
    target: Graph
    draft: Graph | None
    vision: Vision | None = None
    why_no_vision: str | None = None  # if the target's checkpoint has an image encoder, and the bundle doesn't
    origins: dict[str, Origin] = {}  # by role
    adapters: dict[str, Origin] = {}  # by role: a LoRA adapter that was merged in
    text: TextSettings
    warm_table: str | None = None  # the file that `recycle` starts from
    files: dict[str, FileRecord]
    left_out: dict[str, FileRecord] = {}  # of a shipped bundle: the ONNX files that its engines were built from

    @property
    def graphs(self) -> dict[str, Graph]:
        """The graphs by role."""
        return {"target": self.target} | ({"draft": self.draft} if self.draft else {})

    @property
    def roles(self) -> list[str]:
        """The roles of its graphs and of any image encoder. On TensorRT, each has engines of its own."""
        return [*self.graphs, *([VISION] if self.vision else [])]

    @property
    def onnx_files(self) -> list[str]:
        return [name for part in (*self.graphs.values(), self.vision) if part for name in part.onnx_files]

    @property
    def head(self) -> Head | None:
        return self.draft.head if self.draft else None

    @property
    def is_shipped(self) -> bool:
        """True if the bundle has engines in place of its ONNX files."""
        return bool(self.left_out)

    def record(self, name: str) -> FileRecord:
        """A file's size and checksum, whether it is in the bundle or was left out."""
        return self.files.get(name) or self.left_out[name]

    def for_shipping(self) -> "Manifest":
        """The manifest of the same bundle without its ONNX files."""
        left_out = {name: self.record(name) for name in self.onnx_files}
        files = {name: record for name, record in self.files.items() if name not in left_out}
        return msgspec.structs.replace(self, format_version=FORMAT_VERSION, files=files, left_out=left_out)

    def encode(self) -> bytes:
        fields = json.loads(msgspec.json.encode(self))
        return msgspec.json.format(msgspec.json.encode(fields | {CHECKSUM: checksum_of(fields)}), indent=1) + b"\n"
