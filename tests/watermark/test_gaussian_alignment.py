from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.watermark.gaussian_alignment import align_gaussians
from tests.watermark.scenes import generate_splats, take_part


def mirror_y(splats):
    return replace(splats, means=splats.means * (1, -1, 1), quats=splats.quats * (1, -1, 1, -1))


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_transform_of_a_marked_part_is_recovered(is_mirrored, original, marked):
    part = take_part(marked, 300)
    suspect = attacks.apply_random_transform(mirror_y(part) if is_mirrored else part, np.random.default_rng(0))
    aligned_splats = align_gaussians(suspect, original).to_original.transform_splats(suspect)
    np.testing.assert_allclose(aligned_splats.means, part.means, atol=0.005)


@pytest.mark.parametrize("has_one_orientation", [False, True])
def test_another_work_does_not_align(has_one_orientation, marked):
    scenes = [take_part(marked, 1000), generate_splats(5000, seed=1)]
    if has_one_orientation:
        scenes = [replace(scene, quats=np.ones_like(scene.quats)) for scene in scenes]
    assert align_gaussians(*scenes) is None
