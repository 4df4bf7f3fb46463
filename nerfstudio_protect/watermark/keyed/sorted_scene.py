"""The carriers of a scene in Morton order, which all keys' searches share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nerfstudio_protect.splats.morton import compute_morton_order
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.watermark.carriers import Carriers, read_carriers

if TYPE_CHECKING:
    from jaxtyping import Float, Integer


@dataclass(frozen=True, eq=False)
class SortedScene:
    """A permutation of the finite rows of `splats`."""

    splats: Splats
    source_rows: Integer[np.ndarray, " n"]
    """The row of `splats` at each index."""
    carriers: Carriers

    @classmethod
    def from_splats(cls, splats: Splats) -> SortedScene:
        """Return the finite rows of `splats` in Morton order."""
        source_rows = sort_finite_rows(splats)
        with np.errstate(invalid="ignore"):
            return cls(splats, source_rows, np.take(read_carriers(splats), source_rows, axis=1))

    def __len__(self) -> int:
        return len(self.source_rows)

    @property
    def means(self) -> Float[np.ndarray, "n 3"]:
        """The mean of the Gaussian at each index."""
        return self.splats.means[self.source_rows]

    def take(self, indices: Integer[np.ndarray, " count"]) -> SortedScene:
        """Return the Gaussians at `indices`, in that order."""
        return SortedScene(self.splats, self.source_rows[indices], np.take(self.carriers, indices, axis=1))


def sort_finite_rows(splats: Splats) -> Integer[np.ndarray, " n"]:
    """Return the indices of the finite rows of `splats`, in Morton order."""
    rows = np.flatnonzero(splats.get_finite_mask())
    return rows[compute_morton_order(splats.means if len(rows) == len(splats) else splats.means[rows])]
