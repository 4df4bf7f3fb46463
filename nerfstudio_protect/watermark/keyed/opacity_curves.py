"""Estimation of an edit to all opacities, which moves Gaussians to other shape cells until it is inverted.

Marking clips each opacity to MAX_OPACITY_RESIDUAL around the center of its cell. That leaves a point mass at each limit
and a gap between cells, which align with the lattice only under the correct inverse. No proof bit is read.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import OPACITY
from nerfstudio_protect.watermark.keyed.lattice import MAX_OPACITY_RESIDUAL, QUANTIZATION_STEPS, Lattice

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

CANDIDATE_GAINS = np.geomspace(0.25, 4, 701, dtype=np.float32)
"""Candidate factors, with 1 in the middle. Half their spacing moves the highest opacity by 0.03 steps."""
MAX_SAMPLE_COUNT = 256
RESIDUAL_TOLERANCE = 0.04
"""Half the width of a point mass after 8-bit quantization, in steps."""
LOG_RATIO_AT_LIMIT, LOG_RATIO_IN_GAP = 0.8, -1.9
"""Log-likelihood ratio of a marked to a uniform residual. It is 0 between the limits."""
MIN_LOG_RATIO = 10.0
SATURATED_OPACITY = 0.98


@dataclass(frozen=True)
class OpacityCurve:
    """Multiplication by `gain` of the opacities, or of their odds, which is an offset to the logits."""

    gain: float
    scales_odds: bool

    def invert_opacities(self, opacities: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Return the opacities before the edit."""
        return _invert_curve(opacities, np.float32(self.gain), self.scales_odds)

    def get_invertible_mask(self, opacities: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
        """Return the mask of `opacities` that the edit did not clip."""
        return (opacities < SATURATED_OPACITY) | (self.gain < 1 or self.scales_odds)


def estimate_opacity_curve(opacities: Float[np.ndarray, " n"], lattice: Lattice) -> OpacityCurve | None:
    """Return the most likely edit to the `opacities` of marked Gaussians, or None if it is no better than identity."""
    opacities = opacities[(opacities > 1 - SATURATED_OPACITY) & (opacities < SATURATED_OPACITY)]
    opacities = opacities[:: 1 + len(opacities) // MAX_SAMPLE_COUNT]
    inverted_opacities = np.stack(
        [_invert_curve(opacities, CANDIDATE_GAINS[:, None], scales_odds) for scales_odds in (False, True)]
    )
    coordinates = inverted_opacities / QUANTIZATION_STEPS[OPACITY] - lattice.offsets[OPACITY]
    excess_residuals = np.abs(coordinates - np.rint(coordinates)) - MAX_OPACITY_RESIDUAL
    is_in_gap = (excess_residuals > RESIDUAL_TOLERANCE) | (
        inverted_opacities > 1 + RESIDUAL_TOLERANCE * QUANTIZATION_STEPS[OPACITY]
    )
    is_at_limit = (excess_residuals >= -RESIDUAL_TOLERANCE) & ~is_in_gap
    log_ratios = LOG_RATIO_AT_LIMIT * is_at_limit.sum(axis=2) + LOG_RATIO_IN_GAP * is_in_gap.sum(axis=2)
    scales_odds, index = divmod(int(log_ratios.argmax()), len(CANDIDATE_GAINS))
    if log_ratios.max() < max(log_ratios[0, len(CANDIDATE_GAINS) // 2], 0) + MIN_LOG_RATIO:
        return None
    return OpacityCurve(float(CANDIDATE_GAINS[index]), bool(scales_odds))


def _invert_curve(
    opacities: Float[np.ndarray, " n"], gains: Float[np.ndarray, "*#shape"] | np.float32, scales_odds: bool
) -> Float[np.ndarray, "*shape"]:
    return opacities / (opacities + gains * (1 - opacities) if scales_odds else gains)
