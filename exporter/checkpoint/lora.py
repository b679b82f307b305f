"""A PEFT LoRA adapter, merged into each of its base model's tensors as that is read.

The result is what the adapted model computes: W + scaling * B @ A, in float32.
"""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np

from ...engines.bundle.manifest import Origin
from ...errors import ForedraftError
from ..layers.basic import Array
from ..layers.lazy_matrix import Indices, LazyMatrix, Matrix
from .repository import Repository
from .stored import StoredTensors

CONFIG = "adapter_config.json"

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_UNIMPLEMENTED = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# The accepted values of `init_lora_weights`. Others, such as PiSSA and OLoRA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The same layer has other prefixes in a base model's files, in its class, and in a multimodal model.
_WRAPPERS = re.compile(r"\A((base_model|model|transformer|language_model|text_model|module|_orig_mod)\.)+")
_INFIXES = re.compile(r"\.(default|base_layer|modules_to_save|token_adapter)(?=\.|\Z)")
# From the names in published files and in the modules of transformers 4, to those in its current modules.
_RENAMED = {
    "block_sparse_moe.input_linear.": "block_sparse_moe.experts.gate_up_proj.",
    "block_sparse_moe.output_linear.": "block_sparse_moe.experts.down_proj.",
    "block_sparse_moe.router.layer.": "block_sparse_moe.router.",
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
}
_ON_EXPERTS = re.compile(r"(.*\.experts)((?:\.base_layer)*)\.(lora_[AB]\..*)")
_STACKS = ("down_proj", "gate_up_proj")  # the parameters of `experts`, from PEFT's outermost wrapper inwards
_TURNED_UNTIL = (0, 19, 1)  # before this version, PEFT took a stack's outputs for its inputs
# A part beside the language model, such as `vision_tower` or `embed_audio`.
_NOT_LANGUAGE = re.compile(r"\w*(vision|visual|image|audio|modal|connector|projector)")
_AUDIO = re.compile(r"\w*audio")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")

_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Ids = list[Annotated[int, msgspec.Meta(ge=0)]]


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    peft_version: str | None = None
    target_parameters: list[str] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: _Alpha = 8
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    trainable_token_indices: _Ids | dict[str, _Ids] | None = None
    ensure_weight_tying: bool = False


class Adapter:
    def __init__(self, files: Repository) -> None:
        """Reads and checks the adapter's config, and then downloads its weights, which are small."""
        self.files = files
        if not files.has(CONFIG):
            raise ForedraftError(f"{files.source} has no {CONFIG}. Name a LoRA adapter as PEFT saves it.")
        given = files.read_json(CONFIG)
        self._config = config = files.parse(CONFIG, _Config, given)
        self._refuse_unimplemented(given)
        self.base = config.base_model_name_or_path
        self.base_revision = config.revision

        name = files.first_of(_FILES)
        if name is None:
            raise ForedraftError(f"{files.source} has no {_FILES[0]}. Fetch the missing file, or the whole adapter.")
        self._paths = files.fetch([name])
        self._stored = StoredTensors(files.source, self._paths)
        self._names = {_canonical(self._with_parameter(name)): name for name in self._stored.shapes}
        self._ties: dict[str, str] = {}  # an output layer that shares the embedding's changes, and that embedding

    @property
    def vocabulary(self) -> int | None:
        """The number of rows in the adapter's own embedding, or None. It stores one when tokens were added."""
        shapes = (self._stored.shapes[self._names[name]] for name in _EMBEDDINGS if name in self._names)
        return next((shape[0] for shape in shapes if shape), None)

    def origin(self) -> Origin:
        return self.files.origin(self._paths)

    def tie(self, embedding: str, head: str) -> None:
        """Records that the base model ties the output layer `head` to `embedding`.

        PEFT unties them, except for trainable tokens or with `ensure_weight_tying`.
        """
        self._ties[_canonical(head)] = _canonical(embedding)

    def replacement(self, name: str, shape: tuple[int, ...]) -> Array | None:
        """Returns the adapter's own copy of the whole tensor `name`, or None if it has none."""
        name = _canonical(name)
        if name not in self._names and self._config.ensure_weight_tying:
            name = self._ties.get(name, name)
        return self._read(name, shape) if name in self._names else None

    def merged(self, name: str, tensor: Matrix, transposed: bool = False) -> Matrix:
        """Returns `tensor` with the adapter's update merged in, or `tensor` itself if the adapter doesn't change it.

        A linear layer's weight must be [outputs, inputs], even if it is `transposed` in transformers' module.
        """
        name = _canonical(name)
        module, _, part = name.rpartition(".")
        if part == "bias" and f"{module}.lora_B.bias" in self._names:
            added = self._floats(f"{module}.lora_B.bias", tensor.shape) * self._scaling(module, "lora_A.weight")
            return tensor.astype(np.float32) + added
        if part == "weight" and len(tensor.shape) > 3 and f"{module}.lora_A.weight" in self._names:
            return self._with_kernel_update(module, tensor)
        if part != "weight" or len(tensor.shape) != 2:
            return tensor
        tied = self._ties.get(name, name).removesuffix(".weight")
        if f"{module}.lora_A.weight" in self._names:
            if transposed and self._targets(self._whole_name(module, "lora_A.weight")):  # PEFT adapts it as it lies
                return self._with_update(module, tensor.T, "lora_A.weight", "lora_B.weight").T
            return self._with_update(module, tensor, "lora_A.weight", "lora_B.weight")
        embedding = tied if self._config.ensure_weight_tying else module
        if f"{embedding}.lora_embedding_A" in self._names:  # which is a layer from one-hot tokens
            return self._with_update(embedding, tensor.T, "lora_embedding_A", "lora_embedding_B").T
        for owner in (module, tied):
            if f"{owner}.trainable_tokens_delta" in self._names:
                return self._with_tokens(owner, tensor)
        return tensor

    def expert_updates(self, name: str, count: int, outputs: int, inputs: int) -> Callable[[int], Array] | None:
        """Returns a function from an expert's index to what the adapter adds to its weights in the stack `name`.

        `name` is like `...experts.down_proj`. Returns None if the adapter doesn't change that stack.
        """
        stack = _canonical(name)
        if f"{stack}.lora_A.weight" not in self._names:
            return None
        rank = self._rank(stack, "lora_A.weight", count)
        scaling = self._scaling(stack, "lora_A.weight", count)
        is_turned = self._is_turned(stack, outputs, inputs)
        rows, columns = (inputs, outputs) if is_turned else (outputs, inputs)
        # A has one expert's rows together, and B has the experts' columns in turns.
        down = self._read(f"{stack}.lora_A.weight", (count * rank, columns)).reshape(count, rank, columns)
        up = self._read(f"{stack}.lora_B.weight", (rows, rank * count)).reshape(rows, rank, count)

        def update(expert: int) -> Array:
            product: Array = up[:, :, expert].astype(np.float32) @ (down[expert].astype(np.float32) * scaling)
            return product.T if is_turned else product

        return update

    def pass_over(self, module: str) -> None:
        """Marks the adapter's tensors for `module` as read. For a module that the model never runs."""
        prefix = _canonical(f"{module}.")
        for name, stored_name in self._names.items():
            if name.startswith(prefix):
                self._stored.pass_over(stored_name)

    def refuse_unmerged(self, base: str, with_vision: bool = False) -> None:
        left_out = _AUDIO if with_vision else _NOT_LANGUAGE
        unmerged = [name for name in self._stored.unread if not left_out.match(_canonical(name))]
        if unmerged:
            raise ForedraftError(
                f"{self.files.source} has {len(unmerged)} tensor(s) that fit no layer of {base}, such as "
                f"{unmerged[0]}. {self._remedy}"
            )

    def _with_update(self, module: str, weight: Matrix, down_name: str, up_name: str) -> LazyMatrix:
        outputs, inputs = weight.shape
        rank = self._rank(module, down_name)
        down = self._floats(f"{module}.{down_name}", (rank, inputs)) * self._scaling(module, down_name)
        up = self._floats(f"{module}.{up_name}", (outputs, rank))
        names = (f"{module}.lora_magnitude_vector", f"{module}.lora_magnitude_vector.weight")
        magnitudes = next((self._floats(name, (outputs,)) for name in names if name in self._names), None)

        def rows_at(rows: Indices) -> Array:
            merged: Array = weight[rows].astype(np.float32) + up[rows] @ down
            if magnitudes is not None:  # DoRA learns each output's length apart from its direction
                lengths = np.linalg.norm(merged, axis=1)
                merged *= (magnitudes[rows] / np.where(lengths, lengths, 1))[:, None]
            return merged

        return LazyMatrix(outputs, inputs, rows_at)

    def _with_kernel_update(self, module: str, kernel: Matrix) -> Array:
        """Returns a convolution's `kernel` with the update merged in. An image's patches are embedded by one."""
        outputs, *inputs = kernel.shape
        rank = self._rank(module, "lora_A.weight")
        down = self._floats(f"{module}.lora_A.weight", (rank, *inputs)) * self._scaling(module, "lora_A.weight")
        up = self._floats(f"{module}.lora_B.weight", (outputs, rank, *[1] * (len(inputs) - 1)))
        return kernel.astype(np.float32) + np.tensordot(up.reshape(outputs, rank), down, 1)

    def _with_tokens(self, module: str, table: Matrix) -> Array:
        given = self._config.trainable_token_indices or []
        ids = (
            given
            if isinstance(given, list)
            else next((v for k, v in given.items() if module.endswith(_canonical(k))), [])
        )
        if not ids or max(ids) >= len(table):
            raise ForedraftError(
                f"The trainable_token_indices in {self.files.folder / CONFIG} don't fit a vocabulary of {len(table)}. "
                f"{self._remedy}"
            )
        merged = table.astype(np.float32)
        merged[ids] = self._floats(f"{module}.trainable_tokens_delta", (len(ids), table.shape[1]))
        return merged

    def _targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self._config.target_parameters or ())

    def _with_parameter(self, stored_name: str) -> str:
        """Puts the stack's name into that of its factor: `experts.lora_A` becomes `experts.down_proj.lora_A`.

        PEFT wraps `experts` once for each stack that it adapts, so only the count of `base_layer` tells them apart.
        """
        if not (found := _ON_EXPERTS.fullmatch(stored_name)):
            return stored_name
        module, wrappers, factor = found.groups()
        stacks = [stack for stack in _STACKS if self._targets(f"{module}.{stack}")]
        depth = wrappers.count(".")
        return f"{module}.{stacks[depth]}.{factor}" if depth < len(stacks) else stored_name

    def _is_turned(self, stack: str, outputs: int, inputs: int) -> bool:
        """Whether a stack's LoRA factors multiply to [inputs, outputs], rather than to [outputs, inputs].

        Their shapes tell, unless the experts are square. Then the version of PEFT does.
        """
        if outputs != inputs:
            return self._stored.shapes[self._names[f"{stack}.lora_A.weight"]][1:] == (outputs,)
        if not (version := re.match(r"(\d+)\.(\d+)\.(\d+)", self._config.peft_version or "")):
            raise ForedraftError(
                f"{self.files.folder / CONFIG} has no peft_version, and releases of PEFT lay out {stack} differently. "
                'Add the release that trained it, as in `"peft_version": "0.17.1"`.'
            )
        return tuple(map(int, version.groups())) < _TURNED_UNTIL

    def _rank(self, module: str, down_name: str, experts: int = 1) -> int:
        shape = self._stored.shapes.get(self._names.get(f"{module}.{down_name}", ""))
        return max(shape[0] // experts, 1) if shape else 1

    def _whole_name(self, module: str, down_name: str) -> str:
        """Returns the layer's full name as it was trained, or that of its weight if PEFT targeted the parameter."""
        stored_name = self._with_parameter(self._names.get(f"{module}.{down_name}", module))
        whole = _INFIXES.sub("", stored_name.removeprefix("base_model.model.")).removesuffix(f".{down_name}")
        return f"{whole}.weight" if self._targets(f"{whole}.weight") else whole

    def _scaling(self, module: str, down_name: str, experts: int = 1) -> float:
        """Returns the factor of a layer's update: alpha over the rank, or over the rank's root with rsLoRA.

        The keys of `alpha_pattern` are matched against the end of the layer's full name.
        """
        config = self._config
        whole = self._whole_name(module, down_name)
        patterns = (config.alpha_pattern or {}).items()
        alpha = next((alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", whole)), config.lora_alpha)
        rank = self._rank(module, down_name, experts)
        return alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._read(name, shape).astype(np.float32)

    def _read(self, name: str, shape: tuple[int, ...]) -> Array:
        stored_name = self._names.get(name, name)
        found = self._stored.shapes.get(stored_name)
        if found != shape:
            what = "is missing" if found is None else f"has shape {list(found)}"
            raise ForedraftError(
                f"{stored_name} in {self.files.source} {what}, and the base model needs {list(shape)}. {self._remedy}"
            )
        return self._stored.read(stored_name)

    @property
    def _remedy(self) -> str:
        return f"Name the model that the adapter was trained on{f' ({self.base})' if self.base else ''}."

    def _refuse_unimplemented(self, given: dict[str, Any]) -> None:
        config = self._config
        found = [name for name in _UNIMPLEMENTED if given.get(name)]
        if config.init_lora_weights not in _PLAIN_STARTS:
            found.append("init_lora_weights")
        if config.peft_type.upper() != "LORA":
            found.insert(0, "peft_type")
        if found:
            raise ForedraftError(
                f"Cannot merge {self.files.source}: {found[0]}={given[found[0]]!r} is not implemented. Merge it with "
                "PEFT, as in `model.merge_and_unload().save_pretrained(FOLDER)`, and export that folder."
            )
        try:
            for key in config.alpha_pattern or ():
                re.compile(rf"(.*\.)?({key})")
        except re.error as error:
            raise ForedraftError(
                f"{self.files.folder / CONFIG} has a bad alpha_pattern ({error}). Correct it."
            ) from None


def _canonical(name: str) -> str:
    name = _INFIXES.sub("", _WRAPPERS.sub("", name))
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name
