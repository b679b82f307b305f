"""Drafting with a smaller model that shares the target's tokenizer."""

from ...engines.backend import Scores
from ..decoding.model_runner import ModelRunner
from ..decoding.passes import Passes
from ..decoding.tree_runner import TreeRunner
from ..sampling.sampler import Branch


class ModelDrafter:
    name = "model"
    guesses_at_once = False

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.tree = TreeRunner(runner) if runner.limits.takes_trees else None
        self._context = runner.limits.context

    @property
    def cold_passes(self) -> int:
        return self.runner.cold_passes

    def as_read(self, tokens: list[int]) -> list[int]:
        return tokens

    def num_to_run(self, tokens: list[int]) -> int | None:
        if len(tokens) > self._context:
            return None
        return len(tokens) - self.runner.reusable(tokens)

    def prefill(self, tokens: list[int]) -> Passes[None]:
        return self.runner.prefill(tokens)

    def scores(self, tokens: list[int], path: Branch) -> Passes[Scores | None]:
        if len(tokens) + len(path) > self._context:
            return None
        return (yield from self.runner.score_path(tokens, path))

    def forget(self) -> None:
        self.runner.forget()
