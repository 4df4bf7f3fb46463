"""Comparison of base colors Gaussian by Gaussian, for a suspect scene that keeps the original's positions.

A render blends many Gaussians into each pixel. Comparing them directly gives more independent samples, which matters
when an attacker adds a strong field of their own.
"""

import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.splats.similarity import Similarity
from nerfstudio_protect.watermark.radiance.field import FieldLayout
from nerfstudio_protect.watermark.radiance.pose import fit_similarity

MAX_GAUSSIAN_COUNT = 200_000
ICP_SAMPLE_COUNT, ICP_ITERATION_COUNT = 2000, 12
MAX_DISTANCE_RATIO = 0.3
"""A Gaussian is matched if the ratio of its nearest to its second-nearest neighbor distance is below this limit."""
MIN_MATCHED_FRACTION = 0.5
NEIGHBOR_COUNT = 8


def compute_gaussian_votes(
    suspect: Splats, original: Splats, similarity: Similarity, layout: FieldLayout
) -> Float[np.ndarray, "3 table_size"] | None:
    """Return votes from the color differences of corresponding Gaussians, or None if most are unmatched.

    `similarity` approximately maps `suspect` onto `original`. Both scenes must have finite rows only.
    """
    suspect = suspect.drop_sh_rest().take(slice(None, None, len(suspect) // MAX_GAUSSIAN_COUNT + 1))
    tree, points = KDTree(original.means, balanced_tree=False), suspect.means.astype(np.float64)
    sample = points[:: len(points) // ICP_SAMPLE_COUNT + 1]
    for _ in range(ICP_ITERATION_COUNT):
        nearest_indices = tree.query(similarity.transform_field("means", sample))[1]
        similarity = fit_similarity(sample, tree.data[nearest_indices], bool(np.linalg.det(similarity.orthogonal) < 0))
    distances, nearest_indices = tree.query(similarity.transform_field("means", points), 2, workers=-1)
    is_matched = distances[:, 0] < MAX_DISTANCE_RATIO * distances[:, 1]
    if is_matched.mean() < MIN_MATCHED_FRACTION:
        return None
    matched_splats = original.drop_sh_rest().take(nearest_indices[is_matched, 0])
    # An affine fit removes a color grade, and the difference from the neighbors' mean is a high-pass filter.
    inputs = np.column_stack([matched_splats.colors.clip(-1, 2), np.ones(len(matched_splats))])
    outputs = suspect.colors[is_matched].clip(-1, 2)
    residuals = outputs - inputs @ np.linalg.lstsq(inputs, outputs)[0]
    neighbors = KDTree(matched_splats.means).query(matched_splats.means, NEIGHBOR_COUNT + 1, workers=-1)[1][:, 1:]
    residuals -= residuals[neighbors].mean(axis=1)
    residual_limit = 4 * np.median(np.abs(residuals))
    return layout.accumulate_votes(
        matched_splats.means, matched_splats.colors, residuals.clip(-residual_limit, residual_limit)
    )
