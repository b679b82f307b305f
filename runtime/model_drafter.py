"""Drafting with a smaller model that shares the target's tokenizer."""

from collections.abc import Iterator

from .cached_model import CachedModel
from .sampling import Guess, Sampler

# After a fully accepted draft the cache lacks its last token and the bonus. The first guess's pass takes both.
_USUAL_LAG = 2


class ModelDrafter:
    def __init__(self, model: CachedModel) -> None:
        self._model = model

    def prepare(self, tokens: list[int]) -> None:
        if len(tokens) <= self._model.limits.context:
            readable = self._readable(tokens)
            if len(tokens) - self._model.reusable(readable) > _USUAL_LAG:
                self._model.score(readable[:-1])

    def guesses(self, tokens: list[int], sampler: Sampler) -> Iterator[Guess]:
        path: list[int] = []
        while len(tokens) + len(path) <= self._model.limits.context:
            guess = sampler.guess(self._model.score(self._readable(tokens + path)), path)
            yield guess
            path.append(guess.token)

    def forget(self) -> None:
        self._model.forget()

    def _readable(self, tokens: list[int]) -> list[int]:
        """The target's vocabulary may be the longer. Any stand-in will do, since the target checks the result."""
        size = self._model.limits.vocabulary
        return tokens if max(tokens) < size else [token if token < size else 0 for token in tokens]
