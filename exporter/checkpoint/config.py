"""What a config says of a model's kind: the native family that takes it, or why nothing can."""

from typing import Any

import msgspec

from ...errors import ForedraftError
from ..errors import UnsupportedError
from ..families import FAMILIES, Family

_NOT_GENERATIVE = ("Classification", "QuestionAnswering", "ForMaskedLM")
_CLASS_ENDINGS = ("forcausallm", "lmheadmodel", "forconditionalgeneration", "model")
# In a model's type, a layer's type or a setting's name.
_RECURRENT = ("mamba", "jamba", "rwkv", "recurrent", "xlstm", "linear_attention", "ssm_", "conv_l_cache")


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal checkpoint, the language model alone is exported."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    return {"model_type": f"{config.get('model_type')}_text"} | nested | tied


def head_kind(config: dict[str, Any], is_draft: bool) -> str | None:
    """Of a drafter that reads a target's hidden states. None for a model of its own."""
    if kind := config.get("speculators_model_type"):
        return str(kind)
    names = str(config.get("architectures")).lower()
    if "dflash_config" in config or "dflash" in names:
        return "dflash"
    if "draft_vocab_size" in config or "eagle3" in names:
        return "eagle3"
    if "num_attention_heads" in config and not is_draft:  # Medusa heads may come with their whole target
        return None
    return "medusa" if "medusa_num_heads" in config or "medusa_num_layers" in config else None


def refuse_impossible(config: dict[str, Any]) -> None:
    """What can't be exported in any way."""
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


def read_family(config: dict[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        reason = f"its architecture {model_type!r} is not supported natively, only {', '.join(FAMILIES)}"
        raise UnsupportedError(f"{reason}, and its remote code is never run" if config.get("auto_map") else reason)
    family = FAMILIES[model_type](config)
    shape = family.shape
    if shape.heads % shape.kv_heads or shape.head_size % 2 or not shape.head_size:
        raise msgspec.ValidationError(
            f"{shape.heads} heads of size {shape.head_size} can't share {shape.kv_heads} key-value heads: "
            "the one count must divide the other, and the size must be even"
        )
    return family


def _squashed(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
