"""Estimates of the image distortion that a change to a Gaussian causes, without rendering."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.scene import SH_C0, Splats
from nerfstudio_protect.watermark.carriers import COLOR, LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN, Carriers, sort_log_scales

if TYPE_CHECKING:
    from jaxtyping import Float

NEIGHBOR_COUNT = 256
MAX_LOG_SALIENCE = 60.0
CONTRAST_RADIUS = 8
BACKGROUND_SENSITIVITY, NEIGHBOR_SENSITIVITY = 2.6, 200.0
"""Coefficients of `compute_shape_sensitivities`, fitted to renders of opaque surfaces."""
THOMSEN_EXPONENT = 1.6
"""Exponent of Thomsen's approximation to the surface area of an ellipsoid."""

type LogRatios = Float[np.ndarray, "2 n"]
"""The LOG_RATIO_MAX_MID and LOG_RATIO_MID_MIN carriers."""


def compute_log_saliences(splats: Splats) -> Float[np.ndarray, " n"]:
    """Return the log of area times squared opacity, which scales the squared image error of a color change."""
    max_log_scales, mid_log_scales, _ = sort_log_scales(splats)
    with np.errstate(over="ignore"):
        return np.clip(
            max_log_scales + mid_log_scales + 2 * np.log(splats.opacities + 1e-4), -MAX_LOG_SALIENCE, MAX_LOG_SALIENCE
        )


def compute_local_quantiles(log_saliences: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return the quantile in [0, 1) of each of `log_saliences`, in Morton order, among NEIGHBOR_COUNT neighbors.

    The quantiles are local, so the embedding strength is the same in regions of large and of small Gaussians.
    """
    blocks = np.resize(log_saliences, (-(-len(log_saliences) // NEIGHBOR_COUNT), NEIGHBOR_COUNT))
    ranks = blocks.argsort(axis=1, kind="stable").argsort(axis=1)
    return ranks.ravel()[: len(log_saliences)].astype(np.float32) / NEIGHBOR_COUNT


def compute_shape_sensitivities(carriers: Carriers) -> Float[np.ndarray, " n"]:
    """Return the image error of a shape change relative to that of a color change, for Gaussians in Morton order.

    Inside an area of one color, a shape change is visible only where it exposes the background, which may be black or
    white. Elsewhere its error also grows with the color variance of the neighbors.
    """
    colors = np.pad(SH_C0 * carriers[COLOR], ((0, 0), (CONTRAST_RADIUS, CONTRAST_RADIUS)), "edge")
    variances = np.lib.stride_tricks.sliding_window_view(colors, 2 * CONTRAST_RADIUS + 1, axis=1).var(axis=2)
    background_contrasts = np.square(0.5 + SH_C0 * np.abs(carriers[COLOR]))
    return (BACKGROUND_SENSITIVITY * background_contrasts + NEIGHBOR_SENSITIVITY * variances).mean(axis=0)


def compute_unit_area_log_scales(log_ratios: LogRatios) -> Float[np.ndarray, "3 n"]:
    """Return the descending log-scales that have `log_ratios` and the same mean projected area for all shapes."""
    max_mid, mid_min = log_ratios
    second_section_weights, third_section_weights = _compute_section_weights(log_ratios)
    mid_log_scales = -0.5 * (max_mid + np.log1p(second_section_weights + third_section_weights) / THOMSEN_EXPONENT)
    return np.stack([mid_log_scales + max_mid, mid_log_scales, mid_log_scales - mid_min])


@dataclass(frozen=True)
class ShapeCost:
    """A quadratic cost of small changes to the two log-ratios, at constant mean projected area.

    The cost is the variance of the three log-scale changes, weighted by each axis's contribution to that area.
    """

    max_axis_weights: Float[np.ndarray, " n"]
    min_axis_weights: Float[np.ndarray, " n"]

    @classmethod
    def from_carriers(cls, carriers: Carriers) -> ShapeCost:
        """Return the cost for Gaussians of the shapes in `carriers`."""
        second_section_weights, third_section_weights = _compute_section_weights(carriers)
        second_section_weights += 0.02  # The shortest axis of a thin Gaussian is still visible edge-on.
        total_weights = 2 * (1 + second_section_weights + third_section_weights)
        return cls(
            (1 + second_section_weights) / total_weights,
            (second_section_weights + third_section_weights) / total_weights,
        )

    def __call__(self, deltas: Float[np.ndarray, "2 candidates n"]) -> Float[np.ndarray, "candidates n"]:
        """Return the cost of adding `deltas` to the two log-ratios."""
        a, b, c = _compute_quadratic_form(self.max_axis_weights, self.min_axis_weights)
        return (a * deltas[0] + 2 * b * deltas[1]) * deltas[0] + c * deltas[1] ** 2

    def compute_preconditioned_step(self, gradients: Float[np.ndarray, "2 n"]) -> Float[np.ndarray, "2 n"]:
        """Return `gradients` multiplied by the inverse of the damped quadratic form."""
        a, b, c = _compute_quadratic_form(self.max_axis_weights, self.min_axis_weights + 0.05)
        return np.stack([c * gradients[0] - b * gradients[1], a * gradients[1] - b * gradients[0]]) / (a * c - b * b)


def _compute_section_weights(
    log_ratios: LogRatios | Carriers,
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the terms of the two smaller principal sections in Thomsen's formula, relative to the largest."""
    max_mid, mid_min = log_ratios[LOG_RATIO_MAX_MID], log_ratios[LOG_RATIO_MID_MIN]
    return np.exp(-THOMSEN_EXPONENT * mid_min), np.exp(-THOMSEN_EXPONENT * (mid_min + max_mid))


def _compute_quadratic_form(
    max_weights: Float[np.ndarray, " n"], min_weights: Float[np.ndarray, " n"]
) -> tuple[Float[np.ndarray, " n"], ...]:
    """Return the entries a, b and c of the symmetric matrix [[a, b], [b, c]]."""
    return max_weights * (1 - max_weights), max_weights * min_weights, min_weights * (1 - min_weights)
