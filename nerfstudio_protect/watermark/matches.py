"""The result of a search, common to all schemes and layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.keys import Key, format_payload

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, UInt8

Layer = Literal["native", "radiance", "render"]


@dataclass(frozen=True, eq=False)
class Match:
    """A detected watermark of one key and payload. All parts of the suspect that contain it form one match."""

    key: Key | None
    """None if the watermark was detected with a claim's seed."""
    payload: int
    log10_p: float
    """Upper bound on the false-positive probability, corrected for every key, payload and region tested."""
    rows: Integer[np.ndarray, " marked"]
    """Indices of the marked Gaussians, in ascending order."""
    bounds: Float[np.ndarray, "2 3"]
    """Minimum and maximum corner of the bounding box of their means."""
    exact: bool
    """Whether `rows` was segmented per Gaussian. If False, `rows` is a region that contains the watermark."""
    bits: int = 64
    """Length of the payload."""
    bit_accuracy: float | None = None
    """Learned scheme only: the fraction of payload bits that the marked patches decode correctly."""
    image: UInt8[np.ndarray, "height width 3"] | None = None
    """Learned scheme only: the decoded image, if the message is an image."""
    layer: Layer = "native"
    format_version: int | None = None
    """Format of the detected bits, 1 or 2. None if they are identical in both formats."""

    @property
    def payload_hex(self) -> str:
        """`payload` as hexadecimal digits."""
        return format_payload(self.payload, self.bits)


def compute_bounds(splats: Splats, rows: Integer[np.ndarray, " rows"]) -> Float[np.ndarray, "2 3"]:
    """Return the minimum and maximum corner of the means at `rows`.

    If `rows` is less than half of `splats`, distant outliers are excluded, since segmentation includes some host rows.
    """
    means = splats.means[rows]
    if 2 * len(rows) < len(splats):
        low, high = np.quantile(means, [0.03, 0.97], axis=0, method="nearest").astype(np.float64)
        means = np.where((means >= low - 0.4 * (high - low)) & (means <= high + 0.4 * (high - low)), means, low)
    return np.array([[column.min() for column in means.T], [column.max() for column in means.T]])
