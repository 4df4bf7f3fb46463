"""Network inputs for a patch of Gaussians. They are invariant to rotation, uniform scaling and translation."""

from dataclasses import dataclass

import fpsample
import numpy as np
import torch
from jaxtyping import Float, Integer
from torch import Tensor

from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import to_render_arrays
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.carriers import DISC_LOG_RATIO, MAX_CARRIER_MAGNITUDE

PATCH_SIZE = 8192
"""Number of Gaussians that the extractor decodes together."""
NOISE_SIGMA = 0.015
"""Standard deviation of the paper's additive noise on each parameter."""


@dataclass(frozen=True)
class Tokenization:
    """The grouping of a patch into tokens."""

    pooling_matrix: Float[Tensor, "tokens n"]
    """Matrix that averages over the nearest neighbors of each token's center."""
    distances: Float[Tensor, "tokens tokens"]
    """Pairwise distances between token centers, divided by their mean."""


def compute_carriers(gaussians: Gaussians[Tensor]) -> Float[Tensor, "n 6"]:
    """Return the carriers of `gaussians`. This is the differentiable equivalent of `read_carriers`."""
    log_ratio_max_mid, log_ratio_mid_min = (
        gaussians.log_scales.sort(dim=1, descending=True).values.diff(dim=1).neg().unbind(dim=1)
    )
    columns = [
        log_ratio_max_mid,
        log_ratio_mid_min.clamp(max=DISC_LOG_RATIO),
        gaussians.opacity_logits.sigmoid(),
        *gaussians.sh_dc.T,
    ]
    return torch.stack(columns, dim=1).clamp(-MAX_CARRIER_MAGNITUDE, MAX_CARRIER_MAGNITUDE)


def tokenize_patch(means: Float[Tensor, "n 3"], token_count: int) -> Tokenization:
    """Select token centers by farthest-point sampling, with neighborhoods that cover each of `means` about twice."""
    means = means.detach().double()
    means = means - means.mean(dim=0)
    means = (means / means.abs().max().clamp(min=1e-30)).float()
    start_index = int(means.square().sum(dim=1).argmax())
    center_indices = fpsample.fps_sampling(means.numpy(force=True), min(token_count, len(means)), start_index).astype(
        np.int64
    )
    center_distances = torch.cdist(means[center_indices], means, compute_mode="donot_use_mm_for_euclid_dist")
    nearest_indices = center_distances.topk(
        min(len(means), 1 + 2 * len(means) // token_count), largest=False, sorted=False
    ).indices
    pooling_matrix = torch.zeros_like(center_distances).scatter_(1, nearest_indices, 1 / nearest_indices.shape[1])
    return Tokenization(
        pooling_matrix,
        center_distances[:, center_indices] / center_distances[:, center_indices].mean().clamp(min=1e-30),
    )


def distort_patch(gaussians: Gaussians[Tensor], rng: np.random.Generator) -> Gaussians[Tensor]:
    """Apply the paper's dropout, densification and noise differentiably. Splitting a Gaussian keeps its carriers."""
    rows = np.flatnonzero(rng.random(len(gaussians.means)) >= rng.uniform(0, 0.5))
    rows = np.concatenate([rows, rows[rng.random(len(rows)) < rng.uniform(0, 0.5)]])
    retained_gaussians = _select_rows(gaussians, rows)
    noise = torch.from_numpy(NOISE_SIGMA * rng.standard_normal((len(rows), 7), np.float32)).to(
        retained_gaussians.means.device
    )
    noisy_fields = (
        retained_gaussians.log_scales + noise[:, :3],
        retained_gaussians.quats,
        retained_gaussians.opacity_logits + noise[:, 3],
        retained_gaussians.sh_dc + noise[:, 4:],
    )
    return Gaussians(retained_gaussians.means, *noisy_fields, retained_gaussians.sh_rest)


def _select_rows(gaussians: Gaussians[Tensor], rows: Integer[np.ndarray, " rows"]) -> Gaussians[Tensor]:
    index = torch.from_numpy(rows).to(gaussians.means.device)
    return gaussians.map(lambda tensor: tensor.index_select(0, index))


def to_patch_tensors(splats: Splats, device: torch.device) -> Gaussians[Tensor]:
    """Convert `splats` to tensors centered on their mean, without the higher SH, which the networks ignore."""
    arrays = to_render_arrays(splats.drop_sh_rest(), splats.means.mean(axis=0, dtype=np.float64))
    return arrays.map(lambda array: torch.tensor(array, device=device))


def sample_phases(count: int, rng: np.random.Generator) -> Float[Tensor, " count"]:
    """Return `count` uniformly random phases, like those of a new key."""
    return torch.from_numpy(2 * np.pi * rng.random(count, np.float32))
