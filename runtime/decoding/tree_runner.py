"""Running a draft model or an EAGLE-3 head over several nodes of one step's tree in a pass."""

from collections.abc import Sequence

from ...engines.backend import Scores
from ..sampling.sampler import Branch
from .model_runner import ModelRunner
from .passes import Passes


class TreeRunner:
    """Scores several nodes of a step's tree in one pass, which has those nodes after their ancestors.

    A head's pass has all the step's earlier nodes again, since rows are nearly free on a GPU. So a node keeps its slot
    for the whole step, which is where a row finds the state that its parent left.
    """

    def __init__(self, model: ModelRunner) -> None:
        self.needs_parents = model.limits.is_head
        self._model = model
        self._limits = model.limits
        self.clear()

    def clear(self) -> None:
        self._nodes: dict[Branch, int] = {(): -1}
        self._tokens: list[int] = []
        self._parents: list[int] = []

    def scores(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[Scores | None]:
        """Score the token after `tokens` and each of `paths`, a row for each. None if the draft has no room."""
        if len(tokens) + max(map(len, paths)) > self._limits.context:
            return None
        if not self.needs_parents:
            self.clear()
        elif len(tokens) < 2:  # the first token has no state before it
            return None
        elif not paths[0]:
            return (yield from self._model.score(tokens))
        elif not (yield from self._leave_states(tokens, paths)):
            return None
        for path in paths:  # the scored rows go last
            if path[:-1] not in paths:
                self._add(path[:-1])
        for path in paths:
            self._add(path)
        if len(self._tokens) >= self._limits.widest_pass:
            return None
        return (yield from self._model.score_tree(tokens, self._tokens, self._parents, len(paths)))

    def _leave_states(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[bool]:
        """Run the parents of `paths` that the head has not run yet, so that their states are there to be read.

        Those are the nodes that were left to the other drafters. Returns False if they can't be run.
        """
        if not self._tokens and not self._model.holds(tokens):
            yield from self._model.score(tokens)
        missing = {path[:-1]: None for path in paths if path[:-1] not in self._nodes}
        return not missing or (yield from self.scores(tokens, list(missing))) is not None

    def _add(self, path: Branch) -> None:
        if path not in self._nodes:
            self._add(path[:-1])
            self._parents.append(self._nodes[path[:-1]])
            self._nodes[path] = len(self._tokens)
            self._tokens.append(path[-1])
