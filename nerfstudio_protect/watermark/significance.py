"""False-positive bounds for weighted votes.

A vote is one pseudorandom bit of the key and payload under test. A suspect that does not derive from a copy marked with
that key and payload is independent of those bits, so the votes are independent and uniform for any content. Weights
and regions may be any function of the suspect that does not depend on the bits.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

MAX_FALSE_POSITIVE_RATE = 1e-9
"""Bound on the probability of any match in an unrelated suspect, over all keys, payloads and regions."""

_CHERNOFF_PARAMETERS = np.geomspace(0.02, 200, 41)
_NORMAL_TAIL_FACTOR = 3.18
"""The tail of a unit-variance sum of random signs is at most this times the normal tail (Bentkus and Dzindzalieva)."""


def compute_log10_tail_bound(
    weights: Float[np.ndarray, " n"], votes: Bool[np.ndarray, "*tests n"]
) -> Float[np.ndarray, "*tests"]:
    """Bound the probability that uniform random votes reach the weighted sum of `votes`.

    Args:
        weights: Non-negative weight of each vote, independent of `votes`.
        votes: True counts as +1 and False as -1.

    Returns:
        For each test, the log10 of the lower of the Chernoff bound and the normal-tail bound. It is at most 0.
    """
    weights = _normalize_weights(weights)
    z_scores = _compute_z_scores(weights, votes)
    exponents = _CHERNOFF_PARAMETERS[:, None] * weights
    cumulants = (np.logaddexp(exponents, -exponents) - math.log(2)).sum(axis=1)
    chernoff_bounds = (cumulants - z_scores[..., None] * _CHERNOFF_PARAMETERS).min(axis=-1)
    positive_z_scores = np.maximum(z_scores, 1e-9)
    normal_bounds = (
        np.log(_NORMAL_TAIL_FACTOR / math.sqrt(2 * math.pi) / positive_z_scores) - positive_z_scores**2 / 2
    )  # Mills' ratio.
    return np.minimum(np.minimum(chernoff_bounds, normal_bounds), 0) / math.log(10)


def select_significant(
    weights: Float[np.ndarray, " n"], votes: Bool[np.ndarray, "tests n"], log10_correction: float, max_log10_p: float
) -> list[tuple[int, float]]:
    """Return the index and the corrected log10 p-value of each test that reaches `max_log10_p`.

    Args:
        weights: See `compute_log10_tail_bound`.
        votes: One row per test.
        log10_correction: Multiple-testing term that is added to each log10 p-value.
        max_log10_p: Significance threshold.
    """
    z_scores = _compute_z_scores(_normalize_weights(weights), votes)
    test_indices = np.flatnonzero(z_scores >= compute_min_z_score(max_log10_p - log10_correction))
    if not len(test_indices):
        return []
    log10_p = compute_log10_tail_bound(weights, votes[test_indices]) + log10_correction
    return [
        (int(test_index), float(value))
        for test_index, value in zip(test_indices, log10_p, strict=True)
        if value <= max_log10_p
    ]


def compute_min_z_score(log10_p: float) -> float:
    """Return the z-score below which a test is skipped: that of the fewest unanimous votes that reach `log10_p`."""
    return math.sqrt(max(-log10_p, 0) / math.log10(2))


class AlphaSpending:
    """Corrects an unbounded sequence of tests, so that together they use `1 / family_count` of the error rate."""

    def __init__(self, family_count: int) -> None:
        self.family_count = family_count
        self.test_count = 0

    def next_log10_correction(self, hypothesis_count: int) -> float:
        """Return the term to add to the log10 p-values of the next test, which has `hypothesis_count` hypotheses.

        Test `j` receives the fraction `1 / (j (j + 1))`, and these fractions sum to 1.
        """
        self.test_count += 1
        return math.log10(self.family_count * self.test_count * (self.test_count + 1) * hypothesis_count)


def _normalize_weights(weights: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    return weights.astype(np.float64) / (np.linalg.norm(weights.astype(np.float64)) or 1.0)


def _compute_z_scores(
    unit_weights: Float[np.ndarray, " n"], votes: Bool[np.ndarray, "*tests n"]
) -> Float[np.ndarray, "*tests"]:
    return 2 * (votes @ unit_weights) - unit_weights.sum()
