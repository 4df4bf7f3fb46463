"""Full-reference image quality metrics. Images are arrays or tensors, either uint8 or floats in [0, 1]."""

import functools
import math
import warnings

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from nerfstudio_protect.utils.hub import fetch_weights

AnyImage = Shaped[np.ndarray, "height width 3"] | Shaped[Tensor, "height width 3"]
Mask = Bool[np.ndarray, "height width"] | Bool[Tensor, "height width"]

LPIPS_WEIGHTS = "timm/vgg16.tv_in1k"
LPIPS_TILE_SIZE = 768
"""Larger images are compared in tiles, which bounds VGG's memory."""


def _to_float_tensor(image: AnyImage) -> Float[Tensor, "height width 3"]:
    tensor = image if isinstance(image, Tensor) else torch.tensor(np.ascontiguousarray(image))
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor.detach().float()


def mse_to_psnr(mse: float) -> float:
    """Convert a mean squared error to PSNR in dB, which is infinite if `mse` is 0."""
    return -10 * math.log10(mse) if mse else math.inf


def compute_psnr(first: AnyImage, second: AnyImage, mask: Mask | None = None) -> float:
    """Return the PSNR between two images in dB, over all pixels or over those where `mask` is true."""
    squared_error = (_to_float_tensor(first) - _to_float_tensor(second)).square()
    return mse_to_psnr(float((squared_error if mask is None else squared_error[torch.as_tensor(mask)]).mean()))


def compute_ssim(first: AnyImage, second: AnyImage) -> float:
    """Return the structural similarity index between two images."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    score = structural_similarity_index_measure(_to_batch(first), _to_batch(second), data_range=1.0)
    assert isinstance(score, Tensor)
    return float(score)


@torch.no_grad()
def compute_lpips(first: AnyImage, second: AnyImage) -> float:
    """Return LPIPS with VGG-16, whose weights are downloaded on first use. Each side must be at least 16 pixels."""
    pair = torch.cat([_to_batch(first), _to_batch(second)])
    network = _load_lpips_network().to(pair.device)
    row_count, column_count = (math.ceil(side / LPIPS_TILE_SIZE) for side in pair.shape[2:])
    tiles = [tile for strip in pair.tensor_split(row_count, dim=2) for tile in strip.tensor_split(column_count, dim=3)]
    return float(np.mean([float(network(tile[:1], tile[1:], normalize=True)) for tile in tiles]))


def _to_batch(image: AnyImage) -> Float[Tensor, "1 3 height width"]:
    return _to_float_tensor(image).permute(2, 0, 1)[None]


@functools.cache
def _load_lpips_network() -> nn.Module:
    from lpips import LPIPS

    weights = fetch_weights(LPIPS_WEIGHTS)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        network = LPIPS(net="vgg", pnet_rand=True, verbose=False)
    # LPIPS names a layer "slice2.5" where VGG names it "features.5".
    network.net.load_state_dict({key: weights["features." + key.partition(".")[2]] for key in network.net.state_dict()})
    return network.eval()


IMAGE_METRICS = {"psnr": compute_psnr, "ssim": compute_ssim, "lpips": compute_lpips}
