"""Passes for a check of a model, which must end at the first logit that is not finite."""

from collections.abc import Iterator, Mapping

from .backend import Backend, Floats, ForwardInput, Scores


class NotFiniteError(Exception):
    """A pass gave logits that are not finite. It has no message, since the check that catches it writes its own."""


def finite_forward(model: Backend, passes: Mapping[int, ForwardInput]) -> Mapping[int, Scores]:
    scores = model.forward(passes)
    if not all(each.finite for each in scores.values()):
        raise NotFiniteError
    return scores


def logits_after_each(model: Backend, tokens: list[int], width: int) -> Iterator[Floats]:
    """Yields the logits after each of `tokens`, which run as sequence 0 in passes of `width` rows."""
    for start in range(0, len(tokens), width):
        chunk = tokens[start : start + width]
        scores = finite_forward(model, {0: ForwardInput.chain(start, chunk, len(chunk))})[0]
        yield from map(scores.logits, range(len(chunk)))
        model.commit(0, start, range(len(chunk)))
