"""Similarity transforms of Gaussians, including reflections and the rotation of spherical harmonics."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nerfstudio_protect.splats.scene import FIELDS, SH_COEFFICIENT_COUNTS, Splats

if TYPE_CHECKING:
    from jaxtyping import Float

MAX_FLOAT32_OFFSET_RATIO = 128
"""Beyond this ratio of coordinate to extent, float32 resolves less than 16 bits of a scene's extent."""


@dataclass(frozen=True, eq=False)
class Similarity:
    """The map x -> scale * orthogonal @ x + translation."""

    orthogonal: Float[np.ndarray, "3 3"]
    scale: float = 1.0
    translation: Float[np.ndarray, " 3"] = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def from_matrix(cls, matrix: Float[np.ndarray, "4 4"]) -> Similarity:
        """Return the similarity nearest to the affine `matrix`, by polar decomposition."""
        left_vectors, singular_values, right_vectors = np.linalg.svd(matrix[:3, :3])
        return cls((left_vectors @ right_vectors).round(14), float(singular_values.mean().round(14)), matrix[:3, 3])

    def invert(self) -> Similarity:
        """Return the inverse map."""
        return Similarity(self.orthogonal.T, 1 / self.scale, -self.orthogonal.T @ self.translation / self.scale)

    def transform_splats(self, splats: Splats) -> Splats:
        """Return `splats` in the target frame, without `source`."""
        arrays: dict[str, Any] = {name: self.transform_field(name, getattr(splats, name)) for name in FIELDS}
        return replace(splats, **arrays, source=None)

    def transform_field(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return `values`, the array of the Splats field `name`, in the target frame."""
        match name:
            case "means":
                return self._transform_means(values)
            case "log_scales" if self.scale != 1:
                return values + np.float32(math.log(self.scale))
            case "quats":
                # A Gaussian is point-symmetric, so a reflection acts on it as the rotation that is its negative.
                rotation = self.orthogonal * np.sign(np.linalg.det(self.orthogonal))
                return values @ _compute_quat_product_matrix(rotation).T.astype(np.float32)
            case "sh_rest" if values.size:
                matrix = _compute_sh_matrix(self.orthogonal, SH_COEFFICIENT_COUNTS.index(values.shape[1]))
                return np.tensordot(matrix, values, (1, 1)).transpose(1, 0, 2)
        return values

    def _transform_means(self, means: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        rotated_means = means @ (self.scale * self.orthogonal.T).astype(means.dtype)
        if not self.translation.any():
            return rotated_means
        is_distant = np.abs(self.translation).max() > MAX_FLOAT32_OFFSET_RATIO * np.nanmax(np.abs(rotated_means))
        return rotated_means + (self.translation if is_distant else self.translation.astype(means.dtype))


def quats_to_matrices(unit_quats: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 3 3"]:
    """Convert unit quaternions (w, x, y, z) to rotation matrices."""
    cross_matrices = np.cross(np.eye(3), unit_quats[:, None, 1:])
    return np.eye(3) + 2 * unit_quats[:, :1, None] * cross_matrices + 2 * cross_matrices @ cross_matrices


def _compute_quat_product_matrix(rotation: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "4 4"]:
    """Return the matrix that multiplies a quaternion (w, x, y, z) from the left by the quaternion of `rotation`."""
    trace = np.trace(rotation)
    outer_product = np.empty((4, 4))  # 4 q qᵀ, whose largest row is the best-conditioned multiple of q.
    outer_product[0, 0] = 1 + trace
    outer_product[0, 1:] = outer_product[1:, 0] = (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    outer_product[1:, 1:] = rotation + rotation.T + (1 - trace) * np.eye(3)
    row = outer_product[outer_product.diagonal().argmax()]
    w, x, y, z = row / np.linalg.norm(row)
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])


def _compute_sh_matrix(orthogonal: Float[np.ndarray, "3 3"], degree: int) -> Float[np.ndarray, "k k"]:
    """Return the matrix that transforms `sh_rest` coefficients, by least squares over sampled directions."""
    directions = np.random.default_rng(0).normal(size=(100, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    target_basis, source_basis = _evaluate_sh(directions @ orthogonal.T, degree), _evaluate_sh(directions, degree)
    return np.linalg.lstsq(target_basis, source_basis)[0].round(10).astype(np.float32)


def _evaluate_sh(directions: Float[np.ndarray, "n 3"], degree: int) -> Float[np.ndarray, "n k"]:
    """Evaluate the real harmonics of degrees 1 to `degree` in the order and signs of 3DGS, up to a factor per band."""
    x, y, z = directions.T
    columns = []
    for band in range(1, degree + 1):
        for order in range(-band, band + 1):
            m = abs(order)
            norm = math.sqrt((2 if m else 1) * math.factorial(band - m) / math.factorial(band + m))
            harmonic = norm * np.polynomial.Legendre.basis(band).deriv(m)(z) * (-x - 1j * y) ** m
            columns.append(harmonic.imag if order < 0 else harmonic.real)
    return np.column_stack(columns)
