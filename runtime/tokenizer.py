"""Text to token ids and back. The only module that touches the `tokenizers` library."""

from collections.abc import Sequence

import tokenizers

from ..errors import ForedraftError


class Tokenizer:
    def __init__(self, definition: str, source: str) -> None:
        """`definition` is the content of a tokenizer.json, and `source` names it in errors."""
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
        text: str = self._inner.decode(list(ids), skip_special_tokens=True)
        return text

    def id_of(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def disagreement(self, other: "Tokenizer") -> tuple[int, str | None, str | None] | None:
        """An id that the two read differently, with both readings. Either may have added tokens of its own."""
        ours, theirs = self._tokens(with_added=True), other._tokens(with_added=True)
        ordinary = self._tokens(with_added=False).keys() | other._tokens(with_added=False).keys()
        for token_id in sorted(ordinary | (ours.keys() & theirs.keys())):
            if ours.get(token_id) != theirs.get(token_id):
                return token_id, ours.get(token_id), theirs.get(token_id)
        return None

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
