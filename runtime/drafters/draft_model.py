"""Drafting with a smaller model that shares the target's tokenizer."""

from ...engines.backend import Scores
from ..decoding.model_runner import ModelRunner
from ..decoding.sampler import Branch
from ..decoding.tree_runner import TreeRunner


class ModelDrafter:
    name, guesses_at_once = "model", False

    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._context = model.limits.context
        self.tree = TreeRunner(model) if model.limits.takes_trees and model.limits.cheap_rows else None

    @property
    def cold_passes(self) -> int:
        return self._model.cold_passes

    def as_read(self, tokens: list[int]) -> list[int]:
        return tokens

    def num_uncached(self, tokens: list[int]) -> int | None:
        return len(tokens) - self._model.reusable(tokens) if len(tokens) <= self._context else None

    def prefill(self, tokens: list[int]) -> None:
        self._model.prefill(tokens)

    def scores(self, tokens: list[int], path: Branch) -> Scores | None:
        return self._model.score_path(tokens, path) if len(tokens) + len(path) <= self._context else None

    def forget(self) -> None:
        self._model.forget()
