"""Input types and numerical constants that all rasterizer backends share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

LOW_PASS_VARIANCE = 0.3
"""Variance added to every footprint, in square pixels."""
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4
"""Blending of a pixel stops at the first Gaussian that would reduce its transmittance below this."""
GSPLAT_TILE_SIZE = 16
"""gsplat truncates a footprint to the tiles of this size that its 3-sigma bounding square intersects."""


@dataclass(frozen=True)
class Gaussians[Array: Any]:
    """The six float32 numpy arrays or torch tensors of a scene, or their gradients, shaped as in `Splats`."""

    means: Array
    log_scales: Array
    quats: Array
    opacity_logits: Array
    sh_dc: Array
    sh_rest: Array

    def __iter__(self) -> Iterator[Array]:
        return iter(vars(self).values())

    def map[Other: Any](self, function: Callable[[Array], Other]) -> Gaussians[Other]:
        """Apply `function` to each of the six arrays."""
        return Gaussians(*(function(array) for array in self))

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.sh_rest.shape[1] + 1) - 1


class Intrinsics(NamedTuple):
    """Pinhole camera intrinsics, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int
    near: float = 0.01
    """Depth of the near clipping plane."""
