import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nerfstudio_protect.demo.sample_scene import generate_sample_cameras, generate_sample_splats, write_transforms
from nerfstudio_protect.errors import InvalidArgumentError, UnreadableFileError
from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.cameras import pick_cameras, read_cameras
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.splats.scene import concatenate_splats
from tests.splats.scenes import generate_isotropic_splats, sample_cube_surface
from tests.watermark.scenes import generate_voxel_sphere

OBJECT_SPLATS = generate_sample_splats(4000)
CUBE_POINTS = sample_cube_surface(12_000)
IDENTITY_FRAME = {"transform_matrix": np.eye(4).tolist()}


@pytest.mark.parametrize(("scale", "translation"), [(1, 0), (1e-4, 0), (20, 5e6)])
def test_object_is_fully_visible_from_all_directions(scale, translation):
    floaters = generate_isotropic_splats(np.random.default_rng(1).normal(0, 60, (60, 3)), 0.05)
    splats = concatenate_splats([OBJECT_SPLATS, floaters, generate_isotropic_splats(np.full((5, 3), np.nan), 1)])
    splats = replace(splats, means=splats.means.astype(np.float64))
    splats = attacks.apply_similarity_transform(splats, Rotation.random(random_state=2), scale, np.full(3, translation))
    cameras = pick_cameras(splats, 8, 48)
    for camera in cameras:
        alpha = render(splats.take(slice(len(OBJECT_SPLATS))), camera)[..., 3]
        assert 0.2 < alpha.mean() < 0.7
        assert max(alpha[[0, -1]].mean(), alpha[:, [0, -1]].mean()) < 0.05
    assert np.linalg.norm(np.mean([camera.rotation[2] for camera in cameras], axis=0)) < 0.5


def test_room_gets_interior_cameras():
    half_extents = np.array([4, 3, 2])
    room = concatenate_splats([generate_isotropic_splats(CUBE_POINTS * half_extents, 0.12), OBJECT_SPLATS])
    for camera in pick_cameras(room, 6, 32):
        assert (np.abs(camera.position) < half_extents).all()
        assert render(room, camera)[..., 3].mean() > 0.9


@pytest.mark.parametrize(("scale", "opacity_logit"), [(0.008, 3), (0.02, 0)])
def test_solid_object_with_fine_interior_gets_exterior_cameras(scale, opacity_logit):
    interior_splats = generate_isotropic_splats(
        np.random.default_rng(0).uniform(-0.9, 0.9, (20_000, 3)), scale, opacity_logit
    )
    solid_object = concatenate_splats([generate_isotropic_splats(CUBE_POINTS, 0.04), interior_splats])
    assert all(np.linalg.norm(camera.position) > 3 for camera in pick_cameras(solid_object, 4, 32))


def test_empty_closed_shell_gets_exterior_cameras():
    assert all(
        np.linalg.norm(camera.position) > 3 for camera in pick_cameras(generate_voxel_sphere([[0.5] * 3]), 4, 32)
    )


def test_open_box_gets_exterior_cameras():
    open_box = generate_isotropic_splats(CUBE_POINTS[CUBE_POINTS[:, 2] > -1] * [2, 1, 0.7], 0.04)
    assert all(np.linalg.norm(camera.position) > 4 for camera in pick_cameras(open_box, 4, 32))


def test_views_are_determined_by_the_seed():
    positions, same_seed_positions, other_seed_positions = (
        [camera.position for camera in pick_cameras(OBJECT_SPLATS, 4, 32, seed)] for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(positions, same_seed_positions)
    assert np.linalg.norm(np.array(positions)[:, None] - other_seed_positions, axis=2).min() > 0.05


def test_single_gaussian_is_in_view_and_empty_scene_is_rejected():
    single_gaussian = generate_isotropic_splats([[1, 2, 3]], 0.5)
    assert render(single_gaussian, pick_cameras(single_gaussian, 1, 32)[0])[16, 16, 3] > 0.9
    with pytest.raises(InvalidArgumentError, match="no Gaussian"):
        pick_cameras(generate_isotropic_splats([[np.nan] * 3], 1), 1, 32)


def test_rendering_imports_no_torch():
    script = "import sys, nerfstudio_protect.splats.cameras; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_transforms_json_round_trip_renders_the_same_images(tmp_path):
    cameras = generate_sample_cameras(3, 64)
    write_transforms(tmp_path, cameras)
    for actual, expected in zip(read_cameras(str(tmp_path / "transforms.json"), 32), cameras, strict=True):
        np.testing.assert_allclose(render(OBJECT_SPLATS, actual), render(OBJECT_SPLATS, expected.resize(32)), atol=1e-3)


def test_field_of_view_and_per_frame_intrinsics_are_read(tmp_path):
    document = {"camera_angle_x": np.pi / 2, "frames": [IDENTITY_FRAME, IDENTITY_FRAME | {"fl_x": 70, "h": 90}]}
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    first_camera, second_camera = read_cameras(tmp_path / "transforms.json")
    assert first_camera.intrinsics[:6] == pytest.approx((400, 400, 400, 400, 800, 800))
    assert second_camera.intrinsics[:6] == (70, 70, 400, 45, 800, 90)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"fl_x": 1}, "'frames' is missing"),
        ({"frames": [IDENTITY_FRAME]}, "'fl_x' is missing"),
        ({"fl_x": 1, "frames": []}, "finite 4x4"),
        ({"fl_x": -1, "frames": [IDENTITY_FRAME]}, "must be positive"),
        ({"fl_x": 1, "w": 10**6, "frames": [IDENTITY_FRAME]}, "at most"),
        ({"camera_model": "EQUIRECTANGULAR", "frames": [IDENTITY_FRAME]}, "got 'EQUIRECTANGULAR'"),
        ([], "cannot read cameras"),
    ],
)
def test_invalid_transforms_json_is_rejected(tmp_path, document, message):
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    with pytest.raises(UnreadableFileError, match=message):
        read_cameras(tmp_path / "transforms.json")
