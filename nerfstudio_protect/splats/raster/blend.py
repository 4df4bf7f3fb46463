"""Front-to-back alpha blending of footprints, one SIMD block of pixels at a time.

The backward pass also runs front to back. The contribution behind a footprint is the final pixel minus the prefix sum,
so the only state that it needs from the forward pass is the set of blocks that each footprint wrote.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numba.cpython.unsafe import numbers

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.simd import (
    LANE_COUNT,
    Lanes,
    absolute,
    any_lane,
    broadcast,
    exp,
    floor,
    get_lane_indices,
    jit_inline,
    load,
    prefetch_row,
    store,
    sum_lanes,
    where,
)
from nerfstudio_protect.splats.raster.tiles import BLOCKS_PER_SIDE, BLOCKS_PER_TILE, TILE_SIZE, TileIntersections
from nerfstudio_protect.splats.raster.types import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE
from nerfstudio_protect.utils.jit import jit_kernel

CHANNEL_COUNT = 5
"""Premultiplied red, green and blue, alpha, and premultiplied depth."""

_trailing_zeros: Any = numbers.trailing_zeros
_ONE = np.uint64(1)
_TRANSMITTANCE_ROW, _SUFFIX_SUM_ROW = CHANNEL_COUNT * BLOCKS_PER_TILE, (CHANNEL_COUNT + 1) * BLOCKS_PER_TILE
_BLOCK_OFFSETS = (
    layout.BLOCK_SIZE * np.indices((BLOCKS_PER_SIDE, BLOCKS_PER_SIDE)).reshape(2, BLOCKS_PER_TILE)[::-1]
).astype(np.float32)


@jit_inline
def _get_pixel_centers(tile: int, width: int) -> tuple[Lanes, Lanes, int, int]:
    """Return the x and y pixel centers of the first block of `tile`, and the left and top edge of `tile`."""
    tile_column_count = (width + TILE_SIZE - 1) // TILE_SIZE
    left, top = tile % tile_column_count * TILE_SIZE, tile // tile_column_count * TILE_SIZE
    lane_y = floor(get_lane_indices() * (1 / layout.BLOCK_SIZE))
    return get_lane_indices() - layout.BLOCK_SIZE * lane_y + (left + 0.5), lane_y + (top + 0.5), left, top


@jit_inline
def _get_block_and_lane(x: int, y: int) -> tuple[int, int]:
    """Return the block index and the lane index of pixel (`x`, `y`) of a tile."""
    return (
        y // layout.BLOCK_SIZE * BLOCKS_PER_SIDE + x // layout.BLOCK_SIZE,
        y % layout.BLOCK_SIZE * layout.BLOCK_SIZE + x % layout.BLOCK_SIZE,
    )


@jit_inline
def _compute_alpha_weights(
    conic: tuple, opacity: float, dx: Lanes, dy: Lanes, transmittance: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return a footprint's alpha and blending weight at offsets (`dx`, `dy`), and the updated transmittance."""
    alpha = opacity * exp(dx * (dx * (-0.5 * conic[0]) - dy * conic[1]) + dy * dy * (-0.5 * conic[2]))
    alpha = where(alpha < MIN_ALPHA, 0.0, where(alpha < MAX_ALPHA, alpha, MAX_ALPHA))
    next_transmittance = transmittance * (1.0 - alpha)
    is_active = next_transmittance > MIN_TRANSMITTANCE
    return alpha, where(is_active, alpha * transmittance, 0.0), where(is_active, next_transmittance, 0.0)


@jit_inline
def _read_footprint(footprints: Float[np.ndarray, "n 16"], row: int) -> tuple:
    conic = footprints[row, layout.CONIC], footprints[row, layout.CONIC + 1], footprints[row, layout.CONIC + 2]
    red, green, blue = (
        footprints[row, layout.COLOR],
        footprints[row, layout.COLOR + 1],
        footprints[row, layout.COLOR + 2],
    )
    values = red, green, blue, np.float32(1), footprints[row, layout.DEPTH]
    return footprints[row, layout.X], footprints[row, layout.Y], conic, footprints[row, layout.OPACITY], values


@jit_kernel
def blend_tiles(
    tiles: Int[np.ndarray, " tiles"],
    intersections: TileIntersections,
    footprints: Float[np.ndarray, "n 16"],
    image: Float[np.ndarray, "height width 5"],
) -> None:
    """Write the pixels of `tiles` to `image`, and reduce `intersections.blocks` to the blocks that were written."""
    height, width, _ = image.shape
    state = np.empty((_TRANSMITTANCE_ROW + BLOCKS_PER_TILE, LANE_COUNT), np.float32)
    for tile in tiles:
        xs, ys, left, top = _get_pixel_centers(tile, width)
        for block in range(len(state)):
            store(state, block, broadcast(block >= _TRANSMITTANCE_ROW))
        active_blocks = ~np.uint64(0)
        for intersection in range(intersections.starts[tile], intersections.starts[tile + 1]):
            prefetch_row(footprints, intersections.rows, intersection)
            pending_blocks, written_blocks = intersections.blocks[intersection] & active_blocks, np.uint64(0)
            if pending_blocks:
                x, y, conic, opacity, values = _read_footprint(footprints, intersections.rows[intersection])
                x, y = x - xs, y - ys
                while pending_blocks:
                    block = int(np.int64(_trailing_zeros(pending_blocks)))
                    bit = _ONE << np.uint64(block)
                    pending_blocks ^= bit
                    dx, dy = x - _BLOCK_OFFSETS[0, block], y - _BLOCK_OFFSETS[1, block]
                    previous_transmittance = load(state, _TRANSMITTANCE_ROW + block)
                    _, weight, transmittance = _compute_alpha_weights(conic, opacity, dx, dy, previous_transmittance)
                    store(state, _TRANSMITTANCE_ROW + block, transmittance)
                    for channel in range(CHANNEL_COUNT):
                        index = channel * BLOCKS_PER_TILE + block
                        store(state, index, load(state, index) + weight * values[channel])
                    written_blocks |= bit * np.uint64(any_lane(transmittance < previous_transmittance))
                    active_blocks ^= bit * np.uint64(not any_lane(transmittance > 0.0))
            intersections.blocks[intersection] = written_blocks
        for row in range(min(TILE_SIZE, height - top)):
            for column in range(min(TILE_SIZE, width - left)):
                block, lane = _get_block_and_lane(column, row)
                for channel in range(CHANNEL_COUNT):
                    image[top + row, left + column, channel] = state[channel * BLOCKS_PER_TILE + block, lane]


@jit_kernel
def blend_tiles_backward(
    tiles: Int[np.ndarray, " tiles"],
    intersections: TileIntersections,
    footprints: Float[np.ndarray, "n 16"],
    image: Float[np.ndarray, "height width 5"],
    d_image: Float[np.ndarray, "height width 5"],
    d_intersections: Float[np.ndarray, "intersections 16"],
) -> None:
    """Fill the rows of `d_intersections` for the intersections that wrote at least one block."""
    height, width, _ = image.shape
    state = np.empty((_SUFFIX_SUM_ROW + BLOCKS_PER_TILE, LANE_COUNT), np.float32)
    zero = broadcast(0.0)
    for tile in tiles:
        if intersections.starts[tile] == intersections.starts[tile + 1]:
            continue
        xs, ys, left, top = _get_pixel_centers(tile, width)
        for block in range(len(state)):
            store(state, block, broadcast(_TRANSMITTANCE_ROW <= block < _SUFFIX_SUM_ROW))
        for row in range(min(TILE_SIZE, height - top)):
            for column in range(min(TILE_SIZE, width - left)):
                block, lane = _get_block_and_lane(column, row)
                suffix_sum = np.float32(0)
                for channel in range(CHANNEL_COUNT):
                    state[channel * BLOCKS_PER_TILE + block, lane] = d_image[top + row, left + column, channel]
                    suffix_sum += d_image[top + row, left + column, channel] * image[top + row, left + column, channel]
                state[_SUFFIX_SUM_ROW + block, lane] = suffix_sum
        for intersection in range(intersections.starts[tile], intersections.starts[tile + 1]):
            prefetch_row(footprints, intersections.rows, intersection)
            pending_blocks = intersections.blocks[intersection]
            if not pending_blocks:
                continue
            x, y, conic, opacity, values = _read_footprint(footprints, intersections.rows[intersection])
            x, y = x - xs, y - ys
            d_x = d_y = d_xx = d_xy = d_yy = d_log = d_red = d_green = d_blue = d_depth = abs_x = abs_y = zero
            while pending_blocks:
                block = int(np.int64(_trailing_zeros(pending_blocks)))
                pending_blocks &= pending_blocks - _ONE
                dx, dy = x - _BLOCK_OFFSETS[0, block], y - _BLOCK_OFFSETS[1, block]
                alpha, weight, transmittance = _compute_alpha_weights(
                    conic, opacity, dx, dy, load(state, _TRANSMITTANCE_ROW + block)
                )
                store(state, _TRANSMITTANCE_ROW + block, transmittance)
                d_weight = zero
                for channel in range(CHANNEL_COUNT):
                    d_weight += load(state, channel * BLOCKS_PER_TILE + block) * values[channel]
                suffix_sum = load(state, _SUFFIX_SUM_ROW + block) - weight * d_weight
                store(state, _SUFFIX_SUM_ROW + block, suffix_sum)
                d_red += weight * load(state, block)
                d_green += weight * load(state, BLOCKS_PER_TILE + block)
                d_blue += weight * load(state, 2 * BLOCKS_PER_TILE + block)
                d_depth += weight * load(state, 4 * BLOCKS_PER_TILE + block)
                d_log_alpha = where(
                    (weight > 0.0) & (alpha < MAX_ALPHA), weight * d_weight - suffix_sum * alpha / (1.0 - alpha), 0.0
                )
                moment_x, moment_y = d_log_alpha * dx, d_log_alpha * dy
                d_pixel_x, d_pixel_y = (
                    moment_x * conic[0] + moment_y * conic[1],
                    moment_x * conic[1] + moment_y * conic[2],
                )
                d_log += d_log_alpha
                d_x -= d_pixel_x
                d_y -= d_pixel_y
                abs_x += absolute(d_pixel_x)
                abs_y += absolute(d_pixel_y)
                d_xx -= moment_x * dx
                d_xy -= moment_x * dy
                d_yy -= moment_y * dy
            d_opacity = d_log * (1 / opacity)
            sums = d_x, d_y, 0.5 * d_xx, d_xy, 0.5 * d_yy, d_opacity, d_red, d_green, d_blue, d_depth, abs_x, abs_y
            store(d_intersections, intersection, sum_lanes(sums))
