"""Embedding of the native watermark in a scene that is in memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.scene import Splats, opacities_to_logits
from nerfstudio_protect.utils.progress import track_progress
from nerfstudio_protect.watermark.carriers import (
    COLOR,
    DISC_LOG_RATIO,
    LOG_RATIO_MID_MIN,
    MAX_CARRIER_MAGNITUDE,
    OPACITY,
    SHAPE,
    Carriers,
    is_disc,
    read_carriers,
    sort_log_scales,
)
from nerfstudio_protect.watermark.keyed.codebook import compute_codebook
from nerfstudio_protect.watermark.keyed.distortion import (
    ShapeCost,
    compute_local_quantiles,
    compute_log_saliences,
    compute_unit_area_log_scales,
)
from nerfstudio_protect.watermark.keyed.diversification import (
    MAX_WINDOW_SIZE,
    MIN_WINDOW_COUNT,
    Diversifier,
    get_dominant_mask,
    get_uniform_mask,
    get_window_size,
)
from nerfstudio_protect.watermark.keyed.lattice import (
    COLOR_SUBSPACE,
    SHAPE_SUBSPACE,
    UNMARKED_FRACTION,
    Lattice,
)
from nerfstudio_protect.watermark.keyed.quantization import quantize_colors, quantize_shapes
from nerfstudio_protect.watermark.keyed.sorted_scene import sort_finite_rows
from nerfstudio_protect.watermark.keyed.spread_spectrum import SpreadSpectrumCode
from nerfstudio_protect.watermark.keyed.threads import open_thread_pool
from nerfstudio_protect.watermark.keys import Key

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

SHAPE_STRENGTH = 0.05
COLOR_STRENGTH = 0.08
"""Step sizes along the spread-spectrum gradient for the least salient Gaussians."""
MAX_SHAPE_STEP = 0.4
CHUNK_ROW_COUNT = MAX_WINDOW_SIZE * MIN_WINDOW_COUNT
"""A scene with smaller windows is a single chunk, so no window spans two chunks."""


def mark_splats(splats: Splats, key: Key, payload: int) -> Splats:
    """Embed a format 2 native watermark.

    Args:
        splats: The scene, which is not modified.
        key: Secret key.
        payload: Integer below `2 ** 64`.

    Returns:
        A copy with new `log_scales`, `opacity_logits` and `sh_dc`. Rows outside `get_finite_mask` are unchanged.
    """
    order = sort_finite_rows(splats)
    embedder = _Embedder(key, payload, get_window_size(len(order)), has_third_axis=splats.log_scales.shape[1] == 3)
    log_scales, logits, sh_dc = (np.array(array) for array in (splats.log_scales, splats.opacity_logits, splats.sh_dc))
    marked_splats = replace(splats, log_scales=log_scales, opacity_logits=logits, sh_dc=sh_dc)

    def mark_chunk(start: int) -> None:
        rows = order[start : start + CHUNK_ROW_COUNT]
        chunk = embedder.mark_chunk(marked_splats.drop_sh_rest().take(rows))
        log_scales[rows], logits[rows], sh_dc[rows] = chunk.log_scales, chunk.opacity_logits, chunk.sh_dc

    starts = range(0, len(order), CHUNK_ROW_COUNT)
    with open_thread_pool() as pool:
        list(track_progress(pool.map(mark_chunk, starts), "Marking", len(starts)))
    return marked_splats


class _Embedder:
    """Marks chunks of finite Gaussians in Morton order."""

    def __init__(self, key: Key, payload: int, window_size: int, has_third_axis: bool) -> None:
        self.payload, self.window_size = payload, window_size
        self.lattice, self.codebook = Lattice.from_key(key), compute_codebook(key, payload)
        self.spread_spectrum = SpreadSpectrumCode(key)
        self.diversifier = Diversifier(key, self.lattice, self.codebook, window_size, has_third_axis)

    def mark_chunk(self, splats: Splats) -> Splats:
        carriers, log_saliences = read_carriers(splats), compute_log_saliences(splats)
        quantiles, shape_cost = compute_local_quantiles(log_saliences), ShapeCost.from_carriers(carriers)
        cells = self.lattice.quantize_carriers(carriers).cells
        is_uniform = get_uniform_mask(cells[SHAPE_SUBSPACE], self.window_size)
        is_marked = is_uniform | (quantiles < 1 - UNMARKED_FRACTION)
        is_marked &= np.abs(carriers).max(axis=0) < MAX_CARRIER_MAGNITUDE

        # Identical Gaussians would get identical updates in these steps, which is visible and adds no evidence.
        strengths = np.sqrt(1 - quantiles) * (is_marked & ~is_uniform)
        coordinates = self.lattice.compute_coordinates(self._add_spread_spectrum(carriers, strengths, shape_cost))
        coordinates[SHAPE] = np.where(
            is_uniform, coordinates[SHAPE], quantize_shapes(coordinates, shape_cost, self.codebook)
        )
        has_dominant_color = get_dominant_mask(cells[COLOR_SUBSPACE], is_uniform, self.window_size)
        coordinates[COLOR] = quantize_colors(
            coordinates[COLOR], log_saliences, is_marked & ~has_dominant_color, self.codebook
        )
        if is_uniform.any():
            self.diversifier.assign_unused_codewords(carriers, coordinates, is_marked & is_uniform)
        return self._write_coordinates(splats, carriers, coordinates, is_marked)

    def _add_spread_spectrum(
        self, carriers: Carriers, strengths: Float[np.ndarray, " n"], shape_cost: ShapeCost
    ) -> Carriers:
        """Return `carriers` after a gradient step, with the opacities clipped to their cells."""
        gradients, rows = np.zeros_like(carriers), np.flatnonzero(strengths)
        gradients[:, rows] = self.spread_spectrum.compute_gradients(carriers[:, rows], self.payload) * strengths[rows]
        targets = carriers.copy()
        targets[OPACITY] = np.clip(carriers[OPACITY], *self.lattice.get_opacity_range(carriers[OPACITY]))
        targets[COLOR] += COLOR_STRENGTH * gradients[COLOR]
        shape_steps = SHAPE_STRENGTH * shape_cost.compute_preconditioned_step(gradients[SHAPE])
        targets[SHAPE] += np.clip(shape_steps, -MAX_SHAPE_STEP, MAX_SHAPE_STEP)
        # The step must not change which Gaussians are discs.
        targets[LOG_RATIO_MID_MIN] = np.where(
            is_disc(carriers), DISC_LOG_RATIO, np.minimum(targets[LOG_RATIO_MID_MIN], DISC_LOG_RATIO - 0.01)
        )
        return targets

    def _write_coordinates(
        self,
        splats: Splats,
        carriers: Carriers,
        coordinates: Float[np.ndarray, "6 n"],
        is_marked: Bool[np.ndarray, " n"],
    ) -> Splats:
        """Return `splats` with the rows in `is_marked` moved to `coordinates`, at constant mean projected area."""
        is_changed = is_marked & (coordinates != self.lattice.compute_coordinates(carriers))
        targets = np.where(is_changed, self.lattice.compute_carriers(coordinates), carriers)
        # The carrier of a disc is saturated, so a disc that becomes an ellipsoid needs its true log-ratio.
        log_ratios, rows = carriers[SHAPE].copy(), np.flatnonzero(is_changed[LOG_RATIO_MID_MIN] & is_disc(carriers))
        _, mid_log_scales, min_log_scales = sort_log_scales(splats.take(rows))
        log_ratios[LOG_RATIO_MID_MIN, rows] = mid_log_scales - min_log_scales
        scale_deltas = compute_unit_area_log_scales(targets[SHAPE]) - compute_unit_area_log_scales(log_ratios)
        axis_ranks = np.argsort(np.argsort(-splats.log_scales, axis=1, kind="stable"), axis=1)
        return replace(
            splats,
            log_scales=splats.log_scales + np.take_along_axis(scale_deltas.T, axis_ranks, axis=1),
            opacity_logits=np.where(is_changed[OPACITY], opacities_to_logits(targets[OPACITY]), splats.opacity_logits),
            sh_dc=np.where(is_marked[:, None], targets[COLOR].T, splats.sh_dc),
        )
