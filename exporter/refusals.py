"""Refusing the models that can't be exported in any way, from their config and before their weights download."""

from typing import Any

import msgspec

from ..errors import ForedraftError
from .checkpoint.reader import Checkpoint
from .families import FAMILIES

_NOT_GENERATIVE = ("Classification", "QuestionAnswering", "ForMaskedLM")
_CLASS_ENDINGS = ("forcausallm", "lmheadmodel", "forconditionalgeneration", "model")
# In a model's type, a layer's type or a setting's name.
_RECURRENT = ("mamba", "jamba", "rwkv", "recurrent", "xlstm", "linear_attention", "ssm_", "conv_l_cache")


def open_checkpoint(source: str, revision: str | None = None, is_draft: bool = False) -> Checkpoint:
    """A checkpoint that a family or Optimum may be able to export, or a drafter's head."""
    checkpoint = Checkpoint(source, revision, is_draft)
    if not checkpoint.head_kind:
        with checkpoint.explaining():
            _refuse_impossible(checkpoint.outer_config)
            _refuse_impossible(checkpoint.config)
    return checkpoint


def _refuse_impossible(config: dict[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ForedraftError(
            f"it is pre-quantized ({method or 'unnamed method'}). Export the original checkpoint, and choose the "
            "quantization with `--precision`."
        )
    for architecture in msgspec.convert(config.get("architectures") or [], list[str]):
        if architecture.endswith(_NOT_GENERATIVE):
            raise ForedraftError(f"a {architecture} doesn't generate text. Choose a causal language model.")
    if config.get("is_encoder_decoder"):
        raise ForedraftError(f"{model_type!r} is an encoder-decoder model. Choose a causal language model.")
    names = " ".join([model_type, str(config.get("layer_types")), *config]).lower()
    if model_type not in FAMILIES and any(mark in names for mark in _RECURRENT):
        raise ForedraftError(
            f"{model_type!r} is a recurrent or hybrid model, whose state can't be rolled back after a wrong guess. "
            "Choose a model that has attention layers alone."
        )
    # Phi-3 and others ship a copy of the class that transformers has for them, which nothing needs.
    remote = msgspec.convert(config.get("auto_map") or {}, dict[str, Any])
    code = remote.get("AutoModelForCausalLM") or remote.get("AutoModel")
    if code and _squashed(str(code).rpartition(".")[2]) not in [_squashed(model_type) + end for end in _CLASS_ENDINGS]:
        raise needs_remote_code(model_type)


def needs_remote_code(model_type: str) -> ForedraftError:
    return ForedraftError(
        f"it is a {model_type!r} model that needs remote code (`auto_map` in its config), which is never run. "
        "Choose a checkpoint of an architecture that transformers has built in."
    )


def _squashed(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
