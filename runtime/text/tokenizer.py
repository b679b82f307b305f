"""Text to token ids and back. The only module that touches the `tokenizers` library."""

from collections.abc import Sequence

import tokenizers

from ...errors import ForedraftError


class Tokenizer:
    def __init__(self, definition: str, source: str) -> None:
        """`definition` is the content of a tokenizer.json, and `source` names it in errors."""
        self.definition = definition
        self._texts: dict[int, str] = {}  # of single tokens, which a stream decodes after each of its own
        try:
            self._inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise ForedraftError(
                f"Cannot read the tokenizer of {source} ({error}). Fetch the model again, or upgrade the "
                "`tokenizers` package if a later version wrote it."
            ) from None
        # Some files keep these from training, and would cut or pad a prompt silently.
        self._inner.no_truncation()
        self._inner.no_padding()

    @property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self._tokens(with_added=True), default=-1) + 1

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """With `add_special_tokens`, a BOS that the text already starts with is not added again."""
        try:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:
            _require_unicode(text)
            raise ForedraftError(f"The model's tokenizer cannot encode the prompt ({error}). Reword it.") from None
        ids: list[int] = encoding.ids
        added_first = bool(ids) and encoding.sequence_ids[0] is None
        return ids[1:] if added_first and ids[1:2] == ids[:1] else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids that only pad the model's vocabulary, have no text."""
        if len(ids) == 1 and ids[0] in self._texts:
            return self._texts[ids[0]]
        text: str = self._inner.decode(list(ids), skip_special_tokens=True)
        if len(ids) == 1:
            self._texts[ids[0]] = text
        return text

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def spell(self, ids: Sequence[int]) -> str:
        """As `decode`, with the special tokens written out."""
        text: str = self._inner.decode(list(ids), skip_special_tokens=False)
        return text

    def special_tokens(self) -> dict[int, str]:
        return {
            index: token.content for index, token in self._inner.get_added_tokens_decoder().items() if token.special
        }

    def pieces(self) -> list[str]:
        """By id, the text that each token adds in the middle of a text. Empty unless that is whole characters."""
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


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ForedraftError(
            f"The prompt holds {text[error.start]!r}, which is not a character: its bytes were probably decoded "
            "with the wrong encoding. Pass it as UTF-8."
        ) from None
