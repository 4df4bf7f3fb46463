from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.demo.sample_scene import generate_sample_cameras, generate_sample_splats
from nerfstudio_protect.splats.render import Camera, render, render_frame
from tests.splats.scenes import generate_isotropic_splats

OBJECT_SPLATS = generate_sample_splats(4000)
CAMERA = generate_sample_cameras(3, 64)[1]
ARRAY_FIELDS = ("means", "log_scales", "quats", "opacity_logits", "sh_dc", "sh_rest")


def test_single_gaussian_is_rendered_at_its_pinhole_projection():
    camera = Camera.look_at([0, -4, 0], np.zeros(3), [0, 0, 1], 64, 90)
    splats = replace(generate_isotropic_splats([[1.0625, 0, 0.5625]], 0.1, np.inf), sh_dc=np.float32([[1, 0, -9]]))
    image = render(splats, camera)
    assert np.unravel_index(image[..., 3].argmax(), (64, 64)) == (27, 40)
    np.testing.assert_allclose(image[27, 40], 0.999 * np.array([0.7821, 0.5, 0, 1]), atol=1e-4)
    np.testing.assert_allclose(camera.project(splats.means)[0], [[40.5, 27.5]])


def test_unproject_inverts_project():
    np.testing.assert_allclose(CAMERA.unproject(*CAMERA.project(OBJECT_SPLATS.means)), OBJECT_SPLATS.means, atol=1e-6)


def test_coverage_sums_to_alpha():
    frame = render_frame(OBJECT_SPLATS, CAMERA)
    assert frame.compute_coverage().sum() == pytest.approx(frame.image[..., 3].sum(), rel=1e-4)


@pytest.mark.parametrize("field", ARRAY_FIELDS[:5])
def test_non_finite_rows_are_skipped(field):
    array = getattr(OBJECT_SPLATS, field).copy()
    array[::3] = np.nan
    array[1::3] = np.nan if field == "opacity_logits" else np.inf
    array.flags.writeable = False
    expected = render(OBJECT_SPLATS.take(slice(2, None, 3)), CAMERA)
    np.testing.assert_array_equal(render(replace(OBJECT_SPLATS, **{field: array}), CAMERA), expected)


def test_extreme_values_produce_a_finite_image():
    rng = np.random.default_rng(0)
    extreme_values = np.float32([0, 1e-30, -1e30, 1e30, 70, -70, 3e38])
    arrays = {field: getattr(OBJECT_SPLATS, field).copy() for field in ARRAY_FIELDS}
    for array in arrays.values():
        array.flat[rng.integers(array.size, size=300)] = rng.choice(extreme_values, 300)
    assert np.isfinite(render(replace(OBJECT_SPLATS, **arrays), CAMERA)).all()


def test_discs_render_as_thin_gaussians():
    thin_scales = OBJECT_SPLATS.log_scales.copy()
    thin_scales[:, 2] = -20
    disc_image = render(replace(OBJECT_SPLATS, log_scales=thin_scales[:, :2]), CAMERA)
    np.testing.assert_allclose(disc_image, render(replace(OBJECT_SPLATS, log_scales=thin_scales), CAMERA), atol=1e-3)
