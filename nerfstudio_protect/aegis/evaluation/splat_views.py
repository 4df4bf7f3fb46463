"""Evaluation views of a protected splat and of its original."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from nerfstudio_protect.aegis.evaluation.classification import EditedViews
from nerfstudio_protect.aegis.evaluation.comparison import EVALUATION_VIEW_COUNT, Comparison
from nerfstudio_protect.aegis.evaluation.scene_pair import ScenePair
from nerfstudio_protect.aegis.rays import MIN_COVERED_OPACITY
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.render import Camera, composite_to_uint8, render
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.utils.device import get_default_device
from nerfstudio_protect.utils.progress import track_progress

VIEW_SIZE = 448


class SplatPair(ScenePair):
    """Renders on a white background, from the cameras that `pick_cameras` selects for `original` by default."""

    def __init__(self, original: Splats, protected: Splats, view_count: int = EVALUATION_VIEW_COUNT) -> None:
        self.original, self.protected, self.device = original, protected, torch.device(get_default_device())
        self.cameras = pick_cameras(original, view_count, VIEW_SIZE)

    @functools.cached_property
    def comparison(self) -> Comparison:
        return self._render_views(self.cameras)

    def render_zoomed(self, view_indices: Sequence[int], zoom: float) -> EditedViews:
        cameras = []
        for index in view_indices:
            intrinsics = self.cameras[index].intrinsics
            zoomed_intrinsics = intrinsics._replace(fx=zoom * intrinsics.fx, fy=zoom * intrinsics.fy)
            cameras.append(replace(self.cameras[index], intrinsics=zoomed_intrinsics))
        views = self._render_views(cameras)
        return EditedViews(view_indices, views.clean, views.protected)

    def render_resized(self, view_indices: Sequence[int], short_side: int) -> EditedViews:
        views = self._render_views([self.cameras[index].resize(short_side) for index in view_indices])
        return EditedViews(view_indices, views.clean, views.protected)

    def _render_views(self, cameras: Sequence[Camera]) -> Comparison:
        clean_images, protected_images, coverage_masks = [], [], []
        for camera in track_progress(cameras, "Rendering views"):
            rgba = render(self.original, camera)
            clean_images.append(torch.from_numpy(composite_to_uint8(rgba)))
            protected_images.append(torch.from_numpy(composite_to_uint8(render(self.protected, camera))))
            coverage_masks.append(torch.from_numpy(rgba[..., 3] > MIN_COVERED_OPACITY))
        return Comparison(clean_images, protected_images, coverage_masks)


def compare_splats(original: Splats, protected: Splats, view_count: int = EVALUATION_VIEW_COUNT) -> Comparison:
    """Return the unedited views that an audit of `protected` against `original` uses."""
    return SplatPair(original, protected, view_count).comparison
