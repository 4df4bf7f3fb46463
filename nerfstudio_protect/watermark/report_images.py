"""The images of the evidence page."""

from contextlib import suppress

import numpy as np
from jaxtyping import Float

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.images import RGBImage
from nerfstudio_protect.watermark.formatting import covers_whole_scene
from nerfstudio_protect.watermark.highlight import highlight_matches
from nerfstudio_protect.watermark.suspects import RasterSuspect, SceneSuspect, Suspect
from nerfstudio_protect.watermark.verdicts import Attribution

IMAGE_SIZE = 512
TRIAL_VIEW_COUNT, TRIAL_IMAGE_SIZE = 8, 96
LOCATION_VIEW_COUNT, LOCATION_IMAGE_SIZE = 3, 288
BACKGROUND_GRAY_LEVEL = 0.15
"""Darker than most scans, and than the unmarked Gaussians of a highlighted scene."""
CONTEXT_FACTOR = 3.0
"""The view of a small part is at most this many times as wide as the part."""


def render_comparison(suspect: Suspect, attribution: Attribution) -> tuple[RGBImage | None, RGBImage]:
    """Return an image of the original, if it is available, and one of the marked part of `suspect`.

    Both are from the same camera if `attribution` has a detection or an alignment.
    """
    if (detection := attribution.detection) and detection.suspect_image is not None:
        return detection.original_image, detection.suspect_image
    original = None
    if attribution.work:
        with suppress(UnreadableFileError):
            original = attribution.work.read_original().select_finest_level()
    if isinstance(suspect, SceneSuspect):
        rows = attribution.match.rows
        is_whole_scene = covers_whole_scene(attribution.match, suspect.splats)
        part = suspect.splats.select_finest_level() if is_whole_scene else suspect.splats.take(rows)
        if original and attribution.alignment:
            return _render_aligned(original, attribution.alignment.to_original.transform_splats(part))
        (suspect_image,) = _render_views(part, 1, IMAGE_SIZE)
    else:
        assert isinstance(suspect, RasterSuspect)
        suspect_image = suspect.get_middle_image()
    return _render_views(original, 1, IMAGE_SIZE)[0] if original else None, suspect_image


def render_location(suspect: Suspect, attribution: Attribution) -> list[RGBImage]:
    """Return views of `suspect` with the match in red, or none unless the match is a part of a scene."""
    match = attribution.match
    if not isinstance(suspect, SceneSuspect) or not len(match.rows) or covers_whole_scene(match, suspect.splats):
        return []
    highlighted_splats = highlight_matches(suspect.splats, [match]).select_finest_level()
    return _render_views(highlighted_splats, LOCATION_VIEW_COUNT, LOCATION_IMAGE_SIZE)


def _render_image(splats: Splats, camera: Camera) -> RGBImage:
    return composite_to_uint8(render(splats, camera), BACKGROUND_GRAY_LEVEL)


def _render_views(splats: Splats, view_count: int, image_size: int) -> list[RGBImage]:
    return [_render_image(splats, camera) for camera in pick_cameras(splats, view_count, image_size)]


def _render_aligned(original: Splats, part: Splats) -> tuple[RGBImage, RGBImage]:
    """Render both scenes from the view of `original` in which `part` is largest and least occluded."""

    def measure_visible_area(camera: Camera) -> float:
        original_rgba, part_rgba = render(original, camera), render(part, camera)
        return float(np.sum(part_rgba[..., 3] * (np.abs(original_rgba - part_rgba).max(axis=-1) < 0.1)))

    points = part.means[part.get_finite_mask()]
    cameras = [_zoom_to_points(camera, points) for camera in pick_cameras(original, TRIAL_VIEW_COUNT, TRIAL_IMAGE_SIZE)]
    camera = max(cameras, key=measure_visible_area).resize(IMAGE_SIZE)
    return _render_image(original, camera), _render_image(part, camera)


def _zoom_to_points(camera: Camera, points: Float[np.ndarray, "n 3"]) -> Camera:
    """Return `camera`, with a smaller field of view if `points` cover a small fraction of the image."""
    center = np.median(points, axis=0)
    radius = np.quantile(np.linalg.norm(points - center, axis=1), 0.9)
    half_tangent = CONTEXT_FACTOR * radius / np.linalg.norm(center - camera.position)
    if not 0 < half_tangent < camera.intrinsics.cx / camera.intrinsics.fx:
        return camera
    fov_degrees = 2 * np.degrees(np.arctan(half_tangent))
    return Camera.look_at(camera.position, center, -camera.rotation[1], camera.intrinsics.width, fov_degrees)
