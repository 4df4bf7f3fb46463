"""A frozen NeRF of any nerfstudio method, together with its perturbations."""

import copy
import functools
from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from nerfstudio.cameras.rays import RayBundle, RaySamples
from nerfstudio.models.base_model import Model
from torch import Tensor, nn

from nerfstudio_protect.aegis.budget import Budget
from nerfstudio_protect.aegis.fields.field_sampler import AXIS_DIRECTIONS, FieldSampler
from nerfstudio_protect.aegis.fields.field_wrapper import Color, Density, FieldTransform, FieldWrapper
from nerfstudio_protect.aegis.fields.hash_encoding import accelerate_hash_encodings
from nerfstudio_protect.aegis.fields.networks import Implementation
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.fields.volume_perturbation import VolumePerturbation
from nerfstudio_protect.aegis.rays import add_final_outputs
from nerfstudio_protect.aegis.recipe import Recipe
from nerfstudio_protect.aegis.voxels.grid import VoxelGrid

VOLUME_MARGIN_DB = 6.0
"""The volume perturbation stays this far within the budget if a surface perturbation shares it."""


class ProtectedScene(nn.Module):
    """Calling it renders the protected scene. The base model stays frozen and in evaluation mode.

    Attribute names are checkpoint keys. Models receive a copy of each ray bundle, because some modify it.
    """

    finished: Bool[Tensor, ""]
    """Whether training and calibration have completed."""

    def __init__(
        self,
        base_model_factory: Callable[[], Model],
        recipe: Recipe,
        has_image_targets: bool = True,
        has_voxel_targets: bool = False,
    ) -> None:
        """Build the base model and the perturbations.

        Args:
            base_model_factory: Returns a new instance of the base model.
            recipe: Selects the kind of perturbation.
            has_image_targets: Whether any target is an image model.
            has_voxel_targets: Whether any target is a 3D detector.
        """
        super().__init__()
        self.recipe = recipe
        self.base_model_factory = base_model_factory
        self.base = base_model_factory().requires_grad_(False)
        self.protection: SurfacePerturbation | None = None
        self.volume = VolumePerturbation(recipe) if has_voxel_targets and recipe.has_budget else None
        self.tuned: Model | None = None
        if recipe.fields == "fine-tune":
            self.tuned = prepare_for_fine_tuning(base_model_factory())
        elif has_image_targets or self.volume is None:
            self.protection = SurfacePerturbation(recipe, self.base.num_train_data, _get_implementation(self.base))
        self.wrapper = FieldWrapper(self.base, self._apply_perturbations if self.tuned is None else None)
        self.register_buffer("finished", torch.tensor(False))
        accelerate_hash_encodings(self)
        self.train()

    @property
    def device(self) -> torch.device:
        return self.finished.device

    @property
    def output_model(self) -> Model:
        """The model that renders the protected scene: the wrapped base, or its fine-tuned copy."""
        return self.base if self.tuned is None else self.tuned

    @property
    def perturbations(self) -> list[SurfacePerturbation | VolumePerturbation]:
        return [perturbation for perturbation in (self.protection, self.volume) if perturbation is not None]

    def train(self, mode: bool = True) -> "ProtectedScene":
        super().train(mode)
        self.base.eval()
        if self.tuned is not None:
            self.tuned.eval()
        return self

    def get_volume_budget(self, budget: Budget) -> Budget:
        """Return the part of `budget` that the volume perturbation may use."""
        return budget.raise_psnr_bounds(0 if self.protection is None else VOLUME_MARGIN_DB)

    def forward(self, rays: RayBundle) -> dict[str, Tensor]:
        return add_final_outputs(self.output_model(copy.copy(rays)))

    def render_transformed(self, rays: RayBundle, transform: FieldTransform | None) -> dict[str, Tensor]:
        """Render the base model with `transform` instead of the perturbations."""
        with self.wrapper.use_transform(transform):
            return add_final_outputs(self.base(copy.copy(rays)))

    def render_clean(self, rays: RayBundle) -> dict[str, Tensor]:
        """Render the base model without any perturbation."""
        return self.render_transformed(rays, None)

    def render_sensitivity(self, rays: RayBundle) -> dict[str, Tensor]:
        """Render the sensitivity as a color, from blue for 0 to yellow for 1."""

        def apply_colormap(samples: RaySamples, color: Color, density: Density) -> tuple[Color, Density]:
            if not self.perturbations:
                return torch.full_like(color, 0.5), density
            sensitivity = self.perturbations[0].compute_sensitivity(samples.frustums.get_positions())
            return torch.cat([sensitivity, sensitivity, 1 - sensitivity], dim=-1), density

        return self.render_transformed(rays, apply_colormap)

    def create_field_sampler(self) -> FieldSampler:
        """Return a sampler of the protected field."""
        return FieldSampler(self.output_model)

    def create_clean_field_sampler(self) -> FieldSampler:
        """Return a sampler of the base model's unperturbed field."""
        return FieldSampler(self.base, functools.partial(self.wrapper.use_transform, None))

    def compute_mean_density(self, resolution: int = 32) -> Float[Tensor, ""]:
        """Return the mean clean density on a grid over the scene box, which scales the paper's bound."""
        voxel_grid = VoxelGrid.from_box(self.base.scene_box.aabb.to(self.device), resolution)
        return self.create_clean_field_sampler().sample_grid(voxel_grid, AXIS_DIRECTIONS[:1])[..., 3].mean()

    def _apply_perturbations(self, samples: RaySamples, color: Color, density: Density) -> tuple[Color, Density]:
        for perturbation in self.perturbations:
            color, density = perturbation.transform_samples(samples, color, density)
        return color, density


def prepare_for_fine_tuning(model: Model) -> Model:
    """Freeze the proposal networks and camera poses of `model`, and return it in evaluation mode.

    Fine-tuning then renders exactly as inference does.
    """
    for name, group in model.get_param_groups().items():
        for parameter in group if name in ("proposal_networks", "camera_opt") else ():
            parameter.requires_grad_(False)
    return model.eval()


def _get_implementation(model: Model) -> Implementation:
    return "tcnn" if any(type(module).__module__.startswith("tinycudann") for module in model.modules()) else "torch"
