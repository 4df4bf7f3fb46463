"""Evaluation of any model's field at points instead of along rays."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from jaxtyping import Float
from nerfstudio.cameras.rays import Frustums, RaySamples
from nerfstudio.fields.sdf_field import SDFField
from nerfstudio.models.base_model import Model
from torch import Tensor

from nerfstudio_protect.aegis.fields.field_wrapper import find_output_field, get_color_and_density
from nerfstudio_protect.aegis.rays import get_rays_per_chunk
from nerfstudio_protect.aegis.voxels.grid import Grid, VoxelGrid, density_to_alpha
from nerfstudio_protect.utils.progress import track_progress

AXIS_DIRECTIONS = torch.cat([torch.eye(3), -torch.eye(3)])
"""The mean over these six directions equals the mean over the sphere, for spherical harmonics up to degree 3."""
POINTS_PER_RAY = 8
"""Ratio of the chunk size for points to that for rays."""


class FieldSampler:
    """Evaluates a model's output field through its `forward`, which includes any perturbation."""

    def __init__(self, model: Model, create_context: Callable[[], AbstractContextManager] = nullcontext) -> None:
        """Each evaluation runs inside a context manager from `create_context`."""
        self.field, self.create_context = find_output_field(model), create_context

    def __call__(
        self, points: Float[Tensor, "n 3"], length: float, directions: Float[Tensor, "d 3"] = AXIS_DIRECTIONS
    ) -> Float[Tensor, "n 4"]:
        """Evaluate the field.

        Args:
            points: Positions in scene coordinates.
            length: Interval length of each sample, for fields that integrate over it.
            directions: View directions to average over.

        Returns:
            RGB and density at each point.
        """
        origins = points[:, None].expand(-1, len(directions), -1)
        ones = torch.ones_like(origins[..., :1])
        half_length = ones * (length / 2)
        frustums = Frustums(origins, directions.to(points).expand_as(origins), -half_length, half_length, ones * 1e-6)
        samples = RaySamples(frustums, camera_indices=ones.long() - 1, deltas=2 * half_length, times=ones - 1)
        options = {"return_alphas": True} if isinstance(self.field, SDFField) else {}
        with self.create_context():
            outputs = self.field.forward(samples, **options)
        return torch.cat(get_color_and_density(outputs, samples), dim=-1).float().mean(dim=1)

    @torch.no_grad()
    def sample_grid(
        self, voxel_grid: VoxelGrid, directions: Float[Tensor, "d 3"] = AXIS_DIRECTIONS
    ) -> Float[Tensor, "x y z 4"]:
        """Return RGB and density at every voxel, on the CPU. Chunking keeps peak memory near the result's size."""
        values = torch.empty(*voxel_grid.shape, 4)
        chunk_size = POINTS_PER_RAY * get_rays_per_chunk(voxel_grid.origin.device)
        slab_size = max(1, chunk_size // math.prod(voxel_grid.shape[1:]))
        for start in track_progress(range(0, len(values), slab_size), "Sampling voxels"):
            slab = slice(start, start + slab_size)
            chunks = voxel_grid.get_points(slab).view(-1, 3).split(chunk_size // len(directions))
            slab_values = torch.cat([self(chunk, voxel_grid.voxel_size, directions) for chunk in chunks])
            values[slab].view(-1, 4).copy_(slab_values)
        return values.nan_to_num_(0)


def to_detector_input(values: Float[Tensor, "x y z 4"]) -> Grid:
    """Convert channels-last RGB and density to channels-first RGB and alpha."""
    return torch.cat([values[..., :3], density_to_alpha(values[..., 3:])], dim=-1).permute(3, 0, 1, 2)
