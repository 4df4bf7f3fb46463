"""Selection of the regions to test, and segmentation of the rows that contain a detected payload.

All rows are in an order in which consecutive rows are neighbors, which is normally Morton order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.keyed.lattice import UNMARKED_FRACTION, Quantization
from nerfstudio_protect.watermark.keyed.noise_model import (
    BLOCK_SIZE,
    Mixture,
    compute_likelihood_ratios,
    compute_posteriors,
)

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer

MARKED_FRACTION_PRIOR = {0.002: 0.99, 0.1: 0.002, 0.5: 0.002, 0.85: 0.002, 1.0: 0.004}
"""Prior over the fraction of a block that is marked with the key."""
STRICT_FRACTION_PRIOR = {1e-8: 1.0, 0.1: 1e-7, 0.5: 1e-7, 1.0: 1e-7}
"""A prior under which no unmarked block of a large scene is classified as marked."""
PAYLOAD_FRACTION_PRIOR = {0.001: 0.5, 0.5: 0.1, 0.995: 0.4}
"""Prior over the fraction of a block of marked rows that contains one given payload."""
MIN_INTERVAL_ROW_COUNT = 192
MAX_INTERVAL_LEVEL_COUNT = 8
MAX_REGION_ROW_COUNT = 4096
MIN_SPARSE_ROW_COUNT = 1024
MIN_DECODABLE_ROW_COUNT = 48
MIN_DECODABLE_EXCESS = 0.5
"""Number of rows above a likelihood ratio, relative to Markov's bound. Unmarked scenes reach about 0.25."""
NEIGHBORHOOD_ROW_COUNT = 176
"""Rows in a nearest-neighbor region. They give about twice the data cells that decoding requires."""
MAX_NEIGHBORHOOD_COUNT = 64

type Rows = Integer[np.ndarray, " rows"]


def classify_marked_rows(
    ratios: Float[np.ndarray, "2 n"], prior: dict[float, float] = MARKED_FRACTION_PRIOR
) -> Bool[np.ndarray, " n"]:
    """Return the mask of rows that are probably marked, given the likelihood `ratios` of their block."""
    return compute_posteriors(UNMARKED_FRACTION + (1 - UNMARKED_FRACTION) * ratios[0] * ratios[1], prior) > 0.5


def select_sparse_region(ratios: Float[np.ndarray, "2 n"], is_pending: Bool[np.ndarray, " n"]) -> tuple[Rows, bool]:
    """Return the pending rows with the highest likelihood `ratios`, and whether decoding them can succeed.

    Decimation leaves a few intact Gaussians throughout the scene, too sparse for their blocks to count as marked.
    """
    rows = np.flatnonzero(is_pending)
    row_ratios, count = (
        (ratios[0] * ratios[1])[rows],
        min(max(len(rows) // 8, MIN_SPARSE_ROW_COUNT), MAX_REGION_ROW_COUNT - 1, len(rows)),
    )
    if not count:
        return rows[:0], False
    top_indices = np.argpartition(-row_ratios, count - 1)[:count]
    # By Markov's inequality, at most 1 / r of the unmarked rows have a ratio of r or more.
    excess_ratios = np.sort(row_ratios[top_indices])[::-1] * np.arange(1, count + 1) / len(rows)
    return rows[top_indices], bool((excess_ratios[MIN_DECODABLE_ROW_COUNT:] > MIN_DECODABLE_EXCESS).any())


def iter_interval_regions(rows: Rows, is_pending: Bool[np.ndarray, " n"]) -> Iterator[Rows]:
    """Yield the pending part of the halves of `rows`, of their halves, and so on.

    The caller may clear entries of `is_pending` between iterations.
    """
    for boundaries in split_dyadically(len(rows), MIN_INTERVAL_ROW_COUNT)[1:]:
        for interval in np.split(rows, boundaries[1:-1]):
            yield interval[is_pending[interval]]


def iter_neighborhood_regions(
    means: Float[np.ndarray, "n 3"], rows: Rows, is_pending: Bool[np.ndarray, " n"]
) -> Iterator[Rows]:
    """Yield the nearest pending `rows` around centers that are alternately random and from farthest-point sampling.

    Where pieces of different copies overlap, the outermost neighborhoods contain the fewest other payloads. Random
    centers reach the inner pieces once the outer ones are removed. The caller may clear entries of `is_pending` between
    iterations.
    """
    points, rng = means[rows].astype(np.float64), np.random.default_rng(0)
    center_distances = np.square(points - points[:1]).sum(axis=1)
    for index in range(min(MAX_NEIGHBORHOOD_COUNT, 4 * len(rows) // NEIGHBORHOOD_ROW_COUNT)):
        is_available = is_pending[rows]
        if is_available.sum() <= NEIGHBORHOOD_ROW_COUNT:
            return
        center = rng.choice(np.flatnonzero(is_available)) if index % 2 else (center_distances * is_available).argmax()
        distances = np.square(points - points[center]).sum(axis=1)
        center_distances = np.minimum(center_distances, distances)
        nearest_indices = np.argpartition(np.where(is_available, distances, np.inf), NEIGHBORHOOD_ROW_COUNT)
        yield rows[nearest_indices[:NEIGHBORHOOD_ROW_COUNT]]


def split_dyadically(count: int, min_length: int) -> list[Integer[np.ndarray, " boundaries"]]:
    """Return the boundaries that split `range(count)` into 1, 2, 4, ... intervals of at least `min_length` items."""
    level_count = min(max(count // min_length, 1).bit_length(), MAX_INTERVAL_LEVEL_COUNT)
    return [np.arange((1 << level) + 1) * count >> level for level in range(level_count)]


def segment_marked_rows(
    quantization: Quantization, is_codeword: Bool[np.ndarray, "2 n"], codebook_coverage: float, mixture: Mixture
) -> Rows:
    """Return the rows that contain one payload, excluding unmarked rows and the rows of other payloads.

    Args:
        quantization: All rows of the scene.
        is_codeword: Whether each of `quantization.cells` is a codeword of the payload.
        codebook_coverage: Fraction of the cells for which `is_codeword` is correct rather than random.
        mixture: Noise of the payload's rows.
    """
    ratios, reliabilities = compute_likelihood_ratios(quantization, mixture)
    reliabilities *= np.float32(0.99 * codebook_coverage)
    codeword_ratios = 1 + np.where(is_codeword, reliabilities, -reliabilities)
    # A large host has false positives, so rows are kept only in or next to a block that passes the strict prior.
    strict_blocks = np.unique(
        np.flatnonzero(classify_marked_rows(ratios * codeword_ratios, STRICT_FRACTION_PRIOR)) // BLOCK_SIZE
    )
    is_member = np.isin(np.arange(ratios.shape[1]) // BLOCK_SIZE, strict_blocks[:, None] + [-1, 0, 1])
    is_member &= classify_marked_rows(ratios * codeword_ratios)
    marked_rows = np.flatnonzero(classify_marked_rows(ratios))
    is_member[marked_rows] &= (
        compute_posteriors(codeword_ratios.prod(axis=0)[marked_rows], PAYLOAD_FRACTION_PRIOR) > 0.5
    )
    return np.flatnonzero(is_member)
