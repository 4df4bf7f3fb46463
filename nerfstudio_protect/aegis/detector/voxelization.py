"""Simulation of the voxel grid of a NeRF of a room, without training one.

The simulated artifacts are noisy surfaces of uneven density, blur far from the cameras' focus, arbitrary density in
unobserved space, and arbitrary color in empty space.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.detector.synthetic_rooms import Room
from nerfstudio_protect.aegis.voxels.grid import Grid, VoxelGrid, density_to_alpha

Volume = Float[Tensor, "channels x y z"]


def voxelize_room(room: Room, voxel_grid: VoxelGrid, rng: Generator) -> Grid:
    """Return the detector input for `room` on `voxel_grid`, with random artifacts."""

    def sample_noise(*cell_sizes: int, channels: int = 1) -> Volume:
        """Return value noise of about unit variance, with one octave for each of the descending `cell_sizes`."""
        noise_sum = torch.zeros(channels, 1, 1, 1)
        for cell_size in cell_sizes:
            shape = [-(-length // cell_size) for length in voxel_grid.shape]
            noise_sum = _resize_volume(noise_sum, shape) + torch.from_numpy(
                rng.standard_normal((channels, *shape), np.float32)
            )
        return _resize_volume(noise_sum, voxel_grid.shape) * (1.5 / len(cell_sizes) ** 0.5)

    sums = _scatter_points(room, voxel_grid)
    occupancy = (sums[:1] > 0).float()
    centers = voxel_grid.get_points()
    is_outside = torch.from_numpy(room.is_outside(centers.view(-1, 3).numpy())).view(voxel_grid.shape)
    is_visible = _compute_visibility(occupancy[0] > 0, rng)
    unobserved_mask = (is_outside | ~is_visible).float()[None]
    occupancy = occupancy * (_apply_box_filter(is_visible[None].float(), 3) > 0)

    offsets = centers - torch.tensor(room.table_center, dtype=torch.float32)
    coarse_noise, medium_noise, fine_noise = sample_noise(32, 8), sample_noise(8, 4), sample_noise(4, 2, 1)
    uncertainty = torch.sigmoid(
        10 * (offsets.norm(dim=-1) - rng.uniform(0.45, 1.1)) + rng.uniform(0, 1.5) * coarse_noise
    )
    blurred_occupancy, severity = _apply_box_filter(occupancy, 3), rng.random()
    surface = torch.lerp(occupancy, 2 * blurred_occupancy, rng.uniform(0, 0.9))
    surface = torch.lerp(surface, rng.uniform(0, 3) * _apply_box_filter(blurred_occupancy, 7), uncertainty)
    log_density = (
        rng.uniform(4.8, 6.5)
        - 1.3 * severity
        + severity * (medium_noise + 0.6 * coarse_noise)
        + rng.uniform(0.3, 1.2) * fine_noise
    )
    clutter = (
        rng.uniform(0.3, 3) * sample_noise(16, 8) + rng.uniform(0, 1) * medium_noise + rng.uniform(0.3, 1) * fine_noise
    )
    clutter = torch.exp(rng.uniform(0, 4.5) + clutter)
    floaters = uncertainty.pow(3) * torch.sigmoid(15 * (rng.uniform(-0.1, 0.5) - offsets[..., 2])) * (severity > 0.3)
    density = surface.square() * log_density.exp() + clutter * _apply_box_filter(unobserved_mask, 3).pow(3).maximum(
        floaters
    )
    density += torch.exp(rng.uniform(-6, -1) + 1.5 * fine_noise)

    local_sums, regional_sums = _apply_box_filter(sums, 3), functional.avg_pool3d(sums, 8, 8)
    regional_sums = _apply_box_filter(regional_sums, 3) + 1e-3 * regional_sums.mean(dim=(1, 2, 3), keepdim=True)
    color_noise = sample_noise(16, 4, channels=3) / 2 + coarse_noise + fine_noise * rng.random()
    empty_color = _resize_volume(regional_sums[1:] / regional_sums[:1], voxel_grid.shape)
    empty_color = empty_color + rng.uniform(0.02, 0.2) * color_noise
    black_or_white = empty_color.new_tensor(rng.integers(2))
    empty_color = torch.lerp(
        empty_color, black_or_white, torch.sigmoid(4 * (coarse_noise + fine_noise - rng.uniform(0, 8)))
    )
    surface_color = local_sums[1:] / local_sums[:1].clamp(min=1e-6)
    color = torch.lerp(empty_color, surface_color, (3 * blurred_occupancy).clamp(max=rng.uniform(0.5, 1)))
    return torch.cat([color.clamp(0, 1), density_to_alpha(density)])


def _scatter_points(room: Room, voxel_grid: VoxelGrid) -> Volume:
    """Return the number of surface points in each voxel, followed by the sum of their colors."""
    indices = np.floor((room.surface.points - voxel_grid.origin.numpy()) / voxel_grid.voxel_size).astype(int)
    is_inside = ((indices >= 0) & (indices < voxel_grid.shape)).all(axis=1)
    values = torch.tensor(np.column_stack([np.ones(is_inside.sum()), room.surface.colors[is_inside]])).float()
    sums = torch.zeros(*voxel_grid.shape, 4)
    sums.index_put_(tuple(torch.from_numpy(indices[is_inside].T)), values, accumulate=True)
    return sums.permute(3, 0, 1, 2).contiguous()


def _compute_visibility(is_occupied: Bool[Tensor, "x y z"], rng: Generator) -> Bool[Tensor, "x y z"]:
    """Return the voxels that are visible from above along one of 3 to 8 random directions."""
    is_visible = torch.zeros_like(is_occupied)
    layers = _apply_box_filter(is_occupied[None].float(), 3)[0].permute(2, 0, 1) > 0.15
    for slope in rng.uniform(-1.2, 1.2, (rng.integers(3, 9), 2)):
        is_unoccluded = torch.ones_like(layers[0])
        for depth, shift in enumerate(np.diff(np.round(np.arange(len(layers) + 1)[:, None] * slope), axis=0)):
            is_visible[:, :, -1 - depth] |= is_unoccluded
            is_unoccluded = (is_unoccluded & ~layers[-1 - depth]).roll(shift.astype(int).tolist(), (0, 1))
    return _apply_box_filter(is_visible[None].float(), 3)[0] > 0.2


def _apply_box_filter(volume: Volume, width: int) -> Volume:
    """Return the mean over a zero-padded cube of `width` voxels per side, computed one axis at a time."""
    for axis in (1, 2, 3):
        padding = [0] * 6
        padding[6 - 2 * axis : 8 - 2 * axis] = [width // 2] * 2
        padded_volume = functional.pad(volume, padding)
        volume = torch.zeros_like(volume)
        for start in range(width):
            volume += padded_volume.narrow(axis, start, volume.shape[axis])
    return volume / width**3


def _resize_volume(volume: Volume, shape: Sequence[int]) -> Volume:
    return functional.interpolate(volume[None], tuple(shape), mode="trilinear")[0]
