"""The geometry of the lattice on which the carriers are quantized.

The carriers form two subspaces: shape (both log-ratios and opacity) and color. A Gaussian lies in one cell of each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.watermark.carriers import COLOR, LOG_RATIO_MID_MIN, OPACITY, SHAPE, Carriers, is_disc
from nerfstudio_protect.watermark.keys import Key
from nerfstudio_protect.watermark.seeds import derive_lattice_offsets

if TYPE_CHECKING:
    from jaxtyping import Float, Integer

SHAPE_SUBSPACE, COLOR_SUBSPACE = 0, 1
QUANTIZATION_STEPS = np.array([0.14, 0.14, 1 / 15, 0.065, 0.065, 0.065], np.float32)[:, None]
"""Cell width along each carrier."""
MAX_OPACITY_RESIDUAL = 0.35
"""Maximum distance of a marked opacity from the center of its cell, in steps."""
UNMARKED_FRACTION = 0.1
"""Fraction of each neighborhood that is not modified: the Gaussians with the highest salience."""
INDEX_PERIOD = 64
"""The lattice index along each carrier is taken modulo this period."""
CELL_COUNT = 2 * INDEX_PERIOD**3
DISC_INDEX = INDEX_PERIOD - 1
"""Lattice index of every disc along LOG_RATIO_MID_MIN."""


@dataclass(frozen=True)
class Quantization:
    """The nearest lattice cell of each Gaussian. The first axis is the subspace."""

    cells: Integer[np.ndarray, "2 n"]
    squared_errors: Float[np.ndarray, "2 n"]
    """Squared distance from the center of the cell, in steps. It excludes opacity, which marking does not center."""
    dimension_counts: Integer[np.ndarray, "2 n"]
    """Number of carriers that `squared_errors` sums over."""

    def take(self, rows: Integer[np.ndarray, " rows"] | slice) -> Quantization:
        """Return the quantization of the Gaussians at `rows`."""
        return Quantization(self.cells[:, rows], self.squared_errors[:, rows], self.dimension_counts[:, rows])


@dataclass(frozen=True, eq=False)
class Lattice:
    """A rectangular lattice with the spacing QUANTIZATION_STEPS."""

    offsets: Float[np.ndarray, " 6"]
    """Position of the cell with index 0 along each carrier, in steps."""

    @classmethod
    def from_key(cls, key: Key) -> Lattice:
        """Return the lattice of `key`, which is the same in both formats."""
        return cls(derive_lattice_offsets(key))

    def compute_coordinates(self, carriers: Carriers) -> Float[np.ndarray, "6 n"]:
        """Convert `carriers` to units of steps, in which cell centers are integers."""
        coordinates = carriers / QUANTIZATION_STEPS - self.offsets[:, None]
        coordinates[LOG_RATIO_MID_MIN, is_disc(carriers)] = DISC_INDEX
        return coordinates

    def compute_carriers(self, coordinates: Float[np.ndarray, "6 n"]) -> Carriers:
        """Invert `compute_coordinates`. A disc has a LOG_RATIO_MID_MIN above DISC_LOG_RATIO in the result."""
        return (coordinates + self.offsets[:, None]) * QUANTIZATION_STEPS

    def get_opacity_range(
        self, opacities: Float[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """Return the minimum and maximum marked opacity in the cell of each of `opacities`."""
        step, offset = QUANTIZATION_STEPS[OPACITY, 0], self.offsets[OPACITY]
        centers, radius = (np.rint(opacities / step - offset) + offset) * step, MAX_OPACITY_RESIDUAL * step
        return np.maximum(centers - radius, 0), np.minimum(centers + radius, 1)

    def quantize_carriers(self, carriers: Carriers) -> Quantization:
        """Return the nearest cells of `carriers` and their quantization errors."""
        cells, squared_errors, dimension_counts = (
            np.empty((2, carriers.shape[1]), dtype) for dtype in (np.int32, np.float32, np.int8)
        )
        for rows in iter_chunks(carriers.shape[1]):
            coordinates = self.compute_coordinates(carriers[:, rows])
            nearest_indices = np.rint(coordinates)
            squares = np.square(coordinates - nearest_indices)
            cells[:, rows] = compute_cells(nearest_indices.astype(np.int32))
            squared_errors[:, rows] = squares[SHAPE].sum(axis=0), squares[COLOR].sum(axis=0)
        dimension_counts[SHAPE_SUBSPACE], dimension_counts[COLOR_SUBSPACE] = 2 - is_disc(carriers).view(np.int8), 3
        return Quantization(cells, squared_errors, dimension_counts)


def compute_cell_index(subspace: int, *indices: Integer[np.ndarray, "*#shape"]) -> Integer[np.ndarray, "*shape"]:
    """Return the index below CELL_COUNT of the cell of `subspace` with the three lattice `indices`."""
    first_index, second_index, third_index = (index & (INDEX_PERIOD - 1) for index in indices)
    return ((subspace * INDEX_PERIOD + first_index) * INDEX_PERIOD + second_index) * INDEX_PERIOD + third_index


def compute_cells(indices: Integer[np.ndarray, "6 n"]) -> Integer[np.ndarray, "2 n"]:
    """Return the shape cell and the color cell for the lattice `indices` of all six carriers."""
    return np.stack(
        [compute_cell_index(SHAPE_SUBSPACE, *indices[:3]), compute_cell_index(COLOR_SUBSPACE, *indices[3:])]
    )
