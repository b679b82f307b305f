"""What a config says of a checkpoint's kind: a language model, one inside a multimodal model, or a drafter's head."""

import re
from typing import Any

# Drafters that are not implemented, by a part of their class's or their type's name, and by a setting that is on.
_KINDS_BY_NAME = {
    "gemma4dspark": "DSpark for Gemma 4",
    "domino": "Domino",
    "peagle": "P-EAGLE",
    "mlp_speculator": "MLP speculator",
    "_assistant": "assistant, but for Gemma 4",
    "_mtp": "MTP",
}
_KINDS_BY_SETTING = {
    "parallel_drafting": "P-EAGLE",
    "hydra_num_heads": "Hydra",
}
_KNOWN_CLASSES = ("dflashdraft", "dflash2draft", "dflashspec", "dsparkdraft", "dsparkspec", "lfm2dspark", "eagle3")


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's config: `config` itself, or the `text_config` of a multimodal checkpoint."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return config
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
    return {"model_type": f"{config.get('model_type')}_text"} | nested | tied


def drafter_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a drafter's config with any `dflash_config` merged in, where DFlash and DSpark may nest settings."""
    nested = config.get("dflash_config")
    return config | nested if isinstance(nested, dict) else config


def head_kind(config: dict[str, Any], is_draft: bool, has_tokenizer: bool = True) -> str | None:
    """Returns the kind of head that `config` describes, implemented or not, or None for a standalone model.

    A head is a drafter that reads a target's hidden states. Many kinds borrow the settings of EAGLE-3 or DFlash, so
    those two are recognized last.
    """
    if kind := config.get("speculators_model_type"):
        return str(kind)
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "assistant"
    names = str(config.get("architectures")).lower()
    settings = drafter_settings(config)
    if kind := _other_kind(names, settings):
        return kind
    if (
        settings.get("markov_rank")
        or "dspark" in f"{names} {config.get('model_type')} {settings.get('projector_type')}"
    ):
        return "dspark"
    if "dflash_config" in config or "dflash" in names:
        return "dflash"
    if "draft_vocab_size" in config or "eagle3" in names:
        return "eagle3"
    if "num_attention_heads" in config and not is_draft:  # Medusa heads may come with their whole target
        return None
    if "medusa_num_heads" in config or "medusa_num_layers" in config:
        return "medusa"
    # Its authors save EAGLE 1 and 2 as a model of one layer, without a tokenizer.
    is_bare_layer = is_draft and config.get("num_hidden_layers") == 1 and not has_tokenizer
    if is_bare_layer or (is_draft and "eagle" in f"{names} {config.get('model_type')}"):
        return "EAGLE 1 or 2"
    return None


def _other_kind(names: str, settings: dict[str, Any]) -> str | None:
    for mark, kind in _KINDS_BY_NAME.items():
        if mark in names or mark in str(settings.get("model_type")):
            return kind
    for setting, kind in _KINDS_BY_SETTING.items():
        if settings.get(setting):
            return kind
    projector = settings.get("projector_type") if "dflash_config" in settings else None
    if projector and projector != "dspark":
        return _KINDS_BY_NAME.get(str(projector), f"DFlash with projector_type={projector}")
    if settings.get("model_type") == "medusa":
        return "Medusa in vLLM's layout"
    unknown = re.search(r"\w+(draftmodel|speculator)\b", names)
    if unknown and not unknown[0].startswith(_KNOWN_CLASSES):
        return unknown[0]
    return None
