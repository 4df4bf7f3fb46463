"""Random augmentations that make a perturbation robust to image processing and to other framings.

All of them run on the images' device without host synchronization. Helpers take channels-first batches.
"""

import functools
import io
import math

import torch
from jaxtyping import Float
from PIL import Image
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

from nerfstudio_protect.aegis.rays import ImageBatch

Batch = Float[Tensor, "batch 3 height width"]

RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
ZOOM_RANGE = (0.72, 1.14)
"""Side of a crop, relative to the image's short side."""
CLOSE_UP_ZOOM_RANGE = (0.45, 0.72)
CLOSE_UP_PROBABILITY = 0.2
ANISOTROPIC_RESIZE_PROBABILITY = 0.15
"""Probability that a crop keeps the image's aspect ratio and is then resized to a square."""


def apply_random_augmentation(images: ImageBatch) -> ImageBatch:
    """Apply one random degradation to all `images`, and then a random square crop to each."""
    batch = images.permute(0, 3, 1, 2)
    selector, strength = torch.rand(2).tolist()
    if selector < 0.25:
        batch = batch + (simulate_jpeg(batch, round(40 + 40 * strength)) - batch).detach()
    elif selector < 0.35:
        batch = apply_blur(batch, 0.6 + 0.7 * strength)
    elif selector < 0.6:
        batch = apply_rescaling(batch, 0.4 + 0.3 * strength)
    elif selector < 0.9:
        batch = apply_guided_filter(batch, (8 + 16 * strength) / 255)
    return _crop_randomly(batch).permute(0, 2, 3, 1)


@torch.no_grad()
def simulate_jpeg(batch: Batch, quality: int) -> Batch:
    """Return `batch` after the lossy stages of JPEG: 4:2:0 chroma subsampling and DCT quantization at `quality`."""
    to_ycbcr, to_rgb, basis, tables = _get_jpeg_constants(quality, batch.device)
    height, width = batch.shape[2:]
    padded_batch = functional.pad(255 * batch - 128, (0, -width % 16, 0, -height % 16), mode="replicate")
    luma, chroma = torch.einsum("dc,bchw->bdhw", to_ycbcr, padded_batch).split([1, 2], dim=1)

    def quantize_planes(planes: Tensor, table: Tensor) -> Tensor:
        blocks = planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
        coefficients = ((blocks.flatten(4) @ basis.T) / table).round() * table
        return (coefficients @ basis).view_as(blocks).transpose(3, 4).reshape_as(planes)

    chroma = functional.interpolate(
        quantize_planes(functional.avg_pool2d(chroma, 2), tables[1]), scale_factor=2, mode="bilinear"
    )
    decoded_batch = torch.einsum("dc,bchw->bdhw", to_rgb, torch.cat([quantize_planes(luma, tables[0]), chroma], dim=1))
    return ((decoded_batch[..., :height, :width] + 128) / 255).clamp(0, 1)


def apply_blur(batch: Batch, sigma: float) -> Batch:
    """Apply a Gaussian blur of `sigma` pixels."""
    radius = min(math.ceil(3 * sigma), min(batch.shape[2:]) - 1)
    return gaussian_blur(batch, 2 * radius + 1, sigma)


def apply_rescaling(batch: Batch, factor: float) -> Batch:
    """Downscale by `factor`, and upscale to the original size."""
    size = list(batch.shape[2:])
    reduced_size = [max(1, round(side * factor)) for side in size]
    downscaled_batch = functional.interpolate(batch, reduced_size, mode="bilinear", antialias=True)
    return functional.interpolate(downscaled_batch, size, mode="bilinear")


def apply_guided_filter(batch: Batch, sigma: float) -> Batch:
    """Smooth 5 x 5 neighborhoods whose standard deviation is below `sigma`, and preserve stronger edges.

    This is a differentiable surrogate for edge-preserving denoisers such as non-local means and the bilateral filter.
    """

    def compute_local_mean(values: Tensor) -> Tensor:
        return functional.avg_pool2d(values, 5, stride=1, padding=2, count_include_pad=False)

    mean = compute_local_mean(batch)
    variance = (compute_local_mean(batch.square()) - mean.square()).mean(dim=1, keepdim=True).clamp(min=0)
    slope = variance / (variance + sigma**2)
    return compute_local_mean(slope) * batch + compute_local_mean((1 - slope) * mean)


def _crop_randomly(batch: Batch) -> Batch:
    height, width = batch.shape[2:]
    side = min(height, width)
    matrices = torch.tensor([_sample_crop_matrix(side / width, side / height) for _ in batch])
    matrices = matrices.to(batch.device, non_blocking=True)
    grid = functional.affine_grid(matrices, [len(batch), 3, side, side], align_corners=False)
    return functional.grid_sample(batch, grid, "bicubic", "border", align_corners=False)


def _sample_crop_matrix(relative_width: float, relative_height: float) -> list[list[float]]:
    """Return the affine matrix of a random crop. The arguments are the size of the largest square in the image."""
    close_up_selector, anisotropic_resize_selector, zoom, aspect_factor, x, y = torch.rand(6).tolist()
    min_zoom, max_zoom = CLOSE_UP_ZOOM_RANGE if close_up_selector < CLOSE_UP_PROBABILITY else ZOOM_RANGE
    x_scale = y_scale = min_zoom + (max_zoom - min_zoom) * zoom
    if anisotropic_resize_selector >= ANISOTROPIC_RESIZE_PROBABILITY:
        aspect_factor = 0.95 + 0.1 * aspect_factor
        x_scale, y_scale = x_scale * aspect_factor * relative_width, y_scale / aspect_factor * relative_height
    x, y = ((2 * offset - 1) * max(0.06, (1 - scale) * 0.7) for offset, scale in ((x, x_scale), (y, y_scale)))
    return [[x_scale, 0, x], [0, y_scale, y]]


@functools.cache
def _get_jpeg_constants(quality: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return the color matrix, its inverse, the 64 x 64 DCT basis, and libjpeg's luma and chroma tables."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    tables = torch.tensor(list(Image.open(file).quantization.values()))  # type: ignore[attr-defined]
    to_ycbcr = torch.tensor(RGB_TO_YCBCR)
    basis = torch.from_numpy(dct(torch.eye(8).numpy(), axis=0, norm="ortho")).contiguous()
    constants = to_ycbcr, to_ycbcr.inverse(), torch.kron(basis, basis), tables.float()
    return tuple(constant.to(device, non_blocking=True) for constant in constants)
