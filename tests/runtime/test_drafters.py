"""The two drafters that need no second model."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.manifest import SamplingDefaults
from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.decoding.token_sequence import TokenSequence
from foredraft.runtime.drafters import lookup, recycle
from foredraft.runtime.drafters.lookup import LookupDrafter
from foredraft.runtime.drafters.recycle import RecycleDrafter
from foredraft.runtime.drafters.suffix_index import SuffixIndex
from foredraft.runtime.drafters.warm_table import read_warm_table
from foredraft.runtime.options import parse_options
from foredraft.runtime.sampling.sampler import Sampler
from foredraft.runtime.speculation.acceptance_model import AcceptanceModel
from support import BOS, VOCABULARY, ArrayScores, SimulatedClock, encode, make_bundle, pipeline


def tokens_of(by_kind, kind=0):
    return [token for token, _ in by_kind[kind]]


def longest_match(text, query):
    """The length of the longest suffix of `query` that has a token after it in `text`, and all such tokens."""
    for length in range(len(query), 0, -1):
        if followers := {text[end] for end in range(length, len(text)) if text[end - length : end] == query[-length:]}:
            return length, followers
    return 0, None


@pytest.mark.parametrize("seed", range(40))
def test_the_index_finds_the_longest_match_as_a_search_does(seed):
    choose, index, text = random.Random(seed), SuffixIndex(), []
    letters = choose.choice([1, 2, 3, 9])
    for _ in range(50):
        text.append(choose.randrange(letters))
        index.add(text[-1])
        match, query = index.match(), list(text)
        for _ in range(5):
            length, followers = longest_match(text, query)
            assert match[1] == length
            assert not length or index.followers[match[0]].keys() == followers
            query.append(choose.randrange(letters + 1))
            match = index.extend(match, query[-1])


@pytest.mark.parametrize("letters", [1, 2, 1000])
def test_the_index_does_constant_work_for_each_token(letters):
    class Counting(list):
        reads = 0

        def __getitem__(self, state):
            self.reads += 1
            return super().__getitem__(state)

    choose, index, count = random.Random(0), SuffixIndex(), 20_000
    index.followers = Counting(index.followers)
    for _ in range(count):
        index.add(choose.randrange(letters))
        index.match()
    assert len(index.followers) <= 2 * count and sum(map(len, index.followers)) <= 3 * count
    assert index.followers.reads < 15 * count


def test_lookup_prefers_the_longest_match_and_then_the_latest():
    def offered(text):
        return tokens_of(LookupDrafter().candidates(list(text), ()))

    assert offered([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3]) == [7]
    assert offered([3, 7, 3, 8, 5, 3]) == [8, 7]
    assert offered([3, 7, 3, 8, 3, 7, 5, 3]) == [7, 8]
    assert offered([1, 2, 3]) == []


def test_lookup_follows_whichever_sequence_it_is_given():
    drafter, first, second = LookupDrafter(), [1, 2, 1], [1, 3, 1]
    for tokens, expected in ((first, [2]), (second, [3]), (first, [2]), ([*first, 4, 1], [4, 2]), ([1], [])):
        assert tokens_of(drafter.candidates(tokens, ())) == expected


@pytest.mark.parametrize("seed", range(10))
def test_lookup_finds_the_longest_match_in_the_earlier_answers_as_they_come_and_go(monkeypatch, seed):
    monkeypatch.setattr(lookup, "REMEMBERED", 120)
    choose, drafter, text, found = random.Random(seed), LookupDrafter(), TokenSequence([9]), 0
    for _ in range(30):
        if choose.random() < 0.4:
            drafter.earlier.add([choose.randrange(3) for _ in range(choose.randrange(2, 90))], prompt_tokens=1)
        if choose.random() < 0.3:
            text = TokenSequence([9])
        text += [choose.randrange(3) for _ in range(choose.randrange(1, 4))]
        held = drafter.earlier.index.tokens
        (length, followers), own = longest_match(held, text), longest_match(text, text)[0]
        offered = tokens_of(drafter.candidates(text, ()), kind=1)
        assert len(held) <= 120 and set(offered) <= (followers or set()) - {-1}
        assert bool(offered) == (length > own + 2 and followers != {-1})
        found += bool(offered)
    assert found


def test_lookup_drafts_from_the_earlier_answers_of_its_own_scope_alone(scripted):
    answer = random.Random(0).sample(range(20, 250), 41)
    generator = scripted(lambda tokens: answer[len(tokens) - 1], draft=False)

    def accepted(first, **options):
        return generator.generate([first], max_tokens=41, speculate="lookup", draft_tokens=4, **options).stats.accepted

    assert accepted(5) == 0 and accepted(6) >= 28
    assert accepted(7, cache_salt="other") == 0 and accepted(8, accept="top-k:2") == 0
    pipeline(generator).forget()
    assert accepted(9) == 0


def top_scores(*rows):
    return SimpleNamespace(top_ids=np.array(rows), top_logits=np.tile([3.0, 2.0, 1.0, 0.0], (len(rows), 1)))


def test_recycle_learns_from_rejected_rows_and_prefers_a_match_of_two_tokens():
    drafter = RecycleDrafter()
    drafter.learn([4, 5], Draft([6, 7], [-1, -1]), top_scores([10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]))
    drafter.learn([9, 7], Draft(), top_scores([40, 41, 42, 43]))
    assert tokens_of(drafter.candidates([5], ())) == [10, 11, 12, 13]
    assert tokens_of(drafter.candidates([1], (6,))) == [20, 21, 22, 23]
    assert tokens_of(drafter.candidates([5], (7,))) == [30, 31, 32, 33]
    assert tokens_of(drafter.candidates([5], (8, 7))) == [40, 41, 42, 43]
    assert not any(drafter.candidates([8], ()))


def test_after_a_correction_recycle_offers_what_would_have_followed_the_likeliest_guess():
    drafter = RecycleDrafter()
    drafter.learn([4, 5], Draft([6, 7], [-1, -1]), top_scores([10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]))
    assert tokens_of(drafter.candidates([4, 5, 10], ()), kind=2) == [20, 21, 22, 23]


def test_recycle_takes_the_longest_context_of_its_warm_table_and_never_forgets_that():
    entries = [[[], [1], [-1.0]], [[5], [2, 3], [-0.5, -2.0]], [[4, 5], [6], [-0.1]]]
    drafter = RecycleDrafter(read_warm_table(json.dumps(entries), VOCABULARY, "table"))
    drafter.forget()
    offered = [tokens_of(drafter.candidates(text, ()), kind=1) for text in ([4, 5], [3, 5], [5], [5, 4])]
    assert offered == [[6], [2, 3], [2, 3], [1]]


@pytest.mark.parametrize(
    "entry",
    [[[5], [VOCABULARY], [-1.0]], [[5], [-1], [-1.0]], [[5], [], []], [[5], [1, 2], [-1.0]], [[1, 2, 3], [1], [0]], 7],
)
def test_a_warm_table_that_makes_no_sense_is_refused(entry):
    with pytest.raises(ForedraftError, match=r"table is damaged .* export it again"):
        read_warm_table(json.dumps([entry]), VOCABULARY, "table")


def test_model_free_candidates_are_ranked_by_the_targets_noise():
    drafter, logits = RecycleDrafter(), np.full(VOCABULARY, -99, np.float32)
    drafter.learn([5], Draft(), top_scores([10, 11, 12, 13]))
    logits[10:14] = [3, 2, 1, 0]
    acceptance = AcceptanceModel(drafter.kinds)
    options = [parse_options({"temperature": 1 / 0.63, "seed": seed}, SamplingDefaults()) for seed in range(40)]
    samplers = [Sampler(each, [BOS], VOCABULARY) for each in options]  # at the temperature of the first weights' slope
    chosen = [each.choose(ArrayScores(logits[None]), 0, ()) for each in samplers]
    by_kind = drafter.candidates([5], ())
    guessed = [acceptance.rank_with_noise(by_kind, each.noise_after(()), each.noise_weight)[0][1] for each in samplers]
    assert guessed == chosen and len(set(chosen)) == 4


def test_the_recycle_table_is_bounded_and_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(recycle, "CAPACITY", 50)
    drafter = RecycleDrafter()
    for token in range(200):
        drafter.learn([0, token], Draft(), top_scores([1, 2, 3, 4]))
        assert len(drafter._table) <= 50
    assert drafter.candidates([199], ())[0] and not drafter.candidates([100], ())[0]


def test_lookup_copies_a_passage_of_the_prompt_in_a_few_steps(scripted):
    passage = encode("Pack my box with five dozen liquor jugs")
    prompt = [BOS, *passage, *encode("#")]
    generator = scripted(lambda tokens: passage[(len(tokens) - len(prompt)) % len(passage)], draft=False)
    SimulatedClock(generator, lambda rows: 1 + 0.05 * rows)
    for speculate, most_steps in (("lookup", 8), ("auto", 10)):
        result = generator.generate(prompt, max_tokens=len(passage), speculate=speculate)
        assert result.token_ids == passage and result.stats.target_steps <= most_steps


def test_recycle_drafts_from_earlier_calls_what_lookup_cannot_know(scripted):
    generator = scripted(lambda tokens: tokens[-1] + 1, draft=False)
    options = {"max_tokens": 41, "draft_tokens": 4}
    assert generator.generate([9], speculate="lookup", **options).stats.drafted == 0
    assert generator.generate([9], speculate="recycle", **options).stats.accepted == 0
    assert generator.generate([9], speculate="recycle", **options).stats.accepted >= 28


@pytest.mark.parametrize("speculate", ["lookup", "recycle", "auto"])
def test_a_bundle_without_a_draft_speculates(checkpoints, tmp_path, speculate):
    with Generator(make_bundle(tmp_path / "out", checkpoints[0], precision="int8")) as generator:
        SimulatedClock(generator, lambda rows: 1 + 0.02 * rows)
        options = {"max_tokens": 300, "top_k": 1}
        plain = generator.generate([1, 1, 1], speculate="off", **options)
        result = generator.generate([1, 1, 1], speculate=speculate, **options)
    assert result.token_ids == plain.token_ids and result.stats.accepted > 10
