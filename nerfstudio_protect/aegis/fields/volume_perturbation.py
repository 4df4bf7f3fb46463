"""The perturbation against 3D detectors, which changes voxel grids and leaves rendered images nearly unchanged.

It changes the density of occluded space, and the color of occluded or empty space.
"""

import torch
from jaxtyping import Float
from nerfstudio.cameras.rays import RaySamples
from torch import Tensor, nn
from torch.nn import functional

from nerfstudio_protect.aegis.fields.bounds import apply_bounds, compute_perturbation_bound
from nerfstudio_protect.aegis.fields.field_wrapper import Color, Density
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.aegis.voxels.grid import ALPHA_LENGTH, Grid, VoxelGrid, alpha_to_density, density_to_alpha

Volume = Float[Tensor, "channels x y z"]

PERTURBATION_RESOLUTION = 64
SENSITIVITY_RESOLUTION = 128
WEIGHT_SCALE = 40.0
"""Perturbation per unit of weight, chosen so that this module and `SurfacePerturbation` share one learning rate."""
EMPTINESS_SCALE = 3.0
"""Emptiness is 0.5 at the density whose optical depth across the box is `limit` divided by this."""


class VolumePerturbation(nn.Module):
    """Dense Perturbation and Sensitivity Fields over a box. Buffer names are checkpoint keys."""

    box: Float[Tensor, "2 3"]
    shade: Float[Tensor, "1 x y z"]
    """1 - visibility, where visibility is the transmittance with which camera rays reach a cell."""
    limit: Float[Tensor, ""]
    """Sensitivity is min(1, visibility / `limit`). Training adjusts it to meet the budget."""
    gain: Float[Tensor, ""]
    """Scales the bounded perturbation. At most 1."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.perturbation = nn.Parameter(torch.zeros(4, *[PERTURBATION_RESOLUTION] * 3))
        self.register_buffer("shade", torch.zeros(1, *[SENSITIVITY_RESOLUTION] * 3))
        self.register_buffer("box", torch.tensor([[-1.0] * 3, [1.0] * 3]))
        self.register_buffer("limit", torch.tensor(0.1))
        self.register_buffer("gain", torch.tensor(1.0))

    def transform_samples(self, samples: RaySamples, color: Color, density: Density) -> tuple[Color, Density]:
        """Call `forward` with the signature of a `FieldTransform`."""
        return self(samples.frustums.get_positions(), color, density)

    def forward(self, positions: Float[Tensor, "*samples 3"], color: Color, density: Density) -> tuple[Color, Density]:
        """Return the protected `color` and `density` at `positions`, which are in scene coordinates."""
        delta = self._interpolate_at_points(self.perturbation, positions) * WEIGHT_SCALE
        color, alpha, is_modified = self._apply_deltas(
            color, density_to_alpha(density), delta[..., :3], delta[..., 3:], self.compute_sensitivity(positions)
        )
        return color, alpha_to_density(alpha).where(is_modified, density)

    def apply_to_grid(self, clean: Grid, voxel_grid: VoxelGrid) -> Grid:
        """Perturb the voxels of `clean`. Equivalent to `forward`, and faster because interpolation is separable."""
        color_delta, alpha_delta = self._interpolate_on_grid(self.perturbation * WEIGHT_SCALE, voxel_grid).split([3, 1])
        sensitivity = self._occlusion_to_sensitivity(self._interpolate_on_grid(self.shade, voxel_grid))
        return torch.cat(self._apply_deltas(clean[:3], clean[3:], color_delta, alpha_delta, sensitivity)[:2])

    def compute_sensitivity(self, positions: Float[Tensor, "*samples 3"]) -> Float[Tensor, "*samples 1"]:
        """Return the sensitivity in [0, 1] at `positions`."""
        return self._occlusion_to_sensitivity(self._interpolate_at_points(self.shade, positions))

    def _occlusion_to_sensitivity(self, occlusion: Tensor) -> Tensor:
        return ((1 - occlusion) / self.limit).clamp(0, 1)

    def _apply_deltas(
        self, color: Tensor, alpha: Tensor, color_delta: Tensor, alpha_delta: Tensor, sensitivity: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the protected color and alpha, and the mask of samples whose alpha replaces the clean density."""
        recipe = self.recipe
        bound = compute_perturbation_bound(sensitivity, recipe, self.training)
        color_delta, alpha_delta = apply_bounds(color_delta, alpha_delta, bound, 1.0, recipe)
        if recipe.perturb != "density":
            emptiness = 1 / (1 + alpha * (EMPTINESS_SCALE / self.limit / ALPHA_LENGTH * self.box.diff(dim=0).max()))
            color = torch.addcmul(color, bound.maximum(emptiness) * self.gain, color_delta.tanh()).clamp(0, 1)
        if recipe.perturb == "colour":
            return color, alpha, torch.zeros_like(alpha, dtype=torch.bool)
        alpha = torch.addcmul(alpha, alpha_delta, self.gain)
        alpha = alpha + (alpha.clamp(0, 1 - 1e-5) - alpha).detach()  # Straight-through: saturated cells get gradients.
        return color, alpha, (bound > 0) | (alpha_delta.abs() > 1e-6)

    def _interpolate_at_points(
        self, volume: Volume, positions: Float[Tensor, "*samples 3"]
    ) -> Float[Tensor, "*samples channels"]:
        """Interpolate `volume` trilinearly, with zeros outside the box."""
        points = (positions.detach().reshape(-1, 3) - self.box.mean(dim=0)) * (2 / self.box.diff(dim=0))
        values = functional.grid_sample(volume[None], points.flip(1)[None, None, None], align_corners=False)
        return values[0, :, 0, 0].T.reshape(*positions.shape[:-1], len(volume))

    def _interpolate_on_grid(self, volume: Volume, voxel_grid: VoxelGrid) -> Volume:
        """Interpolate `volume` at the voxel centers of `voxel_grid`, with one matrix product per axis."""
        resolution = volume.shape[1]
        cell_centers = torch.arange(resolution, device=volume.device) + 0.5
        cell_coordinates = (
            (coordinates - low) * (resolution / (high - low))
            for coordinates, (low, high) in zip(voxel_grid.get_axis_coordinates(), self.box.T, strict=True)
        )
        x, y, z = ((1 - (coordinates[:, None] - cell_centers).abs()).clamp(min=0) for coordinates in cell_coordinates)
        return (y @ (x @ volume.flatten(2)).unflatten(2, (resolution, resolution))) @ z.T
