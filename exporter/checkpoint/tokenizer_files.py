"""Gathering a checkpoint's tokenizer, chat templates, end tokens and defaults for generation."""

from dataclasses import dataclass

import msgspec
import tokenizers

from ...engines.bundle.manifest import GenerationDefaults, SamplingDefaults, TextSettings
from ...errors import ForedraftError
from ...runtime.text.chat_template import ChatTemplate
from ...runtime.text.tokenizer import Tokenizer, parse_tokenizer
from . import generation_config, tokenizer_config
from .reader import Checkpoint
from .repository import Repository
from .tokenizer_config import TokenizerConfig, source_of

_TOKENIZER = "tokenizer.json"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


@dataclass(frozen=True)
class TextFiles:
    settings: TextSettings
    contents: dict[str, str]  # by file name in the bundle
    tokenizer: Tokenizer

    @property
    def template(self) -> ChatTemplate:
        sources = {name: self.contents[file] for name, file in self.settings.chat_templates.items()}
        return ChatTemplate(sources, self.settings.special_tokens)


def gather_text_files(checkpoint: Checkpoint, with_defaults: bool = True) -> TextFiles:
    """Reads the checkpoint's tokenizer, chat templates, end tokens and defaults for generation.

    Without `with_defaults`, only the end tokens are taken from its generation config.
    """
    config = TokenizerConfig(checkpoint)
    tokenizer, special = _configured_tokenizer(checkpoint, config)
    templates = next(
        filter(None, (_chat_templates(each, checkpoint.has_vision) for each in checkpoint.text_sources)), {}
    )
    end_tokens = _end_tokens(checkpoint, tokenizer.id_of(special["eos_token"]) if "eos_token" in special else None)
    sampling, generation = SamplingDefaults(), GenerationDefaults()
    if with_defaults:
        sampling, generation = generation_config.read_defaults(checkpoint, end_tokens)
    settings = TextSettings(
        tokenizer=_TOKENIZER,
        chat_templates={name: f"chat_template.{name}.jinja" for name in templates},
        special_tokens=special,
        end_tokens=end_tokens,
        sampling=sampling,
        generation=generation,
        control_tokens=config.control_tokens,
        splits_special_tokens=config.splits_special_tokens,
    )
    contents = {settings.chat_templates[name]: source for name, source in templates.items()}
    return TextFiles(settings, {_TOKENIZER: tokenizer.definition, **contents}, tokenizer)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return _configured_tokenizer(checkpoint, TokenizerConfig(checkpoint))[0]


def _configured_tokenizer(checkpoint: Checkpoint, config: TokenizerConfig) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the checkpoint's tokenizer with `config` applied, and its special tokens by name.

    The tokenizer's definition is the file's own text, unless the config changes something.
    """
    files = source_of(checkpoint, _TOKENIZER)
    definition = files.read_text(_TOKENIZER)
    if definition is None:
        raise ForedraftError(
            f"{checkpoint.source} has no {_TOKENIZER}. Write one with transformers: "
            "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)`."
        )
    inner: tokenizers.Tokenizer = parse_tokenizer(definition, files.source)
    before = inner.to_str()
    config.apply(inner)
    special = config.named_tokens(inner)
    if (after := inner.to_str()) != before:
        definition = after
    del inner, before, after  # a large vocabulary takes hundreds of megabytes
    return Tokenizer(definition, files.source, config.splits_special_tokens), special


def _chat_templates(files: Repository, has_processor: bool) -> dict[str, str]:
    """Returns the sources of the checkpoint's chat templates, by name.

    As in transformers, template files outrank the tokenizer's config, and so does a processor's own template.
    """
    in_files = {name: source for name, file in _TEMPLATE_FILES.items() if (source := files.read_text(file))}
    if in_files:
        return in_files
    names = (tokenizer_config.CONFIG, "chat_template.json")[:: -1 if has_processor else 1]
    inline = next(filter(None, (files.parse(name, _Templates).chat_template for name in names)), {})
    if isinstance(inline, str):
        return {"default": inline}
    named = inline if isinstance(inline, dict) else {entry.name: entry.template for entry in inline}
    return {name: source for name, source in named.items() if name in _TEMPLATE_FILES}


def _end_tokens(checkpoint: Checkpoint, from_tokenizer: int | None) -> tuple[int, ...]:
    """Returns every end token that the tokenizer or any of the configs names.

    Those sources often disagree, and a model may end a turn with any of the tokens.
    """
    generation = source_of(checkpoint, generation_config.CONFIG).read_json(generation_config.CONFIG)
    configs = [("config.json", checkpoint.outer_config), ("config.json", checkpoint.config)]
    found = set() if from_tokenizer is None else {from_tokenizer}
    for name, config in (*configs, (generation_config.CONFIG, generation)):
        given = config.get("eos_token_id")
        ids = [given] if isinstance(given, int) else given or []
        if not isinstance(ids, list) or not all(type(token) is int and abs(token) < 1 << 62 for token in ids):
            raise ForedraftError(
                f"Cannot export {checkpoint.source}: the end tokens in its {name} are {str(given)[:60]}. Make "
                "`eos_token_id` an id, or a list of them."
            )
        found.update(token for token in ids if token >= 0)  # some configs write -1 for none
    return tuple(sorted(found))
