"""Ray generation and chunked rendering. Images are channels-last, as floats in [0, 1] or as uint8."""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, UInt8
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

ImageFloat = Float[Tensor, "height width 3"]
ImageBatch = Float[Tensor, "batch height width 3"]
ImageUInt8 = UInt8[Tensor, "height width 3"]
Renderer = Callable[[RayBundle], dict[str, Tensor]]

CPU_RAYS_PER_CHUNK = 1024
"""The samples of this many rays fit in a CPU's cache."""
MAX_RAYS_PER_CHUNK = 32_768
DEVICE_BYTES_PER_RAY = 2**21
"""A conservative upper bound, for models such as instant-ngp that evaluate about a thousand samples per ray."""
JITTER_NEIGHBOR_COUNT = 5
"""A jittered ray is interpolated toward one of this many nearest cameras, its own included."""
JITTER_SIGMA = 0.1
"""Standard deviation of a jittered origin along each axis, relative to that of the camera positions."""
PLACEHOLDER_GRAY = 0.5
"""Value of the uniform image that replaces one that must not be disclosed."""
MIN_COVERED_OPACITY = 0.5
"""A pixel is covered if its accumulated opacity exceeds this."""


def get_rays_per_chunk(device: torch.device) -> int:
    """Return the number of rays to render in one call on `device`, which on CUDA depends on its memory."""
    if device.type != "cuda":
        return CPU_RAYS_PER_CHUNK
    return min(MAX_RAYS_PER_CHUNK, torch.cuda.get_device_properties(device).total_memory // DEVICE_BYTES_PER_RAY)


def add_final_outputs(outputs: dict) -> dict:
    """Return `outputs` with a coarse-to-fine model's `rgb_fine` and similar keys also under `rgb` and so on."""
    return {**{name.removesuffix("_fine"): value for name, value in outputs.items()}, **outputs}


def get_evenly_spaced_indices(count: int, limit: int) -> list[int]:
    """Return at most `limit` evenly spaced indices in [0, `count`)."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int).tolist()


def downscale_camera(camera: Cameras, max_pixel_count: int, max_short_side: float = math.inf) -> Cameras:
    """Return a copy of one camera, downscaled to at most `max_pixel_count` pixels and `max_short_side`."""
    height, width = int(camera.height), int(camera.width)
    area_factor = math.sqrt(max_pixel_count / (height * width))
    camera = camera.reshape((1,))
    camera.rescale_output_resolution(min(1.0, area_factor, max(max_short_side + 0.01, 1) / min(height, width)))
    return camera


def generate_camera_rays(camera: Cameras, camera_index: int = 0) -> RayBundle:
    """Return the (height, width) rays of one camera, labeled with the training camera `camera_index`."""
    rays = camera.generate_rays(camera_indices=0, keep_shape=True)
    rays.set_camera_indices(camera_index)
    return rays


def render_rays(
    renderer: Renderer, rays: RayBundle, device: torch.device
) -> tuple[Float[Tensor, "*rays 3"], Float[Tensor, "*rays"]]:
    """Render `rays` of any shape in chunks on `device`, and return their colors and opacities."""
    flat_rays, chunk_size = rays.flatten(), get_rays_per_chunk(device)
    colors, opacities = [torch.empty(0, 3, device=device)], [torch.empty(0, device=device)]
    for start in range(0, len(flat_rays), chunk_size):
        outputs = renderer(flat_rays[start : start + chunk_size].to(device))
        colors.append(outputs["rgb"])
        opacities.append(outputs["accumulation"].flatten())
    return torch.cat(colors).view(*rays.shape, 3), torch.cat(opacities).view(rays.shape)


def to_uint8(image: ImageFloat) -> ImageUInt8:
    """Clamp `image` to [0, 1] and quantize it to 8 bits."""
    return (image.detach().clamp(0, 1) * 255).round().to(torch.uint8)


def sample_random_rays(cameras: Cameras, count: int, jitter: bool = False) -> RayBundle:
    """Sample rays through uniformly random pixels of random cameras.

    Args:
        cameras: Cameras to sample from.
        count: Number of rays.
        jitter: Whether to interpolate each ray toward a neighboring camera and add noise to its origin.

    Returns:
        A flat bundle on the device of `cameras`.
    """
    indices = torch.randint(len(cameras), (count, 1), device=cameras.device)
    sizes = torch.cat([cameras.height, cameras.width], dim=1)
    relative_coordinates = torch.rand(count, 2, device=cameras.device)
    rays = cameras.generate_rays(indices, coords=relative_coordinates * sizes[indices[:, 0]])
    if jitter:
        positions = cameras.camera_to_worlds[:, :, 3]
        neighbor_count = min(JITTER_NEIGHBOR_COUNT, len(cameras))
        neighbors = torch.cdist(positions, positions).topk(neighbor_count, largest=False).indices
        indices = neighbors[indices, torch.randint_like(indices, neighbor_count)]
        neighbor_rays = cameras.generate_rays(indices, coords=relative_coordinates * sizes[indices[:, 0]])
        weights = torch.rand_like(relative_coordinates[:, :1]) / 2
        noise = JITTER_SIGMA * positions.var(dim=0, correction=0).sum().sqrt() * torch.randn_like(rays.origins)
        rays.origins = rays.origins.lerp(neighbor_rays.origins, weights) + noise
        rays.directions = torch.nn.functional.normalize(rays.directions.lerp(neighbor_rays.directions, weights))
    return rays


def visualize_difference(clean: Tensor, protected: Tensor) -> Tensor:
    """Return 0.5 + 4 * (`protected` - `clean`), clamped to [0, 1]."""
    return (0.5 + 4 * (protected - clean)).clamp(0, 1)
