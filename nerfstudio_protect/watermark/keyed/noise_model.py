"""A mixture model of quantization errors, and the probability that each Gaussian is marked under it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.watermark.keyed.lattice import Quantization

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

NOISE_SIGMAS = (0.001, 0.03, 0.1, 0.2)
"""Standard deviations of the mixture's components, in steps, from a lossless copy to a coarse conversion."""
type Mixture = Float[np.ndarray, "2 components"]
"""Weight of each component in each subspace. The remaining weight is that of a uniform distribution over the cell."""
PRIOR_MIXTURE: Mixture = np.array([[0.01, 0.03, 0.36, 0.5], [0.01, 0.03, 0.11, 0.75]], np.float32)
"""The mixture for unknown noise. Narrow components have high densities, so small weights suffice for them."""
BLOCK_SIZE = 64
"""Number of consecutive Gaussians in Morton order that have a common marked fraction."""
EM_ITERATION_COUNT = 12

_NORMALIZERS = np.array(
    [math.sqrt(2 * math.pi) * sigma * math.erf(0.5 / sigma / math.sqrt(2)) for sigma in NOISE_SIGMAS]
)
_PEAK_DENSITIES = (_NORMALIZERS[:, None] ** -np.arange(4.0)).astype(np.float32)
"""Density of each truncated normal component at the cell's center, by number of dimensions."""


def compute_likelihood_ratios(
    quantization: Quantization, mixture: Mixture
) -> tuple[Float[np.ndarray, "2 n"], Float[np.ndarray, "2 n"]]:
    """Evaluate `mixture` at the quantization errors.

    Returns:
        The likelihood ratio of marked to unmarked, and the probability that a marked Gaussian is still in its cell.
    """
    densities = np.empty_like(quantization.squared_errors)
    for rows in iter_chunks(densities.shape[1]):
        chunk = quantization.take(rows)
        densities[:, rows] = sum(
            weights[:, None] * _compute_density(chunk, component) for component, weights in enumerate(mixture.T)
        )
    ratios = densities + (1 - mixture.sum(axis=1, keepdims=True))
    return ratios, np.divide(densities, ratios, out=densities)


def fit_mixture(quantization: Quantization) -> Mixture:
    """Return the maximum-likelihood mixture of all Gaussians in `quantization`."""
    return _regularize_mixture(_compute_responsibilities(quantization).mean(axis=2).T, 0.97)


def fit_payload_mixture(quantization: Quantization, is_codeword: Bool[np.ndarray, "2 n"]) -> Mixture:
    """Return the mixture of one payload's Gaussians. Half of all others are in its codewords, so they cancel out."""
    votes = _compute_responsibilities(quantization) * np.where(is_codeword, 1, -1)
    counts = np.maximum(votes.sum(axis=2) - 2 * np.sqrt(np.square(votes).sum(axis=2)), 0).T
    return _regularize_mixture(counts, 0.97 / max(counts.sum(axis=1).max(), 1e-9))


def compute_posteriors(ratios: Float[np.ndarray, " n"], prior: dict[float, float]) -> Float[np.ndarray, " n"]:
    """Return the probability that each Gaussian is positive, given all likelihood ratios in its block.

    Args:
        ratios: Likelihood ratios of positive to negative, in Morton order.
        prior: Maps each possible fraction of positives in a block to its probability.
    """
    chunks = (_compute_chunk_posteriors(ratios[rows], prior) for rows in iter_chunks(len(ratios)))
    return np.concatenate([ratios[:0], *chunks])


def _compute_chunk_posteriors(ratios: Float[np.ndarray, " n"], prior: dict[float, float]) -> Float[np.ndarray, " n"]:
    blocks = np.pad(ratios, (0, -len(ratios) % BLOCK_SIZE), constant_values=1).reshape(-1, BLOCK_SIZE)
    log_joint_probabilities = np.array(
        [np.log(1 - fraction + fraction * blocks).sum(axis=1) + math.log(prior[fraction]) for fraction in prior]
    )
    block_posteriors = np.exp(log_joint_probabilities - log_joint_probabilities.max(axis=0))
    block_posteriors /= block_posteriors.sum(axis=0)
    posteriors = sum(
        block_posterior[:, None] * fraction * blocks / (1 - fraction + fraction * blocks)
        for fraction, block_posterior in zip(prior, block_posteriors, strict=True)
    )
    return np.ravel(posteriors)[: len(ratios)]


def _regularize_mixture(weights: Mixture, scale: float) -> Mixture:
    # The minimum weight limits the effect of a few outliers on the likelihood of their block.
    return (scale * weights + 0.001).astype(np.float32)


def _compute_responsibilities(quantization: Quantization) -> Float[np.ndarray, "components 2 n"]:
    """Return the posterior probability of each normal component, by expectation-maximization."""
    normal_densities = [_compute_density(quantization, component) for component in range(len(NOISE_SIGMAS))]
    densities = np.stack([*normal_densities, np.ones_like(quantization.squared_errors)])
    responsibilities = np.ones_like(densities)
    for _ in range(EM_ITERATION_COUNT):
        joint_probabilities = responsibilities.mean(axis=2, keepdims=True) * densities
        responsibilities = joint_probabilities / joint_probabilities.sum(axis=0)
    return responsibilities[:-1]


def _compute_density(quantization: Quantization, component: int) -> Float[np.ndarray, "2 n"]:
    exponents = np.maximum(quantization.squared_errors * np.float32(-0.5 / NOISE_SIGMAS[component] ** 2), -60)
    return np.exp(exponents) * np.take(_PEAK_DENSITIES[component], quantization.dimension_counts)
