"""Column indices of a footprint, which occupies one cache line of 16 float32 values."""

import numpy as np

# Plain Python integers would make numba compile each helper once for every value.
X, Y, CONIC, OPACITY, COLOR, DEPTH, RADIUS, LEFT, RIGHT, TOP, BOTTOM = np.array([0, 1, 2, 5, 6, 9, 10, 11, 12, 13, 14])
"""CONIC (xx, xy, yy of the inverse covariance) and COLOR take three columns. RADIUS is 0 for a Gaussian out of view.
LEFT to BOTTOM are half-open ranges of blocks."""

ABS_GRADIENT = 10
"""A footprint's gradient has the same columns up to DEPTH, then the sums over pixels of |d/dx| and |d/dy|."""

BLOCK_SIZE = 4
"""Side length in pixels of a block, the square that fills one SIMD vector."""
