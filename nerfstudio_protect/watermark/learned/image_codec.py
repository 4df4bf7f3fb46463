"""A transform code that maps a small image to 512 keyed values, which a patch stores as its mean sine features.

The code keeps the lowest DCT frequencies, so noise blurs the decoded image and cannot turn it into another image.
"""

from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps
from scipy import fft

from nerfstudio_protect.errors import InvalidArgumentError
from nerfstudio_protect.utils.images import read_image
from nerfstudio_protect.watermark.keys import Key

MessageImage = UInt8[np.ndarray, "side side 3"]

IMAGE_SIZE = 128
CODE_LENGTH = 512
MIN_PILOT_Z_SCORE = 4.5
"""The z-score of the pilot symbols above which a code is taken to contain an image."""

_OPPONENT_COLOR_BASIS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
_RADIAL_FREQUENCIES = np.hypot(*np.indices((IMAGE_SIZE, IMAGE_SIZE)))
_COEFFICIENT_MASK = np.stack([cutoff > _RADIAL_FREQUENCIES for cutoff in (21.5, 6.4, 6.4)])
_PRE_EMPHASIS = np.broadcast_to(np.sqrt(1 + _RADIAL_FREQUENCIES), _COEFFICIENT_MASK.shape)[_COEFFICIENT_MASK]
"""Gain on high frequencies, whose amplitude in images is otherwise below the noise."""
_PILOT_COUNT = CODE_LENGTH - len(_PRE_EMPHASIS)


def load_message_image(path: Path) -> MessageImage:
    """Read the image at `path`, composited over white and padded to IMAGE_SIZE pixels square."""
    image = read_image(path)
    if (image == image[0, 0]).all():
        raise InvalidArgumentError(f"{path} is a uniform color when composited over white")
    return np.array(ImageOps.pad(Image.fromarray(image), (IMAGE_SIZE, IMAGE_SIZE), color="white"))


def encode_image(image: MessageImage, key: Key) -> Float[np.ndarray, "512"]:
    """Return the code of `image`, which has unit RMS and is pseudorandom without `key`."""
    planes = np.einsum("oc,hwc->ohw", _OPPONENT_COLOR_BASIS, image / 255 - 0.5)
    spectrum = fft.dctn(planes, axes=(1, 2), norm="ortho")[_COEFFICIENT_MASK] * _PRE_EMPHASIS
    symbols = np.concatenate([spectrum / np.sqrt(np.mean(spectrum**2)), np.full(_PILOT_COUNT, 1.3)])
    return _derive_rotation(key) @ symbols / np.sqrt(np.mean(symbols**2))


def decode_image(code: Float[np.ndarray, "512"], key: Key) -> MessageImage | None:
    """Return the contrast-stretched image in `code`, or None if the pilot symbols are absent under `key`."""
    symbols = _derive_rotation(key).T @ code
    if symbols[-_PILOT_COUNT:].sum() <= MIN_PILOT_Z_SCORE * np.sqrt(_PILOT_COUNT * np.mean(symbols**2)):
        return None
    spectrum = np.zeros(_COEFFICIENT_MASK.shape)
    spectrum[_COEFFICIENT_MASK] = symbols[:-_PILOT_COUNT] / _PRE_EMPHASIS
    colors = np.einsum("oc,ohw->hwc", _OPPONENT_COLOR_BASIS, fft.idctn(spectrum, axes=(1, 2), norm="ortho"))
    return np.round(255 * (0.5 + 0.5 * colors / np.quantile(np.abs(colors), 0.8)).clip(0, 1)).astype(np.uint8)


def _derive_rotation(key: Key) -> Float[np.ndarray, "512 512"]:
    """Return a keyed orthogonal matrix that spreads each symbol over the whole code."""
    signs = np.where(key.derive_uniform("learned mixing", 2 * CODE_LENGTH) < 0.5, -1, 1).reshape(2, CODE_LENGTH)
    return signs[0, :, None] * fft.dct(np.diag(signs[1]), axis=0, norm="ortho")
