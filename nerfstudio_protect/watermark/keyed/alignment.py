"""A fast test of whether a region lies on a given lattice, which decides how much of the search it receives."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import COLOR, SHAPE

if TYPE_CHECKING:
    from jaxtyping import Float, Integer

MAX_ERROR_BIAS = 0.015
"""Largest mean quantization error that is attributed to an edit rather than to another key's offsets, in steps."""


def compute_alignment(coordinates: Float[np.ndarray, "6 n"], cells: Integer[np.ndarray, "2 n"]) -> float:
    """Return a z-score for the concentration of `coordinates` at cell centers, in the better subspace.

    Each of the distinct `cells` counts once, because an area of one color can be at a center by chance. A subspace
    whose errors have a nonzero mean is on another key's lattice, and scores 0.
    """
    z_scores = [0.0]
    for subspace_cells, carriers in zip(cells, (SHAPE, COLOR), strict=True):
        unique_indices = np.unique(subspace_cells, return_index=True)[1]
        angles, scale = 2 * np.pi * coordinates[carriers, unique_indices], np.sqrt(2 / max(len(unique_indices), 1))
        cosines, sines = scale * np.cos(angles).sum(axis=1), scale * np.sin(angles).sum(axis=1)
        if (np.abs(sines) < 3 + np.tan(2 * np.pi * MAX_ERROR_BIAS) * cosines).all():
            z_scores.append(float(cosines.min()))
    return max(z_scores)
