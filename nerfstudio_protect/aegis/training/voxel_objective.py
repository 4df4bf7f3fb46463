"""The objectives against a 3D detector."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.budget import Budget, extract_chroma
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache
from nerfstudio_protect.aegis.fields.field_sampler import AXIS_DIRECTIONS, FieldSampler, to_detector_input
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.fields.volume_perturbation import SENSITIVITY_RESOLUTION, VolumePerturbation
from nerfstudio_protect.aegis.rays import render_rays, sample_random_rays
from nerfstudio_protect.aegis.targets import compute_unit_gradient
from nerfstudio_protect.aegis.training.module import Losses
from nerfstudio_protect.aegis.training.visibility import compute_visibility
from nerfstudio_protect.aegis.voxels.grid import MAX_RESOLUTION, MIN_RESOLUTION, Boxes, Grid, VoxelGrid
from nerfstudio_protect.aegis.voxels.targets import Detector

RAY_BATCH_COUNT, RAYS_PER_BATCH = 200, 1024
"""Size of the ray pool on which visibility and image error are measured."""
MAX_RAYS_PER_PIXEL = 4
RESOLUTION_SCALE_RANGE = (0.7, 1.3)
"""Range of random grid resolutions, as multiples of the detector's own."""
MAX_NOISE_SIGMA = 0.12
NOISE_SLICE_COUNT = 16
TARGET_ERROR_FRACTION = 0.5
"""Fraction of the budget's squared error to use on the ray pool, because other views have a larger error."""
VISIBILITY_LIMIT_RANGE = (0.005, 0.5)
WEIGHT_DECAY = 4e-4
"""L1 penalty that removes ineffective perturbations, which a distilled model would otherwise have to learn."""
DIFFERENTIABLE_POINT_COUNT = 65_536


class VolumeErrorController:
    """Sets the Sensitivity Field of a volume perturbation so that renders stay within the budget."""

    def __init__(
        self,
        scene: ProtectedScene,
        volume: VolumePerturbation,
        cameras: Sequence[Cameras],
        box: Float[Tensor, "2 3"],
        budget: Budget,
    ) -> None:
        """Initialize `volume` over `box`, with the visibility from rays around and between `cameras`."""
        self.scene, self.volume, self.budget = scene, volume, scene.get_volume_budget(budget)
        self.ray_batches = [rays.to(scene.device) for rays in _iter_jittered_rays(cameras)]
        visibility, self.clean_colors = compute_visibility(scene, self.ray_batches, box, SENSITIVITY_RESOLUTION)
        volume.box.copy_(box)
        volume.shade.copy_(1 - visibility)

    @torch.no_grad()
    def update_limit(self) -> None:
        """Measure the image error on a random batch of rays, and move the visibility limit toward the budget."""
        index = int(torch.randint(len(self.ray_batches), ()))
        colors = self.scene.render_transformed(self.ray_batches[index], self.volume.transform_samples)["rgb"]
        delta = colors - self.clean_colors[index]
        error_ratio = torch.maximum(
            delta.square().mean() / self.budget.max_mse,
            extract_chroma(delta).square().mean() / self.budget.max_chroma_mse,
        )
        factor = torch.exp(0.02 * (1 - (error_ratio / TARGET_ERROR_FRACTION).clamp(max=20)))
        self.volume.limit.mul_(factor).clamp_(*VISIBILITY_LIMIT_RANGE)


class BudgetVoxelObjective:
    """Minimizes a detector's margin on `boxes`, in grids of random resolution and offset."""

    def __init__(
        self, controller: VolumeErrorController, detector: Detector, boxes: Boxes, clean_grids: VoxelGridCache
    ) -> None:
        self.controller, self.detector, self.boxes, self.box = controller, detector, boxes, clean_grids.box
        self.native_grid = VoxelGrid.from_box(self.box, detector.resolution)
        self.clean = to_detector_input(clean_grids.get_values(detector.resolution)).to(boxes.device).contiguous()

    def compute_losses(self) -> Losses:
        volume = self.controller.volume
        voxel_grid, clean = self._resample_randomly() if volume.recipe.edits else (self.native_grid, self.clean)
        protected = volume.apply_to_grid(clean, voxel_grid)
        inputs = protected.detach().requires_grad_()
        proposals = self.detector.read(_add_noise(inputs) if volume.recipe.edits else inputs)
        margin = self.detector.compute_margin(proposals, voxel_grid.to_voxels(self.boxes))
        gradient = compute_unit_gradient(self.detector, margin, inputs)
        self.controller.update_limit()
        return {
            "protection": (gradient * protected).sum(),
            "naturalness": WEIGHT_DECAY * volume.perturbation.abs().sum(),
        }

    def _resample_randomly(self) -> tuple[VoxelGrid, Grid]:
        """Return a grid of random resolution and offset, and its clean values by nearest-neighbor lookup."""
        native_grid, values = self.native_grid, self.clean
        scale = math.exp(torch.empty(()).uniform_(*map(math.log, RESOLUTION_SCALE_RANGE)))
        resolution = max(MIN_RESOLUTION, min(round(self.detector.resolution * scale), MAX_RESOLUTION))
        voxel_grid = VoxelGrid.from_box(self.box, resolution, torch.rand(3).to(self.box) - 0.5)
        for axis, coordinates in enumerate(voxel_grid.get_axis_coordinates()):
            indices = ((coordinates - native_grid.origin[axis]) / native_grid.voxel_size).long()
            values = values.index_select(axis + 1, indices.clamp(0, native_grid.shape[axis] - 1))
        return voxel_grid, values


class WeightedVoxelObjective:
    """Equations 3 to 5 of the paper, for 3D localization."""

    def __init__(
        self,
        scene: ProtectedScene,
        detector: Detector,
        boxes: Boxes,
        box: Float[Tensor, "2 3"],
        sample_pixels: Callable[[], tuple[RayBundle, Float[Tensor, "rays 3"]]],
    ) -> None:
        """`sample_pixels` returns random training rays with their ground-truth colors."""
        self.scene, self.detector, self.boxes, self.sample_pixels = scene, detector, boxes, sample_pixels
        self.voxel_grid = VoxelGrid.from_box(box, detector.resolution)
        self.field_sampler = scene.create_field_sampler()

    def compute_losses(self) -> Losses:
        scene, recipe = self.scene, self.scene.recipe
        proposals = self.detector.read(_sample_differentiable_grid(self.field_sampler, self.voxel_grid))
        task_loss = self.detector.compute_task_loss(proposals, self.voxel_grid.to_voxels(self.boxes))
        rays, ground_truth = self.sample_pixels()
        mse = functional.mse_loss(render_rays(scene, rays, scene.device)[0], ground_truth)
        return {"protection": -recipe.protection_weight * task_loss, "naturalness": recipe.naturalness_weight * mse}


def _add_noise(grid: Grid) -> Grid:
    """Add Gaussian noise of a random strength. Reusing a few slices is much faster than generating a full grid."""
    noise = torch.randn_like(grid[:, :NOISE_SLICE_COUNT]) * (float(torch.rand(())) * MAX_NOISE_SIGMA)
    return (grid + noise[:, torch.randint(noise.shape[1], grid.shape[1:2], device=grid.device)]).clamp(0, 1)


def _iter_jittered_rays(camera_groups: Sequence[Cameras]) -> Iterator[RayBundle]:
    """Yield batches of rays, with about the same number of rays from each camera."""
    for cameras in camera_groups:
        batch_count = RAY_BATCH_COUNT * len(cameras) / sum(map(len, camera_groups))
        max_batch_count = MAX_RAYS_PER_PIXEL * int((cameras.height * cameras.width).sum()) / RAYS_PER_BATCH
        ray_count = RAYS_PER_BATCH * math.ceil(min(batch_count, max_batch_count))
        rays = sample_random_rays(cameras, ray_count, jitter=True)
        yield from (rays[start : start + RAYS_PER_BATCH] for start in range(0, ray_count, RAYS_PER_BATCH))


def _sample_differentiable_grid(sampler: FieldSampler, voxel_grid: VoxelGrid) -> Grid:
    """Sample a grid from one random direction. To bound memory, only a random subset of voxels has gradients."""
    direction, points = AXIS_DIRECTIONS[torch.randint(len(AXIS_DIRECTIONS), (1,))], voxel_grid.get_points().view(-1, 3)
    values = sampler.sample_grid(voxel_grid, direction).view(-1, 4).to(points.device)
    indices = torch.randperm(len(points), device=points.device)[:DIFFERENTIABLE_POINT_COUNT]
    values = values.index_put((indices,), sampler(points[indices], voxel_grid.voxel_size, direction))
    return to_detector_input(values.view(*voxel_grid.shape, 4))
