"""Drafting with a smaller model that shares the target's tokenizer."""

from collections.abc import Iterator

from .cached_model import CachedModel
from .sampling import Guess, Sampler

# After a fully accepted draft the cache lacks its last token and the bonus. The first guess's pass takes both.
_USUAL_LAG = 2


class ModelDrafter:
    def __init__(self, model: CachedModel) -> None:
        self._model = model

    @property
    def cold_passes(self) -> int:
        return self._model.cold_passes

    def prepare(self, tokens: list[int]) -> None:
        if len(tokens) <= self._model.limits.context and len(tokens) - self._model.reusable(tokens) > _USUAL_LAG:
            self._model.catch_up(tokens)

    def guesses(self, tokens: list[int], sampler: Sampler) -> Iterator[Guess]:
        path: list[int] = []
        model = self._model
        for _ in range(model.limits.context - len(tokens) + 1):
            guess = sampler.guess(model.follow(path[-1]) if path else model.score(tokens), path)
            yield guess
            path.append(guess.token)

    def forget(self) -> None:
        self._model.forget()
