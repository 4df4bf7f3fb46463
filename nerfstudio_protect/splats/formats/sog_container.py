"""The files of a SOG scene: its meta.json and its textures."""

from __future__ import annotations

import json
from io import BytesIO
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, PngImagePlugin, WebPImagePlugin

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.splats.formats.limits import MAX_HEADER_BYTES, MAX_TEXTURE_PIXELS
from nerfstudio_protect.splats.formats.stored_file import StoredFile

if TYPE_CHECKING:
    from jaxtyping import Integer, UInt8

META_NAME = "meta.json"
TEXTURE_STEMS = {
    "means": ["means_l", "means_u"],
    "scales": ["scales"],
    "quats": ["quats"],
    "sh0": ["sh0"],
    "shN": ["shN_centroids", "shN_labels"],
}
"""The sections of meta.json, and the conventional names of their textures. Only shN is optional."""

_PNG_SIGNATURE = b"\x89PNG"
_MAX_BYTES_PER_PIXEL = 5


class SogTexture:
    """A WebP or PNG file whose dimensions are validated before its pixels are decoded."""

    def __init__(self, file: StoredFile, min_pixel_count: int, max_pixel_count: int | None = None) -> None:
        # The default allows both dimensions to be padded to a power of two.
        limit = max_pixel_count or min(4 * min_pixel_count + (1 << 20), MAX_TEXTURE_PIXELS)
        self.data, name = file.read_bytes(_MAX_BYTES_PER_PIXEL * limit), file.base_name
        limit_error = UnreadableFileError(f"the texture {name!r} is over the limit of {limit:,} pixels")
        try:
            self.size = width, height = self._open_image().size
        except Image.DecompressionBombError as error:
            raise limit_error from error
        except (OSError, SyntaxError) as error:
            raise UnreadableFileError(f"the texture {name!r} is truncated or not a WebP or PNG image") from error
        if width * height > limit:
            raise limit_error
        if width * height < min_pixel_count:
            raise UnreadableFileError(
                f"{META_NAME} declares {min_pixel_count:,} Gaussians, but {name!r} has {width * height:,} pixels"
            )

    def decode_pixels(self) -> UInt8[np.ndarray, "pixels 4"]:
        """Return the RGBA pixels in row-major order."""
        return np.asarray(self._open_image().convert("RGBA")).reshape(-1, 4)

    def _open_image(self) -> Image.Image:
        is_png = self.data.startswith(_PNG_SIGNATURE)
        return (PngImagePlugin.PngImageFile if is_png else WebPImagePlugin.WebPImageFile)(BytesIO(self.data))


def encode_texture(channels: Integer[np.ndarray, "n channels"], size: tuple[int, int]) -> bytes:
    """Return a lossless WebP file of `size` whose first pixels are `channels`. Alpha defaults to 255."""
    pixels = np.zeros((size[0] * size[1], 4), np.uint8)
    pixels[:, 3] = 255
    pixels[: len(channels), : channels.shape[1]] = channels
    file = BytesIO()
    # `exact` keeps the color of transparent pixels. In lossless WebP, `quality` and `method` set only the effort.
    Image.frombytes("RGBA", size, pixels.data).save(file, "WEBP", lossless=True, exact=True, quality=0, method=1)
    return file.getvalue()


def get_texture_name(stem: str, data: bytes) -> str:
    """Return `stem` with the suffix of the image format of `data`."""
    return f"{stem}.png" if data.startswith(_PNG_SIGNATURE) else f"{stem}.webp"


def read_meta(file: StoredFile) -> dict[str, Any]:
    """Parse the meta.json `file`, or raise UnreadableFileError if it does not name the textures of a SOG scene."""
    with file.open_stream() as stream:
        if not stream.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            raise UnreadableFileError(
                f"the file is truncated or not a SOG scene: expected a zip archive or a {META_NAME}"
            )
    meta = json.loads(file.read_bytes(MAX_HEADER_BYTES))
    if not meta.get("shN"):
        meta.pop("shN", None)
    for section, stems in TEXTURE_STEMS.items():
        match meta.get(section):
            case {"files": list(names)} if len(names) == len(stems) and all(isinstance(name, str) for name in names):
                pass
            case None if section == "shN":
                pass
            case _:
                raise UnreadableFileError(f"{META_NAME} does not name the {len(stems)} files of {section!r}")
    return meta
