"""Distillation of the unobserved volume, so that the student's voxel grids also mislead detectors."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.distillation.weighted_sampler import WeightedSampler
from nerfstudio_protect.aegis.evaluation.detection import VoxelGridCache
from nerfstudio_protect.aegis.fields.field_sampler import AXIS_DIRECTIONS, FieldSampler, to_detector_input
from nerfstudio_protect.aegis.targets import compute_unit_gradient
from nerfstudio_protect.aegis.voxels.grid import Boxes, VoxelGrid, density_to_alpha
from nerfstudio_protect.aegis.voxels.targets import Detector

POINTS_PER_STEP = 8192
GRADIENT_UPDATE_INTERVAL = 60
"""Number of steps between evaluations of a detector on the student's grid."""
REGRESSION_LOSS_WEIGHT, ADVERSARIAL_LOSS_WEIGHT = 0.004, 0.0007
UNPERTURBED_VOXEL_WEIGHT = 0.05
"""Sampling weight that every voxel gets. A fully perturbed voxel gets 1 more."""


class VoxelDistillationLoss:
    """Regression on the teacher's field, plus an adversarial term that compensates for the regression's error.

    Args:
        teacher: The protected field.
        student: The field under distillation.
        clean_grids: Grids of the unprotected field.
        boxes_by_detector: The ground truth of each detector, in scene coordinates.
    """

    def __init__(
        self,
        teacher: FieldSampler,
        student: FieldSampler,
        clean_grids: VoxelGridCache,
        boxes_by_detector: Mapping[Detector, Boxes],
    ) -> None:
        self.weight = 1.0
        self._teacher, self._student, self._detectors = teacher, student, list(boxes_by_detector.items())
        resolution = max(detector.resolution for detector in boxes_by_detector)
        self._grid = VoxelGrid.from_box(clean_grids.box, resolution)
        self._points = self._grid.get_points().view(-1, 3)
        clean_values = to_detector_input(clean_grids.get_values(resolution))
        perturbation = to_detector_input(teacher.sample_grid(self._grid)) - clean_values
        self._perturbation_mask = (perturbation.abs().flatten(1).T * 5).clamp(max=1).to(self._points)
        self._regression_sampler = WeightedSampler(self._perturbation_mask.amax(dim=1) + UNPERTURBED_VOXEL_WEIGHT)

    def compute_loss(self, step: int) -> Float[Tensor, ""]:
        """Return the loss on random points. `step` must start at 0."""
        if step % GRADIENT_UPDATE_INTERVAL == 0:
            self._update_gradient(*self._detectors[step // GRADIENT_UPDATE_INTERVAL % len(self._detectors)])
        regression_indices = self._regression_sampler.sample_indices(POINTS_PER_STEP)
        adversarial_indices = self._adversarial_sampler.sample_indices(POINTS_PER_STEP)
        points, voxel_size = self._points[torch.cat([regression_indices, adversarial_indices])], self._grid.voxel_size
        points = points + voxel_size * (torch.rand_like(points) - 0.5)
        direction = functional.normalize(torch.randn_like(points[:1]))
        with torch.no_grad():
            targets = self._teacher(points[:POINTS_PER_STEP], voxel_size, direction)
        regression_values, adversarial_values = self._student(points, voxel_size, direction).chunk(2)
        detector_inputs = torch.cat([adversarial_values[:, :3], density_to_alpha(adversarial_values[:, 3:])], dim=1)
        adversarial_loss = (functional.normalize(self._gradient[adversarial_indices]) * detector_inputs).sum(1).mean()
        regression_loss = _compute_regression_loss(regression_values, targets)
        return self.weight * (REGRESSION_LOSS_WEIGHT * regression_loss + ADVERSARIAL_LOSS_WEIGHT * adversarial_loss)

    def _update_gradient(self, detector: Detector, boxes: Boxes) -> None:
        direction = AXIS_DIRECTIONS[torch.randint(len(AXIS_DIRECTIONS), (1,))]
        values = to_detector_input(self._student.sample_grid(self._grid, direction)).to(self._points).requires_grad_()
        margin = detector.compute_margin(detector.read(values), self._grid.to_voxels(boxes.to(values)))
        self._gradient = compute_unit_gradient(detector, margin, values).flatten(1).T * self._perturbation_mask
        self._adversarial_sampler = WeightedSampler(self._gradient.norm(dim=1) + 1e-12)


def _compute_regression_loss(values: Float[Tensor, "n 4"], targets: Float[Tensor, "n 4"]) -> Float[Tensor, ""]:
    (color, density), (target_color, target_density) = values.split([3, 1], dim=1), targets.split([3, 1], dim=1)
    alpha_loss = functional.mse_loss(density_to_alpha(density), density_to_alpha(target_density))
    # The gradient of alpha vanishes near 0 and 1, so log densities are compared too.
    log_density_loss = functional.huber_loss((density + 5).log(), (target_density.clamp(max=300) + 5).log())
    return functional.mse_loss(color, target_color) + alpha_loss + 0.03 * log_density_loss
