"""Running a draft model or an EAGLE-3 head over one step's tree, a whole depth to a pass."""

from collections.abc import Sequence

from ...engines.backend import Scores
from ..sampling.sampler import Branch
from .model_runner import ModelRunner
from .passes import Passes


class TreeRunner:
    """Each pass runs the tree so far again with the new depth after it, since rows are nearly free on a GPU.

    So a node keeps its slot for the whole step. That is where an EAGLE-3 row finds the state that its parent left.
    """

    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._limits = model.limits
        self.clear()

    def clear(self) -> None:
        """Call it at the start of each step."""
        self._nodes: dict[Branch, int] = {(): -1}
        self._tokens: list[int] = []
        self._parents: list[int] = []

    def scores(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[Scores | None]:
        """A row for what follows each of `paths`, which have one length. None if the draft has no room for them."""
        if len(tokens) + len(paths[0]) > self._limits.context:
            return None
        if self._limits.is_head and not (yield from self._leave_states(tokens, paths)):
            return None
        for path in paths:
            if path[:-1] not in self._nodes:  # a depth was left to the other drafters. The scored rows go last
                self._add(path[:-1])
        for path in paths:
            self._add(path)
        if len(self._tokens) >= self._limits.widest_pass:
            return None
        return (yield from self._model.score_tree(tokens, self._tokens, self._parents, len(paths)))

    def _leave_states(self, tokens: list[int], paths: Sequence[Branch]) -> Passes[bool]:
        """A head's row reads what an earlier pass left for its parent. False if that can't be run."""
        if len(tokens) < 2:
            return False
        if not self._tokens and not self._model.holds(tokens):
            yield from self._model.score(tokens)
        missing = {path[:-1]: None for path in paths if path[:-1] not in self._nodes}
        return not missing or (yield from self.scores(tokens, list(missing))) is not None

    def _add(self, path: Branch) -> None:
        if path[:-1] not in self._nodes:
            self._add(path[:-1])
        self._parents.append(self._nodes[path[:-1]])
        self._nodes[path] = len(self._tokens)
        self._tokens.append(path[-1])
