"""The test statistic of the render mark.

Color is the only quantity that is the same from every viewpoint, so the mark is a keyed function of color. Each bin of
a YCbCr histogram has a pseudorandom sign that depends on the key and the payload. An image's histogram is normalized
by its local density and band-pass filtered in chroma, which gives each bin a weight. The z-score is the dot product of
the signs and the unit-norm weights. The weights do not depend on the key, so for an unmarked image the z-score is a
Rademacher sum, whatever the image shows.
"""

import functools
import math

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import log_ndtr
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from nerfstudio_protect.watermark.keys import Key

HISTOGRAM_SHAPE = 128, 32, 32
BIN_WIDTHS = 2.0, 1.5, 1.5
"""Bin counts along Y, Cb and Cr, and bin widths in 8-bit levels. Chroma wraps around."""
POOLING_SIZE = 4
"""A sample is the mean color of a square with this side length in pixels."""
LUMA_SIGMA = 2.75
PASSBAND_PERIOD, PASSBAND_WIDTH = 8.0, 0.28
"""Center period of the chroma passband, about the shortest that JPEG preserves, and its relative width."""
DENSITY_SIGMA, DENSITY_OFFSET = 0.8, 1.5
"""A sample's weight is divided by the histogram's density at this chroma bandwidth, plus the offset."""
TEXTURE_SCALE = 5.0
"""Local standard deviation at which a sample's weight is halved."""

_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
_TAIL_FACTOR = 3.18
"""The tail of a Rademacher sum is at most this times the normal tail (Bentkus and Dzindzalieva, 2015)."""


def derive_bin_signs(key: Key, payload: int) -> Float[Tensor, " bins"]:
    """Return the sign of each histogram bin for `key` and `payload`."""
    return (
        torch.from_numpy(key.derive_bits("picture signs", np.arange(math.prod(HISTOGRAM_SHAPE)), [payload])[0]) * 2.0
        - 1
    )


def compute_log10_p(z_score: float) -> float:
    """Return an upper bound on the log10 probability that an unmarked image reaches `z_score`."""
    return min(0.0, (math.log(_TAIL_FACTOR) + float(log_ndtr(-z_score))) / math.log(10))


def compute_bin_weights(image: Float[Tensor, "height width 3"], stride: int = POOLING_SIZE) -> Float[Tensor, " bins"]:
    """Return differentiable bin weights of unit norm, or zeros for a blank `image`, from samples `stride` apart."""
    levels = (image @ (255 * image.new_tensor(_TO_YCBCR).T)).permute(2, 0, 1)
    shifts = range(0, POOLING_SIZE, stride)
    parts = [_weight_samples(avg_pool2d(levels[:, top:, left:], POOLING_SIZE)) for top in shifts for left in shifts]
    colors, sample_weights = (torch.cat(part, dim=-1) for part in zip(*parts, strict=True))
    bins, interpolation_weights = _find_trilinear_bins(colors)
    density_filter, bandpass_filter = _create_filters(image.device)

    def filter_histogram(sample_weights: Tensor, response: Tensor) -> Tensor:
        histogram = image.new_zeros(math.prod(HISTOGRAM_SHAPE)).index_add(
            0, bins.flatten(), (interpolation_weights * sample_weights).flatten()
        )
        return torch.fft.irfftn(torch.fft.rfftn(histogram.view(HISTOGRAM_SHAPE)) * response).flatten()

    with torch.no_grad():
        densities = (filter_histogram(sample_weights, density_filter).clamp(min=0)[bins] * interpolation_weights).sum(
            dim=0
        )
    return torch.nn.functional.normalize(
        filter_histogram(sample_weights / (densities + DENSITY_OFFSET * len(parts)), bandpass_filter), dim=0
    )


def _weight_samples(colors: Float[Tensor, "3 rows columns"]) -> tuple[Float[Tensor, "3 n"], Float[Tensor, " n"]]:
    """Return `colors` without the uniform background, and weights that decrease with local variance."""
    with torch.no_grad():
        padded_colors = pad(colors.double(), (1, 1, 1, 1), mode="replicate")
        variance = (
            (avg_pool2d(padded_colors.square(), 3, 1) - avg_pool2d(padded_colors, 3, 1).square()).flatten(1).to(colors)
        )
        is_foreground = variance.sum(dim=0) > 0.01
        texture = variance[0, is_foreground] / LUMA_SIGMA**2 + variance[1:, is_foreground].mean(dim=0)
    return colors.flatten(1)[:, is_foreground], 1 / (1 + texture / TEXTURE_SCALE**2)


def _find_trilinear_bins(colors: Float[Tensor, "3 n"]) -> tuple[Tensor, Float[Tensor, "8 n"]]:
    """Return the eight bins around each of `colors`, and their trilinear interpolation weights."""
    coordinates = colors / colors.new_tensor(BIN_WIDTHS)[:, None]
    floor_coordinates = coordinates.detach().floor()
    y, cb, cr = (
        torch.stack([index, index + 1]) % side
        for index, side in zip(floor_coordinates.long(), HISTOGRAM_SHAPE, strict=True)
    )
    bins = (y[:, None, None] * HISTOGRAM_SHAPE[1] + cb[:, None]) * HISTOGRAM_SHAPE[2] + cr
    y, cb, cr = torch.stack([1 - (coordinates - floor_coordinates), coordinates - floor_coordinates], dim=1)
    return bins.flatten(0, 2), (y[:, None, None] * cb[:, None] * cr).flatten(0, 2)


@functools.cache
def _create_filters(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the frequency responses of the density filter and of the band-pass filter."""
    luma = torch.fft.fftfreq(HISTOGRAM_SHAPE[0], BIN_WIDTHS[0])[:, None, None]
    chroma = torch.hypot(
        torch.fft.fftfreq(HISTOGRAM_SHAPE[1], BIN_WIDTHS[1])[:, None],
        torch.fft.rfftfreq(HISTOGRAM_SHAPE[2], BIN_WIDTHS[2]),
    )
    blur = torch.exp(-2 * (math.pi * LUMA_SIGMA * luma) ** 2)
    density_filter = blur * torch.exp(-2 * (math.pi * DENSITY_SIGMA * chroma) ** 2)
    bandpass_filter = blur * torch.exp(-0.5 * ((chroma * PASSBAND_PERIOD - 1) / PASSBAND_WIDTH) ** 2)
    return (density_filter / torch.fft.irfftn(density_filter).max()).to(device), bandpass_filter.to(device)
