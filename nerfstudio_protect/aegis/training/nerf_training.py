"""The two training strategies for the protection of a NeRF, selected by `Recipe.losses`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from nerfstudio.cameras.camera_optimizers import CameraOptimizer
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.models.base_model import Model
from torch import Tensor

from nerfstudio_protect.aegis.budget import Budget
from nerfstudio_protect.aegis.evaluation.comparison import Comparison, ReferenceRenders
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache
from nerfstudio_protect.aegis.fields.networks import MAX_GRID_RESOLUTION
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import ImageFloat, generate_camera_rays
from nerfstudio_protect.aegis.targets import Target
from nerfstudio_protect.aegis.training.budget_controller import BudgetController
from nerfstudio_protect.aegis.training.calibration import calibrate_gains
from nerfstudio_protect.aegis.training.image_objective import (
    REGULARIZATION_RAY_COUNT,
    BudgetImageObjective,
    WeightedImageObjective,
    fit_targets,
)
from nerfstudio_protect.aegis.training.module import Objective
from nerfstudio_protect.aegis.training.nerf_scene import NerfScene
from nerfstudio_protect.aegis.training.voxel_objective import (
    BudgetVoxelObjective,
    VolumeErrorController,
    WeightedVoxelObjective,
)
from nerfstudio_protect.aegis.voxels.grid import Boxes
from nerfstudio_protect.aegis.voxels.targets import Detector


@dataclass
class NerfTraining(ABC):
    """Creates the objectives of a run, and completes it after the last step."""

    scene: ProtectedScene
    controller: BudgetController
    budget: Budget
    train_cameras: Cameras
    eval_cameras: Cameras
    load_image: Callable[[int], ImageFloat]
    """Returns the ground-truth image of a training camera, on the scene's device."""
    is_resumed: bool
    """Whether the perturbation's domain and scale come from a checkpoint, and must be kept."""

    @abstractmethod
    def create_image_objectives(self, targets: Sequence[Target], label: str | None) -> list[Objective]:
        """Return one objective per image model."""

    @abstractmethod
    def create_voxel_objectives(self, boxes: dict[Detector, Boxes], clean_grids: VoxelGridCache) -> list[Objective]:
        """Return one objective per detector. `boxes` contains the ground truth of each, on the scene's device."""

    @abstractmethod
    def calibrate_perturbations(self, reference: ReferenceRenders) -> Comparison:
        """Finalize the perturbations, and return their comparison on the views of `reference`."""

    def _cache_views(self) -> NerfScene:
        nerf_scene = NerfScene(self.scene, self.train_cameras)
        if not self.is_resumed and self.scene.protection is not None:
            nerf_scene.fit_domain(self.scene.protection)
        return nerf_scene


class BudgetTraining(NerfTraining):
    """Margin losses subject to the quality budget."""

    def create_image_objectives(self, targets: Sequence[Target], label: str | None) -> list[Objective]:
        assert self.scene.protection is not None
        nerf_scene = self._cache_views()
        return [
            BudgetImageObjective(nerf_scene, self.scene.protection, target, self.controller, self.budget)
            for target in fit_targets(nerf_scene, targets, label)
        ]

    def create_voxel_objectives(self, boxes: dict[Detector, Boxes], clean_grids: VoxelGridCache) -> list[Objective]:
        assert self.scene.volume is not None
        cameras = [self.train_cameras, self.eval_cameras]
        controller = VolumeErrorController(self.scene, self.scene.volume, cameras, clean_grids.box, self.budget)
        return [BudgetVoxelObjective(controller, detector, boxes[detector], clean_grids) for detector in boxes]

    def calibrate_perturbations(self, reference: ReferenceRenders) -> Comparison:
        return calibrate_gains(self.scene, self.budget, [self.train_cameras, self.eval_cameras], reference)


@dataclass
class WeightedTraining(NerfTraining):
    """The paper's weighted sum of a task loss and an error against the ground-truth images. It ignores the budget."""

    def __post_init__(self) -> None:
        self.train_cameras = apply_pose_optimization(self.scene.base, self.train_cameras)
        perturbation = self.scene.protection
        if not self.is_resumed and perturbation is not None and self.scene.recipe.density_scale == "mean":
            perturbation.mean_density.copy_(self.scene.compute_mean_density())

    def create_image_objectives(self, targets: Sequence[Target], label: str | None) -> list[Objective]:
        nerf_scene = self._cache_views()
        fitted_targets = fit_targets(nerf_scene, targets, label)
        return [WeightedImageObjective(nerf_scene, target, self.load_image) for target in fitted_targets]

    def create_voxel_objectives(self, boxes: dict[Detector, Boxes], clean_grids: VoxelGridCache) -> list[Objective]:
        box = clean_grids.box
        if not self.is_resumed and self.scene.protection is not None:
            self.scene.protection.set_domain(box.mean(dim=0), 2 * float(box.diff(dim=0).max()) / MAX_GRID_RESOLUTION)
        return [
            WeightedVoxelObjective(self.scene, detector, boxes[detector], box, self._sample_pixels)
            for detector in boxes
        ]

    def calibrate_perturbations(self, reference: ReferenceRenders) -> Comparison:
        return reference.compare_renders(self.scene)

    def _sample_pixels(self) -> tuple[RayBundle, Float[Tensor, "rays 3"]]:
        camera_index = int(torch.randint(len(self.train_cameras), ()))
        rays = generate_camera_rays(self.train_cameras[camera_index : camera_index + 1], camera_index).flatten()
        ray_indices = torch.randint(len(rays), (2 * REGULARIZATION_RAY_COUNT,))
        return rays[ray_indices], self.load_image(camera_index).flatten(0, 1)[ray_indices]


TRAINING_CLASSES: dict[str, type[NerfTraining]] = {"budget": BudgetTraining, "weighted": WeightedTraining}
"""Indexed by `Recipe.losses`."""


@torch.no_grad()
def apply_pose_optimization(model: Model, cameras: Cameras) -> Cameras:
    """Return the training `cameras` with the pose corrections that `model` learned, which align it with its images."""
    optimizer = getattr(model, "camera_optimizer", None)
    if not isinstance(optimizer, CameraOptimizer):
        return cameras
    corrections = optimizer(torch.arange(len(cameras), device=model.device)).to(cameras.device)
    rotations, translations = cameras.camera_to_worlds.split([3, 1], dim=-1)
    cameras = cameras.reshape(cameras.shape)
    cameras.camera_to_worlds = torch.cat([corrections[..., :3] @ rotations, translations + corrections[..., 3:]], -1)
    return cameras
