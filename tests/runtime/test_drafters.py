"""The two drafters that need no second model."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft import Generator
from foredraft.engines.bundle.manifest import SamplingDefaults
from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.drafters import recycle
from foredraft.runtime.drafters.lookup import LookupDrafter, SuffixIndex
from foredraft.runtime.drafters.recycle import RecycleDrafter
from foredraft.runtime.options import parse_options
from foredraft.runtime.sampling.sampler import Sampler
from support import BOS, VOCABULARY, ArrayScores, SimulatedClock, encode, make_bundle


def sampler(**options):
    return Sampler(parse_options(options, SamplingDefaults()), [BOS], VOCABULARY)


def tokens_of(candidates):
    return [token for token, _ in candidates]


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
        return tokens_of(LookupDrafter().candidates(list(text), (), sampler()))

    assert offered([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3]) == [7]
    assert offered([3, 7, 3, 8, 5, 3]) == [8, 7]
    assert offered([3, 7, 3, 8, 3, 7, 5, 3]) == [7, 8]
    assert offered([1, 2, 3]) == []


def test_lookup_follows_whichever_sequence_it_is_given():
    drafter, first, second = LookupDrafter(), [1, 2, 1], [1, 3, 1]
    for tokens, expected in ((first, [2]), (second, [3]), (first, [2]), ([*first, 4, 1], [4, 2]), ([1], [])):
        assert tokens_of(drafter.candidates(tokens, (), sampler())) == expected


def top_scores(*rows):
    return SimpleNamespace(top_ids=np.array(rows), top_logits=np.tile([3.0, 2.0, 1.0, 0.0], (len(rows), 1)))


def test_recycle_learns_from_rejected_rows_and_prefers_a_match_of_two_tokens():
    drafter = RecycleDrafter()
    drafter.learn([4, 5], Draft([6, 7], [-1, -1]), top_scores([10, 11, 12, 13], [20, 21, 22, 23], [30, 31, 32, 33]))
    drafter.learn([9, 7], Draft(), top_scores([40, 41, 42, 43]))
    assert tokens_of(drafter.candidates([5], (), sampler())) == [10, 11, 12]
    assert tokens_of(drafter.candidates([1], (6,), sampler())) == [20, 21, 22]
    assert tokens_of(drafter.candidates([5], (7,), sampler())) == [30, 31, 32]
    assert tokens_of(drafter.candidates([5], (8, 7), sampler())) == [40, 41, 42]
    assert not drafter.candidates([8], (), sampler())


def test_recycle_ranks_its_candidates_by_the_targets_noise():
    drafter, logits = RecycleDrafter(), np.full(VOCABULARY, -99, np.float32)
    drafter.learn([5], Draft(), top_scores([10, 11, 12, 13]))
    logits[10:14] = [3, 2, 1, 0]
    samplers = [sampler(temperature=2, seed=seed) for seed in range(40)]
    chosen = [each.choose(ArrayScores(logits[None]), 0, ()) for each in samplers]
    assert [drafter.candidates([5], (), each)[0][0] for each in samplers] == chosen and len(set(chosen)) == 4


def test_the_recycle_table_is_bounded_and_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(recycle, "CAPACITY", 50)
    drafter = RecycleDrafter()
    for token in range(200):
        drafter.learn([0, token], Draft(), top_scores([1, 2, 3, 4]))
        assert len(drafter._table) <= 50
    assert drafter.candidates([199], (), sampler()) and not drafter.candidates([100], (), sampler())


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
