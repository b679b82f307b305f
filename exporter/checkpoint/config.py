"""What a config says of a checkpoint's kind: a language model, one inside a multimodal model, or a drafter's head."""

from typing import Any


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
