"""Quantization index modulation: the codeword of minimum distortion among eight cells near each Gaussian.

All coordinates are those of `Lattice.compute_coordinates`. A Gaussian with no codeword nearby keeps its coordinates.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import (
    DISC_LOG_RATIO,
    LOG_RATIO_MAX_MID,
    LOG_RATIO_MID_MIN,
    OPACITY,
    SHAPE,
)
from nerfstudio_protect.watermark.keyed.distortion import ShapeCost
from nerfstudio_protect.watermark.keyed.lattice import (
    COLOR_SUBSPACE,
    DISC_INDEX,
    QUANTIZATION_STEPS,
    SHAPE_SUBSPACE,
    compute_cell_index,
)

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer

MAX_MID_MIN_INDEX = int(DISC_LOG_RATIO / QUANTIZATION_STEPS[LOG_RATIO_MID_MIN, 0]) - 2
"""The highest lattice index along LOG_RATIO_MID_MIN that is below DISC_LOG_RATIO for every key."""
DIFFUSION_LENGTH = 16
"""Number of consecutive Gaussians over which color errors are diffused."""
DIFFUSION_GAIN, DIFFUSION_DECAY = 0.25, 0.8
MAX_DIFFUSED_ERROR = 0.5
"""Upper bound on the diffused color error, in quantization steps."""

_CANDIDATE_INDICES = np.arange(8, dtype=np.int32)[:, None]
_CUBE_CORNERS = np.stack([_CANDIDATE_INDICES >> bit & 1 for bit in range(3)])


def quantize_shapes(
    coordinates: Float[np.ndarray, "6 n"], shape_cost: ShapeCost, codebook: Bool[np.ndarray, " cells"]
) -> Float[np.ndarray, "2 n"]:
    """Return the two log-ratio coordinates of the shape codeword with the lowest `shape_cost`, at constant opacity."""
    # The candidates are a 2 x 4 grid, since LOG_RATIO_MID_MIN has the lower cost, or 8 x 1 for a disc.
    floors = np.floor(coordinates[SHAPE]).astype(np.int32)
    is_disc = coordinates[LOG_RATIO_MID_MIN] == DISC_INDEX
    max_mid = np.maximum(floors[LOG_RATIO_MAX_MID] - 3 * is_disc.astype(np.int32), 0)
    max_mid = max_mid + np.where(is_disc, _CANDIDATE_INDICES, _CANDIDATE_INDICES >> 2)
    mid_min = np.clip(floors[LOG_RATIO_MID_MIN] - 1, 0, MAX_MID_MIN_INDEX - 3) + (_CANDIDATE_INDICES & 3)
    mid_min = np.where(is_disc, DISC_INDEX, mid_min)
    cells = compute_cell_index(SHAPE_SUBSPACE, max_mid, mid_min, np.rint(coordinates[OPACITY]).astype(np.int32))
    deltas = np.array([max_mid, mid_min], np.float32) - coordinates[SHAPE, None]
    return coordinates[SHAPE] + _select_min_cost(deltas, shape_cost(deltas), codebook, cells)


def quantize_colors(
    coordinates: Float[np.ndarray, "3 n"],
    log_saliences: Float[np.ndarray, " n"],
    is_marked: Bool[np.ndarray, " n"],
    codebook: Bool[np.ndarray, " cells"],
) -> Float[np.ndarray, "3 n"]:
    """Return the coordinates of a nearby color codeword for each row in `is_marked`, with error diffusion.

    The rows are in Morton order. Without diffusion, neighbors of one color have the same error, which alpha blending
    does not average out.
    """
    quantized_coordinates, weights = coordinates.copy(), np.exp(0.5 * log_saliences)
    accumulated_errors = np.zeros_like(coordinates[:, ::DIFFUSION_LENGTH])
    for start in range(DIFFUSION_LENGTH):
        rows = slice(start, None, DIFFUSION_LENGTH)
        accumulated_errors = accumulated_errors[:, : len(weights[rows])]
        feedback = np.clip(DIFFUSION_GAIN * accumulated_errors / weights[rows], -MAX_DIFFUSED_ERROR, MAX_DIFFUSED_ERROR)
        targets = coordinates[:, rows] - feedback
        corners = np.floor(targets).astype(np.int32)[:, None] + _CUBE_CORNERS
        deltas = corners.astype(np.float32) - targets[:, None]
        cells = compute_cell_index(COLOR_SUBSPACE, *corners)
        errors = (_select_min_cost(deltas, np.square(deltas).sum(axis=0), codebook, cells) - feedback) * is_marked[rows]
        quantized_coordinates[:, rows] += errors
        accumulated_errors = DIFFUSION_DECAY * accumulated_errors + weights[rows] * errors
    return quantized_coordinates


def _select_min_cost(
    deltas: Float[np.ndarray, "carriers 8 n"],
    costs: Float[np.ndarray, "8 n"],
    codebook: Bool[np.ndarray, " cells"],
    cells: Integer[np.ndarray, "8 n"],
) -> Float[np.ndarray, "carriers n"]:
    is_codeword = np.take(codebook, cells)
    # Non-negative floats sort like their bit patterns, so one minimum also yields the index stored in the low bits.
    keys = (np.abs(costs) + np.float32(1000) * ~is_codeword).view(np.int32) & ~7 | _CANDIDATE_INDICES
    best_indices = keys.min(axis=0) & 7
    flat_indices = best_indices * len(best_indices) + np.arange(len(best_indices))
    return deltas.reshape(len(deltas), -1).take(flat_indices, axis=1) * is_codeword.any(axis=0)
