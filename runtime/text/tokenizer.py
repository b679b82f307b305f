"""Text to token ids and back. The runtime's only module that touches the `tokenizers` library."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import tokenizers

from ...errors import ForedraftError

_LONG_TEXT = 2000  # characters: about a millisecond of work
_NO_CHARACTER = "\U0010ffff"


def parse_tokenizer(definition: str, source: str) -> tokenizers.Tokenizer:
    """Parse `definition`, the content of a tokenizer.json. `source` names it in errors."""
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the library raises nothing more specific, and a Rust panic is no Exception
        raise ForedraftError(
            f"Cannot read the tokenizer of {source} ({error}). Fetch its tokenizer.json again, or upgrade the "
            "`tokenizers` package if a later version wrote it."
        ) from None


class Tokenizer:
    def __init__(self, definition: str, source: str, splits_special_tokens: bool = False) -> None:
        self.definition = definition
        self._texts: dict[int, str] = {}  # of single tokens, which a stream decodes after each of its own
        self._inner = parse_tokenizer(definition, source)
        # Some files keep these from training, and would cut or pad a prompt silently.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._inner.encode_special_tokens = splits_special_tokens

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self._tokens(with_added=True), default=-1) + 1

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Return the token ids of `text`. With `add_special_tokens`, a BOS that it starts with is not added again."""
        try:
            if len(text) < _LONG_TEXT:
                encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
            else:  # only a batch releases the GIL
                (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except Exception as error:
            _require_unicode(text)
            raise ForedraftError(f"The model's tokenizer cannot encode the prompt ({error}). Reword it.") from None
        ids: list[int] = encoding.ids
        added_first = add_special_tokens and bool(ids) and encoding.sequence_ids[0] is None
        return ids[1:] if added_first and ids[1:2] == ids[:1] else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`. Special tokens, and ids that only pad the model's vocabulary, have no text."""
        if len(ids) == 1 and ids[0] in self._texts:
            return self._texts[ids[0]]
        text: str = self._inner.decode(list(ids), skip_special_tokens=True)
        if len(ids) == 1:
            self._texts[ids[0]] = text
        return text

    def knows(self, token: int) -> bool:
        """Whether the tokenizer has this id. A model's vocabulary may be padded beyond the tokenizer's."""
        return self._inner.id_to_token(token) is not None

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def spell(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, with special tokens written out."""
        text: str = self._inner.decode(list(ids), skip_special_tokens=False)
        return text

    def added_tokens(self) -> dict[int, str]:
        """Return the added tokens by id, special or not. They are matched in a text before the rest is split."""
        return {index: token.content for index, token in self._inner.get_added_tokens_decoder().items()}

    def special_tokens(self) -> Mapping[int, str]:
        return self._special

    @cached_property
    def _special(self) -> dict[int, str]:
        return {
            index: token.content for index, token in self._inner.get_added_tokens_decoder().items() if token.special
        }

    def pieces(self) -> list[str]:
        """Return, by id, the text that each token adds in the middle of a text, or "" if it isn't whole characters."""
        ids = range(self.size)
        special = self.special_tokens()
        # A decoder may drop the space at the start of a text, so each is decoded after another token.
        lead = next((token for token in ids if token not in special and self.decode([token]).isalnum()), 0)
        before = len(self.decode([lead]))
        texts = (self.decode([lead, token])[before:] for token in ids)
        return ["" if "\ufffd" in text else text for text in texts]

    def differs_from(self, other: "Tokenizer") -> bool:
        """Whether the two read any id differently. Either may have added tokens of its own."""
        ours = self._tokens(with_added=True)
        theirs = other._tokens(with_added=True)
        ordinary = self._tokens(with_added=False).keys() | other._tokens(with_added=False).keys()
        return any(ours.get(token) != theirs.get(token) for token in ordinary | (ours.keys() & theirs.keys()))

    def _tokens(self, with_added: bool) -> dict[int, str]:
        return {index: token for token, index in self._inner.get_vocab(with_added_tokens=with_added).items()}


class AliasedTokenizer:
    """Encodes as `tokenizer` does, except that some added tokens are found by other spellings, their `aliases`.

    Those tokens' own spellings are then ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, aliases: Mapping[int, str]) -> None:
        original = tokenizer._inner
        self._inner = tokenizers.Tokenizer(original.model)  # which is shared, not copied
        self._inner.normalizer = original.normalizer
        self._inner.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        self._spellings = {index: added[index].content for index in aliases}
        renamed = {
            index: tokenizers.AddedToken(
                aliases.get(index, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for index, token in added.items()
        }
        self._inner.add_tokens(list(renamed.values()))
        self._unknown: set[int] = set()
        with suppress(Exception):  # a model that has no unknown token may raise
            self._unknown = {part.id for part in original.model.tokenize(_NO_CHARACTER)}
        self._original_ids = {self._inner.token_to_id(token.content): index for index, token in renamed.items()}

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=False)
        ids = []
        for place, token in enumerate(encoding.ids):
            if token in self._original_ids:
                ids.append(self._original_ids[token])
            elif token in self._spellings and self._is_spelled(token, text, encoding.token_to_chars(place)):
                ids += [part.id for letter in self._spellings[token] for part in self._inner.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    def _is_spelled(self, token: int, text: str, span: tuple[int, int] | None) -> bool:
        """Whether the special `token` came from its own spelling, at `span` of `text`.

        A vocabulary may hold a special token as an ordinary word too. Only the unknown token also stands for other
        text.
        """
        return token not in self._unknown or (span is not None and self._spellings[token] in text[slice(*span)])


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ForedraftError(
            f"The prompt holds {text[error.start]!r}, which is not a character: its bytes were probably decoded "
            "with the wrong encoding. Pass it as UTF-8."
        ) from None
