"""Alignment of a native match to its original, without rendering.

Marking changes a Gaussian's carriers only slightly, and its mean and orientation not at all. Nearest neighbors in
carrier space are therefore candidate correspondences, and the true ones share one relative rotation, which a Hough
vote finds. Their means then confirm the similarity transform.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Float, Integer
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.watermark.carriers import read_carriers

SAMPLE_SIZE = 1024
NEIGHBOR_COUNT = 8
CARRIER_SCALES = np.array([0.14, 0.14, 0.03, 0.1, 0.1, 0.1], np.float32)
"""The typical perturbation of each carrier by embedding, up to a common factor."""
QUATERNION_BIN_SIZE = 0.04
MAX_ANGLE = 0.1
MAX_RELATIVE_RESIDUAL = 0.02
MIN_INLIER_COUNT = 12

Points = Float[np.ndarray, "n 3"]


@dataclass(frozen=True)
class Alignment:
    """The result of `align_gaussians`."""

    to_original: Similarity
    """From the suspect's frame to the original's. It includes a reflection if the suspect is mirrored."""
    inlier_count: int


def align_gaussians(part: Splats, original: Splats) -> Alignment | None:
    """Estimate the similarity transform that maps `part` to `original`.

    Args:
        part: Gaussians of a suspect that may have been taken from a marked copy of `original`.
        original: The unmarked scene.

    Returns:
        The transform, or None if it has fewer than `MIN_INLIER_COUNT` inliers, as for another work or strong noise.
    """
    part_rows, original_rows = _get_valid_rows(part), _get_valid_rows(original)
    if min(len(part_rows), len(original_rows)) < MIN_INLIER_COUNT:
        return None
    part = part.take(part_rows[:: 1 + len(part_rows) // SAMPLE_SIZE])
    tree = KDTree(read_carriers(original).T[original_rows] / CARRIER_SCALES, 32, False, balanced_tree=False)
    neighbors = tree.query(read_carriers(part).T / CARRIER_SCALES, NEIGHBOR_COUNT)[1]
    sources = original.take(original_rows[neighbors.ravel()])
    targets = part.take(np.repeat(np.arange(len(part)), NEIGHBOR_COUNT))
    inverse_orientations = Rotation.from_quat(sources.quats, scalar_first=True).inv()
    alignments = []
    # A converter can also rotate each Gaussian by 180 degrees about one of its own axes, which leaves it unchanged.
    for x_sign, half_turn in product((1, -1), np.eye(4)):
        orientations = Rotation.from_quat(targets.quats * (1, 1, x_sign, x_sign), scalar_first=True)
        rotations = orientations * Rotation.from_quat(half_turn) * inverse_orientations
        is_inlier = (rotations * _find_mode(rotations).inv()).magnitude() < MAX_ANGLE
        orthogonal_matrix = np.diag([x_sign, 1, 1]) @ rotations[is_inlier].mean().as_matrix()
        alignments.append(_fit_alignment(orthogonal_matrix, sources.means[is_inlier], targets.means[is_inlier]))
    return max(filter(None, alignments), key=lambda alignment: alignment.inlier_count, default=None)


def _get_valid_rows(splats: Splats) -> Integer[np.ndarray, " rows"]:
    return np.flatnonzero(splats.get_finite_mask() & splats.quats.any(axis=1))


def _find_mode(rotations: Rotation) -> Rotation:
    bins = np.rint(rotations.as_quat(canonical=True) / QUATERNION_BIN_SIZE).astype(np.int8)
    _, indices, counts = np.unique(bins.view(np.int32), return_index=True, return_counts=True)
    return rotations[int(indices[counts.argmax()])]


def _fit_alignment(orthogonal_matrix: Float[np.ndarray, "3 3"], sources: Points, targets: Points) -> Alignment | None:
    """Fit the scale and the translation by medians, and count the distinct `targets` that are inliers."""
    rotated_sources, targets = sources.astype(np.float64) @ orthogonal_matrix.T, targets.astype(np.float64)
    source_radius, target_radius = (
        np.median(np.linalg.norm(points - points.mean(axis=0), axis=1)) for points in (rotated_sources, targets)
    )
    if len(targets) < MIN_INLIER_COUNT or not source_radius or not target_radius:
        return None
    source_distances, target_distances = (
        np.linalg.norm(points - np.roll(points, len(points) // 2, axis=0), axis=1)
        for points in (rotated_sources, targets)
    )
    scale = float(np.median(target_distances / np.maximum(source_distances, 1e-6 * source_radius)))
    translation = np.median(targets - scale * rotated_sources, axis=0)
    residuals = np.linalg.norm(scale * rotated_sources + translation - targets, axis=1)
    inlier_count = len(np.unique(targets[residuals < MAX_RELATIVE_RESIDUAL * target_radius], axis=0))
    if inlier_count < MIN_INLIER_COUNT:
        return None
    return Alignment(Similarity(orthogonal_matrix, scale, translation).invert(), inlier_count)
