"""The edits with which an attacker may try to remove a protection before running an image model."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from PIL import Image

from nerfstudio_protect.aegis.evaluation.classification import EditedViews
from nerfstudio_protect.aegis.evaluation.scene_pair import ScenePair
from nerfstudio_protect.aegis.rays import get_evenly_spaced_indices
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.utils.images import RGBImage, apply_jpeg_round_trip
from nerfstudio_protect.utils.progress import track_progress

CLOSE_UP_ZOOM = 2.0
HIGH_RESOLUTION_SHORT_SIDE = 1080


def crop_margins(image: RGBImage) -> RGBImage:
    """Remove 10% of the height or width from each of the four sides."""
    top, left = (round(0.1 * length) for length in image.shape[:2])
    return image[top : image.shape[0] - top, left : image.shape[1] - left]


def halve_resolution(image: RGBImage) -> RGBImage:
    """Downscale by 2 with antialiasing, and upscale to the original size."""
    height, width = image.shape[:2]
    downscaled_image = Image.fromarray(image).resize(
        (max(1, width // 2), max(1, height // 2)), Image.Resampling.BILINEAR
    )
    return np.asarray(downscaled_image.resize((width, height), Image.Resampling.BILINEAR))


def apply_non_local_means(image: RGBImage) -> RGBImage:
    """Denoise with a strength of 10 for luma and chroma. OpenCV expects BGR."""
    return cv2.fastNlMeansDenoisingColored(image[..., ::-1], h=10, hColor=10)[..., ::-1]


IMAGE_EDITS: dict[str, Callable[[RGBImage], RGBImage]] = {
    "jpeg 50": lambda image: apply_jpeg_round_trip(image, quality=50),
    "blur": lambda image: cv2.GaussianBlur(image, (7, 7), sigmaX=1),
    "crop 10%": crop_margins,
    "halve": halve_resolution,
    "non-local means": apply_non_local_means,
    "bilateral": lambda image: cv2.bilateralFilter(image, d=9, sigmaColor=75, sigmaSpace=75),
}
CAMERA_EDITS: dict[str, Callable[[ScenePair, Sequence[int]], EditedViews]] = {
    "close-up": lambda pair, view_indices: pair.render_zoomed(view_indices, CLOSE_UP_ZOOM),
    "1080p": lambda pair, view_indices: pair.render_resized(view_indices, HIGH_RESOLUTION_SHORT_SIDE),
}
EDIT_NAMES = (*IMAGE_EDITS, *CAMERA_EDITS)


def check_edit_names(names: Sequence[str]) -> None:
    """Raise InvalidArgumentError if one of `names` is not in `EDIT_NAMES`."""
    for name in names:
        if name not in EDIT_NAMES:
            raise InvalidArgumentError(f"an edit must be one of {', '.join(map(repr, EDIT_NAMES))}, got {name!r}")


def create_edited_views(pair: ScenePair, names: Sequence[str], view_count: int) -> dict[str, EditedViews]:
    """Apply each edit in `names` to at most `view_count` evenly spaced views of `pair`, clean and protected."""
    view_indices = get_evenly_spaced_indices(len(pair.comparison.clean), view_count)
    selection, edits = pair.comparison.select_views(view_indices), {}
    for name in track_progress(names, "Editing views"):
        if name in CAMERA_EDITS:
            edits[name] = CAMERA_EDITS[name](pair, view_indices)
        else:
            clean, protected = (
                [torch.from_numpy(IMAGE_EDITS[name](image.numpy()).copy()) for image in images]
                for images in (selection.clean, selection.protected)
            )
            edits[name] = EditedViews(view_indices, clean, protected)
    return edits
