"""Binning of footprints into image tiles, in depth order.

A tile is 8 by 8 blocks, so a set of its blocks is one 64-bit mask and its pixels fit in the L1 cache.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.simd import jit_inline, load, prefetch_row, store
from nerfstudio_protect.utils.jit import jit_kernel

BLOCKS_PER_SIDE = 8
BLOCKS_PER_TILE = BLOCKS_PER_SIDE * BLOCKS_PER_SIDE
TILE_SIZE = BLOCKS_PER_SIDE * layout.BLOCK_SIZE


class TileIntersections(NamedTuple):
    """One entry for each footprint in each tile, ordered by tile and then by depth."""

    starts: Int[np.ndarray, " tiles+1"]
    rows: UInt[np.ndarray, " intersections"]
    blocks: UInt[np.ndarray, " intersections"]
    """Mask of the blocks that the footprint overlaps. Blending reduces it to the blocks that were written."""


def sort_by_depth(
    footprints: Float[np.ndarray, "n 16"],
) -> tuple[Int[np.ndarray, " rendered"], Int[np.ndarray, " rendered"]]:
    """Return the rows that cover at least one block, sorted by depth and then by row, and sorted by row alone."""
    keys = _compute_depth_keys(footprints)
    return np.sort(keys) & 0xFFFFFFFF, keys & 0xFFFFFFFF


@jit_kernel
def _compute_depth_keys(footprints: Float[np.ndarray, "n 16"]) -> Int[np.ndarray, " rendered"]:
    bit_patterns = footprints.view(np.int32)  # Positive floats have the same order as their bit patterns.
    keys = np.empty(len(footprints), np.int64)
    count = 0
    for row in range(len(footprints)):
        keys[count] = np.int64(bit_patterns[row, layout.DEPTH]) << 32 | row
        count += footprints[row, layout.RIGHT] > footprints[row, layout.LEFT]
    return keys[:count]


@jit_inline
def _create_bit_mask(first: int, end: int, stride: int) -> np.uint64:
    """Return a mask of bits `first * stride` to `end * stride`, with `first` and `end` clamped to a tile."""
    first, end = max(first, 0), min(end, BLOCKS_PER_SIDE)
    return ~np.uint64(0) >> np.uint64(BLOCKS_PER_TILE - stride * (end - first)) << np.uint64(stride * first)


@jit_kernel
def intersect_tiles(
    footprints: Float[np.ndarray, "n 16"],
    order: Int[np.ndarray, " rendered"],
    tile_column_count: int,
    tile_row_count: int,
) -> TileIntersections:
    """List the footprints that intersect each tile, in the order of the rows in `order`."""
    boxes = np.empty((len(order), 4), np.int32)
    for index in range(len(order)):
        prefetch_row(footprints, order, index)
        for edge in range(4):
            boxes[index, edge] = footprints[order[index], layout.LEFT + edge]
    starts = np.zeros(tile_column_count * tile_row_count + 2, np.int64)
    for index in range(len(order)):
        left, right, top, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        for y in range(top // BLOCKS_PER_SIDE, (bottom - 1) // BLOCKS_PER_SIDE + 1):
            for x in range(left // BLOCKS_PER_SIDE, (right - 1) // BLOCKS_PER_SIDE + 1):
                starts[y * tile_column_count + x + 2] += 1
    for tile in range(tile_column_count * tile_row_count):
        starts[tile + 2] += starts[tile + 1]
    rows, blocks = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint64)
    for index in range(len(order)):
        left, right, top, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        for y in range(top // BLOCKS_PER_SIDE, (bottom - 1) // BLOCKS_PER_SIDE + 1):
            row_mask = _create_bit_mask(
                top - y * BLOCKS_PER_SIDE, bottom - y * BLOCKS_PER_SIDE, BLOCKS_PER_SIDE
            ) & np.uint64(0x0101010101010101)
            for x in range(left // BLOCKS_PER_SIDE, (right - 1) // BLOCKS_PER_SIDE + 1):
                intersection = starts[y * tile_column_count + x + 1]
                starts[y * tile_column_count + x + 1] += 1
                rows[intersection], blocks[intersection] = (
                    order[index],
                    row_mask * _create_bit_mask(left - x * BLOCKS_PER_SIDE, right - x * BLOCKS_PER_SIDE, 1),
                )
    return TileIntersections(starts[:-1], rows, blocks)


@jit_kernel
def accumulate_gradients(
    intersections: TileIntersections,
    d_intersections: Float[np.ndarray, "intersections 16"],
    d_footprints: Float[np.ndarray, "n 16"],
) -> Bool[np.ndarray, " n"]:
    """Sum `d_intersections` into `d_footprints` in a deterministic order, and return the mask of updated rows."""
    is_visible = np.zeros(len(d_footprints), np.bool_)
    for intersection in range(len(intersections.rows)):
        prefetch_row(d_footprints, intersections.rows, intersection)
        if intersections.blocks[intersection]:
            row = intersections.rows[intersection]
            store(d_footprints, row, load(d_footprints, row) + load(d_intersections, intersection))
            is_visible[row] = True
    return is_visible
