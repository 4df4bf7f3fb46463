import pytest

from nerfstudio_protect.watermark.keyed.marking import mark_splats
from tests.watermark.scenes import KEY, PAYLOAD, generate_splats


@pytest.fixture(scope="session")
def original():
    return generate_splats(30_000)


@pytest.fixture(scope="session")
def marked(original):
    return mark_splats(original, KEY, PAYLOAD)
