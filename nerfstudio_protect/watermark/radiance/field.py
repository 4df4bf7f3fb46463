"""The radiance field: a sum of trilinear grids with a pseudorandom sign at each node. This is a stored format.

Every grid has a node at the origin of the original's frame, and a cell size that is a power of two. Node coordinates
are therefore exact on every machine. The original only selects which of these grids are active at a point.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.scene import SH_C0, Splats
from nerfstudio_protect.watermark.radiance.signs import TABLE_SIZE, iter_sign_bytes, unpack_signs
from nerfstudio_protect.watermark.seeds import Seeds

if TYPE_CHECKING:
    from jaxtyping import Float, Int

RENDERED_RMS = 10 ** (-53 / 20)
"""Target RMS change of a rendered pixel, where the full color range is 1: a PSNR of 53 dB."""
LEVEL_POWERS = np.array([0.17, 0.35, 0.32, 0.16])
"""Fraction of the squared change that each level contributes, coarsest first."""
LUMA_FRACTIONS = np.array([0.35, 0.45, 0.6, 0.7])
"""Fraction of each level's power along the gray axis. Image and video codecs discard fine chroma."""
INTERPOLATION_POWER = (2 / 3) ** 3
"""Mean square of the trilinear interpolation of independent signs."""
BLENDING_SCALES, MIN_BLENDING_POWER = 4.5, 0.07
"""Blending averages overlapping Gaussians, which halves the power of a level with cells of this many scales."""
COARSEST_CELLS_PER_RADIUS = 8
"""The radius is the median distance of the Gaussians from their median position."""
CORE_RADII = 1.5
"""Beyond this many radii, cells grow in proportion to the distance, because backgrounds are seen from the center."""
FINEST_CELL_SCALES = 4
"""Size of the finest cell in median Gaussian scales, within the limits of `MIN_OCTAVES` and `MAX_OCTAVES`."""
MIN_OCTAVES, MAX_OCTAVES = 3, 6
MIN_GAIN, GAIN_RAMP = 0.6, 0.12
"""The amplitude falls linearly to `MIN_GAIN` within `GAIN_RAMP` of black and of white."""

_CORNERS = np.indices((2, 2, 2)).reshape(3, 8).T
_COLOR_MATRICES = np.array(
    [np.sqrt(3 * luma) / 3 + np.sqrt(1.5 * (1 - luma)) * (np.eye(3) - 1 / 3) for luma in LUMA_FRACTIONS]
)
_MAX_COORDINATE = 2.0**36
"""Clipping bound for positions in coarsest cells, which keeps the hash within int64."""


class FieldLayout:
    """The linear map from table entries to color offsets. It depends on the original, and never on a seed.

    Args:
        original: The unmarked scene. The order of its rows does not matter.
        original_sha256: Hexadecimal SHA-256 of the original's file, which keys the hash of the nodes.
    """

    def __init__(self, original: Splats, original_sha256: str) -> None:
        digest = hashlib.sha256(b"radiance nodes" + bytes.fromhex(original_sha256)).digest()
        self._multipliers = np.frombuffer(digest, "<u4", 4).astype(np.int64) % TABLE_SIZE | 1
        self.corner_offsets: Int[np.ndarray, " 8"] = _CORNERS @ self._multipliers[:3] % TABLE_SIZE
        """Table index of each corner of a cell, relative to its lowest corner."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._center = np.array([_compute_finite_median(column) for column in original.means.T])
            radius = _compute_finite_median(self._compute_distances(original.means.T)) or 1.0
        self._core_radius = CORE_RADII * radius
        self._log2_coarsest = np.log2(radius / COARSEST_CELLS_PER_RADIUS)
        log2_scale = _compute_finite_median(np.maximum.reduce([*original.log_scales.T])) / np.log(2)
        octave_count = self._log2_coarsest - np.log2(FINEST_CELL_SCALES) - log2_scale
        self._level_offsets = np.rint(
            np.linspace(0, np.clip(octave_count, MIN_OCTAVES, MAX_OCTAVES), len(LEVEL_POWERS))
        )
        log2_cell_scales = np.rint(self._log2_coarsest) - self._level_offsets - log2_scale
        blending_powers = 1 / (1 + BLENDING_SCALES * np.exp2(-log2_cell_scales.clip(-30, 30))) + MIN_BLENDING_POWER
        amplitudes = RENDERED_RMS * np.sqrt(LEVEL_POWERS / (INTERPOLATION_POWER * blending_powers))
        self.color_matrices: Float[np.ndarray, "levels 3 3"] = (amplitudes[:, None, None] * _COLOR_MATRICES).astype(
            np.float32
        )
        """For each level, the symmetric matrix that maps the three signs of a node to its RGB offset."""

    def iter_cells(
        self, points: Float[np.ndarray, "n 3"]
    ) -> Iterator[tuple[Int[np.ndarray, " n"], Float[np.ndarray, "3 n"]]]:
        """Yield, for each level, the table index of each point's lowest cell corner and its position in the cell."""
        columns = np.nan_to_num(np.array(points.T, np.float64, order="C"), copy=False, posinf=0, neginf=0)
        with np.errstate(over="ignore"):
            growth_factors = np.clip(self._compute_distances(columns) / self._core_radius, 1, _MAX_COORDINATE)
        coarsest_exponents = np.rint(self._log2_coarsest + np.log2(growth_factors)).astype(np.int32)
        cell_coordinates = np.ldexp(columns, -coarsest_exponents).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        for offset in self._level_offsets:
            level_coordinates = cell_coordinates * 2**offset
            lower_corners = np.floor(level_coordinates)
            x, y, z = lower_corners.astype(np.int64)
            a, b, c, d = self._multipliers
            indices = (a * x + b * y + c * z + d * (coarsest_exponents - int(offset))) & (TABLE_SIZE - 1)
            yield indices, (level_coordinates - lower_corners).astype(np.float32)

    def accumulate_votes(
        self, points: Float[np.ndarray, "n 3"], colors: Float[np.ndarray, "n 3"], gradients: Float[np.ndarray, "n 3"]
    ) -> Float[np.ndarray, "3 table_size"]:
        """Apply the adjoint of `RadianceField.evaluate` to `gradients`, which are per point and color channel."""
        weighted_gradients = gradients.T * compute_gains(colors)
        votes = np.zeros((3, TABLE_SIZE))
        for matrix, (indices, fractions) in zip(self.color_matrices, self.iter_cells(points), strict=True):
            x, y, z = np.stack([1 - fractions, fractions], axis=1)
            weights = (x[:, None, None] * y[:, None] * z).reshape(8, -1)
            corners = ((indices + self.corner_offsets[:, None]) & (TABLE_SIZE - 1)).ravel()
            for channel, values in enumerate(matrix @ weighted_gradients):
                votes[channel] += np.bincount(corners, (weights * values).ravel(), TABLE_SIZE)
        return votes

    def _compute_distances(self, columns: Float[np.ndarray, "3 n"]) -> Float[np.ndarray, " n"]:
        x, y, z = (column - center for column, center in zip(columns, self._center, strict=True))
        return np.sqrt(x * x + y * y + z * z)


class RadianceField:
    """The color offsets of one copy of one original.

    Args:
        original: The unmarked scene.
        original_sha256: Hexadecimal SHA-256 of the original's file.
        seed: The seed of the copy's payload, as a `Seeds` of length 1.
    """

    def __init__(self, original: Splats, original_sha256: str, seed: Seeds) -> None:
        self._layout = FieldLayout(original, original_sha256)
        (sign_bytes,) = iter_sign_bytes(seed, original_sha256)
        signs = unpack_signs(sign_bytes).astype(np.int8)
        # One row contains the signs of all corners of a cell, so that a point costs one memory access per level.
        self._cell_signs = np.concatenate([np.roll(signs, -shift, 1) for shift in self._layout.corner_offsets]).T.copy()

    def evaluate(self, points: Float[np.ndarray, "n 3"], colors: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n 3"]:
        """Compute the RGB offsets to add at `points`.

        Args:
            points: Positions in the original's frame.
            colors: Unmarked colors at `points`. They attenuate the field near black and white.

        Returns:
            Finite float32 offsets, where the full color range is 1.
        """
        offsets = np.empty((len(points), 3), np.float32)
        for rows in iter_chunks(len(points)):
            offset_sum = np.zeros((3, rows.stop - rows.start), np.float32)
            cells = self._layout.iter_cells(points[rows])
            for matrix, (indices, fractions) in zip(self._layout.color_matrices, cells, strict=True):
                values = np.array(self._cell_signs.take(indices, axis=0).T, np.float32, order="C")
                for fraction in fractions:
                    lower_values, values = np.split(values, 2)
                    values -= lower_values
                    values *= fraction
                    values += lower_values
                offset_sum += matrix @ values
            offsets[rows] = (offset_sum * compute_gains(colors[rows])).T
        return offsets


def compute_gains(colors: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, " n"]:
    """Return the factor on the field at points of these `colors`: 1, except near black and white."""
    with np.errstate(over="ignore", invalid="ignore"):
        brightness = (colors[:, 0] + colors[:, 1] + colors[:, 2]) / 3
        ramp = np.fmin(np.fmax((0.5 - np.abs(brightness - 0.5)) / GAIN_RAMP, 0), 1)
    return MIN_GAIN + (1 - MIN_GAIN) * ramp


def add_radiance_mark(original: Splats, original_sha256: str, seed: Seeds) -> Splats:
    """Add the radiance field to the base colors of a scene.

    Args:
        original: The unmarked scene.
        original_sha256: Hexadecimal SHA-256 of the original's file.
        seed: The seed of the copy's payload, as a `Seeds` of length 1.

    Returns:
        `original` with a new `sh_dc`. Rows that are not finite are unchanged.
    """
    offsets = RadianceField(original, original_sha256, seed).evaluate(original.means, original.colors)
    offsets[~original.get_finite_mask()] = 0
    return replace(original, sh_dc=original.sh_dc + offsets / np.float32(SH_C0))


def _compute_finite_median(values: Float[np.ndarray, " n"]) -> float:
    """Return the upper median of the finite `values`, or 0 if there are none."""
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return 0.0
    finite_values.partition(len(finite_values) // 2)
    return float(finite_values[len(finite_values) // 2])
