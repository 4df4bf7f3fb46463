"""The two quantizers of SOG: a scalar codebook of 256 entries, and a palette of SH vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, UInt8

PALETTE_SIZE = 1 << 16

_CODEBOOK_SIZE = 256
_BIN_COUNT = 1 << 16
_MAX_CELL_WIDTH_RATIO = 3.0
"""Ratio of the widest quantization cell, where values are sparse, to the narrowest."""


def fit_scalar_codebook(values: Float[np.ndarray, "n k"]) -> tuple[Float[np.ndarray, " 256"], UInt8[np.ndarray, "n k"]]:
    """Fit a scalar quantizer.

    Cell widths are proportional to density ** (-1/3), which minimizes the squared error, up to a cap that bounds the
    maximum error. Empty intervals get no entry, so values that lie on a lattice are reproduced exactly.

    Args:
        values: Finite values.

    Returns:
        The ascending codebook, and the index of the entry nearest to each value.
    """
    low, high = float(values.min()), float(values.max())
    bins = np.empty(values.shape, np.uint16)
    counts, sums = np.zeros(_BIN_COUNT), np.zeros(_BIN_COUNT)
    for rows in iter_chunks(len(values)):
        block = values[rows].astype(np.float64)
        bins[rows] = np.rint((block - low) * ((_BIN_COUNT - 1) / (high - low or 1)))
        counts += np.bincount(bins[rows].ravel(), minlength=_BIN_COUNT)
        sums += np.bincount(bins[rows].ravel(), block.ravel(), _BIN_COUNT)
    occupied_bins = np.flatnonzero(counts)
    points = sums[occupied_bins] / counts[occupied_bins]
    density = counts.reshape(64, -1).sum(axis=1)[occupied_bins * 64 // _BIN_COUNT]
    # A quantile is the reference, because one very frequent value, such as a flat axis, dominates the maximum.
    widths = np.clip(np.cbrt(np.quantile(density, 0.9) / density), 1, _MAX_CELL_WIDTH_RATIO)

    starts, min_step, max_step = np.arange(len(points)), 0.0, (high - low) / (_CODEBOOK_SIZE - 1)
    if len(points) > _CODEBOOK_SIZE:
        starts = _find_cell_starts(points, widths * max_step)
        for _ in range(16):
            step = (min_step + max_step) / 2
            if len(candidate_starts := _find_cell_starts(points, widths * step)) <= _CODEBOOK_SIZE:
                starts, max_step = candidate_starts, step
            else:
                min_step = step
    entries = (points[starts] + points[np.append(starts[1:], len(points)) - 1]) / 2
    bin_labels = np.zeros(_BIN_COUNT, np.uint8)
    bin_labels[occupied_bins] = np.searchsorted((entries[1:] + entries[:-1]) / 2, points)
    return np.pad(entries, (0, _CODEBOOK_SIZE - len(entries)), "edge").astype(np.float32), bin_labels[bins]


def _find_cell_starts(points: Float[np.ndarray, " n"], widths: Float[np.ndarray, " n"]) -> Integer[np.ndarray, " k"]:
    """Greedily cover the ascending `points` with cells of `widths`, and stop after _CODEBOOK_SIZE + 1 cells."""
    starts = [0]
    while len(starts) <= _CODEBOOK_SIZE:
        next_start = int(points.searchsorted(points[starts[-1]] + widths[starts[-1]], "right"))
        if next_start == len(points):
            break
        starts.append(next_start)
    return np.array(starts)


def fit_vector_palette(
    vectors: Float[np.ndarray, "n k 3"],
) -> tuple[Float[np.ndarray, "entries k 3"], Integer[np.ndarray, " n"]]:
    """Fit a vector quantizer with two-level k-means, which compares each row with about 500 centroids.

    Args:
        vectors: Finite SH coefficients.

    Returns:
        At most PALETTE_SIZE vectors, and the index of the one that represents each row.
    """
    if len(vectors) <= PALETTE_SIZE:
        return vectors, np.arange(len(vectors))
    rng = np.random.default_rng(0)
    _, coarse_labels = _run_k_means(vectors, np.arange(len(vectors)), 256, rng)
    clusters = np.split(np.argsort(coarse_labels, kind="stable"), np.cumsum(np.bincount(coarse_labels))[:-1])
    palette, labels, entry_count = [], np.empty(len(vectors), np.int64), 0
    for rows in filter(len, clusters):
        centroid_count = 1 + len(rows) * (PALETTE_SIZE - len(clusters)) // len(vectors)
        centroids, fine_labels = _run_k_means(vectors, rows, min(centroid_count, 1024), rng)
        palette.append(centroids)
        labels[rows] = entry_count + fine_labels
        entry_count += len(centroids)
    return np.concatenate(palette).reshape(entry_count, -1, 3), labels


def _run_k_means(
    vectors: Float[np.ndarray, "n k 3"],
    rows: Integer[np.ndarray, " rows"],
    centroid_count: int,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "centroids values"], Integer[np.ndarray, " rows"]]:
    """Return `centroid_count` centroids fitted to a sample of `rows`, and the label of each of `rows`."""

    def gather_rows(indices: np.ndarray) -> np.ndarray:
        return vectors[indices].reshape(len(indices), -1).astype(np.float32, copy=False)

    sample = gather_rows(rng.choice(rows, min(len(rows), 32 * centroid_count), replace=False))
    centroids = sample[:centroid_count].copy()
    for _ in range(2):
        labels = _assign_labels(sample, centroids)
        sizes = np.bincount(labels, minlength=centroid_count)[:, None]
        sums = np.column_stack([np.bincount(labels, column, centroid_count) for column in sample.T])
        centroids = np.where(sizes > 0, sums / np.maximum(sizes, 1), centroids).astype(np.float32)
    chunk_labels = [_assign_labels(gather_rows(rows[chunk]), centroids) for chunk in iter_chunks(len(rows))]
    return centroids, np.concatenate(chunk_labels)


def _assign_labels(
    points: Float[np.ndarray, "n values"], centroids: Float[np.ndarray, "centroids values"]
) -> Integer[np.ndarray, " n"]:
    scores = points @ centroids.T
    scores -= np.einsum("ij,ij->i", centroids, centroids) / 2
    return scores.argmax(axis=1)
