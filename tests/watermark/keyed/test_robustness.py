import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from nerfstudio_protect.splats import attacks
from nerfstudio_protect.splats.formats import read_splats, write_splats
from nerfstudio_protect.splats.scene import opacities_to_logits
from nerfstudio_protect.watermark.keyed.finding import find_marks
from nerfstudio_protect.watermark.keyed.marking import mark_splats
from tests.watermark.scenes import KEY, OTHER_KEY, PAYLOAD, find_payloads, take_part

EDITS = {
    "color grade": lambda s: attacks.apply_color_grade(s, np.array([1.1, 0.9, 1.05]), np.full(3, 0.03)),
    "constant color": lambda s: replace(s, sh_dc=np.zeros_like(s.sh_dc)),
    "logit offset": lambda s: replace(s, opacity_logits=s.opacity_logits - 1),
    "opacity times 0.8": lambda s: replace(s, opacity_logits=opacities_to_logits(0.8 * s.opacities)),
    "opacity times 1.5": lambda s: replace(s, opacity_logits=opacities_to_logits(1.5 * s.opacities)),
    "anisotropic scale": lambda s: replace(s, log_scales=s.log_scales + np.float32([0.3, 0, -0.2])),
    "reflection and axis permutation": lambda s: replace(s, means=-s.means, log_scales=s.log_scales[:, ::-1]),
    "large translation": lambda s: replace(s, means=s.means + np.array([4e6, 5e5, 0])),
    "constant means": lambda s: replace(s, means=np.zeros_like(s.means)),
}


@pytest.mark.parametrize("row", range(5))
def test_small_part_is_detected(marked, row, rng):
    assert find_payloads(attacks.apply_random_transform(take_part(marked, 512, row), rng)) == {PAYLOAD}
    assert find_payloads(take_part(marked, 128, row), [PAYLOAD]) == {PAYLOAD}


@pytest.mark.parametrize("row", range(5))
def test_part_is_decoded_after_noise_splitting_and_dropout(marked, row, rng):
    suspect = attacks.split_gaussians(attacks.add_noise(take_part(marked, 1024, row), 0.015, rng), 0.5, rng)
    suspect = attacks.apply_random_transform(attacks.drop_gaussians(suspect, 0.5, rng), rng)
    assert find_payloads(suspect) == {PAYLOAD}


@pytest.mark.parametrize("edit", EDITS)
def test_one_intact_subspace_is_sufficient(marked, edit):
    assert find_payloads(EDITS[edit](take_part(marked, 2048))) == {PAYLOAD}


@pytest.mark.parametrize("edit", ["opacity times 0.8", "opacity times 1.5", "logit offset"])
def test_opacity_edit_is_inverted_after_a_color_grade(marked, edit, tmp_path):
    write_splats(EDITS[edit](EDITS["color grade"](take_part(marked, 2048))), tmp_path / "suspect.splat")
    (match,) = find_marks(read_splats(tmp_path / "suspect.splat"), {KEY: []})
    assert (match.payload, match.exact) == (PAYLOAD, True)


def test_spread_spectrum_identifies_the_payload_after_strong_noise(marked, rng):
    (match,) = find_marks(attacks.add_noise(marked, 0.15, rng), {KEY: [PAYLOAD, PAYLOAD ^ 1, 0]})
    assert (match.payload, match.exact, match.format_version) == (PAYLOAD, False, None)


def test_both_watermarks_are_detected_after_marking_with_a_second_key(marked):
    matches = find_marks(mark_splats(marked, OTHER_KEY, 7), {KEY: [PAYLOAD], OTHER_KEY: []})
    assert {(match.key, match.payload) for match in matches} == {(KEY, PAYLOAD), (OTHER_KEY, 7)}


@pytest.mark.skipif(not shutil.which("splat-transform"), reason="splat-transform is not on PATH")
@pytest.mark.parametrize(
    "arguments", [["out.spz"], ["out.compressed.ply"], ["out.sog"], ["--decimate", "50%", "out.ply"]], ids=str
)
def test_payload_is_decoded_after_splat_transform(marked, arguments, tmp_path):
    write_splats(take_part(marked, 8000), tmp_path / "in.ply")
    command = ["splat-transform", "-q", "-g", "cpu", "in.ply", "-r", "20,50,80", "-s", "1.7", *arguments]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert find_payloads(read_splats(tmp_path / arguments[-1])) == {PAYLOAD}


def test_transformed_part_of_a_real_scan_is_decoded(real_data, rng):
    original = read_splats(real_data / "splats/donut.ply")
    marked = mark_splats(original, KEY, PAYLOAD)
    part = attacks.apply_random_transform(take_part(marked, 2048), rng)
    assert find_payloads(marked) == find_payloads(part) == {PAYLOAD}
    assert find_payloads(original, [PAYLOAD]) == find_payloads(marked, [PAYLOAD], OTHER_KEY) == set()
