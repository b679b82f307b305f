"""On a GPU, the host learns from a step and spells its text while the next pass runs. No caller can tell."""

import random

import pytest

from foredraft.engines.backend import Backlog, work_off
from foredraft.runtime.decoding.output_text import OutputText
from foredraft.runtime.scheduling import dispatcher
from foredraft.runtime.speculation.expander import Expander
from support import BOS, encode, reciting, target_of, together

TEXT = "the cat 漢字 and the cat in the hat 😀 and the hat. " * 3


def like_a_gpu(generator):
    """Returns a list that has an item while the target's pass runs."""
    target, running = target_of(generator), []
    forward = target.forward
    target.backlog = Backlog()

    def launched(passes):
        running.append(passes)
        work_off(target.backlog)
        running.clear()
        return forward(passes)

    target.forward = launched
    return running


def seen(result):
    return result.text, result.token_ids, result.finish_reason, result.logprobs


@pytest.mark.parametrize("seed", range(4))
def test_every_interface_gives_what_it_gives_without_one(scripted, seed):
    chance = random.Random(seed)
    plain, overlapped = (scripted(reciting(TEXT), draft=None if seed % 2 else False) for _ in range(2))
    like_a_gpu(overlapped)
    for _ in range(6):
        options = {
            "max_tokens": chance.randint(30, 200),
            "min_tokens": chance.choice([0, 30]),
            "stop": chance.choice([[], [], ["hat 😀"], ["字"], ["never"]]),
            "logprobs": chance.choice([None, 1]),
            "speculate": chance.choice(["auto", "auto", "lookup", "off"]),
        }
        expected = plain.generate([BOS], **options)
        assert seen(overlapped.generate([BOS], **options)) == seen(expected)
        assert [seen(each) for each in together(overlapped, [([BOS], options)] * 2)] == [seen(expected)] * 2
        chunks = list(overlapped.stream([BOS], **options))
        assert "".join(chunk.text for chunk in chunks) == expected.text
        assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids


def test_learning_and_spelling_wait_for_a_pass_but_the_first_token_does_not(scripted, monkeypatch):
    generator = scripted(reciting(TEXT), draft=False)
    running = like_a_gpu(generator)
    hidden = {"push": [], "observe": []}
    for owner, name in ((OutputText, "push"), (Expander, "observe")):

        def watched(*arguments, name=name, method=getattr(owner, name), **keywords):  # noqa: B008
            hidden[name].append(bool(running))
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
    chunks = generator.stream([BOS], speculate="lookup", draft_tokens=2)
    assert next(chunks).token_ids == encode(TEXT)[:1] and hidden["push"] == [False]
    *_, last = chunks
    assert all(hidden["push"][1 : -len(last.token_ids)]) and len(hidden["push"]) == len(encode(TEXT))
    assert len(hidden["observe"]) > 20 and all(hidden["observe"])


def test_a_reader_who_comes_back_after_another_call_misses_nothing(scripted, monkeypatch):
    monkeypatch.setattr(dispatcher, "PATIENCE", 0)
    generator = scripted(reciting(TEXT), draft=False)
    like_a_gpu(generator)
    chunks = generator.stream([BOS])
    start = [next(chunks) for _ in range(5)]
    assert generator.generate([BOS]).text == TEXT
    start.append(next(chunks))
    generator.logits([BOS, 5])
    assert "".join(chunk.text for chunk in [*start, *chunks]) == TEXT
