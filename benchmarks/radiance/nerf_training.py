"""A small NeRF in plain torch: a dense grid of density and color, trained coarse to fine."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.radiance.splat_training import DEVICE

RESOLUTIONS, STEPS_PER_RESOLUTION, RAY_COUNT = (
    ((64, 128, 256), 1000, 8192) if DEVICE == "cuda" else ((40, 80, 128), 250, 4096)
)
MIN_OCCUPIED_ALPHA = 0.003


class GridNerf:
    """A radiance field within the cube of half-width `radius` about `center`."""

    def __init__(self, center, radius):
        self.center, self.radius = center, radius
        self.grid = torch.zeros(1, 4, 2, 2, 2, device=DEVICE)
        self.is_occupied = None

    def train(self, views, rng):
        torch.manual_seed(int(rng.integers(2**31)))
        origins, directions = map(torch.cat, zip(*(self._generate_rays(camera) for camera, _ in views), strict=True))
        targets = torch.cat([rgba.flatten(0, 1) for _, rgba in views])
        # Rays that hit the object are sampled more often than the background.
        rows = torch.nonzero(torch.rand(len(targets), device=DEVICE) < targets[:, 3] + 0.1)[:, 0]
        for resolution in RESOLUTIONS:
            self._resize_grid(resolution)
            optimizer = torch.optim.Adam([self.grid], betas=(0.9, 0.99), eps=1e-15, fused=True)
            for step in range(STEPS_PER_RESOLUTION):
                optimizer.param_groups[0]["lr"] = 0.3 * 0.05 ** (step / STEPS_PER_RESOLUTION)
                batch = rows[torch.randint(len(rows), (RAY_COUNT,), device=DEVICE)]
                error = self._render_rays(origins[batch], directions[batch]) - targets[batch]
                (error[:, :3] - error[:, 3:] * torch.rand_like(error[:, :3])).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    @torch.no_grad()
    def render(self, camera):
        """Return premultiplied RGBA."""
        chunks = zip(*(tensor.split(RAY_COUNT) for tensor in self._generate_rays(camera)), strict=True)
        rgba = torch.cat([self._render_rays(*chunk) for chunk in chunks])
        return rgba.reshape(camera.intrinsics.height, camera.intrinsics.width, 4).numpy(force=True)

    def _resize_grid(self, resolution):
        self.grid = functional.interpolate(self.grid.detach(), (resolution,) * 3, mode="trilinear")
        alpha = functional.max_pool3d(self._to_alpha(self.grid[:, 3]), 3, 1, 1)[0]
        self.is_occupied = alpha > (MIN_OCCUPIED_ALPHA if resolution > RESOLUTIONS[0] else 0)
        self.grid.requires_grad_()

    def _generate_rays(self, camera):
        pixels = np.indices((camera.intrinsics.height, camera.intrinsics.width)).reshape(2, -1)[::-1].T + 0.5
        directions = camera.unproject(pixels, np.ones(len(pixels))) - camera.position
        directions = functional.normalize(torch.tensor(directions, dtype=torch.float32, device=DEVICE))
        return directions.new_tensor((camera.position - self.center) / self.radius).expand_as(directions), directions

    def _render_rays(self, origins, directions):
        resolution = self.grid.shape[-1]
        nearest = -(origins * directions).sum(dim=1, keepdim=True)
        steps = torch.arange(resolution, device=DEVICE) + torch.rand_like(nearest) * torch.is_grad_enabled()
        points = origins[:, None] + (nearest - 1 + 2 * steps / resolution)[..., None] * directions[:, None]
        x, y, z = ((points + 1) * (resolution / 2)).long().clamp(0, resolution - 1).unbind(-1)
        ray_indices, step_indices = torch.nonzero(self.is_occupied[z, y, x], as_tuple=True)
        coordinates = points[ray_indices, step_indices][None, None, None]
        values = functional.grid_sample(self.grid, coordinates, align_corners=False)[0, :, 0, 0].T
        alpha = torch.zeros_like(points[..., 0]).index_put((ray_indices, step_indices), self._to_alpha(values[:, 3]))
        weights = alpha * functional.pad((1 - alpha[:, :-1] + 1e-7).cumprod(dim=1), (1, 0), value=1)
        rgba = (
            functional.pad((0.3 * values[:, :3]).sigmoid(), (0, 1), value=1) * weights[ray_indices, step_indices, None]
        )
        return rgba.new_zeros(len(origins), 4).index_add(0, ray_indices, rgba)

    @staticmethod
    def _to_alpha(density):
        return (density - 5).sigmoid()
