"""A Gaussian splat as a `DifferentiableScene`.

The perturbation is the same spatial field as for a NeRF, evaluated at each Gaussian's mean. A Gaussian's optical depth,
-log(1 - opacity), takes the role of density. Free parameters per Gaussian would overfit one renderer's low-pass filter.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.rays import MIN_COVERED_OPACITY, ImageBatch, ImageFloat
from nerfstudio_protect.aegis.training.differentiable_scene import TRAINING_SHORT_SIDE, DifferentiableScene
from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians
from nerfstudio_protect.splats.render import Camera, to_render_arrays
from nerfstudio_protect.splats.scene import SH_C0, Splats
from nerfstudio_protect.utils.progress import track_progress

BACKGROUNDS = (1.0, 1.0, 0.0)
SUPERSAMPLING_FACTORS = (1, 2)
"""Training views cycle through these and `BACKGROUNDS`, so that the perturbation depends on neither."""
MAX_OPACITY_LOGIT = 12.0
"""Logits are clamped to plus and minus this, which keeps optical depths positive and finite."""


class SplatScene(DifferentiableScene):
    """Renders training views with the differentiable rasterizer. Coordinates are relative to `origin`."""

    def __init__(self, splats: Splats, cameras: Sequence[Camera], perturbation: SurfacePerturbation) -> None:
        """Render the clean views of `cameras` on the device of `perturbation`.

        Raises:
            InvalidArgumentError: No view has a covered pixel.
        """
        self.splats, self.perturbation = splats, perturbation
        self.cameras = [camera.resize(TRAINING_SHORT_SIDE) for camera in cameras]
        self.origin = np.median(splats.means[splats.get_finite_mask()], axis=0).astype(np.float64)
        rendered_splats = splats.select_finest_level()
        self.gaussians = self._to_tensors(rendered_splats.take(rendered_splats.get_finite_mask()))
        self.clean_images, coverages, self._pixel_sizes = [], [], []
        for view_index in track_progress(range(len(cameras)), "Rendering clean views"):
            image, alpha, depth = self._render_view(self.gaussians, view_index)
            is_covered = alpha > MIN_COVERED_OPACITY
            self.clean_images.append(image)
            coverages.append(is_covered.float().mean())
            self._pixel_sizes.append((depth / alpha)[is_covered].median() / self.cameras[view_index].intrinsics.fx)
        self.coverage = float(torch.stack(coverages).mean())
        if not self.coverage:
            raise InvalidArgumentError(f"the scene is transparent in all {len(cameras)} training views")

    def render_views(self, view_indices: Sequence[int]) -> ImageBatch:
        gaussians = self._perturb_gaussians(self.gaussians)
        return torch.stack([self._render_view(gaussians, view_index)[0] for view_index in view_indices])

    def measure_visible_surface(self) -> tuple[Float[Tensor, "3"], float]:
        return torch.zeros(3), float(torch.stack(self._pixel_sizes).nanmedian())

    @torch.no_grad()
    def export_splats(self) -> Splats:
        """Return the input scene with perturbed base colors and opacities. Non-finite rows are unchanged."""
        is_finite = self.splats.get_finite_mask()
        all_levels = replace(self.splats.drop_sh_rest(), lod_levels=None)
        gaussians = self._perturb_gaussians(self._to_tensors(all_levels.take(is_finite)))
        sh_dc, opacity_logits = self.splats.sh_dc.copy(), self.splats.opacity_logits.copy()
        sh_dc[is_finite] = gaussians.sh_dc.numpy(force=True)
        opacity_logits[is_finite] = gaussians.opacity_logits.numpy(force=True)
        return replace(self.splats, sh_dc=sh_dc, opacity_logits=opacity_logits)

    def _to_tensors(self, splats: Splats) -> Gaussians[Tensor]:
        device = self.perturbation.gain.device
        return to_render_arrays(splats, self.origin).map(lambda array: torch.from_numpy(array).to(device))

    def _perturb_gaussians(self, gaussians: Gaussians[Tensor]) -> Gaussians[Tensor]:
        clean_colors = (0.5 + SH_C0 * gaussians.sh_dc).clamp(0, 1)
        clean_depths = functional.softplus(gaussians.opacity_logits.clamp(-MAX_OPACITY_LOGIT, MAX_OPACITY_LOGIT))
        # A zero direction makes the result view-independent, so it also applies in formats without higher SH bands.
        directions = gaussians.means.new_zeros(3)
        colors, optical_depths = self.perturbation(gaussians.means, directions, clean_colors, clean_depths[:, None])
        return replace(
            gaussians,
            sh_dc=gaussians.sh_dc + (colors - clean_colors) / SH_C0,
            opacity_logits=optical_depths[:, 0].clamp(min=1e-6).expm1().log(),
        )

    def _render_view(
        self, gaussians: Gaussians[Tensor], view_index: int
    ) -> tuple[ImageFloat, Float[Tensor, "height width"], Float[Tensor, "height width"]]:
        """Return the view's image over its background, its alpha, and its premultiplied depth."""
        factor = SUPERSAMPLING_FACTORS[view_index % len(SUPERSAMPLING_FACTORS)]
        camera = self.cameras[view_index].scale_resolution(factor)
        pose = torch.from_numpy(camera.world_to_camera(self.origin)).float()
        rgba, depth, _ = rasterise(gaussians, pose, camera.intrinsics, antialiased=self.splats.antialiased)
        image = (rgba[..., :3] + (1 - rgba[..., 3:]) * BACKGROUNDS[view_index % len(BACKGROUNDS)]).clamp(0, 1)
        channels = torch.cat([image, rgba[..., 3:], depth], dim=-1)
        channels = functional.avg_pool2d(channels.permute(2, 0, 1)[None], factor)[0].permute(1, 2, 0)
        return channels[..., :3], channels[..., 3], channels[..., 4]
