"""The spread-spectrum layer: a keyed basis of periodic functions of the carriers, with signs that encode the payload.

Marking moves each Gaussian a short distance along the gradient of the signed sum. The mean of each basis function over
thousands of Gaussians then correlates with its sign, also after noise that erases the lattice layer.

The stored format defines the basis functions as cosines. Triangle waves of the same phase have 98.6% of their power at
that frequency and cost a third as much to evaluate, so both marking and detection use them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.watermark.carriers import COLOR, LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN, OPACITY, Carriers
from nerfstudio_protect.watermark.keys import Key, Payloads

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

BASIS_SIZE = 512
ANGULAR_FREQUENCY = 9.5
"""In radians per unit of log-scale or SH DC. Host interference dominates below it, and noise above it."""
OPACITY_FREQUENCY = 12.0
"""Opacity is not modified. It only shifts phases, which reduces host interference in scenes of similar Gaussians."""
BATCH_SIZE = 256
"""Rows whose basis functions are evaluated and summed together."""

_TRIANGLE_AMPLITUDE = np.pi**2 / 2
"""`_TRIANGLE_AMPLITUDE * (0.25 - abs(x - rint(x)))` has the fundamental `cos(2 pi x)`."""


class SpreadSpectrumCode:
    """The basis and the signs of one key. They are the same in both formats, and a seed does not disclose them."""

    def __init__(self, key: Key) -> None:
        self.key = key
        radius_samples, angle_samples = key.derive_uniform("wave directions", 2 * 6 * 2 * BASIS_SIZE).reshape(2, 6, -1)
        normal_samples = np.sqrt(-2 * np.log(radius_samples)) * np.cos(
            2 * np.pi * angle_samples
        )  # Box-Muller transform.
        max_mid, mid_min, color = (
            normal_samples[LOG_RATIO_MAX_MID],
            normal_samples[LOG_RATIO_MID_MIN],
            normal_samples[COLOR],
        )
        # The norm is that of the frequency over the three log-scales, where noise is isotropic, and not over ratios.
        norms = np.sqrt(max_mid**2 + (mid_min - max_mid) ** 2 + mid_min**2 + (color**2).sum(axis=0))
        frequencies = ANGULAR_FREQUENCY * normal_samples / norms
        frequencies[OPACITY] = OPACITY_FREQUENCY * normal_samples[OPACITY]
        # Scenes have a low variance in chroma, so directions along chroma have the most host interference.
        host_variances = (max_mid**2 + mid_min**2 + (0.4 * color.sum(axis=0)) ** 2) / norms**2
        self._frequencies = frequencies[:, np.argsort(-host_variances)[:BASIS_SIZE]]
        self._phases = key.derive_uniform("wave phases", BASIS_SIZE)

    def derive_signs(self, payloads: Payloads, count: int = BASIS_SIZE) -> Bool[np.ndarray, "payloads count"]:
        """Return whether each of the first `count` basis functions has a positive sign for each of `payloads`."""
        return self.key.derive_bits("wave signs", np.arange(count), payloads)

    def compute_gradients(self, carriers: Carriers, payload: int) -> Float[np.ndarray, "6 n"]:
        """Return the gradient of the signed sum for `payload`, with an RMS norm near 1 over shape and color."""
        signs = np.where(self.derive_signs([payload])[0], 1, -1) * np.sqrt(2 / BASIS_SIZE) / ANGULAR_FREQUENCY
        weights = np.zeros((BASIS_SIZE, 8), np.float32)  # BLAS is faster with 8 columns than with 6.
        weights[:, :6] = (_TRIANGLE_AMPLITUDE * signs * self._frequencies).T
        # The derivative of a cosine is the cosine a quarter of a period later.
        batches = _iter_phase_distances(carriers, self._frequencies, self._phases + 0.25)
        products = [distances @ weights for distances in batches]
        return (0.25 * weights.sum(axis=0) - np.concatenate([weights[:0], *products])).T[:6]

    def compute_responses(self, carriers: Carriers, basis: slice) -> Float[np.ndarray, "batches basis"]:
        """Return the sum of each function in `basis` over each batch of BATCH_SIZE rows, up to a positive factor."""
        ones = np.ones(BATCH_SIZE, np.float32)
        batches = _iter_phase_distances(carriers, self._frequencies[:, basis], self._phases[basis])
        return np.array([0.25 * len(distances) - ones[: len(distances)] @ distances for distances in batches])


def _iter_phase_distances(
    carriers: Carriers, frequencies: Float[np.ndarray, "6 basis"], phase_offsets: Float[np.ndarray, " basis"]
) -> Iterator[Float[np.ndarray, "rows basis"]]:
    """Yield the distance in periods from each phase to the nearest maximum. Each batch overwrites the previous one."""
    affine_matrix = np.vstack([frequencies / (2 * np.pi), phase_offsets]).astype(np.float32, order="C")
    homogeneous_carriers = np.vstack([carriers, np.ones(carriers.shape[1], np.float32)]).T
    buffers = np.empty((2, BATCH_SIZE, len(phase_offsets)), np.float32)
    for start in range(0, len(homogeneous_carriers), BATCH_SIZE):
        batch = homogeneous_carriers[start : start + BATCH_SIZE]
        phases, rounded_phases = buffers[:, : len(batch)]
        np.matmul(batch, affine_matrix, out=phases)
        phases -= np.rint(phases, out=rounded_phases)
        yield np.abs(phases, out=phases)
