"""Splatfacto on any device. The upstream model requires CUDA in the two methods that are overridden here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.models.splatfacto import RGB2SH, SH2RGB, SplatfactoModel
from torch import Tensor

from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics
from nerfstudio_protect.splats.scene import Splats
from nerfstudio_protect.studio.workarounds.lazy_lpips import defer_lpips


class PortableSplatfacto(SplatfactoModel):
    """A splatfacto model that renders with `rasterise`."""

    seed_points: tuple[Tensor, Tensor] | None
    opengl_to_opencv: Float[Tensor, "3"]
    homogeneous_row: Float[Tensor, "1 4"]

    def populate_modules(self) -> None:
        seed_points = None if self.config.random_init else self.seed_points
        if seed_points is not None:  # The base class moves seed colors to CUDA, so it gets only the positions.
            self.seed_points = seed_points[0].contiguous(), seed_points[1][:0]
        with defer_lpips():
            super().populate_modules()
        if seed_points is not None and len(seed_points[1]):
            with self.edit_gaussians() as gaussians:
                gaussians.sh_dc.copy_(RGB2SH(seed_points[1] / 255))
        self.register_buffer("opengl_to_opencv", torch.tensor([1.0, -1.0, -1.0]), persistent=False)
        self.register_buffer("homogeneous_row", torch.eye(4)[3:], persistent=False)

    def get_gaussians(self) -> Gaussians[Tensor]:
        """Return the parameters. At `sh_degree` 0, splatfacto stores color logits, which are converted to SH."""
        sh_dc = self.features_dc if self.config.sh_degree else RGB2SH(self.features_dc.sigmoid())
        return Gaussians(self.means, self.scales, self.quats, self.opacities[:, 0], sh_dc, self.features_rest)

    @contextmanager
    def edit_gaussians(self) -> Iterator[Gaussians[Tensor]]:
        """Yield the parameters for in-place changes."""
        with torch.no_grad():
            gaussians = self.get_gaussians()
            yield gaussians
            if not self.config.sh_degree:
                self.features_dc.copy_(SH2RGB(gaussians.sh_dc).logit(eps=1e-6))

    def copy_splats(self) -> Splats:
        """Return a copy of the parameters as NumPy arrays."""
        arrays = self.get_gaussians().map(lambda tensor: tensor.numpy(force=True).copy())
        return Splats(*arrays, antialiased=self.config.rasterize_mode == "antialiased")

    def get_rendered_gaussians(self) -> Gaussians[Tensor]:
        """Return the Gaussians that `get_outputs` renders."""
        return self.get_gaussians()

    def get_outputs(self, camera: Any) -> dict[str, Any]:
        gaussians = self.get_rendered_gaussians()
        if self.crop_box is not None and not self.training:
            is_inside = self.crop_box.within(gaussians.means).reshape(-1)
            gaussians = gaussians.map(lambda tensor: tensor[is_inside])
        outputs, info = self.render_gaussians(gaussians, camera, self._get_background_color())
        if self.training:
            self.info = info
            self.strategy.step_pre_backward(self.gauss_params, self.optimizers, self.strategy_state, self.step, info)
        return outputs

    def render_gaussians(
        self, gaussians: Gaussians[Tensor], camera: Cameras, background: Float[Tensor, "3"]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Render `gaussians` at the current step's resolution and SH degree.

        Returns:
            Splatfacto's outputs, and the rasterizer's `info` for densification.
        """
        intrinsics = self._compute_intrinsics(camera)
        height, width = intrinsics.height, intrinsics.width
        if not len(gaussians.means):
            return self.get_empty_outputs(width, height, background), {}
        sh_degree = self.step // self.config.sh_degree_interval
        is_antialiased = self.config.rasterize_mode == "antialiased"
        with_depth = self.config.output_depth_during_training or not self.training
        world_to_camera = self._compute_world_to_camera(camera)
        rgba, depth, info = rasterise(gaussians, world_to_camera, intrinsics, sh_degree, is_antialiased)
        alpha = rgba[..., 3:]
        rgb = (rgba[..., :3] + (1 - alpha) * background).clamp(0, 1)
        outputs = {"rgb": rgb, "depth": None, "accumulation": alpha, "background": background}
        if not self.training:
            outputs["background"] = background.expand(height, width, 3)
        elif self.config.use_bilateral_grid and (index := (camera.metadata or {}).get("cam_idx")) is not None:
            outputs["rgb"] = self._apply_bilateral_grid(rgb[None], index, height, width)[0]
        if with_depth:
            depth = depth / alpha.clamp(min=1e-10)
            outputs["depth"] = torch.where(alpha > 0, depth, depth.detach().max())
        return outputs, info

    def _compute_world_to_camera(self, camera: Cameras) -> Float[Tensor, "4 4"]:
        poses = self.camera_optimizer.apply_to_camera(camera) if self.training else camera.camera_to_worlds
        rotation = (poses[0, :3, :3] * self.opengl_to_opencv).T
        return torch.cat([torch.cat([rotation, -rotation @ poses[0, :3, 3:]], dim=1), self.homogeneous_row])

    def _compute_intrinsics(self, camera: Cameras) -> Intrinsics:
        values = torch.cat([camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height])
        fx, fy, cx, cy, width, height = (value / self._get_downscale_factor() for value in values.flatten().tolist())
        return Intrinsics(fx, fy, cx, cy, int(width), int(height))
