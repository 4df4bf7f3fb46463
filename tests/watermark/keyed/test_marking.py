from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.cameras import pick_cameras
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.render import render
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from tests.watermark.scenes import KEY, PAYLOAD, find_payloads, generate_splats, generate_voxel_sphere, take_part

PALETTE = [[0.8, 0.2, 0.2], [0.2, 0.6, 0.3], [0.9, 0.9, 0.9]]


def generate_surfel_sphere(log_thickness):
    """Return identical Gaussians tangent to a sphere, like those converted from a mesh. None gives 2DGS."""
    voxels = generate_voxel_sphere(PALETTE)
    x, y, z = (voxels.means / np.linalg.norm(voxels.means, axis=1, keepdims=True)).T
    quats = np.column_stack([1.0001 + z, -y, x, np.zeros_like(x)])
    if log_thickness is None:
        return replace(voxels, quats=quats, log_scales=voxels.log_scales[:, :2])
    return replace(voxels, quats=quats, log_scales=voxels.log_scales + np.float32([0, 0, log_thickness]))


UNIFORM_SCENES = {
    "voxels": lambda: generate_voxel_sphere(PALETTE),
    "white voxels": lambda: generate_voxel_sphere([[1, 1, 1]]),
    "surfels": lambda: generate_surfel_sphere(-1.4),
    "discs with three axes": lambda: generate_surfel_sphere(-12),
    "2DGS": lambda: generate_surfel_sphere(None),
}


def test_marking_changes_only_the_carriers_within_limits(original, marked):
    for field in ("means", "quats", "sh_rest"):
        assert getattr(marked, field) is getattr(original, field)
    assert 0 < np.std(marked.colors - original.colors) < 0.015
    assert np.abs(marked.log_scales - original.log_scales).max() < 1
    assert np.abs(marked.opacities - original.opacities).max() < 0.011


def test_2dgs_keeps_two_axes_and_is_detected_with_three(original):
    discs = mark_splats(replace(original, log_scales=original.log_scales[:, :2]), KEY, PAYLOAD)
    assert discs.log_scales.shape[1] == 2
    assert find_payloads(take_part(discs, 512)) == {PAYLOAD}
    assert find_payloads(replace(discs, log_scales=discs.log_scales_3d, sh_dc=np.zeros_like(discs.sh_dc))) == {PAYLOAD}


def test_non_finite_and_extreme_rows_are_unchanged():
    splats = generate_splats(2000)
    splats.means[0], splats.log_scales[1, 2], splats.sh_dc[2] = np.nan, -np.inf, np.inf
    splats.log_scales[3], splats.sh_dc[4], splats.means[5] = (3e38, 0, -3e38), 1e30, 3e38
    splats.opacity_logits[10:40], splats.opacity_logits[40:70] = np.inf, -np.inf
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        marked = mark_splats(splats, KEY, PAYLOAD)
        (match,) = find_marks(marked, {KEY: []})
    for field in attacks.CARRIER_FIELDS:
        np.testing.assert_array_equal(getattr(marked, field)[:5], getattr(splats, field)[:5])
    np.testing.assert_array_equal(marked.opacity_logits[10:70], splats.opacity_logits[10:70])
    assert not {0, 1, 2} & set(match.rows)


@pytest.mark.parametrize("finite_count", [0, 1, 40])
def test_scene_with_too_few_finite_rows_has_no_match(finite_count):
    splats = generate_splats(100)
    splats.means[finite_count:] = np.nan
    assert find_payloads(mark_splats(splats, KEY, PAYLOAD), [PAYLOAD + 1]) == set()


@pytest.mark.parametrize("name", UNIFORM_SCENES)
def test_uniform_scene_keeps_43_db_and_is_detected_in_a_tenth(name, tmp_path):
    original = UNIFORM_SCENES[name]()
    marked = mark_splats(original, KEY, PAYLOAD)
    (camera,) = pick_cameras(original, 1, 256)
    image = render(original, camera)
    assert np.mean((render(marked, camera) - image)[image[..., 3] >= 0.5, :3] ** 2) < 10**-4.3
    for suffix in (".ply", ".splat", ".spz"):
        write_splats(marked, tmp_path / f"copy{suffix}")
        copy = read_splats(tmp_path / f"copy{suffix}")
        suspect = copy if suffix == ".spz" else take_part(copy, len(copy) // 10)
        assert find_payloads(suspect, [PAYLOAD]) == {PAYLOAD}, suffix


@pytest.mark.parametrize("path", ["formats/bob-from-mesh.splat", "cases/from-mesh.splat", "cases/one-scale.ply"])
def test_tenth_of_a_converted_mesh_is_decoded_blind(real_data, path, tmp_path):
    write_splats(mark_splats(read_splats(real_data / path), KEY, PAYLOAD), tmp_path / "copy.splat")
    copy = read_splats(tmp_path / "copy.splat")
    assert find_payloads(take_part(copy, len(copy) // 10)) == {PAYLOAD}
