"""Opening a model, and refusing one that can't be exported in any way, before its weights download."""

from pathlib import Path
from typing import Any

import msgspec

from ..errors import ForedraftError
from .checkpoint import lora
from .checkpoint.config import language_config
from .checkpoint.lora import Adapter
from .checkpoint.reader import Checkpoint
from .checkpoint.repository import Repository
from .families import FAMILIES

_NOT_GENERATIVE = ("Classification", "QuestionAnswering", "ForMaskedLM")
_GENERATIVE = ("CausalLM", "LMHead", "Generation")  # in a class's name
_ENCODER_SETTINGS = ("type_vocab_size", "mask_token_id")
_CLASS_ENDINGS = ("forcausallm", "lmheadmodel", "forconditionalgeneration", "model")
# Signs of a recurrent model, in its type, a layer's type or a setting's name.
_RECURRENT = ("mamba", "jamba", "rwkv", "recurrent", "xlstm", "linear_attention", "ssm_", "conv_l_cache")


def open_checkpoint(
    source: str, revision: str | None = None, is_draft: bool = False, adapter: str | None = None
) -> Checkpoint:
    """Opens a checkpoint that a family or Optimum may be able to export, or a drafter's head, and refuses any other.

    If `source` is an adapter, the result is its base model with that adapter.
    """
    files = Repository(source, revision)
    if files.has(lora.CONFIG) and not (files.has("config.json") and Checkpoint(files).find_weights()):
        if adapter:
            raise ForedraftError(f"{source} is an adapter itself. With `--adapter`, name the base model as TARGET.")
        return _open_base(Adapter(files))
    checkpoint = _open_possible(files, is_draft)
    if adapter is not None:
        checkpoint.adapt(Adapter(Repository(adapter)))
    return checkpoint


def _open_base(adapter: Adapter) -> Checkpoint:
    source = adapter.files.source
    remedy = f"Name the base model yourself: `foredraft export BASE --adapter {source}`."
    if not adapter.base:
        raise ForedraftError(f"{source} is an adapter whose {lora.CONFIG} names no base model. {remedy}")
    beside = adapter.files.folder / adapter.base
    try:
        base = str(beside) if not Path(adapter.base).is_dir() and beside.is_dir() else adapter.base
        checkpoint = _open_possible(Repository(base, None if Path(base).is_dir() else adapter.base_revision), False)
    except (ForedraftError, OSError, ValueError) as error:
        raise ForedraftError(
            f"{source} is an adapter for the model that its {lora.CONFIG} names. {error} {remedy}"
        ) from None
    checkpoint.adapt(adapter)
    return checkpoint


def _open_possible(files: Repository, is_draft: bool) -> Checkpoint:
    checkpoint = Checkpoint(files, is_draft)
    is_quantized = checkpoint.quantization is not None  # which refuses the formats that are not read
    with checkpoint.explaining():
        if not checkpoint.head_kind:
            _refuse_impossible(checkpoint.outer_config)
            _refuse_impossible(checkpoint.config)
            _refuse_encoder(checkpoint)
        elif is_quantized:
            raise ForedraftError("it is a pre-quantized drafter. Name its original, and use `--draft-precision`.")
    return checkpoint


def _refuse_impossible(config: dict[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    for architecture in msgspec.convert(config.get("architectures") or [], list[str]):
        if architecture.endswith(_NOT_GENERATIVE):
            raise ForedraftError(f"a {architecture} doesn't generate text. Choose a causal language model.")
    if config.get("is_encoder_decoder"):
        raise ForedraftError(f"{model_type!r} is an encoder-decoder model. Choose a causal language model.")
    names = " ".join([model_type, str(config.get("layer_types")), *config]).lower()
    if str(language_config(config).get("model_type")) not in FAMILIES and any(mark in names for mark in _RECURRENT):
        raise ForedraftError(
            f"{model_type!r} is a recurrent or hybrid model that has no family here, and a graph from Optimum can't "
            "take a wrong guess back. Choose Qwen3.5, LFM2 without experts, or a model that has attention layers alone."
        )
    # Phi-3 and others ship a copy of the class that transformers has for them, which nothing needs.
    remote = msgspec.convert(config.get("auto_map") or {}, dict[str, Any])
    code = remote.get("AutoModelForCausalLM") or remote.get("AutoModel")
    if code and _squashed(str(code).rpartition(".")[2]) not in [_squashed(model_type) + end for end in _CLASS_ENDINGS]:
        raise needs_remote_code(model_type)


def _refuse_encoder(checkpoint: Checkpoint) -> None:
    """Raises ForedraftError if the checkpoint looks like an encoder or an embedding model.

    A class name without an output layer proves nothing alone, since causal models are also saved as `BloomModel`.
    """
    config = checkpoint.config
    remedy = "Choose a causal language model."
    for setting, both_ways in (("is_causal", (False,)), ("use_bidirectional_attention", (True, "all"))):
        if config.get(setting) in both_ways:
            raise ForedraftError(
                f"with {setting}={config[setting]!r} its tokens see later ones, as in an embedding model. {remedy}"
            )
    classes = msgspec.convert(checkpoint.outer_config.get("architectures") or [], list[str])
    if any(mark in name for name in classes for mark in _GENERATIVE):
        return
    if "Pooling" in (checkpoint.files.read_text("modules.json") or ""):
        raise ForedraftError(f"it is an embedding model of sentence-transformers, which writes no text. {remedy}")
    if checkpoint.model_type in FAMILIES or config.get("is_decoder"):
        return
    is_like_bert = checkpoint.model_type.endswith("bert") or any(name in config for name in _ENCODER_SETTINGS)
    has_cache = "use_cache" in config or "use_cache" in checkpoint.outer_config
    if is_like_bert or (classes and not has_cache):
        name = classes[0] if classes else repr(checkpoint.model_type)
        raise ForedraftError(
            f"its config ({name}) is like an encoder's or an embedding model's, which writes no text. {remedy}"
        )


def needs_remote_code(model_type: str) -> ForedraftError:
    return ForedraftError(
        f"it is a {model_type!r} model that needs remote code (`auto_map` in its config), which is never run. "
        "Choose a checkpoint of an architecture that transformers has built in."
    )


def _squashed(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
