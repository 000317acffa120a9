"""The proposers and the choice among their guesses, without a model."""

import itertools
import math
import random

import pytest

from common.engine.budget import Budget, WorkModel
from common.speculation.draft import ROOT, Draft
from common.speculation.growth import Growth, Record
from common.speculation.lookahead import Jacobi
from common.speculation.lookup import Lookup
from common.speculation.settings import Lookahead, Tree
from common.speculation.worth import Costs, worthwhile

COSTS = Costs(step=5, checking=0.5, busy=16)


def paths(draft):
    return {tuple(draft.tokens[node] for node in draft.path(end)) for end in range(len(draft))}


def test_lookup_follows_the_longest_match_and_skips_what_is_unseen():
    tokens = [1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]
    assert Lookup().propose(tokens, 0, 3, 0).tokens == [4, 5, 6]
    assert Lookup().propose(tokens, 1, 3, 0).tokens == [5, 6, 9]
    assert Lookup().propose([8, 0xD800, 8, 0xD800], 0, 5, 0).tokens == [8, 0xD800, 8, 0xD800, 8]
    assert not Lookup().propose([1, 2, 3], 0, 3, 0)


def test_lookup_goes_on_through_an_output_beyond_its_reach():
    lookup, period = Lookup(), list(range(1000))
    for rounds in range(2, 60):
        assert lookup.propose(period * rounds, 0, 2, 0.5).tokens == [0, 1]


def test_lookup_learns_to_distrust_matches_that_lead_nowhere():
    lookup, tokens = Lookup(), []
    for filler in range(100, 400):
        for token in 1, 2, 3, 4, filler:
            draft = lookup.propose(tokens := [*tokens, token], 0, 9, 0)
            if token == 4:
                chances = draft.chances
    assert chances[0] < 0.6 < Lookup().propose(tokens[:-1], 0, 9, 0).chances[0]


def test_a_larger_batch_checks_less():
    def checked(odds, load):
        return [len(draft) for draft in worthwhile([Draft.chain(range(30), one) for one in odds], load, 99, COSTS)]

    alone, beside_others = checked([0.9], 1), checked([0.9, 0.1], 2)
    assert alone[0] > beside_others[0] > beside_others[1] == 0
    assert checked([0.1], 1) == [0]
    assert [len(draft) for draft in worthwhile([Draft.chain(range(30))] * 2, 2, 7, COSTS)] == [3, 4]
    assert checked([1.0], 12) == [0] and min(checked([1.0] * 12, 12)) > 4  # one alone must not slow down the others


def test_drafts_fit_into_what_is_left_of_a_steps_time():
    budget = Budget(100, work=30, model=WorkModel(per_output=0.5))
    budget.spend_on_drafts(4)
    assert (budget.drafts_in_time, Budget(100).drafts_in_time) == (16, 100)


@pytest.mark.parametrize(("window", "ngram", "candidates"), [(4, 3, 4), (1, 2, 1), (5, 5, 0), (3, 2, 2)])
def test_lookahead_keeps_to_its_size(window, ngram, candidates):
    shape, draw = Lookahead(window, ngram, candidates), random.Random(0)
    jacobi, sizes = Jacobi(shape, tokens := draw.sample(range(40), 40)), []
    for _ in range(300):
        sizes.append(len(draft := jacobi.propose(tokens, 0)))
        jacobi.iterate(token := draw.randrange(40), [draw.randrange(40) for _ in draft.tokens])
        tokens.append(token)
    assert max(sizes) == shape.draft_tokens


def test_lookahead_finds_n_grams_that_the_text_does_not_have():
    """The model counts, and the prompt only hints at numbers to come."""
    jacobi, tokens, right = Jacobi(Lookahead(4, 3, 4), prompt := [20, 30, 40, 50, 60, 1]), prompt, 0
    for token in range(2, 70):
        draft = jacobi.propose(tokens, 0)
        right += (token, token + 1) in paths(draft)
        jacobi.iterate(token, [guess + 1 for guess in draft.tokens])
        tokens = [*tokens, token]
    assert right > 3


def grown(tree, room=64, bar=0):
    """The drafter's tokens are their ranks."""
    growth = Growth(tree, 3, room, bar, Record().odds)
    while growth.frontier:
        growth.grow([list(enumerate(map(math.log, [0.65, 0.25, 0.05])))] * len(growth.frontier))
    return growth.draft


def test_trees_have_the_shape_asked_for():
    choices = [[0], [2], [2, 1], [0, 0], [2, 1, 0], [2, 1, 0, 0]]
    assert paths(grown(Tree(choices))) == set(map(tuple, choices))
    assert paths(grown(Tree())) == {(0,), (0, 0), (0, 0, 0)}
    assert paths(grown(Tree(), bar=0.4)) == {(0,), (0, 0)}
    best = grown(Tree(width=2)).likeliest(6)
    assert paths(best) == {(0,), (0, 0), (0, 0, 0), (1,), (0, 1), (1, 0)}
    assert best.parents[:3] == [ROOT, 0, 1] and [*itertools.chain(*best.runs())] == list(range(6))
