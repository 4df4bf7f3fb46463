"""Views of the frozen base model, sampled once, that can be rendered under any perturbation at little cost.

Each ray that hits the scene is stored as a few segments of equal opacity. A segment stores several sample depths, and
each render selects one at random, which keeps the perturbation from overfitting the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from nerfstudio.cameras.rays import RayBundle, RaySamples
from torch import Tensor
from torch.nn import functional

from nerfstudio_protect.aegis.fields.field_wrapper import NO_FIELD_MESSAGE, Color, Density
from nerfstudio_protect.aegis.fields.protected_scene import ProtectedScene
from nerfstudio_protect.aegis.fields.surface_perturbation import SurfacePerturbation
from nerfstudio_protect.aegis.rays import MIN_COVERED_OPACITY, ImageBatch, ImageFloat, get_rays_per_chunk, render_rays
from nerfstudio_protect.errors import RunError

MAX_CACHED_VIEWS = 150
SEGMENT_COUNT = 4
DEPTHS_PER_SEGMENT = 3
MIN_OPACITY = 0.02
"""Rays with a lower opacity are not cached, and keep their clean color."""
COARSE_STRIDE = 3
"""Empty space is detected in a render of every third pixel of every third row."""
MAX_FLOAT16_VALUE = 6e4
"""Cached values are clamped to this, to stay finite in float16."""


class CachedRays(NamedTuple):
    """The rays of a view that hit the scene. Directions, depths, colors and densities are float16."""

    pixel_indices: Int[Tensor, " rays"]
    """Indices into the flattened image."""
    opacities: Float[Tensor, " rays"]
    directions: Float[Tensor, "rays 3"]
    anchors: Float[Tensor, "rays 3"]
    """The point at which a ray has accumulated half of its opacity."""
    depths: Float[Tensor, "rays segments depths"]
    """Signed distances from the anchor along the ray."""
    colors: Float[Tensor, "rays segments 3"]
    densities: Float[Tensor, "rays segments 1"]

    @property
    def is_covered(self) -> Bool[Tensor, " rays"]:
        return self.opacities > MIN_COVERED_OPACITY


@dataclass(frozen=True)
class CachedView:
    camera_index: int
    clean: ImageFloat
    """The unperturbed render, in float16."""
    rays: CachedRays


def render_cached_views(views: Sequence[CachedView], perturbation: SurfacePerturbation) -> ImageBatch:
    """Render equally sized `views` as the clean images plus the effect of `perturbation` on the segments."""
    clean_images = torch.stack([view.clean for view in views]).float()
    clean_pixels, pixel_count = clean_images.view(-1, 3), clean_images[0, ..., 0].numel()
    pixel_indices = torch.cat([view.rays.pixel_indices + index * pixel_count for index, view in enumerate(views)])
    camera_indices = torch.cat([torch.full_like(view.rays.pixel_indices, view.camera_index) for view in views])
    opacities, directions, anchors, depths, clean_colors, clean_densities = (
        torch.cat(tensors).float() for tensors in zip(*(view.rays[1:] for view in views), strict=True)
    )

    depths = depths.gather(2, torch.randint_like(clean_densities, DEPTHS_PER_SEGMENT, dtype=torch.long))
    positions = anchors[:, None] + depths * directions[:, None]
    colors, densities = perturbation(
        positions, directions[:, None], clean_colors, clean_densities, camera_indices[:, None, None]
    )

    opacities = opacities[:, None].clamp(max=0.9999)
    boundaries = torch.linspace(0, 1, SEGMENT_COUNT + 1, device=opacities.device)
    optical_depths = -torch.log1p(-opacities * boundaries).diff(dim=1) * (densities / clean_densities)[..., 0]
    # A product with a triangular matrix is much faster on CUDA than `cumsum` over so short an axis.
    transmittances = torch.exp(-optical_depths @ opacities.new_ones(SEGMENT_COUNT, SEGMENT_COUNT + 1).triu(1))
    weights = -transmittances.diff(dim=1)
    clean_foreground = opacities * clean_colors.mean(dim=1)
    background = ((clean_pixels[pixel_indices] - clean_foreground) / (1 - opacities)).clamp(0, 1)
    delta = (weights[..., None] * colors).sum(dim=1) - clean_foreground
    delta = delta + background * (transmittances[:, -1:] - 1 + opacities)
    return clean_pixels.index_add(0, pixel_indices, delta).clamp(0, 1).view_as(clean_images)


def cache_view(scene: ProtectedScene, rays: RayBundle, camera_index: int) -> CachedView:
    """Sample the clean `scene` along the (height, width) `rays` of a training camera, on the scene's device."""
    device, (height, width) = scene.device, rays.shape
    rays = rays.to(device)
    with torch.no_grad():
        coarse_image, coarse_opacity = render_rays(scene.render_clean, rays[::COARSE_STRIDE, ::COARSE_STRIDE], device)
    rows = torch.arange(height, device=device)[:, None] // COARSE_STRIDE
    columns = torch.arange(width, device=device) // COARSE_STRIDE
    clean = coarse_image[rows, columns].flatten(0, 1)
    is_occupied = functional.max_pool2d(coarse_opacity[None], 3, stride=1, padding=1)[0] > MIN_OPACITY
    is_occupied[0, 0] = True  # An empty view must still produce tensors of the right shapes.
    rays, chunks = rays.flatten(), []
    for pixel_indices in is_occupied[rows, columns].flatten().nonzero()[:, 0].split(get_rays_per_chunk(device)):
        chunk = rays[pixel_indices]
        colors, opacities, samples = sample_opacity_quantiles(scene, chunk, SEGMENT_COUNT * DEPTHS_PER_SEGMENT)
        clean[pixel_indices] = colors
        hit_indices = (opacities > MIN_OPACITY).nonzero()[:, 0]
        tensors = pixel_indices, opacities, *_create_segments(samples, chunk.directions)
        chunks.append([tensor[hit_indices] for tensor in tensors])
    cached_rays = CachedRays(*map(torch.cat, zip(*chunks, strict=True)))
    return CachedView(camera_index, clean.view(height, width, 3).half(), cached_rays)


def _create_segments(samples: Float[Tensor, "rays samples 7"], directions: Float[Tensor, "rays 3"]) -> list[Tensor]:
    """Return the last five fields of `CachedRays`."""
    anchors = samples[:, SEGMENT_COUNT * DEPTHS_PER_SEGMENT // 2, :3]
    positions, colors, densities = samples.unflatten(1, (SEGMENT_COUNT, DEPTHS_PER_SEGMENT)).split([3, 3, 1], dim=-1)
    depths = (
        ((positions - anchors[:, None, None]) * directions[:, None, None])
        .sum(dim=-1)
        .clamp(-MAX_FLOAT16_VALUE, MAX_FLOAT16_VALUE)
    )
    densities = densities.mean(dim=2).clamp(1e-3, MAX_FLOAT16_VALUE)
    return [directions.half(), anchors, depths.half(), colors.mean(dim=2).half(), densities.half()]


def sample_opacity_quantiles(
    scene: ProtectedScene, rays: RayBundle, count: int
) -> tuple[Float[Tensor, "rays 3"], Float[Tensor, " rays"], Float[Tensor, "rays samples 7"]]:
    """Render the clean scene, and select the samples at evenly spaced quantiles of each ray's accumulated opacity.

    A sample's compositing weight is the derivative of its pixel with respect to its color, whatever the model.

    Args:
        scene: Scene to render.
        rays: Flat bundle on the scene's device.
        count: Number of quantiles.

    Returns:
        Each ray's color, its opacity, and the position, color and density of each selected sample.

    Raises:
        RunError: The rendered colors do not depend on any field's output.
    """
    color_offsets: list[Tensor] = []
    field_values: list[Tensor] = []

    def record_samples(samples: RaySamples, color: Color, density: Density) -> tuple[Color, Density]:
        color_offsets.append(torch.zeros_like(color, dtype=torch.float32).requires_grad_())
        field_values.append(torch.cat([samples.frustums.get_positions(), color, density], dim=-1).detach())
        return color + color_offsets[-1], density

    with torch.enable_grad():
        colors = scene.render_transformed(rays, record_samples)["rgb"]
    if not color_offsets or not colors.requires_grad:
        raise RunError(NO_FIELD_MESSAGE)
    # A sample's gradient is its weight in the first channel, and its weight times its ray's index in the second.
    ray_indices = torch.arange(len(rays), device=colors.device, dtype=colors.dtype)
    output_gradient = torch.stack([torch.ones_like(ray_indices), ray_indices, torch.zeros_like(ray_indices)], dim=1)
    gradients = torch.autograd.grad(colors, color_offsets, output_gradient, allow_unused=True)
    field_samples = [
        _group_by_ray(gradient, values, len(rays))
        for gradient, values in zip(gradients, field_values, strict=True)
        if gradient is not None
    ]
    weights, values = (torch.cat(tensors, dim=1) for tensors in zip(*field_samples, strict=True))
    cumulative_weights = weights.cumsum(dim=1)
    quantiles = cumulative_weights[:, -1:] * (torch.arange(count, device=weights.device) + 0.5) / count
    sample_indices = torch.searchsorted(cumulative_weights, quantiles).clamp(max=weights.shape[1] - 1)
    return colors.detach().float(), cumulative_weights[:, -1], values.take_along_dim(sample_indices[..., None], dim=1)


def _group_by_ray(
    gradient: Float[Tensor, "*samples 3"], values: Float[Tensor, "*samples 7"], ray_count: int
) -> tuple[Float[Tensor, "rays samples"], Float[Tensor, "rays samples 7"]]:
    """Return one field's weights and values with one row per ray. Packed samples are zero-padded."""
    if gradient.dim() == 3:
        return gradient[..., 0], values
    is_visible = gradient[:, 0] > 1e-8
    weights, values = gradient[is_visible, 0], values[is_visible]
    ray_indices = (gradient[is_visible, 1] / weights).round().long()
    sample_counts = torch.bincount(ray_indices, minlength=ray_count)
    mask = torch.arange(max(1, int(sample_counts.max())), device=values.device) < sample_counts[:, None]
    padded_samples = values.new_zeros(*mask.shape, 8)
    padded_samples[mask] = torch.cat([weights[:, None], values], dim=1)[ray_indices.argsort(stable=True)]
    return padded_samples[..., 0], padded_samples[..., 1:]
