"""Voxel coordinates, and the conversion between density and the alpha channel that detectors receive.

A box is its minimum corner followed by its maximum corner. Grids are indexed by x, y and z, in that order.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.errors import InvalidArgumentError

Boxes = Float[Tensor, "boxes 6"]
Grid = Float[Tensor, "4 x y z"]
"""Red, green, blue and alpha in [0, 1], as NeRF-RPN's loader passes them to its network."""

MIN_RESOLUTION, MAX_RESOLUTION = 8, 512
ALPHA_LENGTH = 0.01
"""Path length over which density is integrated to give a voxel's alpha, independent of the voxel size."""


def density_to_alpha(density: Tensor) -> Tensor:
    """Return the opacity of a path of `ALPHA_LENGTH` through `density`."""
    return -torch.expm1(-ALPHA_LENGTH * density)


def alpha_to_density(alpha: Tensor) -> Tensor:
    """Invert `density_to_alpha`. The result is finite for an `alpha` of 1."""
    return torch.log1p(-alpha.clamp(max=1 - 1e-6)) / -ALPHA_LENGTH


@dataclass(frozen=True)
class VoxelGrid:
    """An axis-aligned grid of cubic voxels, each sampled at its center."""

    origin: Float[Tensor, "3"]
    """Minimum corner."""
    voxel_size: float
    shape: tuple[int, ...]

    @staticmethod
    def from_box(box: Float[Tensor, "2 3"], resolution: int, offset: Float[Tensor, "3"] | float = 0.0) -> "VoxelGrid":
        """Create a grid that covers `box`.

        Args:
            box: Minimum and maximum corner.
            resolution: Number of voxels along the longest side of `box`.
            offset: Translation along each axis, in voxels.

        Raises:
            InvalidArgumentError: `resolution` is out of range, or `box` has no volume.
        """
        if not MIN_RESOLUTION <= resolution <= MAX_RESOLUTION:
            raise InvalidArgumentError(
                f"resolution must be between {MIN_RESOLUTION} and {MAX_RESOLUTION}, got {resolution}"
            )
        extents = box[1] - box[0]
        if not (extents.isfinite() & (extents > 0)).all():
            raise InvalidArgumentError(
                f"box must be a minimum corner followed by a greater maximum corner, got {box.flatten().tolist()}"
            )
        voxel_size = float(extents.max()) / resolution
        shape = (extents / voxel_size).round().clamp(min=1)
        return VoxelGrid(box.mean(dim=0) + voxel_size * (offset - shape / 2), voxel_size, tuple(shape.int().tolist()))

    @property
    def box(self) -> Float[Tensor, "2 3"]:
        return torch.stack([self.origin, self.origin + self.voxel_size * self.origin.new_tensor(self.shape)])

    def get_axis_coordinates(self) -> list[Float[Tensor, " voxels"]]:
        """Return the coordinates of the voxel centers along each axis."""
        centers = (torch.arange(count, device=self.origin.device) + 0.5 for count in self.shape)
        return [start + self.voxel_size * center for start, center in zip(self.origin, centers, strict=True)]

    def get_points(self, x_slice: slice = slice(None)) -> Float[Tensor, "x y z 3"]:
        """Return the centers of the voxels in `x_slice`."""
        xs, ys, zs = self.get_axis_coordinates()
        return torch.stack(torch.meshgrid(xs[x_slice], ys, zs, indexing="ij"), dim=-1)

    def to_voxels(self, boxes: Boxes) -> Boxes:
        """Convert `boxes` from scene coordinates to voxel coordinates."""
        return (boxes - self.origin.repeat(2)) / self.voxel_size

    def to_scene(self, boxes: Boxes) -> Boxes:
        """Convert `boxes` from voxel coordinates to scene coordinates."""
        return boxes * self.voxel_size + self.origin.repeat(2)
