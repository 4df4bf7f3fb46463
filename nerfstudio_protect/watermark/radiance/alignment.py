"""Dense alignment of a suspect image with renders of the original, by optical flow."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from nerfstudio_protect.splats.render import Camera, Renderer, get_depth
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.radiance.pose import Pixels, Points, fit_camera
from nerfstudio_protect.watermark.radiance.residual import FloatImage, estimate_background

COARSE_SIZE = 288
FINE_SIZE = 900
"""Limits on the side of a square with the area of the aligned region."""
MAX_COARSE_ITERATIONS = 6
MAX_CORRESPONDENCE_COUNT = 1200
MIN_CORRESPONDENCE_COUNT = 40
MIN_REGION_SIDE = 32
MIN_CORRELATION = 0.33
"""Minimum correlation of two contrast-normalized images of the same scene."""
CONVERGED_CORRELATION, MIN_CORRELATION_GAIN = 0.9, 0.03


class Alignment(NamedTuple):
    """A camera of the original that renders a suspect image."""

    camera: Camera
    correlation: float
    points: Points
    pixels: Pixels
    """Pixel coordinates of `points` in the suspect image."""


class AlignedView(NamedTuple):
    """One suspect image, and the recovered camera in the original's frame."""

    image_index: int
    image: RGBImage
    alignment: Alignment


def estimate_coarse_alignment(image: RGBImage, renderer: Renderer, camera: Camera) -> Alignment | None:
    """Refine `camera` to about a pixel, or return None if `image` does not match the render of `renderer`."""
    alignment = None
    for _ in range(MAX_COARSE_ITERATIONS):
        previous_alignment = alignment
        if not (alignment := _refine_camera(image, renderer, camera, COARSE_SIZE)):
            return None
        camera = alignment.camera
        if alignment.correlation > CONVERGED_CORRELATION or (
            previous_alignment and alignment.correlation < previous_alignment.correlation + MIN_CORRELATION_GAIN
        ):
            break
    return alignment if alignment and alignment.correlation >= MIN_CORRELATION else None


def refine_alignment(image: RGBImage, renderer: Renderer, alignment: Alignment) -> Alignment:
    """Refine the result of `estimate_coarse_alignment` to a fraction of a pixel."""
    return _refine_camera(image, renderer, alignment.camera, FINE_SIZE) or alignment


def crop_to_scene(image: RGBImage, renderer: Renderer, camera: Camera, size: int) -> tuple[FloatImage, Camera] | None:
    """Return the region of `image` that the scene covers, with at most `size` squared pixels, and its camera."""
    height, width = image.shape[:2]
    pixels, depths = camera.project(renderer.splats.means[:: len(renderer.splats) // 5000 + 1])
    pixels = pixels[(depths > camera.intrinsics.near) & np.isfinite(pixels).all(axis=1)]
    if not len(pixels):
        return None
    lower_bounds, upper_bounds = np.quantile(pixels, [0.002, 0.998], axis=0)
    margin = 0.06 * (upper_bounds - lower_bounds).max() + 4
    (left, top), (right, bottom) = np.clip([lower_bounds - margin, upper_bounds + margin], 0, (width, height)).astype(
        int
    )
    scale = min(1.0, size / np.sqrt(max((right - left) * (bottom - top), 1)))
    new_width, new_height = round(scale * (right - left)), round(scale * (bottom - top))
    if min(new_width, new_height) < MIN_REGION_SIDE:
        return None
    region = cv2.resize(image[top:bottom, left:right], (new_width, new_height), interpolation=cv2.INTER_AREA)
    fx, fy, cx, cy = camera.intrinsics[:4]
    scale_x, scale_y = new_width / (right - left), new_height / (bottom - top)
    intrinsics = camera.intrinsics._replace(
        fx=scale_x * fx,
        fy=scale_y * fy,
        cx=scale_x * (cx - left),
        cy=scale_y * (cy - top),
        width=new_width,
        height=new_height,
    )
    return region.astype(np.float32) / 255, replace(camera, intrinsics=intrinsics)


def _refine_camera(image: RGBImage, renderer: Renderer, camera: Camera, size: int) -> Alignment | None:
    """Run one iteration. The result's correlation is that of `camera`, before the update."""
    if not (crop := crop_to_scene(image, renderer, camera, size)):
        return None
    region, region_camera = crop
    frame = renderer.render_frame(region_camera)
    alpha = np.ascontiguousarray(frame.image[..., 3])
    suspect_gray, original_gray = (
        cv2.cvtColor(rgb.clip(0, 1), cv2.COLOR_RGB2GRAY) for rgb in (region, frame.image[..., :3])
    )
    original_gray += (1 - alpha) * estimate_background(suspect_gray, alpha)
    suspect, original = _normalize_contrast(suspect_gray), _normalize_contrast(original_gray)
    is_interior = cv2.erode(alpha, np.ones((5, 5), np.uint8)) > 0.5
    texture = cv2.cornerMinEigenVal(original_gray, 7)
    if is_interior.sum() < 2 * MIN_CORRESPONDENCE_COUNT:
        return None
    y, x = np.nonzero(is_interior & (texture >= np.median(texture[is_interior])))
    suspect_values, original_values = (gray[y, x] - 128.0 for gray in (suspect, original))
    correlation = float(
        suspect_values @ original_values / (np.linalg.norm(suspect_values) * np.linalg.norm(original_values) or 1.0)
    )

    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(0)
    flow_estimator.setVariationalRefinementIterations(0)
    flow = flow_estimator.calc(original, suspect, np.empty(0, np.float32))
    sample_indices = np.random.default_rng(0).permutation(len(x))[:MAX_CORRESPONDENCE_COUNT]
    x, y = x[sample_indices], y[sample_indices]
    centers, depths = np.column_stack([x, y]) + 0.5, get_depth(frame)[y, x]
    points = region_camera.unproject(centers, depths)
    pixels = camera.project(region_camera.unproject(centers + flow[y, x], depths))[0]
    pixel_size = camera.intrinsics.fx / region_camera.intrinsics.fx
    tolerance = pixel_size * np.clip(0.7 * np.median(np.linalg.norm(flow[y, x], axis=1)), 0.15, 2)
    return Alignment(fit_camera(camera, points, pixels, tolerance), correlation, points, pixels)


def _normalize_contrast(gray: Float[np.ndarray, "height width"]) -> np.ndarray:
    """Return `gray` as uint8 with a local mean of 128 and a constant local contrast, which removes a color grade."""
    detail = cv2.GaussianBlur(gray, (0, 0), 0.8) - cv2.blur(cv2.blur(gray, (13, 13)), (13, 13))
    deviation = np.sqrt(cv2.blur(detail * detail, (21, 21)).clip(min=0) + 1e-4)
    return (128.5 + 45 * detail / deviation).clip(0, 255).astype(np.uint8)
