import io

import numpy as np
import pytest
from PIL import Image

from nerfstudio_protect.errors import UnreadableFileError
from nerfstudio_protect.utils.images import has_image_signature, read_image
from nerfstudio_protect.utils.video import has_video_signature


def encode_image(image, image_format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_supported_formats_are_identified_and_decoded(image_format):
    data = encode_image(Image.new("RGB", (32, 24), (200, 100, 50)), image_format)
    assert has_image_signature(data) and not has_video_signature(data)
    np.testing.assert_allclose(read_image(io.BytesIO(data)), np.full((24, 32, 3), (200, 100, 50)), atol=3)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_image(io.BytesIO(encode_image(Image.new("RGB", (32, 24)), "JPEG", exif=exif))).shape == (32, 24, 3)


@pytest.mark.parametrize(
    ("size", "length", "message"),
    [((32, 32), 44, "corrupt"), ((15, 32), None, "got 15x32"), ((8193, 8192), None, "limit of 67,108,864 pixels")],
)
def test_invalid_image_is_rejected(size, length, message):
    with pytest.raises(UnreadableFileError, match=f"cannot read upload: .*{message}"):
        read_image(io.BytesIO(encode_image(Image.new("1", size))[:length]), "upload")
