"""Seeded properties of growing a tree, pricing it, and merging its sources."""

import itertools
import math
import random

import numpy as np
import pytest

from foredraft.runtime.speculation.acceptance_model import AcceptanceModel
from foredraft.runtime.speculation.draft_budget import DraftBudget
from foredraft.runtime.speculation.tree import as_draft, likeliest_nodes
from support import path_to

END = 2


def expander(seed):
    """Three children for every node, with chances that depend on the path alone."""

    def expand(path):
        shares = np.random.default_rng([seed, len(path), *path]).dirichlet([0.5] * 4).tolist()
        return sorted(zip(shares, range(3), strict=False), reverse=True)

    return expand


def all_chances(expand, depth, branches, path=(), chance=1.0):
    if len(path) == depth or path[-1:] == (END,):
        return {}
    found = {}
    for share, token in expand(path)[: None if branches else 1]:
        found[(*path, token)] = chance * share
        found |= all_chances(expand, depth, branches, (*path, token), chance * share)
    return found


def grow(rank, budget, *arguments):
    return as_draft(likeliest_nodes(rank, budget, *arguments), budget.length)


def paths_of(draft):
    return [tuple(draft.tokens[n] for n in path_to(node, draft.parents)) for node in range(len(draft.tokens))]


@pytest.mark.parametrize("seed", range(60))
def test_the_tree_is_the_most_profitable_of_all_sizes_and_shapes(seed):
    choose, expand, branches, most = random.Random(seed), expander(seed), seed % 3 > 0, 6
    rows = [choose.choice([0, 0.02, 0.1, 0.4]) for _ in range(most)]  # some are free after a dear one
    costs, worth = list(itertools.accumulate(rows, initial=1.0)), choose.uniform(0.3, 1)
    draft = grow(expand, DraftBudget(costs, worth, least=1), branches, {END})

    chances = all_chances(expand, most, branches)
    ranked = sorted(chances.values(), reverse=True)[:most]
    best = max(sum(ranked[:size]) * worth - costs[size] for size in range(1, len(ranked) + 1))
    paths = paths_of(draft)
    assert len(set(paths)) == len(paths) and all(parent < node for node, parent in enumerate(draft.parents))
    assert sum(chances[path] for path in paths) * worth - costs[len(paths)] == pytest.approx(best)

    likeliest = [path for path in all_chances(expand, most, branches=False) if path in paths]
    assert paths[: len(likeliest)] == likeliest  # and so needs no moves in the cache


def test_a_draft_that_promises_too_little_is_not_made():
    def length(chance, **settings):
        return len(grow(lambda _: [(chance, 0)], DraftBudget([1, 1.2], 1.0, **settings), True, ()).tokens)

    assert (length(0.21), length(0.4), length(0.4, caution=0.3), length(0.01, least=1)) == (0, 1, 0, 1)


def test_where_rows_are_free_a_node_must_repay_the_time_of_choosing_it():
    def grown(**settings):
        asked = []
        budget = DraftBudget([1.0] * 16, 0.5, **settings)
        draft = grow(lambda path: asked.append(path) or [(0.5, 0), (0.1, 1)], budget, True, ())
        return paths_of(draft), asked

    assert len(grown()[0]) == 15
    assert grown(node_cost=0.04) == ([(0,), (0, 0), (1,)], [(), (0,)])
    assert grown(node_cost=0.4, least=1)[0] == [(0,)]


def test_a_node_that_must_be_verified_is_reached_however_unlikely_and_dear():
    budget = DraftBudget([1, 1.3, 1.6, 1.9, 2.2], 1.0, least=3, node_cost=0.1)
    assert grow(lambda path: [(0.001, len(path))], budget, False, ()).tokens == [0, 1, 2]


@pytest.mark.parametrize(
    ("costs", "price"), [([1, 1.1, 1.2, 1.3, 1.4], 0.2), ([1, 1, 2, 3], 0.5), ([1, 1], 0.5), ([1, 1.6, 1.6, 1.6], 0.4)]
)
def test_a_further_node_must_repay_its_row_or_beat_the_least_likely_one(costs, price):
    budget = DraftBudget(costs, 0.5)
    grow(lambda path: [] if path else [(0.5, 0)], budget, True, ())
    assert budget.row_price() == pytest.approx(price)


@pytest.mark.parametrize(("lookup", "model"), [(0.9, 0.05), (0.1, 0.7), (0.02, 0.02), (0.45, 0.45)])
def test_chances_follow_how_often_each_source_is_right(lookup, model):
    choose, acceptance, by_source = random.Random(0), AcceptanceModel(["lookup", "model"]), [[(1, 2.0)], [(2, 3.0)]]
    seen = []
    for _ in range(600):
        ranking = acceptance.rank(by_source)
        acceptance.observe(by_source, ranking, choose.choices([1, 2, 3], [lookup, model, 1 - lookup - model])[0])
        seen.append([chance for chance, _ in sorted(ranking, key=lambda pair: pair[1])])
    np.testing.assert_allclose(np.mean(seen[200:], axis=0), [lookup, model], atol=0.05)


def test_a_token_that_two_sources_offer_is_one_node_and_likelier_for_it():
    acceptance = AcceptanceModel(["lookup", "model"])
    ((alone, _),), ((agreed, _),) = acceptance.rank([[], [(7, 2.0)]]), acceptance.rank([[(7, 2.0)], [(7, 2.0)]])
    assert alone < agreed < 1


def test_lookup_and_recycle_are_learned_to_add_nothing_to_each_other_where_other_evidence_adds_up():
    choose, kinds = random.Random(0), ["lookup", "recycle", "recycle, warm"]
    acceptance = AcceptanceModel(kinds)
    chances = {"100": 0.3, "010": 0.3, "001": 0.3, "101": 0.8, "011": 0.8, "110": 0.3}  # by which kinds offer token 1
    offers = {which: [[(1, 1.0)] * int(digit) for digit in which] for which in chances}
    for _ in range(1000):
        for which, by_kind in offers.items():
            acceptance.observe(by_kind, acceptance.rank(by_kind), int(choose.random() < chances[which]))
    learned = {which: acceptance.rank(by_kind)[0][0] for which, by_kind in offers.items()}
    assert learned == pytest.approx(chances, abs=0.1)


def test_a_new_scope_expects_a_match_of_one_token_in_its_answer_to_fail_more_often_than_not():
    """Both drafters offer what followed it, but they know only that one place."""
    acceptance = AcceptanceModel(["lookup", "recycle"])
    ((prob, _),) = acceptance.rank([[(1, 0.0)], [(1, 2.5)]])
    assert 0.1 < prob < 0.5


@pytest.mark.parametrize("right", [True, False])
def test_chances_stay_finite_after_any_run_of_outcomes(right):
    acceptance, by_source = AcceptanceModel(["model"]), [[(1, 12.0), (2, 0.0)]]
    for _ in range(20_000):
        acceptance.observe(by_source, acceptance.rank(by_source), 1 if right else 3)
    chances = {token: chance for chance, token in acceptance.rank(by_source)}
    assert all(map(math.isfinite, chances.values())) and chances[1] == pytest.approx(int(right), abs=0.01)
