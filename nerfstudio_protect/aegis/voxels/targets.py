"""3D detectors that a scene is protected against. To add one, subclass `Detector`."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from nerfstudio_protect.aegis.voxels.boxes import Proposals, compute_iou
from nerfstudio_protect.aegis.voxels.grid import Boxes, Grid

MIN_POSITIVE_IOU = 0.05
"""A proposal with a greater IoU with a ground-truth box reveals the location of that box."""
FALSE_POSITIVE_COUNT = 600
"""Number of false positives whose logits the margin raises."""
CELL_SIZE = 8
"""Only the best false positive in each cube of this many voxels per side counts, so that they survive NMS."""


class Detector(ABC):
    """A frozen 3D detector. A subclass only has to implement `read`."""

    name = "detector"
    family = "3D detector"
    resolution = 128
    """Number of voxels along the longest side of its input. Training and audits also use nearby resolutions."""

    @abstractmethod
    def read(self, grid: Grid, /) -> Proposals:
        """Return all proposals before NMS: a box in voxel coordinates, and a logit that is differentiable in `grid`."""

    def compute_margin(self, proposals: Proposals, boxes: Boxes) -> Float[Tensor, ""]:
        """Return the mean logit of the ground-truth `boxes` minus the mean logit of the best false positives."""
        logits, is_match = proposals[:, 6], compute_iou(proposals[:, :6].detach(), boxes) > MIN_POSITIVE_IOU
        box_logits = [logits[column].logsumexp(dim=0) for column in is_match.T if column.any()]
        is_negative = ~is_match.any(dim=1)
        negatives = proposals[is_negative].detach()
        cells = ((negatives[:, :3] + negatives[:, 3:6]) / (2 * CELL_SIZE)).clamp(0, 1023).long()
        keys, cell_indices = ((cells[:, 0] * 1024 + cells[:, 1]) * 1024 + cells[:, 2]).unique(return_inverse=True)
        cell_logits = logits.new_zeros(len(keys))
        cell_logits = cell_logits.scatter_reduce(0, cell_indices, logits[is_negative], "amax", include_self=False)
        false_logits = cell_logits.topk(min(FALSE_POSITIVE_COUNT, len(keys))).values
        return sum(box_logits, logits[:0].sum()) / len(boxes) - false_logits.sum() / max(1, len(false_logits))

    def compute_task_loss(self, proposals: Proposals, boxes: Boxes) -> Float[Tensor, ""]:
        """Return the focal loss of `proposals`, where a positive has an IoU above 0.25 with one of `boxes`."""
        labels = (compute_iou(proposals[:, :6].detach(), boxes).amax(dim=1) > 0.25).float()
        return sigmoid_focal_loss(proposals[:, 6], labels, reduction="sum") / labels.sum().clamp(min=1)


class NetworkDetector(Detector):
    """A detector that wraps a `ProposalNetwork`."""

    def __init__(self, name: str, network: torch.nn.Module) -> None:
        self.name, self.network = name, network

    def read(self, grid: Grid, /) -> Proposals:
        return self.network.to(grid.device)(grid[None])[0][0]
