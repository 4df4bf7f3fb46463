"""Training of the detector on crops of procedural rooms."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from monai.apps.detection.utils.ATSS_matcher import ATSSMatcher
from monai.data.box_utils import box_centers, box_pair_giou
from numpy.random import Generator
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from nerfstudio_protect.aegis.detector.network import ProposalNetwork, save_network
from nerfstudio_protect.aegis.detector.synthetic_objects import Surface, extract_surface
from nerfstudio_protect.aegis.detector.synthetic_rooms import generate_room
from nerfstudio_protect.aegis.detector.voxelization import voxelize_room
from nerfstudio_protect.aegis.voxels.grid import Boxes, Grid, VoxelGrid
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.formats import read_splats, stored_files
from nerfstudio_protect.utils.atomic_write import atomic_write, validate_output_path
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.utils.progress import track_progress

DEFAULT_STEP_COUNT = 10_000
LEARNING_RATE, WARMUP_STEPS = 0.004, 100
BATCH_SIZE = 4
CROP_SHAPE = (48, 48, 48)
RESOLUTION_RANGE = (92, 164)
ROOM_BOX = torch.tensor([[-1.0, -1.0, -1.0], [1.0, 1.0, 0.5]])
ROOM_BUFFER_SIZE, STEPS_PER_ROOM = 100, 12
ATSS_CANDIDATE_COUNT = 27


def train_detector(
    objects: Sequence[str | Path],
    output: str | Path,
    backbone: str = "resnet",
    steps: int = DEFAULT_STEP_COUNT,
    overwrite: bool = False,
) -> None:
    """Train a detector of objects on tables, and write its weights.

    Args:
        objects: Splat files of single objects with -y up, to use in addition to the procedural objects.
        output: The safetensors file to write.
        backbone: "resnet" or "vgg".
        steps: Number of training steps.
        overwrite: Whether to replace an existing `output`.

    Raises:
        InvalidArgumentError: An argument is out of range.
        OutputExistsError: `output` exists and must not be replaced.
        UnreadableFileError: One of `objects` cannot be read.
    """
    output, inputs = Path(output), [file for path in objects for file in stored_files(path)]
    validate_output_path(output, inputs, overwrite=overwrite)
    if steps < 1:
        raise InvalidArgumentError(f"steps must be at least 1, got {steps}")
    rng = np.random.default_rng(list(backbone.encode()))
    torch.manual_seed(rng.integers(2**31))
    device = get_default_device()
    network = ProposalNetwork(backbone).to(device)
    scans = [extract_surface(read_splats(path)) for path in objects]
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    scheduler = create_lr_scheduler(optimizer, steps, WARMUP_STEPS)
    rooms: deque[tuple[Grid, Boxes]] = deque(maxlen=ROOM_BUFFER_SIZE)
    for step in track_progress(range(steps), "Training the detector"):
        if step % STEPS_PER_ROOM == 0 or step < ROOM_BUFFER_SIZE // 5:
            rooms.append(_generate_room_grid(rng, scans))
        crops = [_sample_crop(*rooms[index], rng) for index in rng.integers(len(rooms), size=BATCH_SIZE)]
        proposals, anchors = network(torch.stack([grid for grid, _ in crops]).to(device))
        optimizer.zero_grad()
        _compute_loss(proposals, anchors, [boxes.to(device) for _, boxes in crops]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
        scheduler.step()
    with atomic_write(output, inputs, overwrite=overwrite) as temp_path:
        save_network(network, temp_path)


def _generate_room_grid(rng: Generator, scans: Sequence[Surface]) -> tuple[Grid, Boxes]:
    voxel_grid = VoxelGrid.from_box(ROOM_BOX, int(rng.integers(*RESOLUTION_RANGE)))
    room = generate_room(rng, 0.6 * voxel_grid.voxel_size, scans, int(rng.integers(8, 50)))
    return voxelize_room(room, voxel_grid, rng).half(), voxel_grid.to_voxels(torch.tensor(room.boxes).float())


def _sample_crop(grid: Grid, boxes: Boxes, rng: Generator) -> tuple[Grid, Boxes]:
    """Return a crop, usually around an object, with random flips, channel order, gamma and noise."""
    size = torch.tensor(CROP_SHAPE)
    max_start = torch.tensor(grid.shape[1:]) - size
    start = max_start * torch.tensor(rng.random(3))
    if rng.random() < 0.65:
        start = box_centers(boxes)[rng.integers(len(boxes))] - size * torch.tensor(rng.uniform(0.2, 0.8, 3))
    start = start.long().clamp(min=0).minimum(max_start)
    grid = grid[(slice(None), *map(slice, start, start + size))].float()[[*rng.permutation(3), 3]]
    grid, boxes = _flip_crop(grid, boxes - start.repeat(2), *(rng.random(3) < 0.5).tolist())
    grid[:3] **= rng.uniform(0.5, 2)
    grid[3] **= rng.uniform(0.7, 1.5)
    if rng.random() < 0.25:
        grid = (grid + rng.uniform(0, 0.12) * torch.randn_like(grid)).clamp(0, 1)
    centers = torch.as_tensor(box_centers(boxes))
    return grid, boxes[((centers > 0) & (centers < size)).all(dim=1)]


def _flip_crop(grid: Grid, boxes: Boxes, flip_x: bool, flip_y: bool, swap_xy: bool) -> tuple[Grid, Boxes]:
    corners = boxes.view(-1, 2, 3).clone()
    axes = [axis for axis, is_flipped in enumerate((flip_x, flip_y)) if is_flipped]
    for axis in axes:
        corners[..., axis] = grid.shape[axis + 1] - corners[..., axis].flip(1)
    grid = grid.flip([axis + 1 for axis in axes])
    return (grid.transpose(1, 2), corners[..., [1, 0, 2]].flatten(1)) if swap_xy else (grid, corners.flatten(1))


def _compute_loss(
    proposals: Float[Tensor, "batch anchors 7"], anchors: Boxes, ground_truths: Sequence[Boxes]
) -> Float[Tensor, ""]:
    """Return the focal loss of all logits plus the GIoU loss of the matched boxes, per matched anchor."""
    matcher = ATSSMatcher(ATSS_CANDIDATE_COUNT, center_in_gt=False)
    labels, gious = torch.zeros_like(proposals[..., 6]), []
    for item_proposals, boxes, item_labels in zip(proposals, ground_truths, labels, strict=True):
        matches = matcher(boxes, anchors, [len(anchors)], 1)[1]
        is_matched = matches >= 0
        item_labels[is_matched] = 1
        gious.append(torch.as_tensor(box_pair_giou(item_proposals[is_matched, :6], boxes[matches[is_matched]])))
    focal_loss = sigmoid_focal_loss(proposals[..., 6], labels, alpha=0.4, reduction="sum")
    return (focal_loss + (1 - torch.cat(gious)).sum()) / labels.sum().clamp(min=20)
