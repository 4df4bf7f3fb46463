"""Accuracy of 3D detectors on a scene's clean and protected voxel grids."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.evaluation.verdict import UNEDITED, Grade, Verdict, grade_model
from nerfstudio_protect.aegis.fields.field_sampler import FieldSampler, to_detector_input
from nerfstudio_protect.aegis.voxels.boxes import Accuracy, Proposals, apply_nms, compute_accuracy
from nerfstudio_protect.aegis.voxels.grid import Boxes, Grid, VoxelGrid
from nerfstudio_protect.aegis.voxels.targets import Detector
from nerfstudio_protect.errors import InvalidArgumentError

MIN_DETECTION_LOGIT = -0.6
"""Without ground-truth boxes, clean detections above this logit (a probability of 0.35) are the ground truth."""
MIN_CLEAN_AP = 50.0
"""The AP25 that a detector needs on the clean grid to be measured, or to confirm another detector's boxes."""
EMPTY_VOXEL = (0.5, 0.5, 0.5, 0.0)


@dataclass(frozen=True)
class Sampling:
    """One way in which an attacker may create a grid from a field."""

    scale: float = 1.0
    """Resolution as a multiple of the detector's."""
    offset: float = 0.0
    """Translation along each axis, in voxels."""
    noise_std: float = 0.0
    """Standard deviation of the Gaussian noise on color and alpha."""
    is_surface_only: bool = False
    """Whether every voxel that is not adjacent to a visible surface is replaced by `EMPTY_VOXEL`."""


DEFAULT_SAMPLING = {UNEDITED: Sampling()}
SAMPLINGS = DEFAULT_SAMPLING | {
    "coarser": Sampling(scale=0.75),
    "finer": Sampling(scale=1.25),
    "offset": Sampling(offset=0.5),
    "noise": Sampling(noise_std=0.1),
    "surface only": Sampling(is_surface_only=True),
}


class VoxelGridCache:
    """The voxel grids of one field within `box`. Each resolution and offset is sampled once."""

    def __init__(
        self, sampler: FieldSampler, box: Float[Tensor, "2 3"], surface_points: Float[Tensor, "points 3"] | None = None
    ) -> None:
        """`surface_points` are the points that the cameras see. Only `Sampling.is_surface_only` needs them."""
        self.sampler, self.box, self.surface_points = sampler, box, surface_points
        self._values: dict[tuple[int, float], Float[Tensor, "x y z 4"]] = {}

    def get_values(self, resolution: int, offset: float = 0.0) -> Float[Tensor, "x y z 4"]:
        """Return color and density, on the CPU."""
        if (resolution, offset) not in self._values:
            self._values[resolution, offset] = self.sampler.sample_grid(
                VoxelGrid.from_box(self.box, resolution, offset)
            )
        return self._values[resolution, offset]

    @torch.no_grad()
    def detect_boxes(self, detector: Detector, sampling: Sampling = DEFAULT_SAMPLING[UNEDITED]) -> Proposals:
        """Return the detections after NMS, in scene coordinates, on the CPU.

        Raises:
            InvalidArgumentError: `detector.read` returns a tensor of the wrong shape.
        """
        resolution = round(detector.resolution * sampling.scale)
        voxel_grid = VoxelGrid.from_box(self.box.cpu(), resolution, sampling.offset)
        grid = to_detector_input(self.get_values(resolution, sampling.offset))
        if sampling.noise_std:
            grid = grid + sampling.noise_std * torch.randn(grid.shape, generator=torch.Generator().manual_seed(0))
        if sampling.is_surface_only:
            assert self.surface_points is not None
            grid = keep_surface_voxels(grid, voxel_grid, self.surface_points.cpu())
        proposals = detector.read(grid.clamp(0, 1).to(self.box.device))
        if proposals.dim() != 2 or proposals.shape[1] != 7 or not len(proposals):
            raise InvalidArgumentError(
                f"{detector.name}.read() must return the shape (N, 7) with N > 0, got {tuple(proposals.shape)}"
            )
        detections = apply_nms(proposals)
        return torch.cat([voxel_grid.to_scene(detections[:, :6]), detections[:, 6:]], dim=1)

    def get_ground_truth(self, detector: Detector, given_boxes: Boxes | None) -> Boxes:
        """Return `given_boxes`, or if that is None, the detections above `MIN_DETECTION_LOGIT`."""
        if given_boxes is not None:
            return given_boxes
        detections = self.detect_boxes(detector)
        return detections[detections[:, 6] > MIN_DETECTION_LOGIT, :6]


def keep_surface_voxels(grid: Grid, voxel_grid: VoxelGrid, surface_points: Float[Tensor, "points 3"]) -> Grid:
    """Return `grid` with `EMPTY_VOXEL` wherever the 3x3x3 neighborhood contains none of `surface_points`."""
    indices = ((surface_points - voxel_grid.origin) / voxel_grid.voxel_size).floor().long()
    indices = indices[((indices >= 0) & (indices < indices.new_tensor(voxel_grid.shape))).all(dim=1)]
    occupancy = torch.zeros_like(grid[0]).index_put(tuple(indices.T), grid.new_ones(()))
    is_surface = functional.max_pool3d(occupancy[None], 3, stride=1, padding=1) > 0
    return grid.where(is_surface, grid.new_tensor(EMPTY_VOXEL)[:, None, None, None])


@dataclass(frozen=True)
class DetectionScore:
    """The results of one 3D detector."""

    model: str
    boxes: Boxes
    """The ground truth."""
    boxes_given: bool
    """If False, `boxes` are the detector's own clean detections, on which it has an AP of 100."""
    before: dict[str, Accuracy]
    after: dict[str, Accuracy]
    """For each sampling. Both are empty if there are no `boxes`."""
    detections_before: Proposals
    detections_after: Proposals

    def as_json(self) -> dict:
        samplings = {
            name: {"before": asdict(self.before[name]), "after": asdict(self.after[name])} for name in self.after
        }
        return {
            "model": self.model,
            "boxes": self.boxes.tolist(),
            "boxes_given": self.boxes_given,
            "samplings": samplings,
        }

    def format_accuracy(self, sampling: str = UNEDITED) -> str:
        """Return a predicate such as `has AP25 0.3 (85.0 unprotected) on 4 boxes`."""
        if not self.after:
            return "detects nothing in the clean grid"
        before, after = self.before[sampling].ap25, self.after[sampling].ap25
        return f"has AP25 {after:.1f} ({before:.1f} unprotected) on {len(self.boxes)} boxes"


def score_detectors(
    detectors: Sequence[Detector],
    clean: VoxelGridCache,
    protected: VoxelGridCache,
    boxes: Boxes | None,
    samplings: Mapping[str, Sampling] = DEFAULT_SAMPLING,
) -> list[DetectionScore]:
    """Evaluate `detectors` on the `clean` and `protected` grids of each of `samplings`, against `boxes` if given."""
    scores = []
    for detector in detectors:
        ground_truth = clean.get_ground_truth(detector, boxes)
        detections = [
            {name: grids.detect_boxes(detector, sampling) for name, sampling in samplings.items()}
            for grids in (clean, protected)
        ]
        before, after = (
            {name: compute_accuracy(by_sampling[name], ground_truth) for name in samplings if len(ground_truth)}
            for by_sampling in detections
        )
        unedited_detections = (by_sampling[UNEDITED] for by_sampling in detections)
        scores.append(
            DetectionScore(detector.name, ground_truth, boxes is not None, before, after, *unedited_detections)
        )
    return scores


def grade_detections(scores: Sequence[DetectionScore]) -> list[Verdict]:
    """Return a verdict for each of `scores`."""
    verdicts = []
    for score in scores:
        if reason := _get_unmeasured_reason(score, scores):
            verdicts.append(Verdict(score.model, Detector.family, Grade.NOT_MEASURED, f"{score.model} {reason}"))
        else:
            clean_ap = score.before[UNEDITED].ap25
            retentions = {name: score.after[name].ap25 / max(score.before[name].ap25, clean_ap) for name in score.after}
            descriptions = {name: score.format_accuracy(name) for name in score.after}
            verdicts.append(grade_model(score.model, Detector.family, retentions, descriptions))
    return verdicts


def _get_unmeasured_reason(score: DetectionScore, all_scores: Sequence[DetectionScore]) -> str | None:
    if not score.after:
        return score.format_accuracy()
    if (clean_ap := score.before[UNEDITED].ap25) < MIN_CLEAN_AP:
        return f"has an AP25 of only {clean_ap:.1f} on the clean grid"
    other_detections = (other.detections_before for other in all_scores if other is not score)
    if score.boxes_given or any(
        compute_accuracy(other, score.boxes).ap25 >= MIN_CLEAN_AP for other in other_detections
    ):
        return None
    return f"detects {len(score.boxes)} boxes in the clean grid that no other detector confirms; specify the true boxes"
