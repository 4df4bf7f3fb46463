"""Correlation detection of known payloads in the spread-spectrum layer."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.keyed.cell_detectors import Detection
from nerfstudio_protect.watermark.keyed.lattice_search import Finding
from nerfstudio_protect.watermark.keyed.regions import split_dyadically
from nerfstudio_protect.watermark.keyed.shortlist import ScoreFunction, select_shortlist
from nerfstudio_protect.watermark.keyed.sorted_scene import SortedScene
from nerfstudio_protect.watermark.keyed.spread_spectrum import BASIS_SIZE, BATCH_SIZE, SpreadSpectrumCode
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.significance import AlphaSpending, compute_min_z_score, select_significant

if TYPE_CHECKING:
    from jaxtyping import Float, UInt64

MAX_SAMPLE_ROW_COUNT = 1 << 18
MIN_INTERVAL_BATCH_COUNT = 8
SHORTLIST_STAGES = ((128, 16384), (256, 1024))
HALF_BASIS_SIZE = BASIS_SIZE // 2
MIN_SCREENING_SCORE = 0.5
"""On half of the basis, a payload at the threshold of significance scores 0.69, with a standard deviation of 0.09."""

type IntervalSums = Float[np.ndarray, "intervals basis"]


class SpreadSpectrumSearch:
    """Tests of one key's payloads on a whole scene and on its dyadic intervals."""

    def __init__(
        self,
        scene: SortedScene,
        key: Key,
        payloads: UInt64[np.ndarray, " payloads"],
        family_count: int,
        max_log10_p: float,
    ) -> None:
        """The tests use `1 / family_count` of the rate `10 ** max_log10_p`. `scene` and `payloads` are not empty."""
        self.scene, self.payloads, self.max_log10_p = scene, payloads, max_log10_p
        self._code, self._stride = SpreadSpectrumCode(key), 1 + len(scene) // MAX_SAMPLE_ROW_COUNT
        levels = split_dyadically(math.ceil(len(scene) / (self._stride * BATCH_SIZE)), MIN_INTERVAL_BATCH_COUNT)
        self._starts = np.concatenate([boundaries[:-1] for boundaries in levels])
        self._stops = np.concatenate([boundaries[1:] for boundaries in levels])
        # The shortlist reads the signs under test, so the correction counts all payloads.
        alpha_spending, interval_counts = AlphaSpending(family_count), [len(boundaries) - 1 for boundaries in levels]
        corrections = [alpha_spending.next_log10_correction(len(payloads) * count) for count in interval_counts]
        self._corrections = np.repeat(corrections, interval_counts)

    def find_payloads(self, use_screening: bool) -> list[Finding]:
        """Return, for each detected payload, the longest interval in which it is significant.

        Args:
            use_screening: Whether to stop after half of the basis if no payload reaches MIN_SCREENING_SCORE.
        """
        sums = self._compute_sums(slice(HALF_BASIS_SIZE))
        create_score_function = partial(self._create_score_function, _compute_signed_weights(sums))
        shortlist = select_shortlist(self.payloads, create_score_function, SHORTLIST_STAGES)
        if use_screening and create_score_function(HALF_BASIS_SIZE)(shortlist).max() < MIN_SCREENING_SCORE:
            return []
        weights = _compute_signed_weights(np.hstack([sums, self._compute_sums(slice(HALF_BASIS_SIZE, None))]))
        signs = self._code.derive_signs(shortlist)
        max_z_scores = (_normalize_rows(weights) @ np.where(signs, 1.0, -1.0).T).max(axis=1)
        findings: dict[int, Finding] = {}
        for interval, correction in enumerate(self._corrections):
            if max_z_scores[interval] >= compute_min_z_score(self.max_log10_p - correction):
                votes = signs == (weights[interval] > 0)
                for index, log10_p in select_significant(
                    np.abs(weights[interval]), votes, correction, self.max_log10_p
                ):
                    if index not in findings:
                        findings[index] = self._create_finding(
                            Detection(int(shortlist[index]), log10_p, None), interval
                        )
        return list(findings.values())

    def _compute_sums(self, basis: slice) -> IntervalSums:
        responses = self._code.compute_responses(self.scene.carriers[:, :: self._stride], basis)
        cumulative_sums = np.cumsum(np.pad(responses, ((1, 0), (0, 0))), axis=0, dtype=np.float64)
        return cumulative_sums[self._stops] - cumulative_sums[self._starts]

    def _create_score_function(self, weights: IntervalSums, vote_count: int) -> ScoreFunction:
        """Score a payload by its highest z-score in any interval, relative to the z-score that is significant there."""
        significant_z_scores = np.sqrt(2 * math.log(10) * (self._corrections - self.max_log10_p))
        scaled_weights = (2 * _normalize_rows(weights[:, :vote_count]) / significant_z_scores[:, None]).astype(
            np.float32
        )
        return lambda payloads: (
            scaled_weights @ (self._code.derive_signs(payloads, vote_count) - np.float32(0.5)).T
        ).max(axis=0)

    def _create_finding(self, detection: Detection, interval: int) -> Finding:
        batch_row_count = self._stride * BATCH_SIZE
        rows = self.scene.source_rows[
            self._starts[interval] * batch_row_count : self._stops[interval] * batch_row_count
        ]
        return Finding(detection, np.sort(rows), is_segmented=False)


def _compute_signed_weights(sums: IntervalSums) -> IntervalSums:
    """Apply the Cauchy influence function, since host interference gives a few basis functions very large sums."""
    scales = 2 * np.median(np.abs(sums), axis=1, keepdims=True) + 1e-9
    return sums / (1 + (sums / scales) ** 2)


def _normalize_rows(matrix: IntervalSums) -> IntervalSums:
    return matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + 1e-30)
