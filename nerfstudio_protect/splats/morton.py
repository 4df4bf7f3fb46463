"""Morton (Z-order) sorting, which makes spatial neighbors mostly adjacent rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Integer

_BITS_PER_AXIS = 16
_INTERLEAVE_TABLE = sum(
    (np.arange(1 << _BITS_PER_AXIS, dtype=np.int64) >> bit & 1) << 3 * bit for bit in range(_BITS_PER_AXIS)
)


def compute_morton_order(means: Float[np.ndarray, "n 3"]) -> Integer[np.ndarray, " n"]:
    """Sort rows along a Morton curve.

    Coordinates are compressed with arcsinh around their median, so that outliers do not reduce the resolution.

    Args:
        means: Positions, which may contain NaN.

    Returns:
        The row indices in Morton order.
    """
    codes = np.zeros(len(means), np.int64)
    if not len(means):
        return codes
    sample = np.nan_to_num(means[:: 1 + len(means) // 4096].astype(np.float64))
    center = np.median(sample, axis=0)
    with np.errstate(all="ignore"):
        radius = np.median(np.abs(sample - center).max(axis=1)) or 1.0
        for axis in range(3):
            offsets = (means[:, axis] - center[axis].astype(means.dtype)).astype(np.float32) / np.float32(radius)
            levels = (np.arcsinh(offsets) / 16 + 0.5) * (1 << _BITS_PER_AXIS)
            codes |= np.take(_INTERLEAVE_TABLE, levels.astype(np.int32), mode="clip") << axis
    return np.argsort(codes)
