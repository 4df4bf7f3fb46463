"""Projection of Gaussians to footprints, and its backward pass, 16 Gaussians at a time.

With J the Jacobian of the pinhole projection, W the camera rotation, and R and S a Gaussian's rotation and scales, the
footprint's covariance is A Aᵀ + LOW_PASS_VARIANCE, where A = J W R S.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.simd import (
    LANE_COUNT,
    Lanes,
    ceil,
    clip,
    exp,
    floor,
    gather,
    get_lane_indices,
    jit_inline,
    load,
    load_row_indices,
    scatter,
    sqrt,
    store,
    sum_lanes,
    where,
)
from nerfstudio_protect.splats.raster.types import GSPLAT_TILE_SIZE, LOW_PASS_VARIANCE, MIN_ALPHA, Intrinsics
from nerfstudio_protect.splats.raster.vectors import (
    COLUMN_0,
    COLUMN_1,
    Matrix,
    Vector,
    apply_matrix,
    combine_linear,
    cross,
    dot,
    gather3,
    multiply,
    scatter3,
    transpose,
)
from nerfstudio_protect.utils.jit import jit_kernel

GeometryArrays = tuple[
    Float[np.ndarray, "n 3"], Float[np.ndarray, "n 3"], Float[np.ndarray, "n 4"], Float[np.ndarray, "n 1"]
]
"""Means, log-scales, quaternions and opacity logits."""


class _Projection(NamedTuple):
    view_rotation: Matrix
    """W."""
    mean: Vector
    point: Vector
    """The mean in the camera's frame."""
    clamped_xy: tuple[Lanes, Lanes]
    """x / z and y / z, clamped to 1.3 times the field of view so that J stays bounded."""
    quat: tuple[Lanes, Vector]
    quat_norm: Lanes
    rotation: Matrix
    scales: Vector
    view_jacobian: tuple[Vector, Vector]
    """J W."""
    covariance_factor: tuple[Vector, Vector]
    """A."""
    covariance: Vector
    determinant: Lanes
    opacity: Lanes
    compensation: Lanes
    """The factor on opacity that compensates for LOW_PASS_VARIANCE when antialiasing, else 1."""


@jit_inline
def _compute_projection(
    geometry: GeometryArrays, rows: Any, pose: Float[np.ndarray, "4 4"], intrinsics: Intrinsics, antialiased: bool
) -> _Projection:
    means, log_scales, quats, opacity_logits = geometry
    view = (
        (pose[0, 0], pose[0, 1], pose[0, 2]),
        (pose[1, 0], pose[1, 1], pose[1, 2]),
        (pose[2, 0], pose[2, 1], pose[2, 2]),
    )
    mean = gather3(means, rows, COLUMN_0)
    rotated_mean = apply_matrix(view, mean)
    point = rotated_mean[0] + pose[0, 3], rotated_mean[1] + pose[1, 3], rotated_mean[2] + pose[2, 3]

    w, v = gather(quats, rows, 0), gather3(quats, rows, COLUMN_1)
    quat_norm = sqrt(w * w + dot(v, v))
    inverse_norm = 1.0 / quat_norm
    w, x, y, z = w * inverse_norm, v[0] * inverse_norm, v[1] * inverse_norm, v[2] * inverse_norm
    rotation = (
        (1.0 - 2.0 * (y * y + z * z), 2.0 * (x * y - w * z), 2.0 * (x * z + w * y)),
        (2.0 * (x * y + w * z), 1.0 - 2.0 * (x * x + z * z), 2.0 * (y * z - w * x)),
        (2.0 * (x * z - w * y), 2.0 * (y * z + w * x), 1.0 - 2.0 * (x * x + y * y)),
    )
    log_scale = gather3(log_scales, rows, COLUMN_0)
    scales = exp(log_scale[0]), exp(log_scale[1]), exp(log_scale[2])

    inverse_depth = 1.0 / point[2]
    normalized_x = clip(
        point[0] * inverse_depth,
        (-0.15 * intrinsics.width - intrinsics.cx) / intrinsics.fx,
        (1.15 * intrinsics.width - intrinsics.cx) / intrinsics.fx,
    )
    normalized_y = clip(
        point[1] * inverse_depth,
        (-0.15 * intrinsics.height - intrinsics.cy) / intrinsics.fy,
        (1.15 * intrinsics.height - intrinsics.cy) / intrinsics.fy,
    )
    view_jacobian = (
        combine_linear(intrinsics.fx * inverse_depth, view[0], -intrinsics.fx * inverse_depth * normalized_x, view[2]),
        combine_linear(intrinsics.fy * inverse_depth, view[1], -intrinsics.fy * inverse_depth * normalized_y, view[2]),
    )
    axes = transpose(rotation)
    a = multiply(apply_matrix(axes, view_jacobian[0]), scales), multiply(apply_matrix(axes, view_jacobian[1]), scales)
    xx, xy, yy = dot(a[0], a[0]), dot(a[0], a[1]), dot(a[1], a[1])
    # xx * yy - xy * xy suffers cancellation for elongated Gaussians; the cross product does not.
    normal = cross(a[0], a[1])
    unfiltered_determinant = dot(normal, normal)
    determinant = unfiltered_determinant + LOW_PASS_VARIANCE * (xx + yy + LOW_PASS_VARIANCE)
    opacity = 1.0 / (1.0 + exp(0.0 - gather(opacity_logits, rows, 0)))
    compensation = sqrt(unfiltered_determinant / determinant) if antialiased else 1.0 + 0.0 * opacity
    covariance = xx + LOW_PASS_VARIANCE, xy, yy + LOW_PASS_VARIANCE
    quat, clamped_xy = (w, (x, y, z)), (normalized_x, normalized_y)
    return _Projection(
        view,
        mean,
        point,
        clamped_xy,
        quat,
        quat_norm,
        rotation,
        scales,
        view_jacobian,
        a,
        covariance,
        determinant,
        opacity,
        compensation,
    )


@jit_inline
def _compute_block_range(center: Lanes, extent: Lanes, radius: Lanes, size: int) -> tuple[Lanes, Lanes]:
    """Return the half-open range of blocks within `extent` of `center` on one axis, clipped to gsplat's tiles."""
    low = clip(floor((center - radius) * (1 / GSPLAT_TILE_SIZE)) * GSPLAT_TILE_SIZE, 0.0, float(size))
    high = clip(ceil((center + radius) * (1 / GSPLAT_TILE_SIZE)) * GSPLAT_TILE_SIZE, 0.0, float(size))
    first, end = clip(ceil(center - extent - 0.5), low, high), clip(floor(center + extent + 0.5), low, high)
    return floor(first * (1 / layout.BLOCK_SIZE)), where(end > first, ceil(end * (1 / layout.BLOCK_SIZE)), 0.0)


@jit_kernel
def project_gaussians(
    rows: Int[np.ndarray, " rows"],
    geometry: GeometryArrays,
    pose: Float[np.ndarray, "4 4"],
    intrinsics: Intrinsics,
    antialiased: bool,
    footprints: Float[np.ndarray, "n 16"],
) -> None:
    """Fill all columns of `footprints` except the color. A Gaussian with NaN geometry gets radius 0."""
    for start in range(0, len(rows), LANE_COUNT):
        lane_rows = load_row_indices(rows, start)
        projection = _compute_projection(geometry, lane_rows, pose, intrinsics, antialiased)
        xx, xy, yy = projection.covariance
        x, y = (
            intrinsics.fx * projection.point[0] / projection.point[2] + intrinsics.cx,
            intrinsics.fy * projection.point[1] / projection.point[2] + intrinsics.cy,
        )
        opacity = projection.opacity * projection.compensation
        half_trace = 0.5 * (xx + yy)
        radius = ceil(
            3.0 * sqrt(half_trace + sqrt(clip(half_trace * half_trace - projection.determinant, 0.01, np.inf)))
        )
        in_view = (
            (projection.point[2] > intrinsics.near)
            & (projection.determinant < np.inf)
            & (radius < 2.0**31)
            & (opacity > -1.0)
        )
        in_view = (
            in_view
            & (x + radius > 0.0)
            & (x - radius < intrinsics.width)
            & (y + radius > 0.0)
            & (y - radius < intrinsics.height)
        )
        # 64 (r ** (1 / 64) - 1) is a tight upper bound on log r.
        max_squared_distance = 2.0 * 64.0 * (sqrt(sqrt(sqrt(sqrt(sqrt(sqrt(opacity * (1 / MIN_ALPHA))))))) - 1.0) + 1e-3
        left, right = _compute_block_range(x, sqrt(max_squared_distance * xx), radius, intrinsics.width)
        top, bottom = _compute_block_range(y, sqrt(max_squared_distance * yy), radius, intrinsics.height)

        inverse_determinant = 1.0 / projection.determinant
        scatter(footprints, lane_rows, layout.X, x)
        scatter(footprints, lane_rows, layout.Y, y)
        scatter3(
            footprints,
            lane_rows,
            layout.CONIC,
            (yy * inverse_determinant, (0.0 - xy) * inverse_determinant, xx * inverse_determinant),
        )
        scatter(footprints, lane_rows, layout.OPACITY, opacity)
        scatter(footprints, lane_rows, layout.DEPTH, projection.point[2])
        scatter(footprints, lane_rows, layout.RADIUS, where(in_view, radius, 0.0))
        scatter(footprints, lane_rows, layout.LEFT, left)
        scatter(footprints, lane_rows, layout.RIGHT, where(in_view & (bottom > top), right, 0.0))
        scatter(footprints, lane_rows, layout.TOP, top)
        scatter(footprints, lane_rows, layout.BOTTOM, bottom)


@jit_inline
def _compute_covariance_gradient(projection: _Projection, d_conic: Vector, d_compensation: Lanes) -> Vector:
    """Return the gradient of the 2D covariance as a symmetric matrix: xx, xy (which counts twice) and yy."""
    inverse_determinant = 1.0 / projection.determinant
    a, b, c = (
        projection.covariance[2] * inverse_determinant,
        (0.0 - projection.covariance[1]) * inverse_determinant,
        projection.covariance[0] * inverse_determinant,
    )
    d_a, d_b, d_c = d_conic
    d_square = 0.5 * d_compensation / (projection.compensation + 1e-6)
    one_minus_square = 1.0 - projection.compensation * projection.compensation
    return (
        d_square * (one_minus_square * a - LOW_PASS_VARIANCE * inverse_determinant)
        - (a * a * d_a + a * b * d_b + b * b * d_c),
        d_square * one_minus_square * b - (a * b * d_a + 0.5 * (a * c + b * b) * d_b + b * c * d_c),
        d_square * (one_minus_square * c - LOW_PASS_VARIANCE * inverse_determinant)
        - (b * b * d_a + b * c * d_b + c * c * d_c),
    )


@jit_kernel
def project_gaussians_backward(
    rows: Int[np.ndarray, " rows"],
    geometry: GeometryArrays,
    pose: Float[np.ndarray, "4 4"],
    intrinsics: Intrinsics,
    antialiased: bool,
    d_footprints: Float[np.ndarray, "n 16"],
    d_geometry: GeometryArrays,
) -> Float[np.ndarray, "1 16"]:
    """Fill `rows` of `d_geometry`, accumulating into the means' gradient, and return the gradient of `pose`."""
    d_means, d_log_scales, d_quats, d_logits = d_geometry
    d_pose = np.zeros((1, LANE_COUNT), np.float32)
    for start in range(0, len(rows), LANE_COUNT):
        lane_rows = load_row_indices(rows, start)
        projection = _compute_projection(geometry, lane_rows, pose, intrinsics, antialiased)
        d_opacity = gather(d_footprints, lane_rows, layout.OPACITY)
        scatter(
            d_logits,
            lane_rows,
            0,
            d_opacity * projection.compensation * projection.opacity * (1.0 - projection.opacity),
        )

        d_compensation = d_opacity * projection.opacity * (1.0 if antialiased else 0.0)
        d_xx, d_xy, d_yy = _compute_covariance_gradient(
            projection, gather3(d_footprints, lane_rows, layout.CONIC), d_compensation
        )
        d_a = (
            combine_linear(2.0 * d_xx, projection.covariance_factor[0], 2.0 * d_xy, projection.covariance_factor[1]),
            combine_linear(2.0 * d_xy, projection.covariance_factor[0], 2.0 * d_yy, projection.covariance_factor[1]),
        )
        scatter3(
            d_log_scales,
            lane_rows,
            COLUMN_0,
            combine_linear(
                1.0,
                multiply(d_a[0], projection.covariance_factor[0]),
                1.0,
                multiply(d_a[1], projection.covariance_factor[1]),
            ),
        )

        # A small rotation vector t changes the loss by t · d_rotation_vector.
        d_view_jacobian = (
            apply_matrix(projection.rotation, multiply(d_a[0], projection.scales)),
            apply_matrix(projection.rotation, multiply(d_a[1], projection.scales)),
        )
        d_rotation_vector = combine_linear(
            2.0 / projection.quat_norm,
            cross(d_view_jacobian[0], projection.view_jacobian[0]),
            2.0 / projection.quat_norm,
            cross(d_view_jacobian[1], projection.view_jacobian[1]),
        )
        scatter(d_quats, lane_rows, 0, 0.0 - dot(d_rotation_vector, projection.quat[1]))
        scatter3(
            d_quats,
            lane_rows,
            COLUMN_1,
            combine_linear(projection.quat[0], d_rotation_vector, 1.0, cross(d_rotation_vector, projection.quat[1])),
        )

        inverse_depth = 1.0 / projection.point[2]
        pixel_scale_x, pixel_scale_y = intrinsics.fx * inverse_depth, intrinsics.fy * inverse_depth
        normalized_x, normalized_y = projection.point[0] * inverse_depth, projection.point[1] * inverse_depth
        unclamped_scale_x = where(
            (normalized_x - projection.clamped_xy[0]) * (normalized_x - projection.clamped_xy[0]) < 1e-12,
            pixel_scale_x,
            0.0,
        )
        unclamped_scale_y = where(
            (normalized_y - projection.clamped_xy[1]) * (normalized_y - projection.clamped_xy[1]) < 1e-12,
            pixel_scale_y,
            0.0,
        )
        d_normalized_x = intrinsics.fx * gather(d_footprints, lane_rows, layout.X) - unclamped_scale_x * dot(
            d_view_jacobian[0], projection.view_rotation[2]
        )
        d_normalized_y = intrinsics.fy * gather(d_footprints, lane_rows, layout.Y) - unclamped_scale_y * dot(
            d_view_jacobian[1], projection.view_rotation[2]
        )
        d_log_inverse_depth = (
            d_normalized_x * normalized_x
            + d_normalized_y * normalized_y
            + dot(d_view_jacobian[0], projection.view_jacobian[0])
            + dot(d_view_jacobian[1], projection.view_jacobian[1])
        )
        d_point = (
            d_normalized_x * inverse_depth,
            d_normalized_y * inverse_depth,
            gather(d_footprints, lane_rows, layout.DEPTH) - d_log_inverse_depth * inverse_depth,
        )
        d_mean = combine_linear(
            1.0, gather3(d_means, lane_rows, COLUMN_0), 1.0, apply_matrix(transpose(projection.view_rotation), d_point)
        )
        scatter3(d_means, lane_rows, COLUMN_0, d_mean)

        valid_lanes = where(get_lane_indices() < len(rows) - start, 1.0, 0.0)
        d_point = multiply(d_point, (valid_lanes, valid_lanes, valid_lanes))
        d_view_z = combine_linear(
            pixel_scale_x * projection.clamped_xy[0],
            d_view_jacobian[0],
            pixel_scale_y * projection.clamped_xy[1],
            d_view_jacobian[1],
        )
        d_rows = (
            *combine_linear(d_point[0], projection.mean, valid_lanes * pixel_scale_x, d_view_jacobian[0]),
            d_point[0],
            *combine_linear(d_point[1], projection.mean, valid_lanes * pixel_scale_y, d_view_jacobian[1]),
            d_point[1],
            *combine_linear(d_point[2], projection.mean, 0.0 - valid_lanes, d_view_z),
            d_point[2],
        )
        store(d_pose, 0, load(d_pose, 0) + sum_lanes(d_rows))
    return d_pose
