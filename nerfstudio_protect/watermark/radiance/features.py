"""SIFT features, and matches between two images that agree on a local similarity transform."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Complex, Float, Int, UInt8

from nerfstudio_protect.utils.images import RGBImage

CONTRAST_THRESHOLD = 0.008
"""A fifth of OpenCV's default, so that white marble and dark scenes have keypoints."""
MAX_TRANSFORM_ERROR = 0.45
MAX_POSITION_ERROR = 0.3
"""Maximum relative errors between two consistent matches: of scale and rotation, and of their offset vector."""

MatchIndices = Int[np.ndarray, " matches"]


class Features(NamedTuple):
    """Keypoints in descending order of contrast. A point (x, y) is the complex number x + iy."""

    positions: Complex[np.ndarray, " n"]
    """In pixels, with pixel centers at half-integers."""
    axes: Complex[np.ndarray, " n"]
    """The magnitude is the keypoint's diameter, and the argument is its orientation."""
    descriptors: UInt8[np.ndarray, "n 128"]
    """RootSIFT, scaled to a norm of 512."""

    def take_rows(self, rows: Int[np.ndarray, " rows"] | slice) -> Features:
        """Return the features at `rows`."""
        return Features(self.positions[rows], self.axes[rows], self.descriptors[rows])

    def flip_horizontally(self) -> Features:
        """Return the features of the image reflected about x = 0."""
        histograms = self.descriptors.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)]
        return Features(-self.positions.conj(), -self.axes.conj(), histograms.reshape(-1, 128))


def extract_features(image: RGBImage, max_count: int, max_side: int) -> Features:
    """Return the `max_count` strongest keypoints of `image`, which is downscaled to `max_side` pixels if larger."""
    height, width = image.shape[:2]
    scale = min(1.0, max_side / max(height, width))
    size = max(round(scale * width), 1), max(round(scale * height), 1)
    gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    sift = cv2.SIFT.create(max_count, contrastThreshold=CONTRAST_THRESHOLD, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(gray, np.ones_like(gray))
    x, y, diameters, degrees, responses = np.reshape(
        [(*keypoint.pt, keypoint.size, keypoint.angle, keypoint.response) for keypoint in keypoints], (-1, 5)
    ).T
    descriptors = descriptors if keypoints else np.zeros((0, 128))
    root_descriptors = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(min=1))
    features = Features(
        ((x + 0.5) * width / size[0] + 1j * (y + 0.5) * height / size[1]).astype(np.complex64),
        (diameters / scale * np.exp(1j * np.radians(degrees))).astype(np.complex64),
        np.rint(512 * root_descriptors).clip(max=255).astype(np.uint8),
    )
    return features.take_rows(np.argsort(-responses, kind="stable")[:max_count])


def compute_similarities(query: Features, reference: Features) -> Float[np.ndarray, "query reference"]:
    """Return the cosine similarity of each pair of descriptors."""
    return (query.descriptors * np.float32(512.0**-2)) @ reference.descriptors.T.astype(np.float32)


def count_agreeing_matches(query: Features, reference: Features, groups: MatchIndices) -> Int[np.ndarray, " matches"]:
    """Return, for each row pair of `query` and `reference`, how many others in its group agree with it."""
    first_indices, second_indices = np.nonzero(groups[:, None] == groups)
    return np.bincount(
        first_indices[_compute_agreement_mask(query, reference, first_indices, second_indices)], minlength=len(groups)
    )


def match_features(query: Features, reference: Features) -> tuple[MatchIndices, MatchIndices]:
    """Return the query rows and reference rows of the largest set of mutual nearest neighbors that agree."""
    if len(query.positions) < 2 or len(reference.positions) < 2:
        return np.zeros(0, int), np.zeros(0, int)
    similarities = compute_similarities(reference, query)
    nearest_indices = similarities.argmax(axis=1)
    rows = np.flatnonzero(similarities.argmax(axis=0)[nearest_indices] == np.arange(len(nearest_indices)))
    pairs = np.indices((len(rows), len(rows)))
    agreement = _compute_agreement_mask(query.take_rows(nearest_indices[rows]), reference.take_rows(rows), *pairs)
    agreement &= agreement.T
    if not agreement.any():
        return np.zeros(0, int), np.zeros(0, int)
    # Parallax changes the transform across the image, so the set grows by the matches that two of its members support.
    inliers = agreement[agreement.sum(axis=1).argmax()]
    rows = rows[inliers | (agreement[inliers].sum(axis=0) >= 2)]
    return nearest_indices[rows], rows


def _compute_agreement_mask(
    query: Features, reference: Features, first_indices: np.ndarray, second_indices: np.ndarray
) -> np.ndarray:
    """Return whether the transform of each match in `first_indices` predicts the match in `second_indices`."""
    transforms = query.axes / reference.axes
    query_offsets = query.positions[second_indices] - query.positions[first_indices]
    predicted_offsets = transforms[first_indices] * (
        reference.positions[second_indices] - reference.positions[first_indices]
    )
    return (np.abs(transforms[second_indices] / transforms[first_indices] - 1) < MAX_TRANSFORM_ERROR) & (
        np.abs(query_offsets - predicted_offsets) < MAX_POSITION_ERROR * np.abs(query_offsets)
    )
