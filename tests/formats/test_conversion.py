"""Flags and opacities above one across formats, and the check of a copy that was read back."""

from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.errors import EmbeddingError
from nerfstudio_protect.splats.formats import check_conversion, check_copy, write_splats
from nerfstudio_protect.splats.scene import concatenate_splats, opacities_to_gains, opacities_to_logits
from tests.formats.scenes import SUFFIXES, generate_scene, perturb_carriers, write_and_read

SCENE = generate_scene(200)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_antialiasing_flag_is_preserved_or_reported(suffix, tmp_path):
    splats, path = replace(SCENE.drop_sh_rest(), antialiased=True).take(slice(150)), tmp_path / f"a{suffix}"
    has_flag = suffix not in (".splat", ".glb", ".gltf")
    assert ["antialiasing" in omission for omission in check_conversion(splats, path)] == [True] * (not has_flag)
    decoded_splats = write_and_read(splats, path)
    check_copy(splats, decoded_splats, path)
    assert decoded_splats.antialiased == write_and_read(perturb_carriers(decoded_splats), path).antialiased == has_flag


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_opacity_above_one_is_preserved_or_rejected(suffix, tmp_path):
    opacities, path = np.linspace(0.1, 1.5, 200), tmp_path / f"a{suffix}"
    splats = replace(SCENE, opacity_logits=opacities_to_logits(opacities), opacity_gains=opacities_to_gains(opacities))
    if suffix in (".ply", ".sog"):
        np.testing.assert_allclose(write_and_read(splats, path).unclamped_opacities, opacities, atol=7e-3)
    else:
        with pytest.raises(EmbeddingError, match=r"opacities up to 1, got 1\.5"):
            write_splats(splats, path)


def test_omitted_sh_and_2dgs_flag_are_reported():
    assert check_conversion(replace(SCENE, log_scales=SCENE.log_scales[:, :2]), "a.splat") == [
        ".splat cannot store the view-dependent colors of SH degree 1",
        ".splat cannot store the 2DGS flag, so discs get a thin third axis",
    ]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"means": SCENE.means * [1, -1, -1]}, "position"),
        ({"quats": np.roll(SCENE.quats, 1, axis=1)}, "rotation"),
        ({"log_scales": np.exp(SCENE.log_scales)}, "size"),
        ({"opacity_logits": SCENE.opacity_logits - 1}, "opacity"),
        ({"sh_dc": SCENE.sh_dc[:, ::-1]}, "the color"),
        ({"sh_rest": SCENE.sh_rest * [[-1], [-1], [1]]}, "view-dependent color"),
        ({"sh_rest": SCENE.sh_rest[:, :0]}, "SH degree would be 0, not 1"),
        ({"antialiased": True}, "antialiasing flag"),
        ({"log_scales": SCENE.log_scales[:, :2]}, "2DGS flag"),
    ],
)
def test_copy_that_renders_differently_is_rejected(changes, expected_message):
    with pytest.raises(EmbeddingError, match=expected_message):
        check_copy(SCENE, replace(SCENE, **changes), "a.ply")


def test_concatenation_preserves_flags_gains_and_levels():
    flagged_splats = replace(
        SCENE, antialiased=True, opacity_gains=np.full(200, 1.5), lod_levels=np.ones(200, np.uint8)
    )
    assert concatenate_splats([flagged_splats, flagged_splats]).antialiased
    merged_splats = concatenate_splats([flagged_splats, SCENE]).take(np.array([0, 399]))
    assert (merged_splats.antialiased, merged_splats.opacity_gains.tolist(), merged_splats.lod_levels.tolist()) == (
        False,
        [1.5, 1],
        [1, 0],
    )
