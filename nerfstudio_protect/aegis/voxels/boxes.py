"""Axis-aligned boxes: ground-truth files, non-maximum suppression, and NeRF-RPN's recall and average precision."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from nerfstudio_protect.aegis.voxels.grid import Boxes
from nerfstudio_protect.errors import UnreadableFileError

Proposals = Float[Tensor, "proposals 7"]
"""A box and a logit in each row."""

PRE_NMS_TOP_K, POST_NMS_TOP_K = 2500, 300
NMS_IOU_THRESHOLD = 0.1


def read_boxes(path: str | Path) -> list[list[float]]:
    """Read ground-truth boxes.

    Args:
        path: JSON file with a list "objects", in which each entry's "bound_box" lists two or more corners.

    Returns:
        The minimum and maximum corner of each entry, as six numbers.

    Raises:
        UnreadableFileError: The file is missing or malformed, or a box has no volume.
    """
    try:
        entries = json.loads(Path(path).read_bytes())["objects"]
        corner_sets = [torch.tensor(entry["bound_box"], dtype=torch.float32).view(-1, 3) for entry in entries]
        boxes = torch.stack([torch.cat(corners.aminmax(dim=0)) for corners in corner_sets])
    except OSError as error:
        raise UnreadableFileError(f"cannot read the boxes in {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RuntimeError, IndexError) as error:
        example = '{"objects": [{"bound_box": [[0, 0, 0], [1, 2, 1]]}]}'
        raise UnreadableFileError(f"{path} is not a JSON file of boxes, such as {example}") from error
    for index, box in enumerate(boxes):
        if not (box.isfinite().all() and (box[3:] > box[:3]).all()):
            raise UnreadableFileError(f"box {index} of {path} must have a finite, positive volume, got {box.tolist()}")
    return boxes.tolist()


def transform_boxes(boxes: list[list[float]], transform: Float[Tensor, "3 4"], scale: float) -> Boxes:
    """Apply a data parser's `transform` and `scale` to `boxes`, and return their axis-aligned bounding boxes."""
    minimum, maximum = torch.tensor(boxes).split(3, dim=1)
    centers = (minimum + maximum) / 2 @ transform[:, :3].T + transform[:, 3]
    half_extents = (maximum - minimum) / 2 @ transform[:, :3].T.abs()
    return scale * torch.cat([centers - half_extents, centers + half_extents], dim=1)


def compute_iou(first: Boxes, second: Boxes) -> Float[Tensor, "first second"]:
    """Return the intersection over union of every pair of boxes."""
    from monai.data.box_utils import box_iou

    return torch.as_tensor(box_iou(first, second))


def apply_nms(proposals: Proposals) -> Proposals:
    """Apply non-maximum suppression without a score threshold. The result is on the CPU, in descending logit order."""
    from monai.data.box_utils import non_max_suppression

    top_proposals = proposals.detach()[proposals[:, 6].topk(min(PRE_NMS_TOP_K, len(proposals))).indices].cpu()
    return top_proposals[
        non_max_suppression(top_proposals[:, :6], top_proposals[:, 6], NMS_IOU_THRESHOLD, POST_NMS_TOP_K)
    ]


@dataclass(frozen=True)
class Accuracy:
    """Recall and average precision in percent, at IoU thresholds of 0.25 and 0.5."""

    recall25: float
    recall50: float
    ap25: float
    ap50: float


def compute_accuracy(detections: Proposals, ground_truth: Boxes) -> Accuracy:
    """Return the accuracy of `detections`, which are in descending logit order, on at least one `ground_truth` box."""
    iou = compute_iou(detections[:, :6], ground_truth)
    (recall25, ap25), (recall50, ap50) = (_compute_recall_and_ap(iou, threshold) for threshold in (0.25, 0.5))
    return Accuracy(recall25, recall50, ap25, ap50)


def _compute_recall_and_ap(iou: Float[Tensor, "detections boxes"], threshold: float) -> tuple[float, float]:
    """Follow Pascal VOC: only a box's first match is a true positive, and precision is interpolated."""
    box_count = iou.shape[1]
    max_iou, box_indices = iou.max(dim=1)
    matches = (max_iou > threshold)[:, None] & (box_indices[:, None] == torch.arange(box_count))
    ranks = (matches & (matches.cumsum(dim=0) == 1)).any(dim=1).nonzero()[:, 0] + 1
    precisions = torch.arange(1, len(ranks) + 1) / ranks
    return 100 * len(ranks) / box_count, 100 * float(precisions.flip(0).cummax(0)[0].sum()) / box_count
