"""Embedding in scenes of nearly identical Gaussians, such as those converted from meshes or voxels.

Each distinct codeword is one vote, however many Gaussians it contains. In a window of neighbors with few distinct
shapes, single Gaussians are therefore moved to unused codewords, in order of increasing distortion. Detection is
unchanged. Costs are in units of the distortion from changing one color channel of one Gaussian by one step.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.scene import SH_C0
from nerfstudio_protect.watermark.carriers import COLOR, LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN, OPACITY, SHAPE, Carriers
from nerfstudio_protect.watermark.keyed.codebook import derive_cell_code
from nerfstudio_protect.watermark.keyed.distortion import (
    compute_shape_sensitivities,
    compute_unit_area_log_scales,
)
from nerfstudio_protect.watermark.keyed.lattice import (
    CELL_COUNT,
    COLOR_SUBSPACE,
    DISC_INDEX,
    MAX_OPACITY_RESIDUAL,
    QUANTIZATION_STEPS,
    SHAPE_SUBSPACE,
    Lattice,
    compute_cell_index,
)
from nerfstudio_protect.watermark.keyed.quantization import MAX_MID_MIN_INDEX
from nerfstudio_protect.watermark.keys import Key

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer

MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 128, 2048
MIN_WINDOW_COUNT = 16
"""Minimum number of windows per scene, so that 10% of the scene spans more than one window."""
MIN_SHAPE_CELL_COUNT = 128
"""A window is uniform if it has fewer distinct shape cells than this, and fewer than a third of its size."""
MIN_DOMINANT_FRACTION = 1 / 8
COST_LIMITS = np.geomspace(0.7, 40, 16)
"""The highest cost of one move in each round."""
OPACITY_STEP_COST = 0.3
"""Relative to a change of one step in a log-scale."""


@dataclass(frozen=True)
class _CodewordTarget:
    """A number of distinct codewords of one kind per window, and the mean cost per Gaussian at which to stop early."""

    is_proof: bool
    codeword_count: int
    max_mean_cost: float


_CODEWORD_TARGETS = (
    _CodewordTarget(True, 60, np.inf),
    _CodewordTarget(False, 104, 1.0),
    _CodewordTarget(True, 256, 0.6),
)
"""By priority: enough codewords to test a known payload, to decode an unknown one, and to verify a claim."""


def get_window_size(row_count: int) -> int:
    """Return the number of consecutive Gaussians in a window, for a scene of `row_count` Gaussians."""
    return min(max(row_count // MIN_WINDOW_COUNT, MIN_WINDOW_SIZE), MAX_WINDOW_SIZE)


def get_uniform_mask(shape_cells: Integer[np.ndarray, " n"], window_size: int) -> Bool[np.ndarray, " n"]:
    """Return the mask of rows whose window is uniform. A last, partial window is extended backward to `window_size`."""
    size = min(window_size, len(shape_cells))
    starts = np.minimum(np.arange(0, len(shape_cells), size), len(shape_cells) - size)
    windows = np.sort(shape_cells[starts[:, None] + np.arange(size)])
    is_uniform = 1 + np.count_nonzero(np.diff(windows), axis=1) < min(MIN_SHAPE_CELL_COUNT, size / 3)
    return np.repeat(is_uniform, size)[: len(shape_cells)]


def get_dominant_mask(
    cells: Integer[np.ndarray, " n"], is_uniform: Bool[np.ndarray, " n"], window_size: int
) -> Bool[np.ndarray, " n"]:
    """Return the mask of rows in uniform windows whose cell contains MIN_DOMINANT_FRACTION of the window."""
    rows, is_dominant = np.flatnonzero(is_uniform), np.zeros_like(is_uniform)
    _, inverse_indices, counts = np.unique(
        rows // window_size * CELL_COUNT + cells[rows], return_inverse=True, return_counts=True
    )
    is_dominant[rows] = counts[inverse_indices] >= MIN_DOMINANT_FRACTION * window_size
    return is_dominant


@dataclass(frozen=True)
class Diversifier:
    """The settings that all chunks of one scene share."""

    key: Key
    lattice: Lattice
    codebook: Bool[np.ndarray, " cells"]
    window_size: int
    can_thicken_discs: bool
    """Whether the scene stores a third axis, so that a disc can become a thin ellipsoid."""

    def assign_unused_codewords(
        self, carriers: Carriers, coordinates: Float[np.ndarray, "6 n"], is_movable: Bool[np.ndarray, " n"]
    ) -> None:
        """Move Gaussians to codewords that their window does not contain yet.

        Args:
            carriers: The unmarked carriers, in Morton order.
            coordinates: Lattice coordinates after color quantization. They are modified in place.
            is_movable: The marked rows of uniform windows.
        """
        sensitivities, windows = compute_shape_sensitivities(carriers), np.arange(len(is_movable)) // self.window_size
        window_sizes, rng = np.bincount(windows), np.random.default_rng(0)
        color_costs = np.square(coordinates[COLOR] - self.lattice.compute_coordinates(carriers)[COLOR]).sum(axis=0)
        total_costs, rows = np.bincount(windows, color_costs), np.flatnonzero(is_movable & (color_costs > 0))
        color_cells = compute_cell_index(COLOR_SUBSPACE, *np.rint(coordinates[COLOR, rows]).astype(np.int32))
        # An ID identifies a cell within one window.
        used_ids, first_indices = np.unique(windows[rows] * CELL_COUNT + color_cells, return_index=True)
        is_available = np.stack([is_movable, is_movable])
        is_available[COLOR_SUBSPACE, rows[first_indices]] = False
        for target in _CODEWORD_TARGETS:
            is_eligible = self.codebook & (self._is_proof == target.is_proof)
            counts = np.bincount(used_ids // CELL_COUNT, is_eligible[used_ids % CELL_COUNT], len(window_sizes))
            deficits = target.codeword_count * window_sizes // self.window_size - counts
            for cost_limit, subspace in ((limit, s) for limit in COST_LIMITS for s in (COLOR_SUBSPACE, SHAPE_SUBSPACE)):
                quotas = np.minimum(
                    deficits, np.floor((target.max_mean_cost * window_sizes - total_costs) / cost_limit)
                )
                rows = rng.permutation(np.flatnonzero(is_available[subspace] & (quotas > 0)[windows]))
                if subspace == SHAPE_SUBSPACE:
                    proposals, costs = self._propose_shapes(carriers[:, rows], cost_limit / sensitivities[rows], rng)
                    costs *= sensitivities[rows]
                else:
                    proposals, costs = self._propose_colors(carriers[:, rows], cost_limit, rng)
                cells = compute_cell_index(subspace, *np.rint(proposals).astype(np.int32))
                ids, valid_indices = (
                    windows[rows] * CELL_COUNT + cells,
                    np.flatnonzero((costs <= cost_limit) & is_eligible[cells]),
                )
                accepted_indices = valid_indices[_select_unused_ids(ids[valid_indices], used_ids, quotas)]
                rows = rows[accepted_indices]
                coordinates[3 * subspace : 3 * subspace + 3, rows] = proposals[:, accepted_indices]
                is_available[subspace, rows] = False
                used_ids = np.concatenate([used_ids, ids[accepted_indices]])
                deficits -= np.bincount(windows[rows], minlength=len(window_sizes))
                total_costs += np.bincount(windows[rows], costs[accepted_indices], len(window_sizes))

    @cached_property
    def _is_proof(self) -> Bool[np.ndarray, " cells"]:
        return derive_cell_code(self.key, np.arange(CELL_COUNT)).is_proof

    def _propose_shapes(
        self, carriers: Carriers, cost_limits: Float[np.ndarray, " n"], rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "3 n"], Float[np.ndarray, " n"]]:
        """Return a random shape cell for each row and its cost, from a box around the costs below `cost_limits`."""
        coordinates = self.lattice.compute_coordinates(carriers)[:3]
        radii = np.sqrt(cost_limits / np.array([[0.25], [0.25], [OPACITY_STEP_COST]]))
        radii[LOG_RATIO_MID_MIN] *= np.exp(1.5 * carriers[LOG_RATIO_MID_MIN])
        max_coordinates = np.array([np.inf, MAX_MID_MIN_INDEX, 1 / QUANTIZATION_STEPS[OPACITY, 0]])
        upper_bounds = np.minimum(coordinates + radii, max_coordinates[:, None])
        lower_bounds = np.minimum(np.maximum(coordinates - radii, 0), upper_bounds)
        proposals = rng.integers(np.rint(lower_bounds), np.maximum(np.rint(upper_bounds), 0), endpoint=True).astype(
            np.float32
        )
        if not self.can_thicken_discs:
            proposals[LOG_RATIO_MID_MIN] = DISC_INDEX
        opacity_range = proposals[OPACITY] - MAX_OPACITY_RESIDUAL, proposals[OPACITY] + MAX_OPACITY_RESIDUAL
        proposals[OPACITY] = np.clip(coordinates[OPACITY], *opacity_range)

        # The squared Wasserstein distance between the two Gaussians, relative to their size.
        log_ratios = (proposals[SHAPE] + self.lattice.offsets[SHAPE, None]) * QUANTIZATION_STEPS[SHAPE]
        scales, new_scales = (np.exp(compute_unit_area_log_scales(ratios)) for ratios in (carriers[SHAPE], log_ratios))
        distances = np.square(new_scales - scales).sum(axis=0) / np.square(scales).sum(axis=0)
        opacity_costs = OPACITY_STEP_COST * np.square(proposals[OPACITY] - coordinates[OPACITY])
        return proposals, distances / QUANTIZATION_STEPS[LOG_RATIO_MAX_MID] ** 2 + opacity_costs

    def _propose_colors(
        self, carriers: Carriers, cost_limit: float, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "3 n"], Float[np.ndarray, " n"]]:
        """Return a random color cell for each row and its cost. The cost is infinite where 8-bit formats would clip."""
        coordinates = self.lattice.compute_coordinates(carriers)[COLOR]
        radius = np.sqrt(cost_limit)
        proposals = np.rint(coordinates + rng.uniform(-radius, radius, coordinates.shape)).astype(np.float32)
        sh_dc = (proposals + self.lattice.offsets[COLOR, None]) * QUANTIZATION_STEPS[COLOR]
        is_clipped = ((np.abs(sh_dc) > 0.5 / SH_C0) & (np.abs(carriers[COLOR]) < 0.55 / SH_C0)).any(axis=0)
        return proposals, np.where(is_clipped, np.inf, np.square(proposals - coordinates).sum(axis=0))


def _select_unused_ids(
    ids: Integer[np.ndarray, " n"], used_ids: Integer[np.ndarray, " used"], quotas: Float[np.ndarray, " windows"]
) -> Integer[np.ndarray, " selected"]:
    """Return the indices of the first distinct `ids` that are not in `used_ids`, up to the quota of each window."""
    first_indices = np.unique(ids, return_index=True)[1]
    first_indices = first_indices[~np.isin(ids[first_indices], used_ids, assume_unique=True)]
    windows = ids[first_indices] // CELL_COUNT
    first_indices = first_indices[np.lexsort((first_indices, windows))]
    return first_indices[np.arange(len(first_indices)) - np.searchsorted(windows, windows) < quotas[windows]]
