"""Decoding of untrusted image files, and the JPEG round trip."""

from __future__ import annotations

import io
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from nerfstudio_protect.errors import UnreadableFileError

if TYPE_CHECKING:
    from jaxtyping import UInt8

type RGBImage = UInt8[np.ndarray, "height width 3"]

IMAGE_SUFFIXES = (".avif", ".jpg", ".jpeg", ".png", ".webp")
MIN_IMAGE_SIDE = 16
MAX_IMAGE_PIXELS = 8192**2
IMAGE_FALSE_POSITIVE_RATE = 1e-6
"""Upper bound on the probability that an unrelated image matches a render mark, over all keys, payloads and sizes."""

_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftypavi[fs]", re.DOTALL)


class ImageTooSmallError(UnreadableFileError):
    """An image is valid, but its width or height is below `MIN_IMAGE_SIDE`."""


def is_image_file(path: Path) -> bool:
    """Return whether `path` has one of `IMAGE_SUFFIXES` and is not a directory."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def has_image_signature(header: bytes) -> bool:
    """Return whether `header`, the start of a file, identifies a format that `read_image` decodes."""
    return _SIGNATURE.match(header) is not None


def read_image(source: str | Path | BinaryIO, name: str | None = None) -> RGBImage:
    """Decode a JPEG, PNG, WebP or AVIF image.

    Args:
        source: A path or a binary file object.
        name: Name of the file in error messages. Defaults to `source`.

    Returns:
        The pixels composited over white, after applying the EXIF orientation. An embedded ICC profile is converted to
        sRGB, because some systems store screenshots in the display's color space.

    Raises:
        UnreadableFileError: The file is missing or corrupt, or its size is outside the limits.
    """
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source, formats=("JPEG", "PNG", "WEBP", "AVIF")) as file,
        ):
            if file.width * file.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image = _convert_to_srgb(file)
    except Image.DecompressionBombError:
        raise UnreadableFileError(
            f"cannot read {name or source}: image size exceeds the limit of {MAX_IMAGE_PIXELS:,} pixels"
        ) from None
    except Exception as error:  # Pillow's decoders raise unrelated exception types.
        cause = getattr(error, "strerror", None) or f"corrupt or unsupported image ({error})"
        raise UnreadableFileError(f"cannot read {name or source}: {cause}") from error
    if min(image.size) < MIN_IMAGE_SIDE:
        raise ImageTooSmallError(
            f"cannot read {name or source}: width and height must be at least {MIN_IMAGE_SIDE} pixels, "
            f"got {image.width}x{image.height}"
        )
    return np.asarray(image)


def apply_jpeg_round_trip(image: RGBImage, quality: int = 75) -> RGBImage:
    """Return `image` after JPEG encoding at `quality` and decoding."""
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "JPEG", quality=quality)
    return np.array(Image.open(stream))


def _convert_to_srgb(file: Image.Image) -> Image.Image:
    profile = file.info.get("icc_profile") if file.mode in ("RGB", "RGBA") else None
    ImageOps.exif_transpose(file, in_place=True)
    if file.has_transparency_data:
        file = Image.alpha_composite(Image.new("RGBA", file.size, "white"), file.convert("RGBA"))
    image = file.convert("RGB")
    if profile:
        ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), inPlace=True)
    return image
