"""Reference rasterizer in plain torch, for any dtype. It is slow, and the tests compare the other backends with it.

Projection and SH evaluation are gsplat's torch implementations.
"""

import torch
from gsplat.cuda import _torch_impl as reference
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nerfstudio_protect.splats.raster.differentiable import Rendering
from nerfstudio_protect.splats.raster.spherical_harmonics import MAX_SH_DEGREE
from nerfstudio_protect.splats.raster.types import (
    GSPLAT_TILE_SIZE,
    LOW_PASS_VARIANCE,
    MAX_ALPHA,
    MIN_ALPHA,
    MIN_TRANSMITTANCE,
    Gaussians,
    Intrinsics,
)


def rasterise(
    gaussians: Gaussians[Tensor],
    world_to_camera: Float[Tensor, "4 4"],
    intrinsics: Intrinsics,
    sh_degree: int = MAX_SH_DEGREE,
    antialiased: bool = False,
) -> Rendering:
    """Render `gaussians`. The arguments and the result are those of `differentiable.rasterise`."""
    means = gaussians.means
    camera_matrix = means.new_tensor([[intrinsics.fx, 0, intrinsics.cx], [0, intrinsics.fy, intrinsics.cy], [0, 0, 1]])
    covariances, _ = reference._quat_scale_to_covar_preci(gaussians.quats, gaussians.log_scales.exp(), True, False)
    radii, means2d, depths, conics, compensation = reference._fully_fused_projection(
        means, covariances, world_to_camera[None], camera_matrix[None], intrinsics.width, intrinsics.height,
        LOW_PASS_VARIANCE, intrinsics.near, calc_compensations=antialiased,
    )  # fmt: skip
    opacities = gaussians.opacity_logits.sigmoid() * (compensation[0] if antialiased else 1)
    directions = means + world_to_camera[:3, :3].T @ world_to_camera[:3, 3]
    coefficients = torch.cat([gaussians.sh_dc[:, None], gaussians.sh_rest], dim=1)
    colors = reference._spherical_harmonics(min(sh_degree, gaussians.sh_degree), directions, coefficients) + 0.5
    values = torch.cat([colors.clamp(min=0), torch.ones_like(depths.T), depths.T], dim=1)

    order = depths[0].argsort(stable=True)
    order = order[radii[0, order] > 0]
    footprints = torch.cat([means2d[0], conics[0], opacities[:, None], values], dim=1)[order]
    lower_bounds, upper_bounds = footprints[:, :2] - radii[0, order, None], footprints[:, :2] + radii[0, order, None]
    strips = []
    for top in range(0, intrinsics.height, GSPLAT_TILE_SIZE):
        in_strip = (upper_bounds[:, 1] > top) & (lower_bounds[:, 1] < top + GSPLAT_TILE_SIZE)
        strip, starts, ends = footprints[in_strip], lower_bounds[in_strip, 0], upper_bounds[in_strip, 0]
        tile_lefts = range(0, intrinsics.width, GSPLAT_TILE_SIZE)
        tile_footprints = [strip[(ends > left) & (starts < left + GSPLAT_TILE_SIZE)] for left in tile_lefts]
        # Gradient checkpointing avoids storing one value per pixel and footprint.
        tiles = [
            checkpoint(_blend_tile, *tile, top, use_reentrant=False)
            for tile in zip(tile_footprints, tile_lefts, strict=True)
        ]
        strips.append(torch.cat(tiles, dim=1))
    image = torch.cat(strips)[: intrinsics.height, : intrinsics.width]
    return Rendering(image[..., :4], image[..., 4:], {"means2d": means2d, "radii": radii})


def _blend_tile(footprints: Float[Tensor, "n 11"], left: int, top: int) -> Float[Tensor, "tile tile 5"]:
    x, y, xx, xy, yy, opacity = footprints[:, :6].T
    centers = torch.arange(GSPLAT_TILE_SIZE).to(footprints) + 0.5
    dx, dy = x - (left + centers)[None, :, None], y - (top + centers)[:, None, None]
    alpha = (opacity * torch.exp(-0.5 * (xx * dx**2 + yy * dy**2) - xy * dx * dy)).clamp(max=MAX_ALPHA)
    alpha = alpha * (alpha >= MIN_ALPHA)
    transmittance = torch.cumprod(1 - alpha, dim=-1)
    return (alpha * transmittance / (1 - alpha) * (transmittance > MIN_TRANSMITTANCE)) @ footprints[:, 6:]
