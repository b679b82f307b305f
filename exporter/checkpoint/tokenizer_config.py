"""What the files beside a tokenizer.json change in it, as transformers reads them: added tokens, and spaces."""

from typing import Annotated, Any

import msgspec
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ...errors import ForedraftError
from .reader import Checkpoint
from .repository import Repository

CONFIG = "tokenizer_config.json"

_SPECIAL_MAP = "special_tokens_map.json"
_ADDED = "added_tokens.json"
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")  # classes that take tokenizer.json as it is
_CLASS_BY_MODEL_TYPE = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_ALWAYS_GENERIC = ("mistral", "mistral3", "phi3")  # whatever class their configs name
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def added(self, special: bool) -> tokenizers.AddedToken:
        special = special or self.special
        normalized = not special if self.normalized is None else self.normalized
        return tokenizers.AddedToken(
            self.content,
            single_word=self.single_word,
            lstrip=self.lstrip,
            rstrip=self.rstrip,
            normalized=normalized,
            special=special,
        )


_Id = Annotated[int, msgspec.Meta(ge=0)]


class _Specials(msgspec.Struct):
    """The part of tokenizer_config.json that special_tokens_map.json has too. Any other `*_token` may be anything."""

    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None


class _Config(msgspec.Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[_Id, _Token] | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool | None = None
    chat_control_tokens: tuple[str, ...] | None = None
    fix_mistral_regex: bool | None = None
    fast_tokenizer_files: list[str] | None = None


class TokenizerConfig:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config = config = source_of(checkpoint, CONFIG).parse(CONFIG, _Config)
        self.splits_special_tokens = bool(config.split_special_tokens)
        self.control_tokens = config.chat_control_tokens
        model_type = str(checkpoint.outer_config.get("model_type"))
        named = config.tokenizer_class or _CLASS_BY_MODEL_TYPE.get(model_type, _GENERIC[0])
        self._class = _GENERIC[0] if model_type in _ALWAYS_GENERIC else named.removesuffix("Fast")

        # The map outranks a config from before `added_tokens_decoder`. Otherwise it only fills gaps.
        files = [CONFIG, _SPECIAL_MAP] if config.added_tokens_decoder is None else [_SPECIAL_MAP, CONFIG]
        self._named: dict[str, _Token | None] = {}
        self._unnamed: list[_Token] = []
        for name in files:
            self._read_specials(source_of(checkpoint, name), name)

    def named_tokens(self, tokenizer: tokenizers.Tokenizer) -> dict[str, str]:
        """By template variable, such as `bos_token`."""
        defaults = _DEFAULT_TOKENS.get(self._class, {})
        known = {name: text for name, text in defaults.items() if tokenizer.token_to_id(text) is not None}
        given = {name: token.content for name, token in self._named.items() if token}
        return {name: text for name, text in known.items() if name not in self._named} | given

    def apply(self, tokenizer: tokenizers.Tokenizer) -> None:
        """Where transformers would drop a part of the file that no config speaks of, that part stays."""
        self._refuse_unimplemented(tokenizer)
        if getattr(tokenizer.model, "dropout", None):  # left from training, it would make the ids random
            tokenizer.model.dropout = None
        self._set_prefix_space(tokenizer)

        special = set(self.named_tokens(tokenizer).values())
        special |= {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
        for _, token in sorted(self._listed_tokens(tokenizer).items()):
            tokenizer.add_tokens([token.added(token.content in special)])
        present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
        for token in (*filter(None, self._named.values()), *map(_Token, sorted(special)), *self._unnamed):
            if token.content not in present:
                present[token.content] = token.added(special=True)
                tokenizer.add_tokens([present[token.content]])

    def _read_specials(self, files: Repository, name: str) -> None:
        content = files.read_json(name)
        read = files.parse(name, _Specials, content)
        named = {key: value for key, value in content.items() if key.endswith("_token")}
        listed = read.additional_special_tokens or []
        if isinstance(read.extra_special_tokens, dict):
            named |= content["extra_special_tokens"]
        else:
            listed = read.extra_special_tokens or listed
        self._unnamed += [_Token(token) if isinstance(token, str) else token for token in listed]
        for key, value in named.items():
            if isinstance(value, str):
                self._named[key] = _Token(value)
            elif isinstance(value, dict) and "content" in value:
                self._named[key] = files.parse(name, _Token, value)
            elif value is None:
                self._named.setdefault(key, None)

    def _listed_tokens(self, tokenizer: tokenizers.Tokenizer) -> dict[int, _Token]:
        """By the id that they claim. As in transformers, that only orders them."""
        if self._config.added_tokens_decoder is not None:
            return self._config.added_tokens_decoder
        special = {token.content for token in (*self._named.values(), *self._unnamed) if token}
        ids = source_of(self._checkpoint, _ADDED).parse(_ADDED, dict[str, _Id])
        listed = {index: _Token(text, special=text in special) for text, index in ids.items()}
        for index, own in tokenizer.get_added_tokens_decoder().items():
            listed[index] = _Token(own.content, own.single_word, own.lstrip, own.rstrip, own.normalized, own.special)
        return listed

    def _set_prefix_space(self, tokenizer: tokenizers.Tokenizer) -> None:
        wanted = self._config.add_prefix_space
        steps = _steps(tokenizer.pre_tokenizer)
        byte_levels = [step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)]
        is_llamas = self._class in ("LlamaTokenizer", "CodeLlamaTokenizer")
        if is_llamas and (byte_levels or not isinstance(tokenizer.model, models.BPE)):
            self._class = _GENERIC[0]  # the config names it wrongly, as DeepSeek's do
        elif is_llamas:
            self._mark_spaces(tokenizer, wanted is not False)
        elif self._class not in _GENERIC and wanted is not None:
            for step in byte_levels:
                step.add_prefix_space = wanted

    def _mark_spaces(self, tokenizer: tokenizers.Tokenizer, adds_prefix: bool) -> None:
        """SentencePiece's way. Older files put a space after every special token, which only `legacy` asks for."""
        is_legacy = self._config.legacy and self._class == "LlamaTokenizer"
        scheme = "always" if is_legacy else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme if adds_prefix else "never", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)] if adds_prefix else steps)

    def _refuse_unimplemented(self, tokenizer: tokenizers.Tokenizer) -> None:
        config = self._config
        found = "fast_tokenizer_files" if config.fast_tokenizer_files else None
        is_mistral = "mistral" in self._checkpoint.model_type
        if config.fix_mistral_regex and is_mistral and "{Lu}" not in _described(tokenizer.pre_tokenizer):
            found = "fix_mistral_regex"
        if found:
            raise ForedraftError(
                f"Cannot export {self._checkpoint.source}: `{found}` in its {CONFIG} is not implemented. Save the "
                "tokenizer again, as in `AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)`, and remove "
                "that setting."
            )


def source_of(checkpoint: Checkpoint, name: str) -> Repository:
    """Whichever of its adapter and itself has the file."""
    return next((files for files in checkpoint.text_sources if files.has(name)), checkpoint.files)


def _steps(pre_tokenizer: Any) -> list[Any]:
    is_sequence = isinstance(pre_tokenizer, pre_tokenizers.Sequence)
    return list(pre_tokenizer) if is_sequence else [pre_tokenizer]


def _described(pre_tokenizer: Any) -> str:
    return "" if pre_tokenizer is None else str(pre_tokenizer.__getstate__())
