"""Evaluation of spherical harmonics (SH) to footprint colors, and its backward pass.

For a unit direction, the basis functions of degree l and order ±m are a polynomial in z times the real and the
imaginary part of (x + iy) ** m. They are stored at index l² + l ± m.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.polynomial import Legendre, Polynomial

from nerfstudio_protect.splats.raster import projected_layout as layout
from nerfstudio_protect.splats.raster.simd import (
    LANE_COUNT,
    Lanes,
    broadcast,
    jit_inline,
    load_row_indices,
    sqrt,
    where,
)
from nerfstudio_protect.splats.raster.vectors import COLUMN_0, Vector, combine_linear, dot, gather3, scatter3
from nerfstudio_protect.splats.scene import SH_C0
from nerfstudio_protect.utils.jit import jit_kernel

MAX_SH_DEGREE = 4
MAX_COLOR = 1e6
"""Upper clamp that stops an infinite coefficient from producing NaN pixels."""

ColorArrays = tuple[Float[np.ndarray, "n 3"], Float[np.ndarray, "n 3"], Float[np.ndarray, "n coefficients*3"]]
"""Means, SH DC coefficients and higher SH coefficients."""


def _build_polynomial_table() -> Float[np.ndarray, "degree order power"]:
    table = np.zeros((MAX_SH_DEGREE + 1,) * 3, np.float32)
    for band in range(MAX_SH_DEGREE + 1):
        for order in range(band + 1):
            weight = (2 * band + 1) / (4 * math.pi) / math.perm(band + order, 2 * order) * (2 if order else 1)
            coefficients = Legendre.basis(band).convert(kind=Polynomial).deriv(order).coef
            table[band, order, : len(coefficients)] = (-1) ** order * math.sqrt(weight) * coefficients
    return table


_POLYNOMIALS = _build_polynomial_table()


@jit_inline
def _evaluate_polynomial(band: int, order: int, z: Lanes) -> tuple[Lanes, Lanes]:
    """Return the value and the derivative at `z` of the polynomial for `band` and `order`."""
    value, derivative = broadcast(0.0), broadcast(0.0)
    for power in range(band - order, -1, -1):
        value, derivative = value * z + _POLYNOMIALS[band, order, power], derivative * z + value
    return value, derivative


@jit_inline
def _compute_view_direction(
    means: Float[np.ndarray, "n 3"], rows: Any, camera_position: Float[np.ndarray, " 3"]
) -> tuple[Vector, Lanes]:
    """Return the unit vector from `camera_position` to each mean, and the inverse distance."""
    mean = gather3(means, rows, COLUMN_0)
    x, y, z = mean[0] - camera_position[0], mean[1] - camera_position[1], mean[2] - camera_position[2]
    inverse_distance = 1.0 / sqrt(x * x + y * y + z * z)
    return (x * inverse_distance, y * inverse_distance, z * inverse_distance), inverse_distance


@jit_inline
def _clamp_color(value: Lanes) -> Lanes:
    return where(value > 0.0, where(value < MAX_COLOR, value, MAX_COLOR), 0.0)


@jit_kernel
def evaluate_sh(
    rows: Int[np.ndarray, " rows"],
    colors: ColorArrays,
    camera_position: Float[np.ndarray, " 3"],
    degree: int,
    footprints: Float[np.ndarray, "n 16"],
) -> None:
    """Fill the color columns of `footprints` at `rows`, using SH bands up to `degree`."""
    means, sh_dc, sh_rest = colors
    for start in range(0, len(rows), LANE_COUNT):
        lane_rows = load_row_indices(rows, start)
        (x, y, z), _ = _compute_view_direction(means, lane_rows, camera_position)
        dc_coefficients = gather3(sh_dc, lane_rows, COLUMN_0)
        color = 0.5 + SH_C0 * dc_coefficients[0], 0.5 + SH_C0 * dc_coefficients[1], 0.5 + SH_C0 * dc_coefficients[2]
        real, imaginary = broadcast(1.0), broadcast(0.0)
        for order in range(degree + 1):
            for band in range(max(order, 1), degree + 1):
                value, _ = _evaluate_polynomial(band, order, z)
                for sign in range(1, -2 if order else 0, -2):
                    coefficients = gather3(sh_rest, lane_rows, 3 * (band * band + band + sign * order - 1))
                    color = combine_linear(1.0, color, value * (real if sign > 0 else imaginary), coefficients)
            real, imaginary = real * x - imaginary * y, real * y + imaginary * x
        color = _clamp_color(color[0]), _clamp_color(color[1]), _clamp_color(color[2])
        scatter3(footprints, lane_rows, layout.COLOR, color)


@jit_kernel
def evaluate_sh_backward(
    rows: Int[np.ndarray, " rows"],
    colors: ColorArrays,
    camera_position: Float[np.ndarray, " 3"],
    degree: int,
    footprints: Float[np.ndarray, "n 16"],
    d_footprints: Float[np.ndarray, "n 16"],
    d_colors: ColorArrays,
) -> None:
    """Fill `rows` of `d_colors`."""
    means, _, sh_rest = colors
    d_means, d_sh_dc, d_sh_rest = d_colors
    for start in range(0, len(rows), LANE_COUNT):
        lane_rows = load_row_indices(rows, start)
        direction, inverse_distance = _compute_view_direction(means, lane_rows, camera_position)
        x, y, z = direction
        color, d_color = gather3(footprints, lane_rows, layout.COLOR), gather3(d_footprints, lane_rows, layout.COLOR)
        d_color = (
            where(color[0] > 0.0, d_color[0], 0.0),
            where(color[1] > 0.0, d_color[1], 0.0),
            where(color[2] > 0.0, d_color[2], 0.0),
        )
        scatter3(d_sh_dc, lane_rows, COLUMN_0, (SH_C0 * d_color[0], SH_C0 * d_color[1], SH_C0 * d_color[2]))
        zero = broadcast(0.0)
        d_direction = zero, zero, zero
        real, imaginary, real_derivative, imaginary_derivative = broadcast(1.0), zero, zero, zero
        for order in range(degree + 1):
            for band in range(max(order, 1), degree + 1):
                value, derivative = _evaluate_polynomial(band, order, z)
                for sign in range(1, -2 if order else 0, -2):
                    if sign > 0:
                        basis, basis_gradient = (
                            value * real,
                            (value * real_derivative, zero - value * imaginary_derivative, derivative * real),
                        )
                    else:
                        basis, basis_gradient = (
                            value * imaginary,
                            (value * imaginary_derivative, value * real_derivative, derivative * imaginary),
                        )
                    column = 3 * (band * band + band + sign * order - 1)
                    d_direction = combine_linear(
                        1.0, d_direction, dot(d_color, gather3(sh_rest, lane_rows, column)), basis_gradient
                    )
                    scatter3(d_sh_rest, lane_rows, column, (basis * d_color[0], basis * d_color[1], basis * d_color[2]))
            real_derivative, imaginary_derivative = (order + 1) * real, (order + 1) * imaginary
            real, imaginary = real * x - imaginary * y, real * y + imaginary * x
        scatter3(
            d_means,
            lane_rows,
            COLUMN_0,
            combine_linear(
                inverse_distance, d_direction, zero - inverse_distance * dot(d_direction, direction), direction
            ),
        )
