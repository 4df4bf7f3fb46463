import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from nerfstudio_protect.watermark.significance import AlphaSpending, compute_log10_tail_bound, select_significant


@given(st.lists(st.floats(0, 1e6, width=32), min_size=1, max_size=10))
def test_bound_is_at_least_the_enumerated_tail(weights):
    weights = np.array(weights)
    votes = np.array(list(itertools.product([False, True], repeat=len(weights))))
    scores = votes @ weights
    expected = (scores[None] >= scores[:, None]).mean(axis=1)
    assert (compute_log10_tail_bound(weights, votes) >= np.log10(expected) - 1e-9).all()


@pytest.mark.parametrize("vote_count", [40, 512, 1024])
def test_bound_is_at_least_the_binomial_tail(vote_count):
    true_counts = np.arange(vote_count // 2, vote_count * 7 // 8)
    bounds = compute_log10_tail_bound(np.ones(vote_count), np.arange(vote_count) < true_counts[:, None])
    expected = np.log10(binom.sf(true_counts - 1, vote_count, 0.5))
    assert (bounds >= expected).all()
    assert (bounds < 0.99 * expected + 1.5).all()


def test_bound_is_tight_for_unanimous_votes():
    assert compute_log10_tail_bound(np.ones(100), np.ones(100, bool)) == pytest.approx(-100 * np.log10(2))


def test_bound_is_zero_without_votes():
    assert compute_log10_tail_bound(np.ones(0), np.ones((2, 0), bool)).tolist() == [0, 0]


def test_select_significant_adds_the_correction():
    votes = np.arange(40) < np.array([[20], [40], [38]])
    assert select_significant(np.ones(40), votes, 2.0, -9.0) == [(1, pytest.approx(2 - 40 * math.log10(2)))]


def test_alpha_spending_sums_to_the_fraction_of_one_family():
    alpha_spending = AlphaSpending(family_count=3)
    assert 0.33 < sum(7 * 10 ** -alpha_spending.next_log10_correction(7) for _ in range(5000)) < 1 / 3
