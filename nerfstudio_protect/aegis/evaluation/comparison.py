"""Pairs of clean and protected 8-bit renders, and their PSNR."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from nerfstudio.cameras.cameras import Cameras
from torch import Tensor

from nerfstudio_protect.aegis.budget import extract_chroma
from nerfstudio_protect.aegis.rays import (
    MIN_COVERED_OPACITY,
    ImageUInt8,
    Renderer,
    downscale_camera,
    generate_camera_rays,
    get_evenly_spaced_indices,
    render_rays,
    to_uint8,
)
from nerfstudio_protect.utils.metrics import mse_to_psnr
from nerfstudio_protect.utils.progress import track_progress

EVALUATION_VIEW_COUNT = 25
MAX_VIEW_PIXELS = 500_000
MAX_EMPTY_OPACITY = 1e-3
"""A pixel with less opacity differs from the background by less than half an 8-bit level."""


@dataclass(frozen=True)
class Comparison:
    """Renders of the same views with and without protection. Each PSNR pools the squared error of all views."""

    clean: Sequence[ImageUInt8]
    protected: Sequence[ImageUInt8]
    coverage_masks: Sequence[Bool[Tensor, "height width"]]
    """The pixels that the clean scene covers."""

    @property
    def psnr(self) -> float:
        """PSNR over all pixels."""
        return _compute_pooled_psnr(self._compute_differences())

    @property
    def object_psnr(self) -> float:
        """PSNR over covered pixels."""
        return _compute_pooled_psnr(self._compute_covered_differences())

    @property
    def chroma_psnr(self) -> float:
        """PSNR of the chroma over covered pixels."""
        return _compute_pooled_psnr(map(extract_chroma, self._compute_covered_differences()))

    def select_views(self, indices: Sequence[int]) -> "Comparison":
        """Return the comparison of the views at `indices`."""
        return Comparison(
            *([views[index] for index in indices] for views in (self.clean, self.protected, self.coverage_masks))
        )

    def _compute_differences(self) -> Iterable[Float[Tensor, "height width 3"]]:
        return ((protected.float() - clean) / 255 for clean, protected in zip(self.clean, self.protected, strict=True))

    def _compute_covered_differences(self) -> Iterable[Float[Tensor, "pixels 3"]]:
        return (
            difference[mask] for difference, mask in zip(self._compute_differences(), self.coverage_masks, strict=True)
        )


def _compute_pooled_psnr(differences: Iterable[Tensor]) -> float:
    squared_error, value_count = 0.0, 0
    for difference in differences:
        squared_error += float(difference.square().sum())
        value_count += difference.numel()
    return mse_to_psnr(squared_error / max(1, value_count))


class ReferenceRenders:
    """Clean renders of a NeRF, cached for comparison with several protected versions."""

    @torch.no_grad()
    def __init__(
        self, clean_renderer: Renderer, cameras: Cameras, device: torch.device, view_count: int = EVALUATION_VIEW_COUNT
    ) -> None:
        """Render at most `view_count` evenly spaced `cameras`, each with at most `MAX_VIEW_PIXELS` pixels."""
        self.device = device
        indices = get_evenly_spaced_indices(len(cameras), view_count)
        self.cameras = [downscale_camera(cameras[index], MAX_VIEW_PIXELS) for index in indices]
        self.images, self.coverage_masks, self._is_non_empty = [], [], []
        for camera in track_progress(self.cameras, "Rendering clean views"):
            image, opacity = render_rays(clean_renderer, generate_camera_rays(camera), device)
            self.images.append(to_uint8(image).cpu())
            self.coverage_masks.append(opacity.cpu() > MIN_COVERED_OPACITY)
            self._is_non_empty.append(opacity.cpu() > MAX_EMPTY_OPACITY)

    @torch.no_grad()
    def compare_renders(self, renderer: Renderer, skips_empty_pixels: bool = False) -> Comparison:
        """Render the same cameras with `renderer`.

        `skips_empty_pixels` copies the pixels that are empty in the clean render. It is valid only if `renderer` adds
        no density to empty space.
        """
        images = []
        for index, camera in enumerate(track_progress(self.cameras, "Rendering protected views")):
            image, mask = self.images[index].clone(), self._is_non_empty[index] | (not skips_empty_pixels)
            image[mask] = to_uint8(render_rays(renderer, generate_camera_rays(camera)[mask], self.device)[0]).cpu()
            images.append(image)
        return Comparison(self.images, images, self.coverage_masks)
