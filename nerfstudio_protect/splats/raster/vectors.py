"""3D vector operations for kernels. A vector is a tuple of SIMD vectors or scalars; a matrix is a tuple of rows."""

from typing import Any

import numpy as np
from jaxtyping import Float

from nerfstudio_protect.splats.raster.simd import Lanes, gather, jit_inline, scatter

Vector = tuple[Lanes, Lanes, Lanes]
Matrix = tuple[Vector, Vector, Vector]

COLUMN_0: Any = np.int64(0)
COLUMN_1: Any = np.int64(1)
"""numpy integers, because numba compiles a separate specialization for each Python integer literal."""


@jit_inline
def dot(u: Vector, v: Vector) -> Lanes:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@jit_inline
def cross(u: Vector, v: Vector) -> Vector:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@jit_inline
def multiply(u: Vector, v: Vector) -> Vector:
    return u[0] * v[0], u[1] * v[1], u[2] * v[2]


@jit_inline
def combine_linear(a: Lanes, u: Vector, b: Lanes, v: Vector) -> Vector:
    return a * u[0] + b * v[0], a * u[1] + b * v[1], a * u[2] + b * v[2]


@jit_inline
def apply_matrix(matrix: Matrix, v: Vector) -> Vector:
    return dot(matrix[0], v), dot(matrix[1], v), dot(matrix[2], v)


@jit_inline
def transpose(m: Matrix) -> Matrix:
    return (m[0][0], m[1][0], m[2][0]), (m[0][1], m[1][1], m[2][1]), (m[0][2], m[1][2], m[2][2])


@jit_inline
def gather3(table: Float[np.ndarray, "n columns"], rows: Any, column: int) -> Vector:
    return gather(table, rows, column), gather(table, rows, column + 1), gather(table, rows, column + 2)


@jit_inline
def scatter3(table: Float[np.ndarray, "n columns"], rows: Any, column: int, v: Vector) -> None:
    scatter(table, rows, column, v[0])
    scatter(table, rows, column + 1, v[1])
    scatter(table, rows, column + 2, v[2])
