"""Spelling out an answer's steps: the text of each, where it came from, and the guesses that were rejected."""

from collections.abc import Iterator, Sequence

import msgspec

from ..decoding.draft import Draft, Step
from ..text.detokenizer import Decode, Detokenizer

# The origins of the target's own tokens. A guess has the name of its drafter.
PLAIN = "plain"
CORRECTION = "correction"
BONUS = "bonus"


class Piece(msgspec.Struct):
    """Consecutive tokens of one origin. A character belongs to the token that completes it."""

    text: str
    token_ids: list[int]
    origin: str
    rejected: bool = False


def origins(step: Step) -> list[str]:
    """Of each token that the step added."""
    tip = step.accepted[-1] if step.accepted else -1
    own = CORRECTION if tip in step.draft.parents else BONUS if step.accepted else PLAIN
    return [*(step.sources[node] for node in step.accepted), own][: len(step.tokens)]


class Speller:
    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = list(prompt)
        self._detokenizer = Detokenizer(decode, prompt)

    def spell(self, step: Step) -> list[Piece]:
        """The next step. Each rejected branch comes just before the token that was chosen in its place."""
        pieces: list[Piece] = []
        for token, origin, parent in zip(step.tokens, origins(step), [-1, *step.accepted], strict=False):
            lost = [node for node in _children(step.draft, parent) if node not in step.accepted]
            pieces += [self._rejected(step, branch) for node in lost for branch in _branches(step.draft, node)]
            if not pieces or pieces[-1].rejected or pieces[-1].origin != origin:
                pieces.append(Piece("", [], origin))
            pieces[-1].text += self._detokenizer.push(token)
            pieces[-1].token_ids.append(token)
            self._tokens.append(token)
        return pieces

    def _rejected(self, step: Step, branch: list[int]) -> Piece:
        ids = [step.draft.tokens[node] for node in branch]
        detokenizer = Detokenizer(self._decode, self._tokens)
        return Piece("".join(map(detokenizer.push, ids)) + detokenizer.rest(), ids, step.sources[branch[0]], True)


def _children(draft: Draft, node: int) -> list[int]:
    return [child for child, parent in enumerate(draft.parents) if parent == node]


def _branches(draft: Draft, node: int) -> Iterator[list[int]]:
    """Every path from `node` to a leaf."""
    children = _children(draft, node)
    if not children:
        yield [node]
    for child in children:
        yield from ([node, *rest] for rest in _branches(draft, child))
