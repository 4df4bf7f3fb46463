"""The perturbation against image models: a Perturbation Field, bounded by a Sensitivity Field."""

import torch
from jaxtyping import Float, Int
from nerfstudio.cameras.rays import RaySamples
from nerfstudio.field_components.spatial_distortions import SceneContraction
from torch import Tensor, nn

from nerfstudio_protect.aegis.fields import networks
from nerfstudio_protect.aegis.fields.bounds import apply_bounds, compute_perturbation_bound, soft_clamp
from nerfstudio_protect.aegis.fields.field_wrapper import Color, Density
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.utils.device import enable_autocast

Points = Float[Tensor, "*samples 3"]

DENSITY_GAIN = 4.0
"""Compensates for a relative density change affecting a pixel less than an equal color change."""


class SurfacePerturbation(nn.Module):
    """Maps clean colors and densities to protected ones. Buffer names are checkpoint keys."""

    centre: Float[Tensor, "3"]
    radius: Float[Tensor, ""]
    """Space beyond this distance from `centre` is contracted."""
    mean_density: Float[Tensor, ""]
    gain: Float[Tensor, ""]
    """Scales the whole perturbation."""
    tint_gain: Float[Tensor, ""]
    """Scales the chroma of the color perturbation."""
    tint_bound: Float[Tensor, ""]
    """Maximum chroma perturbation at a point, which keeps the chroma error from concentrating in small regions."""

    def __init__(self, recipe: Recipe, camera_count: int, implementation: networks.Implementation = "torch") -> None:
        super().__init__()
        self.recipe = recipe
        is_grid = recipe.fields == "grid"
        self.perturbation = (
            networks.GridPerturbation(implementation) if is_grid else networks.MlpPerturbation(camera_count)
        )
        self.sensitivity = networks.GridSensitivity(implementation) if is_grid else networks.MlpSensitivity()
        self.contraction = SceneContraction(order=float("inf"))
        self.register_buffer("centre", torch.zeros(3))
        for name in ("radius", "mean_density", "gain", "tint_gain", "tint_bound"):
            self.register_buffer(name, torch.tensor(1.0))

    def set_domain(self, center: Float[Tensor, "3"], cell_size: float) -> None:
        """Position the fields so that the finest grid has cells of `cell_size` scene units around `center`."""
        self.centre.copy_(center)
        self.radius.fill_(cell_size * networks.MAX_GRID_RESOLUTION / 4)

    def transform_samples(self, samples: RaySamples, color: Color, density: Density) -> tuple[Color, Density]:
        """Call `forward` with the signature of a `FieldTransform`."""
        frustums = samples.frustums
        return self(frustums.get_positions(), frustums.directions, color, density, samples.camera_indices)

    def forward(
        self,
        positions: Points,
        directions: Points,
        color: Color,
        density: Density,
        camera_indices: Int[Tensor, "*samples 1"] | None = None,
    ) -> tuple[Color, Density]:
        """Perturb samples.

        Args:
            positions: Sample positions in scene coordinates.
            directions: View directions, broadcastable to `positions`.
            color: Clean colors in [0, 1].
            density: Clean densities.
            camera_indices: Training camera of each sample. Only the paper's MLP uses it, and only in training mode.

        Returns:
            The protected colors and densities.
        """
        recipe, points = self.recipe, self._to_unit_cube(positions)
        if camera_indices is not None:
            uses_embedding = self.training and recipe.fields == "mlp"
            camera_indices = camera_indices.expand(density.shape).flatten() if uses_embedding else None
        with self._enable_autocast():
            delta = self.perturbation(points, directions.expand(positions.shape).reshape(-1, 3), camera_indices)
        color_delta, density_delta = delta.float().view(*positions.shape[:-1], 4).split([3, 1], dim=-1)
        is_relative = recipe.density_scale == "local"
        if recipe.has_budget:
            luma = color_delta @ color_delta.new_full((3, 3), 1 / 3)
            chroma = soft_clamp((color_delta - luma) * (self.gain * self.tint_gain), self.tint_bound)
            # The budget controller updates `gain` in place before the backward pass, so autograd needs a copy.
            color_delta, density_delta = luma * self.gain.clone() + chroma, density_delta * (self.gain * DENSITY_GAIN)
        if recipe.bounded != "neither":
            sensitivity = self._evaluate_sensitivity(points).view(density.shape)
            bound = compute_perturbation_bound(sensitivity, recipe, self.training)
            density_scale = 1.0 if is_relative else self.mean_density
            color_delta, density_delta = apply_bounds(color_delta, density_delta, bound, density_scale, recipe)
        if recipe.perturb != "density":
            color = (color + color_delta).clamp(0, 1)
        if recipe.perturb != "colour":
            density = (density * (1 + density_delta) if is_relative else density + density_delta).clamp(min=0)
        return color, density

    def compute_sensitivity(self, positions: Points) -> Float[Tensor, "*samples 1"]:
        """Return the sensitivity in [0, 1] at `positions`, which are in scene coordinates."""
        return self._evaluate_sensitivity(self._to_unit_cube(positions)).view(*positions.shape[:-1], 1)

    def _evaluate_sensitivity(self, points: networks.Vectors) -> Float[Tensor, "n 1"]:
        with self._enable_autocast():
            return self.sensitivity(points).float().sigmoid()

    def _to_unit_cube(self, positions: Points) -> networks.Vectors:
        return (self.contraction((positions.detach().reshape(-1, 3) - self.centre) / self.radius) + 2) / 4

    def _enable_autocast(self) -> torch.autocast:
        return enable_autocast(self.gain.device, self.recipe.fields == "mlp")
