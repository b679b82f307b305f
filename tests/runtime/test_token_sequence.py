"""A sequence that only grows, and what its readers may therefore skip."""

import operator

import pytest

from foredraft.runtime.decoding.model_runner import ModelRunner
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.token_sequence import Bookmark, TokenSequence
from support import ScriptedBackend


@pytest.mark.parametrize(
    "change",
    [
        lambda tokens: operator.setitem(tokens, 0, 9),
        lambda tokens: operator.delitem(tokens, slice(1, None)),
        lambda tokens: operator.imul(tokens, 0),
        lambda tokens: tokens.insert(0, 9),
        lambda tokens: tokens.remove(5),
        *map(operator.methodcaller, ("pop", "clear", "reverse", "sort")),
    ],
)
def test_it_can_only_be_appended_to(change):
    tokens = TokenSequence([6, 5])
    tokens.append(7)
    with pytest.raises(TypeError, match="only be appended"):
        change(tokens)
    assert tokens == [6, 5, 7]


def test_a_bookmark_holds_in_its_own_sequence_alone():
    tokens, plain = TokenSequence([5, 6, 7]), [5, 6, 7]
    assert Bookmark(tokens, 2).place_in(tokens) == 2
    assert Bookmark(tokens, 2).place_in(TokenSequence(tokens)) == 0
    assert Bookmark(plain, 2).place_in(plain) == 0


def test_a_plain_list_that_was_changed_is_not_taken_for_cached():
    runner, tokens = ModelRunner(ScriptedBackend(lambda tokens: tokens[0], 64), "target"), [5, 6, 7, 8]
    run(runner.score(tokens))
    assert runner.reusable(tokens) == 3
    tokens[0] = 9
    assert run(runner.score(tokens)).top_ids[0, 0] == 9
