"""Gathering a checkpoint's tokenizer, chat templates, end tokens and sampling defaults."""

from dataclasses import dataclass
from typing import Any

import msgspec

from ...engines.bundle.manifest import SamplingDefaults, TextSettings
from ...errors import ForedraftError
from ...runtime.text.tokenizer import Tokenizer
from .reader import Checkpoint

_TOKENIZER = "tokenizer.json"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


@dataclass(frozen=True)
class TextFiles:
    settings: TextSettings
    contents: dict[str, str]  # by file name in the bundle
    tokenizer: Tokenizer


def gather_text_files(checkpoint: Checkpoint) -> TextFiles:
    definition, tokenizer = read_tokenizer(checkpoint)
    tokenizer_config = checkpoint.read_json("tokenizer_config.json")
    generation = checkpoint.read_json("generation_config.json")
    special = _special_tokens(checkpoint.read_json("special_tokens_map.json")) | _special_tokens(tokenizer_config)
    try:
        templates = _chat_templates(checkpoint, tokenizer_config)
        settings = TextSettings(
            tokenizer=_TOKENIZER,
            chat_templates={name: f"chat_template.{name}.jinja" for name in templates},
            special_tokens=special,
            end_tokens=_end_tokens(
                [checkpoint.outer_config, checkpoint.config, generation],
                tokenizer.id_of(special["eos_token"]) if "eos_token" in special else None,
            ),
            sampling=_sampling_defaults(generation),
        )
    except msgspec.ValidationError as error:
        raise ForedraftError(
            f"Cannot export {checkpoint.source}: its chat template, end tokens or sampling defaults are malformed "
            f"({error}). Correct its tokenizer_config.json, config.json or generation_config.json."
        ) from None
    contents = {settings.chat_templates[name]: source for name, source in templates.items()}
    return TextFiles(settings, {_TOKENIZER: definition, **contents}, tokenizer)


def read_tokenizer(checkpoint: Checkpoint) -> tuple[str, Tokenizer]:
    definition = checkpoint.read_text(_TOKENIZER)
    if definition is None:
        raise ForedraftError(
            f"{checkpoint.source} has no {_TOKENIZER}. Write one with transformers: "
            "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)`."
        )
    return definition, Tokenizer(definition, checkpoint.source)


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _chat_templates(checkpoint: Checkpoint, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Template files outrank the tokenizer's config, as they do in transformers."""
    in_files = {name: source for name, file in _TEMPLATE_FILES.items() if (source := checkpoint.read_text(file))}
    if in_files:
        return in_files
    inline = tokenizer_config.get("chat_template") or checkpoint.read_json("chat_template.json").get("chat_template")
    if isinstance(inline, str):
        return {"default": inline}
    listed = msgspec.convert(inline or [], list[_NamedTemplate])
    return {entry.name: entry.template for entry in listed if entry.name in _TEMPLATE_FILES}


def _end_tokens(configs: list[dict[str, Any]], from_tokenizer: int | None) -> tuple[int, ...]:
    """The sources often disagree, and a model may end a turn with any of them."""
    found = set() if from_tokenizer is None else {from_tokenizer}
    for config in configs:
        ids = config.get("eos_token_id")
        found.update(msgspec.convert([ids] if isinstance(ids, int) else ids or [], list[int]))
    return tuple(sorted(found))


def _sampling_defaults(generation: dict[str, Any]) -> SamplingDefaults:
    if not generation.get("do_sample"):
        return SamplingDefaults()
    given = {name: value for name, value in generation.items() if value is not None}
    if given.get("top_k") == -1:  # another spelling of "no limit"
        del given["top_k"]
    return msgspec.convert({"temperature": 1.0} | given, SamplingDefaults)
