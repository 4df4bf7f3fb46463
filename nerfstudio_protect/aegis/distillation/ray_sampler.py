"""Importance sampling of the training cameras' rays."""

from collections.abc import Iterator

import torch
from jaxtyping import Bool
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.distillation.weighted_sampler import WeightedSampler
from nerfstudio_protect.aegis.rays import (
    CPU_RAYS_PER_CHUNK,
    Renderer,
    downscale_camera,
    generate_camera_rays,
    get_evenly_spaced_indices,
    get_rays_per_chunk,
    render_rays,
)
from nerfstudio_protect.aegis.training.view_cache import MIN_OPACITY

MAX_CAMERA_COUNT = 300
MASK_PIXEL_COUNT = 2500
EMPTY_CELL_WEIGHT = 0.03
"""Sampling weight that every cell of a coverage mask gets. A covered cell gets 1 more."""
BATCHES_PER_CALL = 32
"""Rays are generated for this many batches at once, because `Cameras.generate_rays` synchronizes with the host."""


@torch.no_grad()
def render_coverage_mask(renderer: Renderer, camera: Cameras, device: torch.device) -> Bool[Tensor, "rows columns"]:
    """Return a low-resolution mask of the cells of `camera`'s image that show the scene, dilated by one cell."""
    _, opacity = render_rays(renderer, generate_camera_rays(downscale_camera(camera, MASK_PIXEL_COUNT)), device)
    return functional.max_pool2d(opacity[None], 3, stride=1, padding=1)[0] > MIN_OPACITY


def iter_ray_batches(renderer: Renderer, cameras: Cameras, device: torch.device) -> Iterator[RayBundle]:
    """Yield an endless sequence of ray batches of `cameras`, mostly through pixels where `renderer` is not empty.

    The batch size depends on the memory of `device`.
    """
    cameras = cameras.to(device)
    cell_tables, weights = [], []
    for index in get_evenly_spaced_indices(len(cameras), MAX_CAMERA_COUNT):
        mask = render_coverage_mask(renderer, cameras[index], device).cpu()
        positions = torch.cartesian_prod(*map(torch.arange, mask.shape))
        size = torch.cat([cameras.height[index], cameras.width[index]]).cpu() / torch.tensor(mask.shape)
        camera_indices = torch.full((len(positions),), index)
        cell_tables.append(torch.column_stack([camera_indices, positions, size.expand_as(positions)]))
        weights.append(mask.flatten() + EMPTY_CELL_WEIGHT)
    cells, sampler = torch.cat(cell_tables).to(device), WeightedSampler(torch.cat(weights).to(device))
    batch_size = max(CPU_RAYS_PER_CHUNK, get_rays_per_chunk(device) // 4)
    while True:
        camera_indices, positions, sizes = cells[sampler.sample_indices(BATCHES_PER_CALL * batch_size)].split(
            [1, 2, 2], 1
        )
        rays = cameras.generate_rays(camera_indices.long(), coords=(positions + torch.rand_like(positions)) * sizes)
        yield from (rays[start : start + batch_size] for start in range(0, len(rays), batch_size))
