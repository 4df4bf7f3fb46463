"""Ground-truth boxes and detections, drawn on a view of the scene."""

import itertools

import numpy as np
import torch
from jaxtyping import UInt8
from nerfstudio.cameras.cameras import Cameras
from PIL import Image, ImageDraw

from nerfstudio_protect.aegis.evaluation.detection import MIN_DETECTION_LOGIT
from nerfstudio_protect.aegis.rays import ImageUInt8
from nerfstudio_protect.aegis.voxels.boxes import Proposals
from nerfstudio_protect.aegis.voxels.grid import Boxes

GROUND_TRUTH_COLOR, DETECTION_COLOR = (40, 220, 90), (255, 60, 60)
MAX_DRAWN_DETECTIONS = 20
OUTPUT_LONG_SIDE = 480
BOX_EDGES = [list(pair) for pair in itertools.combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1]


def draw_boxes(
    image: ImageUInt8, camera: Cameras, ground_truth: Boxes, detections: Proposals
) -> UInt8[np.ndarray, "height width 3"]:
    """Draw `ground_truth` in green and the confident `detections` in red, with a pinhole projection of `camera`."""
    height, width = image.shape[:2]
    scale = OUTPUT_LONG_SIDE / max(height, width)
    overlay = Image.fromarray(image.numpy()).resize((round(scale * width), round(scale * height)))
    draw = ImageDraw.Draw(overlay)
    pose, intrinsics = camera.camera_to_worlds[0].cpu(), camera.get_intrinsics_matrices()[0].cpu()
    confident_boxes = detections[detections[:, 6] > MIN_DETECTION_LOGIT][:MAX_DRAWN_DETECTIONS, :6]
    for boxes, color in ((ground_truth.cpu(), GROUND_TRUTH_COLOR), (confident_boxes, DETECTION_COLOR)):
        for box in boxes:
            corners = (torch.cartesian_prod(*box.view(2, 3).T) - pose[:, 3]) @ pose[:, :3] * torch.tensor([1, -1, -1])
            pixels = (scale * (corners / corners[:, 2:]) @ intrinsics.T)[:, :2].clamp(-1e4, 1e4)
            for edge in BOX_EDGES:
                if (corners[edge, 2] > 0).all():
                    draw.line(pixels[edge].flatten().tolist(), color)
    return np.asarray(overlay)
