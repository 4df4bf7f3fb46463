"""Detection of render marks in an image."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image, ImageOps

from nerfstudio_protect.utils.images import IMAGE_FALSE_POSITIVE_RATE
from nerfstudio_protect.watermark.keys import Key, Payloads
from nerfstudio_protect.watermark.matches import Match
from nerfstudio_protect.watermark.render_mark.histogram import (
    POOLING_SIZE,
    compute_bin_weights,
    compute_log10_p,
    derive_bin_signs,
)

MAX_PIXEL_COUNT = 2200**2
MIN_PIXEL_COUNT = 400**2
SAMPLING_STRIDE = 2


def _build_pyramid(pixels: UInt8[np.ndarray, "height width 3"]) -> list[UInt8[np.ndarray, "h w 3"]]:
    """Return `pixels` at each power-of-two scale within the pixel count limits, since the scene's size is unknown."""
    image = Image.fromarray(pixels)
    if image.width * image.height < MIN_PIXEL_COUNT:
        return [np.asarray(ImageOps.scale(image, 2))]
    levels = [image if factor == 1 else image.reduce(factor) for factor in (1, 2, 4, 8, 16)]
    levels = [
        level for level in levels if math.prod(level.size) >= MIN_PIXEL_COUNT and min(level.size) >= 2 * POOLING_SIZE
    ]
    return [np.asarray(level) for level in levels if math.prod(level.size) <= MAX_PIXEL_COUNT or level is levels[-1]]


def find_render_marks(
    pixels: UInt8[np.ndarray, "height width 3"],
    known: Mapping[Key, Payloads],
    false_positive_rate: float = IMAGE_FALSE_POSITIVE_RATE,
) -> list[Match]:
    """Test an image for the `known` payloads of each key, and return the matches in order of increasing p-value.

    An image has too little capacity for blind decoding.
    """
    weights = torch.stack(
        [compute_bin_weights(torch.tensor(level) / 255, SAMPLING_STRIDE) for level in _build_pyramid(pixels)]
    )
    hypotheses = [(key, payload) for key, payloads in known.items() for payload in set(map(int, payloads))]
    matches = []
    for key, payload in hypotheses:
        z_score = float((weights @ derive_bin_signs(key, payload)).max())
        log10_p = compute_log10_p(z_score) + math.log10(len(hypotheses) * len(weights))
        if log10_p <= math.log10(false_positive_rate):
            matches.append(
                Match(key, payload, log10_p, np.zeros(0, int), np.zeros((0, 3)), exact=False, layer="render")
            )
    return sorted(matches, key=lambda match: match.log10_p)
