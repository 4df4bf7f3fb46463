"""Cameras from the transforms.json files of nerfstudio and of NeRF Synthetic."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.raster.types import Intrinsics
from nerfstudio_protect.splats.render import Camera
from nerfstudio_protect.utils.images import MAX_IMAGE_PIXELS

DEFAULT_IMAGE_SIDE = 800
"""NeRF Synthetic files specify a field of view and no image size."""
NEAR_FRACTION = 0.01
"""Distance of the near plane, as a fraction of the mean distance of the cameras from their centroid."""
PINHOLE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")


def read_cameras(path: str | Path, size: int | None = None) -> list[Camera]:
    """Read the cameras of a transforms.json file. Lens distortion is ignored, and no image is opened.

    Args:
        path: The file. Its poses must be in the frame of the scene that they are used with.
        size: Pixels on the longer side of each image. Defaults to the size in the file.

    Returns:
        One camera per entry of `frames`.

    Raises:
        UnreadableFileError: The file is missing or malformed, or describes cameras that are not pinholes.
    """
    try:
        document = json.loads(Path(path).read_bytes())
        frames = [document | frame for frame in document["frames"]]
        poses = np.array([frame["transform_matrix"][:3] for frame in frames], np.float64)
        if poses.shape[1:] != (3, 4) or not np.isfinite(poses).all():
            raise ValueError(f"frames must have finite 4x4 transform_matrix values, got shape {poses.shape}")
        positions = poses[..., 3]
        near = NEAR_FRACTION * (np.linalg.norm(positions - positions.mean(axis=0), axis=1).mean() or 1.0)
        # The file's cameras look along -z with y up.
        rotations = Rotation.from_matrix(poses[..., :3] * [1, -1, -1]).inv().as_matrix()
        cameras = list(map(Camera, positions, rotations, (_parse_intrinsics(frame, near) for frame in frames)))
    except OSError as error:
        raise UnreadableFileError(f"cannot read cameras from {path}: {error.strerror}") from None
    except KeyError as error:
        raise UnreadableFileError(f"cannot read cameras from {path}: field {error} is missing") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UnreadableFileError(f"cannot read cameras from {path}: {error}") from None
    return [camera.resize(size) for camera in cameras] if size else cameras


def _parse_intrinsics(frame: dict[str, Any], near: float) -> Intrinsics:
    if (model := frame.get("camera_model", "OPENCV")) not in PINHOLE_MODELS:
        raise ValueError(f"camera_model must be one of {', '.join(PINHOLE_MODELS)}, got {model!r}")
    width, height = (int(frame.get(name, DEFAULT_IMAGE_SIDE)) for name in "wh")
    if "camera_angle_x" in frame:
        frame = {"fl_x": width / 2 / np.tan(frame["camera_angle_x"] / 2)} | frame
    fx, fy = float(frame["fl_x"]), float(frame.get("fl_y", frame["fl_x"]))
    cx, cy = float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))
    if not (np.isfinite([fx, fy, cx, cy]).all() and min(fx, fy, width, height) > 0):
        raise ValueError(f"fl_x, fl_y, w and h must be positive and finite, got {fx}, {fy}, {width} and {height}")
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"w * h must be at most {MAX_IMAGE_PIXELS:,}, got {width} * {height}")
    return Intrinsics(fx, fy, cx, cy, width, height, near)
