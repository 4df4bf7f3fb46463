"""The objectives against an image model."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from nerfstudio_protect.aegis.augmentations import apply_random_augmentation
from nerfstudio_protect.aegis.budget import Budget
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.rays import ImageFloat, render_rays
from nerfstudio_protect.aegis.targets import FittedTarget, Target, compute_unit_gradient
from nerfstudio_protect.aegis.training.budget_controller import BudgetController
from nerfstudio_protect.aegis.training.differentiable_scene import DifferentiableScene
from nerfstudio_protect.aegis.training.module import Losses
from nerfstudio_protect.aegis.training.nerf_scene import NerfScene
from nerfstudio_protect.aegis.training.view_sampler import ViewSampler, get_views_per_step
from nerfstudio_protect.utils.progress import track_progress

REGULARIZATION_RAY_COUNT = 512


def fit_targets(scene: DifferentiableScene, targets: Sequence[Target], label: str | None) -> list[FittedTarget]:
    """Fit each target's ground truth to the clean views of `scene`, or to `label` if it is given."""
    return [
        FittedTarget(
            target, (image.float() for image in track_progress(scene.clean_images, f"Running {target.name}")), label
        )
        for target in targets
    ]


class BudgetImageObjective:
    """Minimizes a target's margin subject to the quality budget, for a NeRF or a Gaussian splat."""

    def __init__(
        self,
        scene: DifferentiableScene,
        perturbation: SurfacePerturbation,
        target: FittedTarget,
        controller: BudgetController,
        budget: Budget,
    ) -> None:
        self.scene, self.perturbation, self.target = scene, perturbation, target
        self.controller, self.budget = controller, budget
        self.view_sampler = ViewSampler(scene.clean_images, get_views_per_step(perturbation.gain.device))

    def compute_losses(self) -> Losses:
        view_indices, device_indices = self.view_sampler.sample_batch()
        images = self.scene.render_views(view_indices)
        inputs = images.detach().requires_grad_()
        augmented_images = apply_random_augmentation(inputs) if self.perturbation.recipe.edits else inputs
        margins = self.target.compute_margins(augmented_images, device_indices)
        self.view_sampler.record_margins(device_indices, margins)
        gradient = compute_unit_gradient(self.target, margins, inputs)
        delta = images - self.scene.get_clean_views(view_indices)
        naturalness_loss = self.controller.compute_naturalness_loss(delta, gradient)
        self.controller.update_gains(self.perturbation, self.budget, delta, self.scene.coverage)
        return {"protection": (gradient * delta).sum(), "naturalness": naturalness_loss}


class WeightedImageObjective:
    """Equations 3 to 5 of the paper, on one view per step."""

    def __init__(self, scene: NerfScene, target: FittedTarget, load_image: Callable[[int], ImageFloat]) -> None:
        """`load_image` returns the ground-truth image of a training camera, on the scene's device."""
        self.scene, self.target, self.load_image = scene, target, load_image
        self.view_sampler = ViewSampler(scene.clean_images, batch_size=1)

    def compute_losses(self) -> Losses:
        protected_scene, recipe = self.scene.protected_scene, self.scene.protected_scene.recipe
        view_indices, device_indices = self.view_sampler.sample_batch()
        images = self.scene.render_views(view_indices)
        augmented_images = apply_random_augmentation(images) if recipe.edits else images
        task_loss = self.target.compute_task_losses(augmented_images, device_indices).mean()

        camera_index = self.scene.views[view_indices[0]].camera_index
        ground_truth = self.load_image(camera_index).permute(2, 0, 1)[None]
        ground_truth = functional.interpolate(ground_truth, images.shape[1:3], mode="bilinear", antialias=True)
        ground_truth = ground_truth[0].permute(1, 2, 0)
        # Rays through the model's own sampler regularize empty space, which the cache omits.
        rays = self.scene.generate_rays(camera_index).flatten()
        ray_indices = torch.randint(len(rays), (REGULARIZATION_RAY_COUNT,), device=images.device)
        ray_colors = render_rays(protected_scene, rays[ray_indices], images.device)[0]
        ray_mse = functional.mse_loss(ray_colors, ground_truth.flatten(0, 1)[ray_indices])
        return {
            "protection": -recipe.protection_weight * task_loss,
            "naturalness": recipe.naturalness_weight * (functional.mse_loss(images[0], ground_truth) + ray_mse) / 2,
        }
