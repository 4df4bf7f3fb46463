"""A NeRF as a `DifferentiableScene`."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.rays import (
    ImageBatch,
    ImageFloat,
    downscale_camera,
    generate_camera_rays,
    get_evenly_spaced_indices,
    render_rays,
)
from nerfstudio_protect.aegis.training.differentiable_scene import TRAINING_SHORT_SIDE, DifferentiableScene
from nerfstudio_protect.aegis.training.view_cache import MAX_CACHED_VIEWS, CachedView, cache_view, render_cached_views
from nerfstudio_protect.errors import RunError
from nerfstudio_protect.utils.progress import track_progress

MAX_VIEW_PIXELS = 100_000
MAX_CACHE_PIXELS = 8_000_000
"""Bounds the cache at 0.8 GB."""
FINE_TUNING_RAY_COUNT = 8192
"""Number of rays per view that propagate gradients to a fine-tuned model, which bounds memory."""


class NerfScene(DifferentiableScene):
    """Renders training views from a cache of the base model's samples, or through a fine-tuned model."""

    def __init__(self, protected_scene: ProtectedScene, cameras: Cameras) -> None:
        """Cache evenly spaced views among `cameras`.

        Raises:
            RunError: No view has a covered pixel.
        """
        self.protected_scene, self.cameras = protected_scene, cameras
        view_pixels = min(MAX_VIEW_PIXELS, int((cameras.height * cameras.width).max()))
        indices = get_evenly_spaced_indices(len(cameras), min(MAX_CACHED_VIEWS, MAX_CACHE_PIXELS // view_pixels))
        views = (
            cache_view(protected_scene, self.generate_rays(index), index)
            for index in track_progress(indices, "Sampling the base model")
        )
        self.views = [view for view in views if view.rays.is_covered.any()]
        if not self.views:
            raise RunError(f"the base run renders empty images from all {len(indices)} sampled training cameras")
        self.clean_images = [view.clean for view in self.views]
        covered_count = sum(int(view.rays.is_covered.sum()) for view in self.views)
        self.coverage = covered_count / sum(image[..., 0].numel() for image in self.clean_images)

    def generate_rays(self, camera_index: int) -> RayBundle:
        """Return the (height, width) rays of a camera at the training resolution, on the scene's device."""
        camera = downscale_camera(self.cameras[camera_index], MAX_VIEW_PIXELS, TRAINING_SHORT_SIDE)
        return generate_camera_rays(camera.to(self.protected_scene.device), camera_index)

    def render_views(self, view_indices: Sequence[int]) -> ImageBatch:
        views, perturbation = [self.views[index] for index in view_indices], self.protected_scene.protection
        if perturbation is None:
            return torch.stack([self._render_fine_tuned(view) for view in views])
        return render_cached_views(views, perturbation)

    def measure_visible_surface(self) -> tuple[Float[Tensor, "3"], float]:
        centers, pixel_sizes = [], []
        for view in self.views:
            rays = self.generate_rays(view.camera_index).flatten()[view.rays.pixel_indices[view.rays.is_covered]]
            anchors = view.rays.anchors[view.rays.is_covered]
            centers.append(anchors.median(dim=0).values)
            pixel_sizes.append(((anchors - rays.origins).norm(dim=1) * rays.pixel_area[:, 0].sqrt()).median())
        return torch.stack(centers).median(dim=0).values, float(torch.stack(pixel_sizes).median())

    def _render_fine_tuned(self, view: CachedView) -> ImageFloat:
        scene, rays = self.protected_scene, self.generate_rays(view.camera_index).flatten()
        shuffled_indices = view.rays.pixel_indices[torch.randperm(len(view.rays.pixel_indices))]
        trained_indices, other_indices = shuffled_indices.tensor_split([FINE_TUNING_RAY_COUNT])
        pixels = view.clean.flatten(0, 1).float()
        with torch.no_grad():
            pixels[other_indices] = render_rays(scene, rays[other_indices], scene.device)[0]
        pixels[trained_indices] = render_rays(scene, rays[trained_indices], scene.device)[0]
        return pixels.view(view.clean.shape)
