"""Distillation of a NeRF into Gaussians, in the NeRF's own coordinate frame."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.model_components.renderers import background_color_override_context
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.distillation.ray_sampler import render_coverage_mask
from nerfstudio_protect.aegis.rays import (
    MIN_COVERED_OPACITY,
    Renderer,
    generate_camera_rays,
    get_evenly_spaced_indices,
    get_rays_per_chunk,
)
from nerfstudio_protect.errors import RunError
from nerfstudio_protect.splats.raster.differentiable import rasterise
from nerfstudio_protect.splats.raster.types import Gaussians, Intrinsics
from nerfstudio_protect.splats.scene import Splats, colors_to_sh_dc
from nerfstudio_protect.utils.lr_schedule import create_lr_scheduler
from nerfstudio_protect.utils.progress import track_progress

MIN_GAUSSIAN_COUNT, MAX_GAUSSIAN_COUNT = 100, 300_000
PIXELS_PER_GAUSSIAN = 10
"""Covered pixels of all views per Gaussian."""
MAX_MAGNIFICATION = 2.0
"""Limit on the resolution of a view, relative to that of the images that the NeRF was trained on."""
STEPS_PER_VIEW = 20
SH_COEFFICIENT_COUNT = 8
LEARNING_RATES = Gaussians(means=0.15, log_scales=0.03, quats=0.01, opacity_logits=0.1, sh_dc=0.03, sh_rest=0.004)
"""The rate of `means` is in units of the median distance between neighboring Gaussians."""


@dataclass(frozen=True)
class NerfView:
    """A pinhole render of a NeRF."""

    world_to_camera: Float[Tensor, "4 4"]
    """In OpenCV axes."""
    intrinsics: Intrinsics
    rgba: Float[Tensor, "height width 4"]
    """Premultiplied."""
    points: Float[Tensor, "height width 3"]
    """The position at each pixel's depth."""


def render_views(
    renderer: Renderer, cameras: Cameras, device: torch.device, view_count: int, pixel_count: int
) -> list[NerfView]:
    """Render at most `view_count` evenly spaced `cameras` as undistorted pinholes.

    Each image is cropped to the scene, and has `pixel_count` pixels unless that exceeds `MAX_MAGNIFICATION`.
    """
    views = []
    for index in track_progress(get_evenly_spaced_indices(len(cameras), view_count), "Rendering the NeRF"):
        source = cameras[index]
        intrinsics = source.fx, source.fy, source.cx, source.cy, source.width, source.height
        camera = Cameras(source.camera_to_worlds, *intrinsics).reshape((1,)).to(device)
        camera = _crop_camera(camera, render_coverage_mask(renderer, camera, device))
        magnification = math.sqrt(pixel_count / int(camera.width * camera.height))
        camera.rescale_output_resolution(min(magnification, MAX_MAGNIFICATION))
        with torch.no_grad(), background_color_override_context(torch.zeros(3, device=device)):
            views.append(_render_view(renderer, camera))
    return views


def fit_splats(views: list[NerfView]) -> Splats:
    """Initialize Gaussians at the surface points of `views`, and optimize them to reproduce `views`.

    Raises:
        RunError: `views` have too few covered pixels for `MIN_GAUSSIAN_COUNT` Gaussians.
    """
    gaussians, spacing = _initialize_gaussians(views)
    groups: list[dict[str, Any]] = [
        {"params": [tensor], "lr": rate} for tensor, rate in zip(gaussians, LEARNING_RATES, strict=True)
    ]
    groups[0]["lr"] *= spacing
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    indices = torch.cat([torch.randperm(len(views)) for _ in range(STEPS_PER_VIEW)]).tolist()
    scheduler = create_lr_scheduler(optimizer, len(indices), len(views))
    for index in track_progress(indices, "Fitting the original"):
        view = views[index]
        optimizer.zero_grad()
        rgba = rasterise(gaussians, view.world_to_camera, view.intrinsics).rgba
        functional.smooth_l1_loss(rgba, view.rgba, beta=0.01).backward()
        optimizer.step()
        scheduler.step()
    return Splats(*gaussians.map(lambda tensor: tensor.numpy(force=True)))


def _crop_camera(camera: Cameras, mask: Bool[Tensor, "rows columns"]) -> Cameras:
    """Return the part of `camera` that the bounding box of the low-resolution `mask` covers."""
    if not mask.any():
        return camera
    cells = mask.nonzero().cpu()
    cell_size = torch.tensor([int(camera.height), int(camera.width)]) / torch.tensor(mask.shape)
    top, left = (cells.amin(dim=0) * cell_size).tolist()
    height, width = ((cells.amax(dim=0) + 1 - cells.amin(dim=0)) * cell_size).ceil().int().tolist()
    return Cameras(camera.camera_to_worlds, camera.fx, camera.fy, camera.cx - left, camera.cy - top, width, height)


def _render_view(renderer: Renderer, camera: Cameras) -> NerfView:
    rays, device = generate_camera_rays(camera), torch.device(camera.device)
    mask = render_coverage_mask(renderer, camera, device)
    mask = functional.interpolate(mask[None, None].float(), rays.shape)[0, 0].bool()
    values = torch.zeros(mask.numel(), 5, device=device)
    for indices in mask.flatten().nonzero()[:, 0].split(get_rays_per_chunk(device)) if mask.any() else ():
        outputs = renderer(rays.flatten()[indices])
        values[indices] = torch.cat([outputs["rgb"], outputs["accumulation"], outputs["depth"]], dim=1).float()
    rgba, depth = values.view(*rays.shape, 5).split([4, 1], dim=-1)
    camera_to_world = torch.eye(4, device=device)
    camera_to_world[:3] = camera.camera_to_worlds[0] * camera_to_world.new_tensor([1, -1, -1, 1])
    fx, fy, cx, cy = map(float, (camera.fx, camera.fy, camera.cx, camera.cy))
    intrinsics = Intrinsics(fx, fy, cx, cy, rays.shape[1], rays.shape[0])
    return NerfView(camera_to_world.inverse(), intrinsics, rgba, rays.origins + depth * rays.directions)


def _initialize_gaussians(views: list[NerfView]) -> tuple[Gaussians[Tensor], float]:
    """Return trainable Gaussians at random covered pixels, and the median distance between neighbors."""
    pixels = torch.cat([torch.cat([view.points, view.rgba], dim=-1).flatten(0, 1) for view in views])
    pixels = pixels[(pixels[:, 6] > MIN_COVERED_OPACITY) & pixels.isfinite().all(dim=1)]
    gaussian_count = min(MAX_GAUSSIAN_COUNT, len(pixels) // PIXELS_PER_GAUSSIAN)
    if gaussian_count < MIN_GAUSSIAN_COUNT:
        raise RunError(
            f"the NeRF covers {len(pixels):,} pixels in {len(views)} views; "
            f"a watermark requires at least {MIN_GAUSSIAN_COUNT * PIXELS_PER_GAUSSIAN:,}"
        )
    means, colors, opacities = np.split(
        pixels[torch.randperm(len(pixels))[:gaussian_count]].numpy(force=True), [3, 6], axis=1
    )
    distances = KDTree(means).query(means, 4)[0][:, 1:].mean(axis=1).clip(min=1e-6)
    spacing = float(np.median(distances))
    log_scales = np.log(0.6 * distances.clip(max=20 * spacing))[:, None].repeat(3, axis=1)
    arrays = Gaussians(
        means,
        log_scales,
        np.tile([1, 0, 0, 0], (gaussian_count, 1)),
        np.zeros(gaussian_count),
        colors_to_sh_dc(colors / opacities),
        np.zeros((gaussian_count, SH_COEFFICIENT_COUNT, 3)),
    )
    return arrays.map(lambda array: pixels.new_tensor(np.ascontiguousarray(array)).requires_grad_()), spacing
