"""The CPU rasterizer on numpy arrays: the forward and backward pass for one image."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from jaxtyping import Float, Int

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.blend import CHANNEL_COUNT, blend_tiles, blend_tiles_backward
from nerfstudio_protect.splats.raster.projection import GeometryArrays, project_gaussians, project_gaussians_backward
from nerfstudio_protect.splats.raster.simd import LANE_COUNT
from nerfstudio_protect.splats.raster.spherical_harmonics import (
    MAX_SH_DEGREE,
    ColorArrays,
    evaluate_sh,
    evaluate_sh_backward,
)
from nerfstudio_protect.splats.raster.tiles import TILE_SIZE, accumulate_gradients, intersect_tiles, sort_by_depth
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics

ROWS_PER_JOB = 8192


def _run_in_threads(kernel: Callable[..., Any], jobs: list[Int[np.ndarray, " items"]], *arguments: Any) -> list[Any]:
    """Run `kernel` on each of `jobs` in a thread pool. numba's own pool aborts when two threads enter it."""
    thread_count = min(len(jobs), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if thread_count <= 1:
        return [kernel(job, *arguments) for job in jobs]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda job: kernel(job, *arguments), jobs))


def _split_into_jobs(rows: Int[np.ndarray, " rows"]) -> list[Int[np.ndarray, " job"]]:
    return [rows[start : start + ROWS_PER_JOB] for start in range(0, len(rows), ROWS_PER_JOB)]


def _allocate_aligned(count: int, allocate: Callable[..., np.ndarray] = np.empty) -> Float[np.ndarray, "count 16"]:
    """Allocate a (`count`, 16) float32 array whose rows are aligned to cache lines."""
    buffer = allocate((count + 1) * LANE_COUNT, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % LANE_COUNT
    return buffer[start : start + count * LANE_COUNT].reshape(count, LANE_COUNT)


def _group_arrays(gaussians: Gaussians[np.ndarray]) -> tuple[GeometryArrays, ColorArrays]:
    means, log_scales, quats, logits, sh_dc, sh_rest = gaussians
    flat_sh_rest = sh_rest.reshape(len(means), 3 * sh_rest.shape[1])
    return (means, log_scales, quats, logits.reshape(len(means), 1)), (means, sh_dc, flat_sh_rest)


class Frame:
    """A rendered image and the state for its backward pass. Results do not depend on the thread count."""

    def __init__(
        self,
        gaussians: Gaussians[np.ndarray],
        world_to_camera: Float[np.ndarray, "4 4"],
        intrinsics: Intrinsics,
        sh_degree: int = MAX_SH_DEGREE,
        antialiased: bool = False,
    ) -> None:
        self._gaussians = gaussians.map(lambda array: np.require(array, np.float32, ["C", "A", "W", "E"]))
        count = len(gaussians.means)
        expected_shapes = [
            (count, 3),
            (count, 3),
            (count, 4),
            (count,),
            (count, 3),
            (count, gaussians.sh_rest.shape[1], 3),
        ]
        if (actual_shapes := [array.shape for array in gaussians]) != expected_shapes:
            raise ValueError(f"gaussians must have the array shapes {expected_shapes}, got {actual_shapes}")
        pose = np.array(world_to_camera, np.float32, order="C").reshape(4, 4)
        fx, fy, cx, cy, width, height, near = map(float, intrinsics)
        intrinsics = Intrinsics(fx, fy, cx, cy, int(width), int(height), near)
        self._projection_arguments = pose, intrinsics, bool(antialiased)
        self._shading_arguments = -pose[:3, :3].T @ pose[:3, 3], min(sh_degree, gaussians.sh_degree, MAX_SH_DEGREE)

        geometry, colors = _group_arrays(self._gaussians)
        self.footprints = _allocate_aligned(count)
        _run_in_threads(
            project_gaussians,
            _split_into_jobs(np.arange(count)),
            geometry,
            *self._projection_arguments,
            self.footprints,
        )
        order, rendered_rows = sort_by_depth(self.footprints)
        _run_in_threads(evaluate_sh, _split_into_jobs(rendered_rows), colors, *self._shading_arguments, self.footprints)
        tile_column_count, tile_row_count = (
            math.ceil(intrinsics.width / TILE_SIZE),
            math.ceil(intrinsics.height / TILE_SIZE),
        )
        self._intersections = intersect_tiles(self.footprints, order, tile_column_count, tile_row_count)
        # Round-robin assignment in order of load balances the jobs.
        tiles_by_load = np.argsort(-np.diff(self._intersections.starts))
        job_count = min(len(tiles_by_load), 2 * numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        self._tiles = [tiles_by_load[job::job_count].copy() for job in range(job_count)]
        self.image: Float[np.ndarray, "height width 5"] = np.empty(
            (intrinsics.height, intrinsics.width, CHANNEL_COUNT), np.float32
        )
        """Premultiplied red, green and blue, alpha, and premultiplied depth."""
        _run_in_threads(blend_tiles, self._tiles, self._intersections, self.footprints, self.image)

    def _blend_backward(
        self, d_image: Float[np.ndarray, "height width 5"]
    ) -> tuple[Float[np.ndarray, "n 16"], Int[np.ndarray, " visible"]]:
        d_image = np.require(d_image, np.float32, ["C", "A", "W"]).reshape(self.image.shape)
        d_intersections, d_footprints = (
            _allocate_aligned(len(self._intersections.rows)),
            _allocate_aligned(len(self.footprints), np.zeros),
        )
        _run_in_threads(
            blend_tiles_backward,
            self._tiles,
            self._intersections,
            self.footprints,
            self.image,
            d_image,
            d_intersections,
        )
        return d_footprints, np.flatnonzero(accumulate_gradients(self._intersections, d_intersections, d_footprints))

    def compute_coverage(self) -> Float[np.ndarray, " n"]:
        """Return the sum of each Gaussian's blending weights over all pixels."""
        return self._blend_backward(np.ones_like(self.image))[0][:, layout.COLOR]

    def compute_visibility(self) -> Float[np.ndarray, " n"]:
        """Return the fraction of each footprint that is inside the image and not occluded."""
        coverage = self.compute_coverage()
        visible_rows = np.flatnonzero(coverage)
        xx, xy, yy, opacity = self.footprints[visible_rows, layout.CONIC : layout.OPACITY + 1].T
        coverage[visible_rows] *= np.sqrt(np.maximum(xx * yy - xy * xy, 0)) / (2 * np.pi * opacity)
        return coverage.clip(max=1)

    def backward(
        self, d_image: Float[np.ndarray, "height width 5"]
    ) -> tuple[Gaussians[np.ndarray], Float[np.ndarray, "4 4"], Float[np.ndarray, "n 16"]]:
        """Return the gradients of the Gaussians, of `world_to_camera` and of the footprints, given `d_image`."""
        d_footprints, visible_rows = self._blend_backward(d_image)
        jobs = _split_into_jobs(visible_rows)
        gradients = self._gaussians.map(lambda array: np.zeros(array.shape, np.float32))
        (geometry, colors), (d_geometry, d_colors) = _group_arrays(self._gaussians), _group_arrays(gradients)
        _run_in_threads(
            evaluate_sh_backward, jobs, colors, *self._shading_arguments, self.footprints, d_footprints, d_colors
        )
        d_camera_position = -np.einsum("ij->j", gradients.means)
        partial_d_poses = _run_in_threads(
            project_gaussians_backward, jobs, geometry, *self._projection_arguments, d_footprints, d_geometry
        )
        d_pose = sum(partial_d_poses, np.zeros(LANE_COUNT, np.float32)).reshape(4, 4)
        pose = self._projection_arguments[0]
        d_pose[:3, :3] -= np.outer(pose[:3, 3], d_camera_position)
        d_pose[:3, 3] -= pose[:3, :3] @ d_camera_position
        return gradients, d_pose, d_footprints
