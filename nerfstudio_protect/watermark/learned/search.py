"""Search of a scene for learned watermarks, and segmentation of the marked Gaussians.

Patches overlap, so the Fourier features are computed once and averaged over groups of Gaussians that are consecutive in
Morton order. A patch is then a set of neighboring groups, and the extractor pools their features as it would pool those
of single Gaussians.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Integer
from scipy.spatial import KDTree
from torch import Tensor

from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.carriers import read_carriers
from nerfstudio_protect.watermark.learned.calibration import compute_min_abs_logit
from nerfstudio_protect.watermark.learned.image_codec import CODE_LENGTH
from nerfstudio_protect.watermark.learned.networks import Extractor, Phases
from nerfstudio_protect.watermark.learned.patches import PATCH_SIZE
from nerfstudio_protect.watermark.learned.weights import Networks

MIN_GROUP_COUNT = 1 << 14
MAX_GROUP_SIZE = 64
"""Groups are as large as possible up to this size, while there are at least MIN_GROUP_COUNT of them."""
FEATURE_CHUNK_SIZE = 1024
"""Gaussians whose features are computed at once on a CPU, which keeps them in the L2 cache."""
SMOOTHING_SIZE = 128
"""Number of neighboring Gaussians over which the segmentation score is averaged."""
MIN_RELATIVE_SCORE = 0.35
"""Segmentation threshold, relative to the mean score of a fully marked patch."""
MAX_IMAGE_SAMPLE_COUNT = 1 << 17


@dataclass(frozen=True)
class Decoding:
    """One message that was decoded from a scene."""

    message: Bool[Tensor, " bits"]
    rows: Integer[np.ndarray, " marked"]
    """Indices of the marked Gaussians, in ascending order."""
    bit_accuracy: float
    """Fraction of the bits that the marked patches decode correctly, each on its own."""
    image_code: Float[np.ndarray, " length"]


class SceneSearch:
    """The key-independent grouping of the finite rows of `splats` into patches, one per `patch_spacing` rows."""

    def __init__(self, splats: Splats, networks: Networks, patch_spacing: int) -> None:
        self.networks = networks
        rows = np.flatnonzero(splats.get_finite_mask())
        self.rows = rows[compute_morton_order(splats.means[rows])]
        sorted_splats = splats.drop_sh_rest().take(self.rows)
        self.carriers = torch.tensor(read_carriers(sorted_splats).T.copy(), device=networks.device)
        self.group_size = min(MAX_GROUP_SIZE, 1 << max(0, (len(rows) // MIN_GROUP_COUNT).bit_length() - 1))
        # The position of a group is that of its middle row: a mean could lie between two distant surfaces.
        middle_rows = np.arange(0, len(rows), self.group_size) + self.group_size // 2
        self.positions = sorted_splats.means[middle_rows.clip(max=len(rows) - 1)].astype(np.float64)
        self.tree = KDTree(self.positions)
        patch_count = 1 if len(rows) <= PATCH_SIZE else math.ceil(len(rows) / patch_spacing)
        centers = self.positions[(2 * np.arange(patch_count) + 1) * len(self.positions) // (2 * patch_count)]
        self.patches = self._find_neighbor_groups(centers, PATCH_SIZE)
        self.nearest_patches = KDTree(centers).query(self.positions)[1]

    @torch.no_grad()
    def decode_messages(self, phases: Phases) -> Iterator[Decoding]:
        """Yield each message for which some patch has all logits beyond the calibrated threshold."""
        extractor, device = self.networks.extractor, self.networks.device
        features, positions = self._pool_features(phases), torch.from_numpy(self.positions).to(device)
        patches = track_progress(torch.from_numpy(self.patches).to(device), "Decoding patches")
        logits = torch.stack([extractor.decode_features(positions[groups], features[groups])[1] for groups in patches])
        logits = logits.cpu()
        is_confident = compute_min_abs_logit(logits) > self.networks.calibration.threshold
        for message in (logits[is_confident] > 0).unique(dim=0):
            is_correct = (logits > 0) == message
            scores = _compute_group_scores(extractor, features, message)
            is_marked = self._segment_groups(scores, is_correct.all(dim=1).numpy())
            marked_indices = np.flatnonzero(np.repeat(is_marked, self.group_size)[: len(self.rows)])
            marked_fractions = is_marked[self.patches].mean(axis=1)
            bit_accuracy = float(is_correct[marked_fractions >= marked_fractions.max() / 2].float().mean())
            sample = self.carriers[marked_indices[:: 1 + len(marked_indices) // MAX_IMAGE_SAMPLE_COUNT]]
            sines = sum(extractor.compute_angles(chunk, phases).sin_().sum(dim=0) for chunk in sample.split(PATCH_SIZE))
            image_code = (torch.as_tensor(sines)[:CODE_LENGTH] / len(sample)).numpy(force=True)
            yield Decoding(message, np.sort(self.rows[marked_indices]), bit_accuracy, image_code)

    def _find_neighbor_groups(
        self, points: Float[np.ndarray, "points 3"], gaussian_count: int
    ) -> Integer[np.ndarray, "points groups"]:
        """Return the groups nearest to each of `points` that together contain `gaussian_count` Gaussians."""
        group_count = min(gaussian_count // self.group_size, len(self.positions))
        return self.tree.query(points, group_count, workers=-1)[1].reshape(len(points), group_count)

    def _pool_features(self, phases: Phases) -> Float[Tensor, "groups waves"]:
        """Return the mean cosine features of each group."""
        padding = self.carriers[-1].expand(-len(self.carriers) % self.group_size, -1)
        chunks = torch.cat([self.carriers, padding]).split(FEATURE_CHUNK_SIZE * (64 if phases.is_cuda else 1))
        features = (self.networks.extractor.compute_angles(chunk, phases).cos_() for chunk in chunks)
        return torch.cat([chunk.unflatten(0, (-1, self.group_size)).mean(dim=1) for chunk in features])

    def _segment_groups(
        self, scores: Float[np.ndarray, " groups"], is_decoded: Bool[np.ndarray, " patches"]
    ) -> Bool[np.ndarray, " groups"]:
        """Return the mask of the groups in or near the patches in `is_decoded` that have a high smoothed score."""
        is_marked = np.zeros(len(scores), bool)
        candidates = np.union1d(self.patches[is_decoded], np.flatnonzero(is_decoded[self.nearest_patches]))
        neighbors = self._find_neighbor_groups(self.positions[candidates], SMOOTHING_SIZE)
        marked_score = np.quantile(scores[self.patches[is_decoded]].mean(axis=1), 0.9)
        is_marked[candidates] = scores[neighbors].mean(axis=1) > MIN_RELATIVE_SCORE * marked_score
        # A majority vote among neighbors removes isolated errors.
        is_marked[candidates] = is_marked[neighbors].mean(axis=1) >= 0.5
        is_marked[candidates] |= not is_marked.any()
        return is_marked


def _compute_group_scores(
    extractor: Extractor, features: Float[Tensor, "groups waves"], message: Bool[Tensor, " bits"]
) -> Float[np.ndarray, " groups"]:
    """Return the matched filter response of each group to `message`, using the extractor's linear input path."""
    matched_filter = extractor.embedding.weight.T @ extractor.readout @ (2 * message.to(features) - 1)
    return (features @ matched_filter).numpy(force=True)
