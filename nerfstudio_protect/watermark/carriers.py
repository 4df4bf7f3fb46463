"""The six values of a Gaussian that carry the watermark. They are invariant to similarity transforms and reordering."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.chunks import iter_chunks
from nerfstudio_protect.splats.scene import Splats

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

type Carriers = Float[np.ndarray, "6 n"]
"""log(longest axis / middle axis), log(middle axis / shortest axis), opacity, and the three SH DC coefficients."""

LOG_RATIO_MAX_MID, LOG_RATIO_MID_MIN, OPACITY = 0, 1, 2
SHAPE, COLOR = slice(0, 2), slice(3, 6)

DISC_LOG_RATIO = 8.0
"""Upper limit of the LOG_RATIO_MID_MIN carrier. A Gaussian that reaches it is treated as a 2DGS disc."""
MAX_CARRIER_MAGNITUDE = 50.0
"""All carriers are clipped to this magnitude, which is far outside the range of visible Gaussians."""


def sort_log_scales(splats: Splats) -> Float[np.ndarray, "3 n"]:
    """Return the three log-scales of each Gaussian in descending order."""
    x, y, z = splats.log_scales_3d.T
    low, high = np.minimum(x, y), np.maximum(x, y)
    return np.stack([np.maximum(high, z), np.clip(z, low, high), np.minimum(low, z)])


def read_carriers(splats: Splats) -> Carriers:
    """Return the float32 carriers of `splats`. The result is undefined for rows outside `get_finite_mask`."""
    carriers = np.empty((6, len(splats)), np.float32)
    for rows in iter_chunks(len(splats)):
        chunk = splats.take(rows)
        longest, middle, shortest = sort_log_scales(chunk)
        with np.errstate(over="ignore"):
            carriers[:, rows] = longest - middle, middle - shortest, chunk.opacities, *chunk.sh_dc.T
    np.minimum(carriers[LOG_RATIO_MID_MIN], DISC_LOG_RATIO, out=carriers[LOG_RATIO_MID_MIN])
    return np.clip(carriers, -MAX_CARRIER_MAGNITUDE, MAX_CARRIER_MAGNITUDE, out=carriers)


def is_disc(carriers: Carriers) -> Bool[np.ndarray, " n"]:
    """Return the mask of Gaussians whose LOG_RATIO_MID_MIN carrier is saturated, and so stores no information."""
    return carriers[LOG_RATIO_MID_MIN] >= DISC_LOG_RATIO
